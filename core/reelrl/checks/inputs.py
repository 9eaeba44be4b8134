"""Hold what a job works on, once it has passed its checks."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from reelrl.algo.plugins import Plugin
from reelrl.config import Settings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.data.stream import Order, Stream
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
class Data:
    """Data holds the rows, with what scores them and the tools that they may use."""

    sets: dict[Split, Dataset]
    scorer: Scorer
    tools: list[Tool]
    media: set[str]  # the kinds that the checked rows have
    checked: dict[Split, int]
    environment: OpenEnvServer | None = None  # which stands in for all of them

    def order(self, settings: Settings) -> Order:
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
    data: Data
    model: ModelSource
    resources: ExitStack  # whatever has to end with the job
    plugins: dict[str, Plugin] = field(default_factory=dict)  # by the setting that names each

    @property
    def val(self) -> Dataset | list[Question] | None:
        if self.data.environment:
            return held_out(self.settings.env) if self.settings.train.test_freq or self.job == "eval" else None
        return self.data.sets.get("val")

    @property
    def digests(self) -> dict[str, str]:
        digests = {f"data.{split}": data.digest for split, data in self.data.sets.items()}
        if self.data.environment:
            digests["env"] = self.data.environment.digest
        return {"model": self.model.digest} | digests | {key: plugin.digest for key, plugin in self.plugins.items()}

    @cached_property
    def family(self) -> "Family":
        from reelrl.models.families import load_family

        return load_family(self.model)
