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
LONG_QUESTION = "Describe what you see in detail: the colours, where they are, and what they may show."
TEXT = "Write story number {} about a lighthouse keeper who finds a strange map in a bottle after a long storm."


@dataclass(frozen=True)
class Workload:
    name: str
    pictures: int
    side: int
    prompts: int = 1
    samples: int = 8
    new_tokens: int = 16
    trains_tower: bool = False
    natural: bool = False  # whether a reply may end before `new_tokens`

    def settings(self, folder: Path) -> list[str]:
        return [
            f"data.train={folder / 'rows.parquet'}",
            f"data.image.max_pixels={self.side**2}",
            f"data.video.max_pixels={self.side**2}",
            f"data.video.max_frames={max(1, self.pictures)}",
            f"model.freeze_vision={not self.trains_tower}",
            f"rollout.samples={self.samples}",
            f"rollout.min_new_tokens={0 if self.natural else self.new_tokens}",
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
            row, content = _question(paths, number, LONG_QUESTION if self.natural else QUESTION)
            rows.append(row)
            cases.append({"prompt": [{"role": "user", "content": content}], "images": paths})
        pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
        (folder / "job.json").write_text(json.dumps(asdict(self) | facts | {"cases": cases}))


def _question(paths: list[str], number: int, question: str) -> tuple[dict[str, Any], list[dict[str, str]]]:
    if not paths:
        return {"prompt": TEXT.format(number % 10)}, [{"type": "text", "text": TEXT.format(number % 10)}]
    if len(paths) == 1:
        return {"prompt": f"<image>{question}", "images": paths}, [
            {"type": "image"},
            {"type": "text", "text": question},
        ]
    labels = [{"type": "text", "text": "\n" * bool(i) + f"Frame from {i}s:"} for i in range(len(paths))]
    content = [
        *(part for label in labels for part in (label, {"type": "image"})),
        {"type": "text", "text": f"\n\n{question}"},
    ]
    return {"prompt": f"<video>{question}", "videos": [{"video": paths, "sample_fps": 1}]}, content


WORKLOADS = {
    "images": Workload("two 512 px images, replies of up to 256 tokens", 1, 512, 2, new_tokens=256, natural=True),
    "videos": Workload("two videos of eight 256 px frames, the same", 8, 256, 2, new_tokens=256, natural=True),
    "reply": Workload("one 512 px image", 1, 512, new_tokens=128),
    "long": Workload("32 frames, 4 samples", 32, 256, samples=4, new_tokens=256),
    "text": Workload("text", 0, 512, new_tokens=128),
    "image": Workload("one 512 px image, short replies", 1, 512),
    "video": Workload("eight 256 px frames, short replies", 8, 256),
    "tower": Workload("the image, tower trained", 1, 512, trains_tower=True),
}
