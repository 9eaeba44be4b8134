"""Join the sections into one Settings, and check the rules that span several of them."""

from typing import Self

from pydantic import (
    model_validator,
)

from reelrl.config.schema.base import Section
from reelrl.config.schema.compress import CompressSettings
from reelrl.config.schema.data import DataSettings
from reelrl.config.schema.env import EnvSettings
from reelrl.config.schema.evaluation import EvalSettings
from reelrl.config.schema.harbor import HarborSettings
from reelrl.config.schema.model import ModelSettings
from reelrl.config.schema.objective import PER_TOKEN, CriticSettings, ObjectiveSettings
from reelrl.config.schema.reward import RewardSettings
from reelrl.config.schema.rollout import RolloutSettings, ServerSettings
from reelrl.config.schema.run import MirrorSettings, RunSettings
from reelrl.config.schema.tools import ToolSettings
from reelrl.config.schema.train import ParallelSettings, SftSettings, TrainSettings

LAG_IMPORTANCE_CAP = 2.0


class Settings(Section):
    """Settings holds all sections of a run's configuration."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    server: ServerSettings = ServerSettings()
    tools: ToolSettings = ToolSettings()
    env: EnvSettings = EnvSettings()
    harbor: HarborSettings = HarborSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    critic: CriticSettings = CriticSettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
    compress: CompressSettings = CompressSettings()
    sft: SftSettings = SftSettings()
    eval: EvalSettings = EvalSettings()
    run: RunSettings = RunSettings()
    mirror: MirrorSettings = MirrorSettings()

    @property
    def sampler_correction(self) -> str | None:
        """Return the name of a setting under which the loss depends on the engine's log-probs, if any is set."""
        return self.objective.sampler_correction or ("rollout.lag" if self.rollout.lag else None)

    @property
    def corrected_objective(self) -> ObjectiveSettings:
        """Return the objective, with capped importance weights if the rollouts are stale and nothing corrects that."""
        if self.rollout.lag and not self.objective.sampler_correction:
            return self.objective.model_copy(update={"importance_cap": LAG_IMPORTANCE_CAP})
        return self.objective

    @model_validator(mode="after")
    def _parts_go_together(self) -> Self:
        if self.compress.anchor.enabled and (advantage := self.objective.advantage) in PER_TOKEN:
            raise ValueError(
                f"the anchor replays one advantage for each episode, and objective.advantage={advantage} has one for "
                "each token; turn one of them off"
            )
        if self.compress.anchor.enabled and self.objective.kl_reward_coef:
            raise ValueError("the anchor can't replay objective.kl_reward_coef; set objective.kl_coef instead")
        if self.env.url and self.train.data_epochs:
            raise ValueError("an environment has no last row, so train.data_epochs can't be used; set train.steps")
        if self.server.receiver and not self.rollout.url:
            raise ValueError("only the servers in rollout.url need server.receiver; unset it, or set rollout.url")
        if len(self.server.receiver) not in (0, 1, len(self.rollout.url)):
            raise ValueError(
                f"server.receiver has {len(self.server.receiver)} addresses, and rollout.url has "
                f"{len(self.rollout.url)}; give one for all servers, or one for each in the same order"
            )
        return self

    @model_validator(mode="after")
    def _backend_can_do_it(self) -> Self:
        beyond_zero = {
            f"compress.gradients.method={self.compress.gradients.method}": self.compress.gradients.method != "none",
            "compress.anchor.enabled": self.compress.anchor.enabled,
            "parallel.replicas above 1": (self.parallel.replicas or 1) > 1,
            "model.offload_optimizer": self.model.offload_optimizer,
        }
        for setting, is_set in beyond_zero.items():
            if is_set and self.parallel.backend != "fsdp2":
                raise ValueError(
                    f"{setting} can't work with parallel.backend={self.parallel.backend}, where DeepSpeed holds and "
                    "reduces the gradients of all ranks itself; set parallel.backend=fsdp2"
                )
        return self
