"""An environment's questions: each is only the keywords of a reset, until the server says more."""

from typing import Any

from reelrl.config.schema import EnvSettings
from reelrl.types import Question, derive_seed

SOURCE = "env"
SEEDS = 2**31  # as many as any library takes


def question(seed: int, keywords: dict[str, Any]) -> Question:
    reset = {"seed": seed} | keywords
    return Question(f"seed-{seed}", SOURCE, (), (), None, reset, f"the environment's seed {seed}")


def held_out(settings: EnvSettings) -> list[Question]:
    return [question(seed, settings.reset | settings.val_reset) for seed in range(settings.val_episodes)]


class SeedOrder:
    def __init__(self, settings: EnvSettings, seed: int) -> None:
        self._settings, self._seed, self._drawn = settings, seed, 0

    @property
    def position(self) -> dict[str, int]:
        return {SOURCE: self._drawn}

    def seek(self, position: dict[str, int]) -> None:
        self._drawn = position.get(SOURCE, 0)

    def take(self, count: int) -> list[Question]:
        first, numbers = self._settings.val_episodes, range(self._drawn, self._drawn + count)
        self._drawn += count
        seeds = (first + derive_seed(self._seed, SOURCE, number) % (SEEDS - first) for number in numbers)
        return [question(seed, self._settings.reset) for seed in seeds]

    def peek(self, count: int) -> list[Question]:
        return []
