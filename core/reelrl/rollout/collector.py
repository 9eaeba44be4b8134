"""Decode, encode, sample and score: the way from Questions to Groups."""

from collections.abc import Sequence

from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.parallel.ranks import Ranks
from reelrl.rewards import Scorer
from reelrl.rollout.engine import Engine, Sampling
from reelrl.rollout.prompts import Prompter
from reelrl.rollout.sharing import make_groups
from reelrl.rollout.turns import play
from reelrl.types import Group, Question, Reward, derive_seed


class Collector:
    def __init__(self, prompter: Prompter, engine: Engine, scorer: Scorer, ranks: Ranks, settings: Settings) -> None:
        self._prompter, self._engine, self._scorer = prompter, engine, scorer
        self._ranks, self._settings = ranks, settings

    def collect(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> list[Group]:
        """Every rank gives the same questions, samples for some, and gets all the groups."""

        def make(own: list[Question]) -> list[list[Group]]:
            return [[group] for group in self._sample(own, sampling, samples, step)]

        return make_groups(self._ranks, questions, self._settings.data, samples * sampling.max_new_tokens / 2, make)

    def _sample(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> list[Group]:
        openings, seed = self._prompter.open(questions, sampling.max_new_tokens), self._settings.train.seed
        seeds = [[derive_seed(seed, step, question.id, sample) for sample in range(samples)] for question in questions]
        groups = play(self._engine, self._prompter, openings, seeds, sampling)
        self._score(groups)
        return groups

    def _score(self, groups: list[Group]) -> None:
        def text(ids: list[int]) -> str:
            return self._prompter.family.tokenizer.decode(ids, skip_special_tokens=True)

        pairs = [(group.question, episode) for group in groups for episode in group.episodes]
        for _, episode in pairs:
            episode.text = text(episode.ids)
        replies = [(question, text(e.last_turn) if e.observations else e.text, e.text) for question, e in pairs]
        for (_, episode), reward in zip(pairs, self._scorer.score(replies), strict=True):
            episode.reward = reward


def check_error_rate(rewards: Sequence[tuple[Question, Reward]], limit: float) -> None:
    failed = [(question, reward) for question, reward in rewards if reward.error]
    if len(failed) > limit * len(rewards):
        question, reward = failed[0]
        raise ReelError(
            f"{len(failed)} of {len(rewards)} rewards failed, first for {question.origin} ({reward.error}); "
            "mend the reward, or raise reward.max_error_rate"
        )
