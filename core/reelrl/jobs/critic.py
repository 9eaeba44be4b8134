"""PPO's critic: it gives each token its advantage, and then learns the returns."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from reelrl.algo.values import Moments, gae, mean_and_deviation, moments, value_loss
from reelrl.checks.inputs import Inputs
from reelrl.config import Settings
from reelrl.config.schema import CompressSettings
from reelrl.distributed.ranks import Ranks
from reelrl.jobs import passes
from reelrl.jobs.optimizer import Optimizer
from reelrl.models import scoring
from reelrl.models.value import value_model
from reelrl.models.work import Work
from reelrl.runs.folder import Metrics


def _as_its_own(settings: Settings) -> Settings:
    """Its gradients cross between replicas as the policy's do. Its activations are never compressed."""
    train = settings.train.model_copy(update=settings.critic.model_dump(include={"weight_decay", "max_grad_norm"}))
    return settings.model_copy(
        update={"train": train, "compress": CompressSettings(gradients=settings.compress.gradients)}
    )


class Critic:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self._settings, self._ranks, self._epochs = inputs.settings.critic, ranks, inputs.settings.train.epochs_per_step
        self.model = value_model(inputs.model, inputs.family, inputs.settings)
        self.optimizer = Optimizer(self.model, ranks, _as_its_own(inputs.settings), prefix="critic_")

    def update(self, everyones: Sequence[Work], batches: Sequence[list[Work]], step: int) -> Metrics:
        """`batches` are this rank's parts of the step's mini-batches. Their works get their advantages."""
        own = [work for batch in batches for work in batch]
        metrics = self._estimate(own)
        self._share_means(everyones, own)
        optimizer, losses, ticks = self.optimizer, list[float](), list(batches) * self._epochs
        # Counted from its own start, which in a branch is not the run's.
        metrics["warming_up"] = int(optimizer.updates < self._settings.warmup_steps * len(ticks))
        optimizer.compression.begin_step(step, len(ticks), list)
        with optimizer.backend.training():
            for batch in ticks:
                passes.backward(self.model, optimizer.backend, self._ranks, batch, partial(self._loss, losses), 1.0)
                optimizer.step(self._settings.lr)
        metrics |= {"loss": sum(self._ranks.world.gather(sum(losses))) / len(ticks)} | optimizer.report(step)
        return {f"critic/{key}": value for key, value in metrics.items()}

    def _estimate(self, works: list[Work]) -> Metrics:
        """Advantages are whitened over the whole step, on all ranks."""
        raw, returns = [], []
        for work in works:
            work.values = dict(enumerate(scoring.logprobs(self.model, work.prompt, work.episodes, 1.0)))
            for row, episode in enumerate(work.episodes):
                values, mask = work.values[row], torch.tensor(episode.mask, device=self.model.device)
                found = gae(values, mask, episode.reward.value or 0, self._settings.gamma, self._settings.lam)
                work.advantages[row], work.returns[row] = found, found + values
                raw.append(found[mask])
                returns.append(work.returns[row][mask])
        (mean, deviation), (mean_return, spread) = self._over_ranks(moments(raw)), self._over_ranks(moments(returns))
        for work in works:
            work.advantages = {row: (found - mean) / deviation for row, found in work.advantages.items()}
        return {"value": mean_return - mean, "explained_variance": 1 - (deviation / spread) ** 2}

    def _over_ranks(self, own: Moments) -> tuple[float, float]:
        return mean_and_deviation(self._ranks.world.gather(own))

    def _share_means(self, everyones: Sequence[Work], own: list[Work]) -> None:
        """An episode's trajectory records the mean of its tokens' advantages."""
        places = {id(work): place for place, work in enumerate(everyones)}
        means = {
            (places[id(work)], row): float(work.advantages[row].cpu()[torch.tensor(episode.mask)].mean())
            for work in own
            for row, episode in enumerate(work.episodes)
        }
        for found in self._ranks.world.gather(means):
            for (place, row), mean in found.items():
                everyones[place].episodes[row].advantage = mean

    def _loss(self, losses: list[float], work: Work, scores: scoring.Scores) -> Tensor:
        old, returns, weights = scores.padded(work.values), scores.padded(work.returns), scores.each(work.weights)
        loss = value_loss(scores.logprobs, old, returns, scores.mask, weights, self._settings.clip)
        losses.append(float(loss.detach()))
        return loss
