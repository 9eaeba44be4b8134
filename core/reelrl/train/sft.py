"""A supervised step. Each assistant turn is a group of one: the prompt that the model would get there, and the reply.

That keeps the loss on assistant tokens only, also under templates that rewrite earlier turns, as Qwen3.5's does.
"""

from collections.abc import Iterable
from functools import partial
from statistics import fmean

from torch import Tensor

from reelrl.data.stream import Stream
from reelrl.data.turns import assistant_turns
from reelrl.evidence import Metrics
from reelrl.evidence.trajectories import trajectory
from reelrl.media import load_media
from reelrl.policy import scoring
from reelrl.rollout.collector import check_room
from reelrl.train.actor import Actor
from reelrl.train.checks import Inputs
from reelrl.train.optimizer import Optimizer, learning_rate
from reelrl.types import Episode, Group, Question, ShowProgress, StopReason


class Supervised:
    def __init__(self, inputs: Inputs, actor: Actor, optimizer: Optimizer) -> None:
        self._inputs, self._settings, self._actor, self._optimizer = inputs, inputs.settings, actor, optimizer

    def collect(self, stream: Stream, step: int) -> list[Group]:
        return list(self._groups(stream.take(self._settings.train.prompts_per_step)))

    def _groups(self, questions: Iterable[Question]) -> Iterable[Group]:
        policy = self._actor.policy
        for question in questions:
            media = load_media(question, self._settings.data)
            for asked, text in assistant_turns(question, self._settings.sft.reply):
                shown = media[: len(asked.media)]
                prompt, ids = (
                    policy.family.encode(asked, shown),
                    policy.family.encode_reply(asked, shown, text, policy.stop_ids),
                )
                check_room(policy.family, asked, prompt, len(ids), self._settings)
                yield Group(asked, prompt, [Episode(ids, [True] * len(ids), [], 0.0, StopReason.END, text)])

    def update(self, groups: list[Group], step: int) -> tuple[Metrics, list[str]]:
        tokens, lr = sum(len(group.episodes[0].ids) for group in groups), learning_rate(self._settings.train, step)
        for group in groups:
            loss = partial(_loss, group.episodes[0], tokens)
            scoring.backward(self._actor.policy, group.prompt, group.episodes, loss, temperature=1.0)
        metrics = {
            "loss": -sum(sum(group.episodes[0].logprobs) for group in groups) / tokens,
            "grad_norm": self._optimizer.step(lr),
            "lr": lr,
            "turns": len(groups),
            "prompt_length": fmean(len(group.prompt) for group in groups),
            "response_length": tokens / len(groups),
        }
        return metrics | {"updates/nonfinite": int(self._optimizer.nonfinite_streak > 0)}, list(map(trajectory, groups))

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]:
        """The loss on every row, and the accuracy on those that have a ground truth."""
        dataset, total, tokens = self._inputs.val, 0.0, 0
        assert dataset is not None
        for done, question in enumerate(dataset, 1):
            for group in self._groups([question]):
                (values,) = scoring.logprobs(self._actor.policy, group.prompt, group.episodes, temperature=1.0)
                total, tokens = total - float(values.sum()), tokens + len(values)
            show("loss", done, len(dataset))
        metrics, lines = self._actor.validate(show)
        return metrics | {"val/loss": total / tokens}, lines

    def describe(self, metrics: Metrics) -> tuple[str, float]:
        return f"loss {metrics['loss']:.3f}", metrics["turns"] * (metrics["prompt_length"] + metrics["response_length"])


def _loss(episode: Episode, tokens: int, scores: scoring.Scores) -> Tensor:
    episode.logprobs = scores.logprobs[0].tolist()
    return -scores.logprobs.sum() / tokens
