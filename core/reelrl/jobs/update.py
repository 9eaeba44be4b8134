"""One step's optimizer updates, from its scored groups."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from reelrl.algo import LossInputs, group_advantages, policy_loss, sequence_weights
from reelrl.config import Settings
from reelrl.engines.base import GAP
from reelrl.jobs import passes
from reelrl.jobs.critic import Critic
from reelrl.jobs.optimizer import Optimizer, learning_rate
from reelrl.models import scoring
from reelrl.models.model import Policy
from reelrl.models.reference import Reference
from reelrl.models.work import Work
from reelrl.rollout.prompts import Prompter
from reelrl.runs.folder import Metrics
from reelrl.types import Group

_IDLE: Metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0, "comm/bytes_sent": 0, "comm/bytes_dense": 0}


@dataclass
class _Totals:
    loss: float = 0.0
    kl: float = 0.0
    clipped: int = 0
    tokens: int = 0


class Updater:
    def __init__(
        self,
        policy: Policy,
        prompter: Prompter,
        reference: Reference | None,
        optimizer: Optimizer,
        settings: Settings,
        critic: Critic | None = None,
    ) -> None:
        self._critic = critic
        self._policy, self._reference, self._optimizer, self._settings = policy, reference, optimizer, settings
        self._ranks, self._compression = optimizer.ranks, optimizer.compression
        self._prompter, self._temperature = prompter, settings.rollout.temperature
        self._backward = partial(passes.backward, policy, optimizer.backend, optimizer.ranks)

    def update(self, groups: Sequence[Group], step: int) -> Metrics:
        """Every rank gives all the step's groups."""
        size = self._settings.train.mini_batch_prompts or len(groups)
        planned = [self._plan(groups[start : start + size]) for start in range(0, len(groups), size)]
        batches = [self._own(batch) for batch in planned]
        everyones = [pair for batch in planned for pair in batch]
        metrics: Metrics = {"groups/skipped": len(groups) - len({id(group) for group, _ in everyones})}
        if self._critic:
            metrics |= self._critic.update([work for _, work in everyones], batches, step)
            if metrics["critic/warming_up"]:
                return _IDLE | metrics
        return self._update_policy(batches, step) | metrics

    def _update_policy(self, batches: list[list[Work]], step: int) -> Metrics:
        train, compression = self._settings.train, self._compression
        works, ticks = [work for batch in batches for work in batch], batches * train.epochs_per_step
        compression.begin_step(step, len(ticks), lambda: [self._logprobs(self._policy, work) for work in works])
        # The first update runs on the weights that sampled, so its own log-probs are the old ones.
        self._score(works[len(batches[0]) if compression.scores_alike else 0 :], works)
        totals, lr = _Totals(), learning_rate(train, step)
        with self._optimizer.backend.training():
            for batch in ticks:
                compression.begin_tick(batch, lambda kept: self._backward(kept, _anchor_loss, self._temperature))
                with compression.training():
                    with_entropy = self._settings.objective.entropy_coef > 0
                    self._backward(batch, partial(self._loss, totals), self._temperature, with_entropy)
                self._optimizer.step(lr)
        by_rank, gaps = zip(*self._ranks.world.gather((astuple(totals), _gaps(works))), strict=True)
        totals = _Totals(*map(sum, zip(*by_rank, strict=True)))
        metrics = {
            "loss": totals.loss / len(ticks),
            "lr": lr,
            "clip_fraction": totals.clipped / max(1, totals.tokens),
        } | ({"kl": totals.kl / max(1, totals.tokens)} if self._reference else {})
        largest_gaps = dict(sorted(gap for found in gaps for gap in found))
        return metrics | largest_gaps | self._optimizer.report(step)

    def _own(self, planned: list[tuple[Group, Work]]) -> list[Work]:
        """This rank's part of a mini-batch."""
        ranks, own = self._ranks, []
        places = passes.share_out(self._policy, [w for _, w in planned], [g.holder for g, _ in planned], ranks.size)

        def take() -> None:
            for group, work in (pair for pair, place in zip(planned, places, strict=True) if place == ranks.rank):
                if group.holder != ranks.rank:
                    work.prompt = self._prompter.again(group)
                own.append(work)

        ranks.together(take)
        return own

    def _score(self, off_policy: list[Work], works: list[Work]) -> None:
        with self._compression.scoring(self._policy):
            for work in off_policy:
                work.old = self._logprobs(self._policy, work)
        if self._reference:
            with self._reference.active() as reference, self._compression.scoring(reference):
                for work in works:
                    work.reference = self._logprobs(reference, work)

    def _plan(self, groups: Sequence[Group]) -> list[tuple[Group, Work]]:
        """Set one mini-batch's advantages and weights. Episodes with no loss need no pass, but count in the weights."""
        objective, rollout = self._settings.objective, self._settings.rollout
        lengths = [sum(episode.mask) for group in groups for episode in group.scored]
        weights = iter(sequence_weights(lengths, objective.aggregation, rollout.max_new_tokens * rollout.max_turns))
        works = []
        for group in groups:
            rewards = [reward for episode in group.episodes if (reward := episode.reward.value) is not None]
            advantages = group_advantages(rewards, objective.advantage)
            by_prompt: dict[int, Work] = {}
            for episode, advantage, weight in zip(group.scored, advantages, islice(weights, len(rewards)), strict=True):
                episode.advantage, prompt = advantage, episode.prompt or group.prompt
                if advantage or objective.kl_coef or objective.entropy_coef or self._critic:
                    work = by_prompt.setdefault(
                        id(prompt), Work(prompt, [], [], group.question.modality, group.movable)
                    )
                    work.episodes.append(episode)
                    work.weights.append(weight)
            works += [(group, work) for work in by_prompt.values()]
        return works

    def _logprobs(self, policy: Policy, work: Work) -> dict[int, Tensor]:
        return dict(enumerate(scoring.logprobs(policy, work.prompt, work.episodes, self._temperature)))

    def _loss(self, totals: _Totals, work: Work, scores: scoring.Scores) -> Tensor:
        for row, values in zip(scores.rows, scores.logprobs.detach(), strict=True):
            work.old.setdefault(row, values[: len(work.episodes[row].ids)])

        objective, advantages = self._settings.objective, [episode.advantage for episode in work.episodes]
        sampled = {row: scores.logprobs.new_tensor(work.episodes[row].logprobs) for row in scores.rows}
        inputs = LossInputs(
            logprobs=scores.logprobs,
            old_logprobs=scores.padded(work.old),
            advantages=scores.padded(work.advantages) if self._critic else scores.each(advantages),
            mask=scores.mask,
            weights=scores.each(work.weights),
            reference_logprobs=scores.padded(work.reference) if work.reference else None,
            entropy=scores.entropy if objective.entropy_coef else None,
            sampled_logprobs=scores.padded(sampled),
        )
        outputs = policy_loss(inputs, objective)
        totals.loss += float(outputs.loss.detach())
        totals.kl += outputs.kl_sum
        totals.clipped += outputs.clipped_tokens
        totals.tokens += int(scores.mask.sum())
        return outputs.loss


def _anchor_loss(work: Work, scores: scoring.Scores) -> Tensor:
    """-advantage * log π, with the main loss's weights, and no ratio or clip."""
    factors = scores.logprobs.new_tensor([work.episodes[row].advantage * work.weights[row] for row in scores.rows])
    return -(scores.logprobs.sum(-1) * factors).sum()


def _gaps(works: Sequence[Work]) -> list[tuple[str, float]]:
    """For each episode, the largest difference between a log-prob as it was sampled and as the trainer computes it."""
    return [
        (GAP + work.modality, float(gap.abs().mul(torch.tensor(episode.mask)).max()))
        for work in works
        for row, episode in enumerate(work.episodes)
        for gap in [work.old[row].cpu() - torch.tensor(episode.logprobs)]
    ]
