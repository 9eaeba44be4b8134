"""Build the loss of an RL run from its settings, and give it what it needs to know of all ranks' data."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from reelrl.algo.corrections import weight_totals
from reelrl.algo.losses import LossFn, LossInputs
from reelrl.algo.objective import whole_loss
from reelrl.algo.plugins import LossFailed, Plugin, with_built_in_names
from reelrl.batching.micro_batch import MicroBatch, MiniBatch, flatten
from reelrl.trainer.trainer import Trainer

SMALLEST_MEAN_WEIGHT = 1e-8  # as in verl, weights that have all but vanished are not scaled up


class RLLoss:
    """The RLLoss is the built-in or the user's policy loss, with the terms and corrections around it."""

    def __init__(self, trainer: Trainer, plugin: Plugin) -> None:
        self._trainer, self._plugin = trainer, plugin
        self._settings = with_built_in_names(trainer.settings.corrected_objective)
        self._policy_loss = plugin.loss if plugin.is_users else plugin.function
        self.loss_fn = whole_loss(self._policy_loss, self._settings)
        if plugin.is_users:
            trainer.users_loss = plugin.label
            trainer.ranks.run_on_each(self._try_out)

    def _try_out(self) -> None:
        """Call the loss on two made-up episodes, so that a mistake in it shows before anything is sampled."""
        device, settings = self._trainer.policy.device, self._settings
        old = torch.tensor([-0.5, -1.0, -2.0, -0.25, -1.5], device=device)
        episode = torch.tensor([0, 0, 0, 1, 1], device=device)
        logprobs = (old * 1.01).requires_grad_()
        reference = old.clone() if settings.uses_reference else None
        entropy = -logprobs if settings.entropy_coef else None
        values = torch.zeros_like(old) if settings.advantage == "ppo" else None
        inputs = LossInputs(episode, 1.0 - 2 * episode, old * 0.99, old, reference, entropy, values, values)
        if not self.loss_fn(logprobs, inputs)[0].isfinite().all():
            raise LossFailed(
                f"{self._plugin.label} returned a loss that is not finite for two made-up episodes, whose advantages "
                "are 1 and -1; look for a division by 0, or the logarithm or root of a negative number"
            )

    def normalized(self, mini_batches: Sequence[MiniBatch]) -> Callable[[MiniBatch], LossFn]:
        """Return what gives each of the step's mini-batches a loss whose importance weights have a mean of 1.

        That mean is over the step. In bypass mode the weights follow the policy as it trains, so each mini-batch is
        scored for its own mean just before its update.
        """
        if self._settings.bypass_mode:
            return self._normalized_as_it_trains
        batches = flatten(mini_batches)
        loss_fn = self._normalized(batches, [each.old_logprobs for each in batches if each.old_logprobs is not None])
        return lambda mini_batch: loss_fn

    def _normalized_as_it_trains(self, mini_batch: MiniBatch) -> LossFn:
        with self._trainer.hooks.scoring(self._trainer.policy):
            logprobs = self._trainer.compute_logprobs(mini_batch.micro_batches)
        return self._normalized(mini_batch.micro_batches, logprobs)

    def _normalized(self, batches: Sequence[MicroBatch], logprobs: Sequence[Tensor]) -> LossFn:
        totals = torch.zeros(2, dtype=torch.float64, device=self._trainer.policy.device)
        for batch, own in zip(batches, logprobs, strict=True):
            inputs = LossInputs(batch.episode, batch.advantages, batch.rollout_logprobs, own)
            totals += weight_totals(own - batch.rollout_logprobs, inputs, self._settings)
        total, count = map(sum, zip(*self._trainer.ranks.world.all_gather_object(totals.tolist()), strict=True))
        mean = total / count if total > SMALLEST_MEAN_WEIGHT * count else 1.0
        return whole_loss(self._policy_loss, self._settings, mean)
