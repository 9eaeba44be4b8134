"""Describe the run that is being checked. Each part is loaded on first use, so that one fault hides no other."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from reelrl.checks.inputs import Inputs, JobData
from reelrl.checks.startup import open_data
from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.errors import InputError, ReelError, brief
from reelrl.media.recovery import Recovery
from reelrl.models.families import Family, load_bare_family, load_family
from reelrl.models.loading import choose_device, choose_dtype, make_trainable
from reelrl.models.source import ModelSource, find_model
from reelrl.rollout.encoding import EncodedPrompt, Encoder
from reelrl.rollout.loading import MediaLoader
from reelrl.types import Medium, Question, Skip

ROWS_PER_SOURCE, ROWS_PER_SPLIT = 3, 24


class PreflightWarning(ReelError):
    """A PreflightWarning is a problem that may be intended or harmless. `reelrl train` logs it and goes on."""


@dataclass(frozen=True)
class Target:
    """A Target is what the user says of the cluster and the data, where that is not what preflight finds here."""

    gpu_memory: float | None = None  # bytes of one GPU
    host_memory: float | None = None  # bytes of one node
    prompt_tokens: int | None = None  # of the longest prompt


class PlannedRun:
    """A PlannedRun gives the checks a run's settings, ranks, data and model, without its weights."""

    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        stack: ExitStack,
        inputs: Inputs | None = None,
        target: Target | None = None,
    ) -> None:
        """Take the `inputs` of a run that is starting. Without them, they are opened here and nothing is written."""
        self.settings, self.launch, self.stack, self.inputs = settings, launch, stack, inputs
        self.target = target or Target()
        self.longest_prompt = 0  # until the prompts have been checked
        self.details: dict[str, dict[str, Any]] = {}  # a check's figures, for `--json`

    def with_settings(self, settings: Settings) -> Self:
        """Return this run with other operational settings. What has been loaded stays."""
        changed = copy.copy(self)
        changed.settings = settings
        return changed

    def with_changes(self, changes: dict[str, Any]) -> Self:
        """Return this run with new values for some `section.key` settings."""
        settings = self.settings
        for name, value in changes.items():
            section, key = name.split(".")
            settings = settings.model_copy(update={section: getattr(settings, section).model_copy(update={key: value})})
        return self.with_settings(settings)

    @property
    def on_gpu(self) -> bool:
        return bool(self.target.gpu_memory) or choose_device(self.settings.model).type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, choose_dtype(self.settings.model, self.on_gpu))

    @property
    def prompt_tokens(self) -> int:
        return self.target.prompt_tokens or self.longest_prompt

    @property
    def context(self) -> int | None:
        return self.settings.rollout.context or self.bare_family.context

    @property
    def reply_tokens(self) -> int:
        """Return the most tokens that may follow the longest prompt, in all turns."""
        wanted, context = self.settings.rollout.max_sampled_tokens, self.context
        return max(1, min(wanted, context - self.prompt_tokens)) if context else wanted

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
        return self.inputs.family if self.inputs else load_family(self.model, self.settings.data.chat_template_kwargs)

    @cached_property
    def bare_model(self) -> ModelSource:
        """Find the model's config.json. Its weights and its processor may be elsewhere."""
        return self.inputs.model if self.inputs else vars(self).get("model") or find_model(self.settings.model, False)

    @cached_property
    def bare_family(self) -> Family:
        return self.inputs.family if self.inputs else load_bare_family(self.bare_model)

    @cached_property
    def meta_model(self) -> Any:
        """Build the model on the meta device, where its weights have shapes and take no memory."""
        family = self.bare_family
        try:
            with torch.device("meta"):
                model = family.auto_class.from_config(copy.deepcopy(family.config)).requires_grad_(False)
                make_trainable(model, self.settings.model, 0)
        except (ValueError, TypeError, ImportError, RuntimeError, ZeroDivisionError) as error:
            raise InputError(
                f"model.path: {self.bare_model.name} can't be built ({brief(error)}); check its config.json"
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
