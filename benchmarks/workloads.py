"""What a step is timed on, as rows for reelrl and as JSON for TRL, which gets a video as timestamped images."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Describe what you see."
TEXT = "Write story number {} about a lighthouse keeper who finds a strange map in a bottle after a long storm."


@dataclass(frozen=True)
class Workload:
    name: str
    pictures: int
    side: int
    target: float = 0
    prompts: int = 1
    samples: int = 8
    new_tokens: int = 16
    trains_tower: bool = False
    second_epoch_target: float = 0

    def settings(self, folder: Path) -> list[str]:
        return [
            f"data.train={folder / 'rows.parquet'}",
            f"data.image.max_pixels={self.side**2}",
            f"data.video.max_pixels={self.side**2}",
            f"data.video.max_frames={max(1, self.pictures)}",
            f"model.freeze_vision={not self.trains_tower}",
            f"rollout.samples={self.samples}",
            f"rollout.min_new_tokens={self.new_tokens}",
            f"rollout.max_new_tokens={self.new_tokens}",
            f"train.prompts_per_step={self.prompts}",
        ]

    def write(self, folder: Path, steps: int, **facts: Any) -> None:
        """No picture comes twice."""
        random, rows, cases = np.random.default_rng(0), [], []
        for number in range(steps * self.prompts):
            paths = [str(folder / f"{number}-{i}.png") for i in range(self.pictures)]
            for path in paths:
                Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((self.side,) * 2).save(path)
            row, content = _question(paths, number)
            rows.append(row)
            cases.append({"prompt": [{"role": "user", "content": content}], "images": paths})
        pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
        (folder / "job.json").write_text(json.dumps(asdict(self) | facts | {"cases": cases}))


def _question(paths: list[str], number: int) -> tuple[dict[str, Any], list[dict[str, str]]]:
    if not paths:
        return {"prompt": TEXT.format(number % 10)}, [{"type": "text", "text": TEXT.format(number % 10)}]
    if len(paths) == 1:
        return {"prompt": f"<image>{QUESTION}", "images": paths}, [
            {"type": "image"},
            {"type": "text", "text": QUESTION},
        ]
    labels = [{"type": "text", "text": "\n" * bool(i) + f"Frame from {i}s:"} for i in range(len(paths))]
    content = [
        *(part for label in labels for part in (label, {"type": "image"})),
        {"type": "text", "text": f"\n\n{QUESTION}"},
    ]
    return {"prompt": f"<video>{QUESTION}", "videos": [{"video": paths, "sample_fps": 1}]}, content


WORKLOADS = {
    "image": Workload("one 512 px image", 1, 512, 8),
    "video": Workload("eight 256 px frames", 8, 256, 10),
    "images": Workload("the image, 4 prompts a step", 1, 512, 10, prompts=4, second_epoch_target=15),
    "videos": Workload("the frames, 4 prompts a step", 8, 256, 12, prompts=4, second_epoch_target=20),
    "tower": Workload("the image, tower trained", 1, 512, 6, trains_tower=True),
    "reply": Workload("the image, 128 new tokens", 1, 512, 3, new_tokens=128),
    "long": Workload("32 frames, 256 new tokens, 4 samples", 32, 256, 4, samples=4, new_tokens=256),
    "text": Workload("text, 128 new tokens", 0, 512, 1, new_tokens=128),
}
