"""Decode, encode, sample and score: the way from Questions to Groups."""

from collections.abc import Sequence

from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.parallel.ranks import Ranks
from reelrl.rewards import Scorer
from reelrl.rollout.engine import Engine, Sampling
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.rollout.sharing import make_groups
from reelrl.rollout.turns import play
from reelrl.types import Batch, Group, Question, Reward, Skip, derive_seed


class Collector:
    def __init__(self, prompter: Prompter, engine: Engine, scorer: Scorer, ranks: Ranks, settings: Settings) -> None:
        self._prompter, self._engine, self._scorer = prompter, engine, scorer
        self._ranks, self._settings = ranks, settings

    def collect(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> Batch:
        """Every rank gives the same questions, samples for some, and gets all the groups."""

        def make(own: list[Question]) -> list[list[Group] | Skip]:
            opened = self._prompter.open(own, sampling.max_new_tokens)
            groups = iter(self._sample([o for o in opened if isinstance(o, Opening)], sampling, samples, step))
            return [opening if isinstance(opening, Skip) else [next(groups)] for opening in opened]

        reply_tokens = samples * sampling.max_new_tokens / 2
        return self._engine.run(lambda: make_groups(self._ranks, questions, self._settings.data, reply_tokens, make))

    def _sample(self, openings: Sequence[Opening], sampling: Sampling, samples: int, step: int | str) -> list[Group]:
        seed = self._settings.train.seed
        seeds = [[derive_seed(seed, step, o.question.id, sample) for sample in range(samples)] for o in openings]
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
            episode.reward = reward if episode.ids else Reward(error="the engine gave no tokens")


def check_error_rate(rewards: Sequence[tuple[Question, Reward]], limit: float) -> None:
    failed = [(question, reward) for question, reward in rewards if reward.error]
    if len(failed) > limit * len(rewards):
        question, reward = failed[0]
        raise ReelError(
            f"{len(failed)} of {len(rewards)} rewards failed, first for {question.origin} ({reward.error}); "
            "mend the reward, or raise reward.max_error_rate"
        )
