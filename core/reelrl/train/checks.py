"""Everything that can be checked before the model loads."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from reelrl.config import Settings
from reelrl.data.dataset import Dataset
from reelrl.data.doubts import doubts
from reelrl.data.manifest import Split
from reelrl.data.stream import Stream
from reelrl.data.turns import assistant_turns
from reelrl.errors import InputError, count
from reelrl.policy.source import ModelSource, find_model
from reelrl.rewards import Scorer
from reelrl.rollout.tools import Tool, open_tools
from reelrl.types import Question

Job = Literal["train", "sft", "eval"]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    job: Job
    settings: Settings
    train: Dataset | None
    val: Dataset | None
    scorer: Scorer
    model: ModelSource
    tools: list[Tool]

    @property
    def datasets(self) -> list[Dataset]:
        return [dataset for dataset in (self.train, self.val) if dataset]

    @property
    def digests(self) -> dict[str, str]:
        return {"model": self.model.digest} | {f"data.{dataset.split}": dataset.digest for dataset in self.datasets}


@contextmanager
def checked_inputs(settings: Settings, job: Job) -> Iterator[Inputs]:
    training = job != "eval"
    if job == "train" and settings.rollout.samples < 2:
        raise InputError("rollout.samples is 1, and advantages compare the samples of a group; set it to 2 or more")
    if job == "sft" and (settings.compress.activations.method != "none" or settings.compress.anchor.enabled):
        raise InputError("the activation codecs and the anchor are for RL; turn them off for `reelrl sft`")
    if job == "train" and settings.compress.anchor.enabled:
        train = settings.train
        ticks = (
            train.steps
            * train.epochs_per_step
            * train.prompts_per_step
            // (train.mini_batch_prompts or train.prompts_per_step)
        )
        if settings.compress.anchor.cadence > ticks:
            log.warning(f"compress.anchor.cadence is over the run's {count(ticks, 'update')}, so the anchor never runs")
    wanted: dict[Split, bool] = {
        "train": training,
        "val": not training or bool(settings.data.val and settings.train.test_freq),
    }
    datasets = {split: Dataset(settings.data, split) for split in wanted if wanted[split]}
    if training:
        Stream(datasets["train"], settings.data, settings.train.seed)  # checks data.weights
    with closing(Scorer(settings.reward)) as scorer, open_tools(settings) as tools:
        checked = {s: data.check(partial(_check_question, job, s, settings, scorer)) for s, data in datasets.items()}
        model = find_model(settings.model)
        scorer.check_sources({source for dataset in datasets.values() for source in dataset.rows_by_source})
        for split, dataset in datasets.items():
            if checked[split] < len(dataset):
                log.info(
                    f"checked {checked[split]:,} of {len(dataset):,} {split} rows; the rest are checked when drawn"
                )
        yield Inputs(job, settings, datasets.get("train"), datasets.get("val"), scorer, model, tools)


def _check_question(job: Job, split: Split, settings: Settings, scorer: Scorer, question: Question) -> None:
    for doubt in doubts(question):
        _warn_once(f"some rows have {doubt} (`reelrl data check` lists them)")
    if job == "sft":
        assistant_turns(question, settings.sft.reply)
    elif question.reply and str(question.answer) not in question.reply:
        _warn_once("some rows end in an assistant turn, which only SFT uses; RL asks the question before it")
    if job != "sft" or (split == "val" and question.answer is not None):
        scorer.check(question)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
