"""Hold a job's settings, data and model files, once they have passed their checks."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from reelrl.algo.plugins import Plugin
from reelrl.config import Settings
from reelrl.config.functions import CORRECTABLE
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.data.stream import DataSampler, Stream
from reelrl.envs.harbor.runner import TrialRunner
from reelrl.envs.openenv.connection import OpenEnvServer
from reelrl.envs.openenv.seeds import SeedOrder, held_out
from reelrl.envs.tools import Tool
from reelrl.models.source import ModelSource
from reelrl.rewards import Scorer
from reelrl.types import Question

if TYPE_CHECKING:
    from reelrl.models.families import Family

Job = Literal["train", "sft", "eval"]


@dataclass(frozen=True)
class JobData:
    """JobData holds the data sets, with their reward scorer and their tools."""

    sets: dict[Split, Dataset]
    scorer: Scorer
    tools: list[Tool]
    media: set[str]  # the kinds of media in the checked rows
    checked: dict[Split, int]  # how many rows of each split were checked
    environment: OpenEnvServer | None = None  # replaces the data sets, the scorer and the tools
    harbor: TrialRunner | None = None  # where some rows are Harbor tasks

    def order(self, settings: Settings) -> DataSampler:
        """Return the order in which training draws its questions."""
        if self.environment:
            return SeedOrder(settings.env, settings.train.seed)
        return Stream(self.sets["train"], settings.data, settings.train.seed)

    def examples(self, split: Split, each: int = 1) -> list[Question]:
        """Return the first questions of each source, or an environment's first observation."""
        return [self.environment.example] if self.environment else self.sets[split].examples(each)


@dataclass(frozen=True)
class Inputs:
    """Inputs holds a job's settings, data and model files."""

    job: Job
    settings: Settings
    data: JobData
    model: ModelSource
    resources: ExitStack  # closed when the job ends
    plugins: dict[str, Plugin] = field(default_factory=dict)  # by the setting that names each
    # Of the users' functions' source as it was loaded, since a file may be edited while the run goes on.
    source_digests: dict[str, str] = field(default_factory=dict)

    @property
    def val(self) -> Dataset | list[Question] | None:
        """Return the validation questions, or None if the job has none."""
        if self.data.environment:
            return held_out(self.settings.env) if self.settings.train.test_freq or self.job == "eval" else None
        return self.data.sets.get("val")

    def draw_val(self) -> Iterator[Question]:
        """Yield the validation questions. One from a bad row has a `problem`, and is skipped."""
        return self.val.draw_all() if isinstance(self.val, Dataset) else iter(self.val or ())

    @property
    def digests(self) -> dict[str, str]:
        """Return a hash of each input, so that a resumed run or another rank can tell whether it differs."""
        digests = {f"data.{split}": data.digest for split, data in self.data.sets.items()}
        if self.data.environment:
            digests["env"] = self.data.environment.digest
        digests |= {key: digest for key, digest in self.source_digests.items() if key not in CORRECTABLE}
        return self.model.digests | digests | {key: plugin.digest for key, plugin in self.plugins.items()}

    @cached_property
    def family(self) -> "Family":
        """Load the model's configuration and processor, which imports torch."""
        from reelrl.models.families import load_family

        return load_family(self.model, self.settings.data.chat_template_kwargs)
