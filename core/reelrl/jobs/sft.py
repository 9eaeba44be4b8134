"""SFT trains on the rows' own replies, with cross-entropy.

Each assistant turn is a group of one: the prompt that the model would get there, and the reply. That keeps the loss
on assistant tokens only, also under chat templates that rewrite earlier turns, as Qwen3.5's does.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean

from reelrl.algo.losses import LossFn, cross_entropy
from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MiniBatch, split_by_example
from reelrl.checks.inputs import Inputs
from reelrl.data.stream import DataSampler
from reelrl.errors import Unusable
from reelrl.jobs.algorithm import StepRecord, TrainingBatch, make_trainer
from reelrl.jobs.incidents import check_skips, draw_usable
from reelrl.jobs.rollout_worker import VALIDATION_BATCH, RolloutWorker
from reelrl.rollout.exchange import assign_owners, make_groups
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import skipped_trajectory, trajectory
from reelrl.trainer.schedule import learning_rate
from reelrl.types import (
    Completion,
    Episode,
    Group,
    Medium,
    Question,
    RolloutBatch,
    ShowProgress,
    Skip,
    Span,
    recovery_events,
)


class SFTAlgorithm:
    """SFTAlgorithm is the Algorithm of `reelrl sft`."""

    def __init__(self, inputs: Inputs, worker: RolloutWorker) -> None:
        self._inputs, self._settings, self._worker = inputs, inputs.settings, worker
        self.trainer = make_trainer(worker.policy, worker.ranks, inputs.settings)
        self.trainers = [self.trainer]
        worker.use_weights_of(self.trainer)
        self.loss_fn: LossFn = cross_entropy

    def collect(self, data: DataSampler, step: int) -> RolloutBatch:
        settings, ranks = self._settings, self._worker.ranks
        wanted = settings.train.prompts_per_step
        batch = draw_usable(RolloutBatch(), data, ranks, wanted, self._encode, settings.data)
        if step < settings.train.steps:
            upcoming = ranks.run_on_each(partial(data.peek, wanted))
            owners = zip(upcoming, assign_owners(upcoming, settings.data, 0, ranks.size), strict=True)
            own = [question for question, owner in owners if owner == ranks.rank]
            self._worker.encoder.loader.prefetch(own, _size_of, self._encode_turns)
        return batch

    def _encode(self, questions: list[Question]) -> RolloutBatch:
        def encode(own: list[Question]) -> list[list[Group] | Skip]:
            futures = [self._worker.encoder.loader.submit(question, self._encode_turns) for question in own]
            return [future.result() for future in futures]

        ranks = self._worker.ranks
        return make_groups(ranks, questions, assign_owners(questions, self._settings.data, 0, ranks.size), encode)

    def _encode_turns(self, question: Question, media: list[Medium] | Skip) -> list[Group] | Skip:
        """Return a group for each taught turn. A reply is never cut, so its prompt has to leave room for it."""
        if isinstance(media, Skip):
            return media
        encoder, family, groups, events = self._worker.encoder, self._inputs.family, [], recovery_events(media)
        try:
            for turn, message in encoder.taught_turns(question, media):
                ids = tuple(family.encode_reply(turn.text, self._worker.policy.stop_ids))
                encode = partial(family.encode, turn.context, cut=turn.prompt_cut)
                shown = media[: len(turn.context.media)]
                prompt, fitted = encoder.guard.fit_prompt(turn.context, encode, shown, len(ids))
                events += fitted.events
                reply = Completion(Span(prompt, ids), (0.0,) * len(ids))
                text = family.tokenizer.decode(ids[:-1]).strip() if message.reasoning or message.calls else message.text
                groups.append(Group(question, prompt, (Episode((reply,), text=text),)))
        except Unusable as error:
            return Skip(question, str(error))
        return [replace(groups[0], events=tuple(events)), *groups[1:]]  # on one, so that the row is counted once

    def prepare(self, groups: Sequence[Group], step: int) -> TrainingBatch:
        mini_batches = [self._pack(groups)]
        self.trainer.hooks.begin_step(step, mini_batches, epochs=1)
        return TrainingBatch(mini_batches, 1, learning_rate(self._settings.train, step))

    def _pack(self, groups: Sequence[Group]) -> MiniBatch:
        weight, rank = 1 / max(1, _reply_tokens(groups)), self._worker.ranks.rank
        local = [Example.of(g.episodes[0], (number, 0), weight) for number, g in enumerate(groups) if g.owner == rank]
        return self.trainer.pack(local, LogprobOptions())

    def summarize(self, groups: Sequence[Group], batch: TrainingBatch, step: int) -> StepRecord:
        batches = batch.mini_batches[0].micro_batches
        split = split_by_example(batches, [each.old_logprobs for each in batches if each.old_logprobs is not None])
        by_rank = self._worker.ranks.world.all_gather_object(
            {example.index[0]: tuple(own.tolist()) for example, own in split}
        )
        lines = []
        for number, group in enumerate(groups):
            (episode,) = group.episodes
            scored = replace(episode.completions[0], logprobs=by_rank[group.owner][number])
            lines.append(trajectory(replace(group, episodes=(replace(episode, completions=(scored,)),))))
        metrics = {
            "lr": batch.lr,
            "turns": len(groups),
            "prompt_length": fmean(group.prompt.end for group in groups),
            "response_length": _reply_tokens(groups) / len(groups),
        }
        return StepRecord(metrics | self.trainer.end_step(step), lines)

    def validate(self, show: ShowProgress) -> StepRecord:
        """Compute the loss on every row, and the accuracy on those that have a ground truth."""
        dataset, ranks = self._inputs.val, self._worker.ranks
        assert dataset is not None
        questions, total, tokens, done, skips = self._inputs.draw_val(), 0.0, 0, 0, list[Skip]()
        while batch := ranks.run_on_each(lambda: list(islice(questions, VALIDATION_BATCH * ranks.size))):
            encoded = self._encode(batch)
            logprobs = self.trainer.compute_logprobs(self._pack(encoded.groups).micro_batches)
            total -= sum(ranks.world.all_gather_object(float(sum(own.double().sum() for own in logprobs))))
            tokens, skips = tokens + _reply_tokens(encoded.groups), [*skips, *encoded.skips]
            show("loss", done := done + len(batch), len(dataset))
        check_skips(skips, len(dataset), self._settings.data)
        sampled = self._worker.validate(show)
        lines = sampled.trajectories + sorted(set(map(skipped_trajectory, skips)) - set(sampled.trajectories))
        return StepRecord(sampled.metrics | {"val/loss": total / tokens, "val/loss_skipped": len(skips)}, lines)

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        return f"loss {metrics['loss']:.3f}", metrics["turns"] * (metrics["prompt_length"] + metrics["response_length"])


def _size_of(groups: list[Group] | Skip) -> int:
    return 0 if isinstance(groups, Skip) else sum(group.prompt.media.nbytes for group in groups if group.prompt.media)


def _reply_tokens(groups: Sequence[Group]) -> int:
    return sum(group.episodes[0].response_length for group in groups)
