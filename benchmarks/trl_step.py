"""TRL's half of against_trl.py: reads FOLDER/job.json, and writes FOLDER/trl.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from measure import reward
from reelrl.models.cpu import ADDS_IN_PLACE, tune_for_cpu


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def main(folder: Path, onednn: bool) -> None:
    job = json.loads((folder / "job.json").read_text())
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    for tower in (model.model.vision_model, model.model.connector):
        tower.requires_grad_(job["trains_tower"])
    if onednn:
        tune_for_cpu(model)
        for weight in model.parameters():
            setattr(weight, ADDS_IN_PLACE, True)
    # One tile for each picture, as reelrl makes it. By default TRL would be handed 17.
    processor = AutoProcessor.from_pretrained(job["model"], padding_side="left")
    processor.image_seq_len = (job["side"] // 64) ** 2
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": job["side"]}
    cases = [case | {"images": [Image.open(path) for path in case["images"]]} for case in job["cases"]]
    cases = [{key: value for key, value in case.items() if value} for case in cases]
    clock, lengths = Clock(), []

    def score(completions: list[Any], completion_ids: list[list[int]], **others: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [reward(completion[0]["content"]) for completion in completions]

    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=len(cases) // job["prompts"],
        gradient_accumulation_steps=job["prompts"],
        per_device_train_batch_size=job["samples"],
        num_generations=job["samples"],
        max_completion_length=job["new_tokens"],
        generation_kwargs={
            "min_new_tokens": 0 if job["natural"] else job["new_tokens"],
            "suppress_tokens": [model.config.image_token_id],
        },
        gradient_checkpointing=False,  # on by default, which is slower
        use_cpu=job["device"] == "cpu",
        bf16=job["device"] == "cuda",
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list(cases)
    GRPOTrainer(model, score, settings, dataset, processing_class=processor, callbacks=[clock]).train()

    def ids(case: dict[str, Any]) -> list[int]:
        text = processor.apply_chat_template(case["prompt"], add_generation_prompt=True)
        return processor(text=[text], images=case.get("images") and [case["images"]])["input_ids"][0]

    found = {
        "seconds": clock.seconds,
        "lengths": lengths,
        "trainable": model.num_parameters(only_trainable=True),
        "prompt_ids": [list(map(int, ids(case))) for case in cases],
    }
    (folder / "trl.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--onednn" in sys.argv)
