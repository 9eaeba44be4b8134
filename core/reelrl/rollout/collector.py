"""Decode, encode, sample and score: the way from Questions to Groups."""

from collections.abc import Sequence

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import Engine, Sampling
from reelrl.envs.openenv.client import Environment
from reelrl.envs.openenv.seeds import SOURCE
from reelrl.errors import ReelError
from reelrl.rewards import Scorer
from reelrl.rollout.player import Player
from reelrl.rollout.prompts import Opening, Prompter
from reelrl.rollout.sharing import holders_of, make_groups
from reelrl.rollout.turns import play
from reelrl.types import Batch, Group, Question, Reward, Skip, derive_seed


class Collector:
    def __init__(
        self,
        prompter: Prompter,
        engine: Engine,
        scorer: Scorer,
        ranks: Ranks,
        settings: Settings,
        environment: Environment | None = None,
    ) -> None:
        self._prompter, self._engine, self._scorer = prompter, engine, scorer
        self._ranks, self._settings = ranks, settings
        self._player = environment and Player(environment, engine, prompter, ranks.size)

    def collect(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> Batch:
        """Every rank gives the same questions, samples for some, and gets all the groups."""

        def make(own: list[Question]) -> list[list[Group] | Skip]:
            seed = self._settings.train.seed
            seeds = [[derive_seed(seed, step, question.id, sample) for sample in range(samples)] for question in own]
            made = (self._player.play if self._player else self._sample)(own, seeds, sampling)
            return [found if isinstance(found, Skip) else [found] for found in made]

        reply_tokens = _reply_tokens(sampling, samples)
        return self._engine.run(lambda: make_groups(self._ranks, questions, self._settings.data, reply_tokens, make))

    def expect(self, questions: Sequence[Question], sampling: Sampling, samples: int) -> None:
        """Start on the media of this rank's part of a later `collect`."""
        holders = holders_of(questions, self._settings.data, _reply_tokens(sampling, samples), self._ranks.size)
        self._prompter.loader.expect(
            [q for q, holder in zip(questions, holders, strict=True) if holder == self._ranks.rank]
        )

    def _sample(self, questions: list[Question], seeds: list[list[int]], sampling: Sampling) -> list[Group | Skip]:
        opened = self._prompter.open(questions, sampling.max_new_tokens)
        usable = [(opening, own) for opening, own in zip(opened, seeds, strict=True) if isinstance(opening, Opening)]
        groups = play(self._engine, self._prompter, [o for o, _ in usable], [own for _, own in usable], sampling)
        self._score(groups)
        return [opening if isinstance(opening, Skip) else groups.pop(0) for opening in opened]

    def _score(self, groups: list[Group]) -> None:
        def text(ids: list[int]) -> str:
            return self._prompter.family.tokenizer.decode(ids, skip_special_tokens=True)

        pairs = [(group.question, episode) for group in groups for episode in group.episodes]
        replies = [(question, text(e.last_turn) if e.observations else e.text, e.text) for question, e in pairs]
        for (_, episode), reward in zip(pairs, self._scorer.score(replies), strict=True):
            episode.earn(reward)


def _reply_tokens(sampling: Sampling, samples: int) -> float:
    return samples * sampling.max_new_tokens / 2


def check_error_rate(rewards: Sequence[tuple[Question, Reward]], limit: float) -> None:
    failed = [(question, reward) for question, reward in rewards if reward.error]
    if len(failed) > limit * len(rewards):
        question, reward = failed[0]
        raise ReelError(
            f"{len(failed)} of {len(rewards)} rewards failed, first for {question.origin} ({reward.error}); "
            f"mend the {'environment' if question.source == SOURCE else 'reward'}, or raise reward.max_error_rate"
        )
