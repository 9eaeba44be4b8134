"""One step's optimizer updates, from its scored groups."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reelrl.config import Settings
from reelrl.evidence import Metrics
from reelrl.objectives import LossInputs, group_advantages, policy_loss, sequence_weights
from reelrl.policy import scoring
from reelrl.policy.model import Policy
from reelrl.policy.reference import Reference
from reelrl.train.optimizer import Optimizer, learning_rate
from reelrl.types import Episode, Group

log = logging.getLogger(__name__)


@dataclass
class _Work:
    """The episodes of one group whose loss is not zero. The lists and mappings are by episode."""

    group: Group
    episodes: list[Episode]
    weights: list[float]
    old: dict[int, Tensor] = field(default_factory=dict)
    reference: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class _Totals:
    loss: float = 0.0
    kl: float = 0.0
    clipped: int = 0
    tokens: int = 0


class Updater:
    def __init__(self, policy: Policy, reference: Reference | None, optimizer: Optimizer, settings: Settings) -> None:
        self._policy, self._reference, self._optimizer, self._settings = policy, reference, optimizer, settings
        self._temperature = settings.rollout.temperature

    def update(self, groups: Sequence[Group], step: int) -> Metrics:
        train = self._settings.train
        size = train.mini_batch_prompts or len(groups)
        batches = [self._plan(groups[start : start + size]) for start in range(0, len(groups), size)]
        works = [work for batch in batches for work in batch]
        # The first update runs on the weights that sampled, so its own log-probs are the old ones.
        for work in works[len(batches[0]) :]:
            work.old = self._logprobs(self._policy, work)
        if self._reference:
            with self._reference.active() as reference:
                for work in works:
                    work.reference = self._logprobs(reference, work)

        totals, norms, lr = _Totals(), [], learning_rate(train, step)
        with_entropy = self._settings.objective.entropy_coef > 0
        for batch in batches * train.epochs_per_step:
            for work in batch:
                loss = partial(self._loss, work, totals)
                scoring.backward(self._policy, work.group.prompt, work.episodes, loss, self._temperature, with_entropy)
            norms.append(self._optimizer.step(lr))

        if dropped := sum(not math.isfinite(norm) for norm in norms):
            log.warning(f"step {step}: {dropped} of {len(norms)} gradients were not finite, and were dropped")
        metrics = {
            "loss": totals.loss / len(norms),
            "grad_norm": fmean(norms),
            "lr": lr,
            "clip_fraction": totals.clipped / max(1, totals.tokens),
            "groups/skipped": len(groups) - len(works),
            "updates/nonfinite": dropped,
        }
        return metrics | ({"kl": totals.kl / max(1, totals.tokens)} if self._reference else {}) | _gaps(works)

    def _plan(self, groups: Sequence[Group]) -> list[_Work]:
        """Set one mini-batch's advantages and weights. Episodes with no loss need no pass, but count in the weights."""
        objective = self._settings.objective
        lengths = [sum(episode.mask) for group in groups for episode in group.scored]
        weights = iter(sequence_weights(lengths, objective.aggregation, self._settings.rollout.max_new_tokens))
        works = []
        for group in groups:
            rewards = [reward for episode in group.episodes if (reward := episode.reward.value) is not None]
            work = _Work(group, [], [])
            advantages = group_advantages(rewards, objective.advantage)
            for episode, advantage, weight in zip(group.scored, advantages, islice(weights, len(rewards)), strict=True):
                episode.advantage = advantage
                if advantage or objective.kl_coef or objective.entropy_coef:
                    work.episodes.append(episode)
                    work.weights.append(weight)
            if work.episodes:
                works.append(work)
        return works

    def _logprobs(self, policy: Policy, work: _Work) -> dict[int, Tensor]:
        return dict(enumerate(scoring.logprobs(policy, work.group.prompt, work.episodes, self._temperature)))

    def _loss(self, work: _Work, totals: _Totals, scores: scoring.Scores) -> Tensor:
        for row, values in zip(scores.rows, scores.logprobs.detach(), strict=True):
            work.old.setdefault(row, values[: len(work.episodes[row].ids)])

        def padded(values: dict[int, Tensor]) -> Tensor:
            return pad_sequence([values[row] for row in scores.rows], batch_first=True)

        inputs = LossInputs(
            logprobs=scores.logprobs,
            old_logprobs=padded(work.old),
            advantages=scores.logprobs.new_tensor([work.episodes[row].advantage for row in scores.rows]),
            mask=scores.mask,
            weights=scores.logprobs.new_tensor([work.weights[row] for row in scores.rows]),
            reference_logprobs=padded(work.reference) if work.reference else None,
            entropy=scores.entropy if self._settings.objective.entropy_coef else None,
        )
        outputs = policy_loss(inputs, self._settings.objective)
        totals.loss += float(outputs.loss.detach())
        totals.kl += outputs.kl_sum
        totals.clipped += outputs.clipped_tokens
        totals.tokens += int(scores.mask.sum())
        return outputs.loss


def _gaps(works: Sequence[_Work]) -> Metrics:
    """The largest difference between a log-prob as the sampler recorded it and as the trainer computes it."""
    gaps = defaultdict(list)
    for work in works:
        for row, episode in enumerate(work.episodes):
            gap = (work.old[row].cpu() - torch.tensor(episode.logprobs)).abs() * torch.tensor(episode.mask)
            gaps[f"logprob_gap/{work.group.question.modality}"].append(float(gap.max()))
    return {key: max(values) for key, values in sorted(gaps.items())}
