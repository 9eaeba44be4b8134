"""Describe the run that is being checked. Each part is loaded on first use, so that one fault hides no other."""

import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from reelrl.checks.inputs import Inputs, JobData
from reelrl.checks.startup import open_data
from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.errors import InputError, ReelError, brief
from reelrl.media.recovery import Recovery
from reelrl.models.families import Family, load_family
from reelrl.models.loading import make_trainable
from reelrl.models.source import ModelSource, find_model
from reelrl.rollout.encoding import EncodedPrompt, Encoder
from reelrl.rollout.loading import MediaLoader
from reelrl.types import Medium, Question, Skip

ROWS_PER_SOURCE, ROWS_PER_SPLIT = 3, 24


class PreflightWarning(ReelError):
    """A PreflightWarning is a problem that may be intended or harmless. `reelrl train` logs it and goes on."""


class PlannedRun:
    """A PlannedRun gives the checks a run's settings, ranks, data and model, without its weights."""

    def __init__(self, settings: Settings, launch: Launch, stack: ExitStack, inputs: Inputs | None = None) -> None:
        """Take the `inputs` of a run that is starting. Without them, they are opened here and nothing is written."""
        self.settings, self.launch, self.stack, self.inputs = settings, launch, stack, inputs
        self.longest_prompt = 0  # until the prompts have been checked

    @cached_property
    def data(self) -> JobData:
        return self.inputs.data if self.inputs else open_data(self.stack, self.settings, "train")

    @property
    def has_data(self) -> bool:
        """Return whether the data has been opened without an error."""
        return "data" in vars(self)

    @cached_property
    def model(self) -> ModelSource:
        return self.inputs.model if self.inputs else find_model(self.settings.model)

    @cached_property
    def family(self) -> Family:
        return self.inputs.family if self.inputs else load_family(self.model)

    @cached_property
    def meta_model(self) -> Any:
        """Build the model on the meta device, where its weights have shapes and take no memory."""
        try:
            with torch.device("meta"):
                model = self.family.auto_class.from_config(copy.deepcopy(self.family.config)).requires_grad_(False)
                make_trainable(model, self.settings.model, 0)
        except (ValueError, TypeError, ImportError, RuntimeError, ZeroDivisionError) as error:
            raise InputError(
                f"model.path: {self.model.name} can't be built ({brief(error)}); check its config.json"
            ) from error
        return model

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.family, self.data.tools, self.settings)

    @cached_property
    def rows(self) -> list[tuple[Question, int]]:
        """Return the first few questions of each source, each with the most tokens that its reply may have."""
        rollout, rows = self.settings.rollout, list[tuple[Question, int]]()
        if self.data.environment:
            return [(self.data.environment.example, rollout.max_new_tokens)]
        for split, dataset in self.data.sets.items():
            wanted = (split == "val" and self.settings.eval.max_new_tokens) or rollout.max_new_tokens
            share = min(ROWS_PER_SOURCE, math.ceil(ROWS_PER_SPLIT / len(dataset.blocks)))
            rows += [(question, wanted) for question in dataset.examples(share)]
        return rows

    @cached_property
    def media(self) -> list[list[Medium] | Skip]:
        """Decode the media of each of `rows`."""
        recovery = Recovery.of_run(self.settings)
        recovery = recovery if self.inputs else replace(recovery, folder=None)
        return list(MediaLoader(self.settings.data, recovery).load([question for question, _ in self.rows]))

    @cached_property
    def prompts(self) -> list[EncodedPrompt | Skip]:
        """Encode the prompts of the rows whose media decode."""
        pairs = zip(self.rows, self.media, strict=True)
        return [
            self.encoder.encode_prompt(q, media, wanted) for (q, wanted), media in pairs if not isinstance(media, Skip)
        ]
