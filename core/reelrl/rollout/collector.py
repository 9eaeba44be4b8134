"""Decode, encode, sample and score: the way from Questions to Groups."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from reelrl.config import Settings
from reelrl.errors import InputError, ReelError
from reelrl.media import load_media
from reelrl.parallel.ranks import Ranks
from reelrl.policy.families import Family
from reelrl.rewards import Scorer
from reelrl.rollout.engine import Engine, Request, Sampling
from reelrl.rollout.sharing import make_groups
from reelrl.types import Group, Prompt, Question, Reward, derive_seed

DECODE_THREADS = 8


def encode_prompts(family: Family, questions: Sequence[Question], settings: Settings, room: int) -> list[Prompt]:
    """Each question's prompt, with `room` for a reply."""
    prompts = []
    with ThreadPoolExecutor(DECODE_THREADS) as pool:
        for question, media in zip(questions, pool.map(lambda q: load_media(q, settings.data), questions), strict=True):
            prompts.append(family.encode(question, media))
            check_room(family, question, prompts[-1], room, settings)
    return prompts


def check_room(family: Family, question: Question, prompt: Prompt, room: int, settings: Settings) -> None:
    """A prompt is refused and never cut: a cut could split a medium."""
    context = settings.rollout.context or family.context
    if context and len(prompt) + room > context:
        smaller = {"image": "data.image.max_pixels or ", "video": "data.video.max_frames or ", "text": ""}
        raise InputError(
            f"{question.origin}: its {len(prompt)} prompt tokens and {room} of the reply exceed the context of "
            f"{context}; lower {smaller[question.modality]}rollout.max_new_tokens, or raise rollout.context"
        )


class Collector:
    def __init__(self, family: Family, engine: Engine, scorer: Scorer, ranks: Ranks, settings: Settings) -> None:
        self._family, self._engine, self._scorer, self._ranks, self._settings = family, engine, scorer, ranks, settings

    def collect(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> list[Group]:
        """Every rank gives the same questions, samples for some, and gets all the groups."""

        def make(own: list[Question]) -> list[list[Group]]:
            return [[group] for group in self._sample(own, sampling, samples, step)]

        return make_groups(self._ranks, questions, self._settings.data, samples * sampling.max_new_tokens / 2, make)

    def _sample(self, questions: Sequence[Question], sampling: Sampling, samples: int, step: int | str) -> list[Group]:
        prompts = encode_prompts(self._family, questions, self._settings, sampling.max_new_tokens)
        seed = self._settings.train.seed
        requests = [
            Request(prompt, [derive_seed(seed, step, question.id, sample) for sample in range(samples)])
            for question, prompt in zip(questions, prompts, strict=True)
        ]
        groups = list(map(Group, questions, prompts, self._engine.generate(requests, sampling)))
        pairs = [(group.question, episode) for group in groups for episode in group.episodes]
        for _, episode in pairs:
            episode.text = self._family.tokenizer.decode(episode.ids, skip_special_tokens=True)
        rewards = self._scorer.score([(question, episode.text) for question, episode in pairs])
        for (_, episode), reward in zip(pairs, rewards, strict=True):
            episode.reward = reward
        return groups


def check_error_rate(rewards: Sequence[tuple[Question, Reward]], limit: float) -> None:
    failed = [(question, reward) for question, reward in rewards if reward.error]
    if len(failed) > limit * len(rewards):
        question, reward = failed[0]
        raise ReelError(
            f"{len(failed)} of {len(rewards)} rewards failed, first for {question.origin} ({reward.error}); "
            "mend the reward, or raise reward.max_error_rate"
        )
