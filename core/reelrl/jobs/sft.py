"""A supervised step. Each assistant turn is a group of one: the prompt that the model would get there, and the reply.

That keeps the loss on assistant tokens only, also under templates that rewrite earlier turns, as Qwen3.5's does.
"""

from functools import partial
from itertools import islice
from statistics import fmean

from torch import Tensor

from reelrl.checks.inputs import Inputs
from reelrl.data.stream import Order
from reelrl.data.turns import assistant_turns
from reelrl.errors import Unusable
from reelrl.jobs import passes
from reelrl.jobs.actor import Actor
from reelrl.jobs.optimizer import Optimizer, learning_rate
from reelrl.jobs.skips import check_skips, draw
from reelrl.models import scoring
from reelrl.models.work import Work
from reelrl.rollout.sharing import make_groups
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import skipped_trajectory, trajectory
from reelrl.types import Batch, Episode, Group, Medium, Question, ShowProgress, Skip, StopReason, recoveries


class Supervised:
    def __init__(self, inputs: Inputs, actor: Actor, optimizer: Optimizer) -> None:
        self._inputs, self._settings, self._actor, self._optimizer = inputs, inputs.settings, actor, optimizer
        self.optimizers = [optimizer]

    def collect(self, stream: Order, step: int) -> Batch:
        def groups(own: list[Question]) -> list[list[Group] | Skip]:
            return list(map(self._groups, own, self._actor.prompter.loader.load(own)))

        def make(questions: list[Question]) -> Batch:
            return make_groups(self._actor.ranks, questions, data, 0, groups)

        data = self._settings.data
        draw(batch := Batch(), stream, self._settings.train.prompts_per_step, make, data)
        return batch

    def _groups(self, question: Question, media: list[Medium] | Skip) -> list[Group] | Skip:
        """A reply is never cut: the prompt has to leave room for all of it."""
        policy, prompter, groups, notes = self._actor.policy, self._actor.prompter, [], []
        if isinstance(media, Skip):
            return media
        try:
            for asked, text in assistant_turns(prompter.toolbox.offer(question), self._settings.sft.reply):
                shown = media[: len(asked.media)]
                ids = policy.family.encode_reply(asked, shown, text, policy.stop_ids)
                prompt, fitted = prompter.guard.fit_prompt(asked, partial(policy.family.encode, asked), shown, len(ids))
                notes += fitted.notes
                groups.append(Group(question, prompt, [Episode(ids, [True] * len(ids), [], 0.0, StopReason.END, text)]))
        except Unusable as error:
            return Skip(question, str(error))
        groups[0].notes = recoveries(media) + notes  # on one, so that the row is counted once
        return groups

    def update(self, groups: list[Group], step: int) -> tuple[Metrics, list[str]]:
        tokens, lr = sum(len(group.episodes[0].ids) for group in groups), learning_rate(self._settings.train, step)
        optimizer, ranks = self._optimizer, self._actor.ranks
        own = [Work(group.prompt, group.episodes, [1 / tokens]) for group in groups if group.holder == ranks.rank]
        optimizer.compression.begin_step(step, 1, list)
        with optimizer.backend.training():
            passes.backward(self._actor.policy, optimizer.backend, ranks, own, partial(_loss, tokens), temperature=1.0)
            optimizer.step(lr)
        found = list(map(iter, ranks.world.gather([work.episodes[0].logprobs for work in own])))
        for group in groups:
            group.episodes[0].logprobs = next(found[group.holder])
        metrics = {
            "loss": -sum(sum(group.episodes[0].logprobs) for group in groups) / tokens,
            "lr": lr,
            "turns": len(groups),
            "prompt_length": fmean(len(group.prompt) for group in groups),
            "response_length": tokens / len(groups),
        }
        return metrics | optimizer.report(step), list(map(trajectory, groups))

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]:
        """The loss on every row, and the accuracy on those that have a ground truth."""
        dataset, ranks = self._inputs.val, self._actor.ranks
        assert dataset is not None

        def own_loss() -> tuple[float, int, list[Skip]]:
            total, tokens, skips = 0.0, 0, []
            for done, question in islice(enumerate(dataset, 1), ranks.rank, None, ranks.size):
                if isinstance(groups := self._groups(question, *self._actor.prompter.loader.load([question])), Skip):
                    skips.append(groups)
                    continue
                for group in groups:
                    (values,) = scoring.logprobs(self._actor.policy, group.prompt, group.episodes, temperature=1.0)
                    total, tokens = total - float(values.sum()), tokens + len(values)
                show("loss", done, len(dataset))
            show("loss", len(dataset), len(dataset))
            return total, tokens, skips

        totals, counts, by_rank = zip(*ranks.together(own_loss, may_stop=True), strict=True)
        skips = [skip for found in by_rank for skip in found]
        check_skips(skips, len(dataset), self._settings.data)
        metrics, lines = self._actor.validate(show)
        metrics |= {"val/loss": sum(totals) / sum(counts), "val/loss_skipped": len(skips)}
        return metrics, lines + sorted(set(map(skipped_trajectory, skips)) - set(lines))

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        return f"loss {metrics['loss']:.3f}", metrics["turns"] * (metrics["prompt_length"] + metrics["response_length"])


def _loss(tokens: int, work: Work, scores: scoring.Scores) -> Tensor:
    work.episodes[0].logprobs = scores.logprobs[0].tolist()
    return -scores.logprobs.sum() / tokens
