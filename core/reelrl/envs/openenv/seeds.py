"""Choose the seeds of an environment's episodes. Until the reset, a question holds only the reset's keywords."""

from typing import Any

from reelrl.config.schema import EnvSettings
from reelrl.types import Question, derive_seed

SOURCE = "env"  # the data source of such questions
SEED_LIMIT = 2**31  # every library accepts the seeds below this


def _question(seed: int, keywords: dict[str, Any]) -> Question:
    reset = {"seed": seed} | keywords
    return Question(f"seed-{seed}", SOURCE, (), (), None, reset, f"the environment's seed {seed}")


def held_out(settings: EnvSettings) -> list[Question]:
    """Return the validation questions, which have the first `env.val_episodes` seeds."""
    return [_question(seed, settings.reset | settings.val_reset) for seed in range(settings.val_episodes)]


class SeedOrder:
    """A SeedOrder is an endless, resumable stream of training questions, none of which has a validation seed."""

    def __init__(self, settings: EnvSettings, seed: int) -> None:
        self._settings, self._seed, self._drawn = settings, seed, 0

    @property
    def position(self) -> dict[str, int]:
        """Return the state that a checkpoint saves."""
        return {SOURCE: self._drawn}

    def seek(self, position: dict[str, int]) -> None:
        """Continue from a saved position."""
        self._drawn = position.get(SOURCE, 0)

    def take(self, count: int) -> list[Question]:
        """Return the next questions, and advance."""
        first, numbers = self._settings.val_episodes, range(self._drawn, self._drawn + count)
        self._drawn += count
        seeds = (first + derive_seed(self._seed, SOURCE, number) % (SEED_LIMIT - first) for number in numbers)
        return [_question(seed, self._settings.reset) for seed in seeds]

    def peek(self, count: int) -> list[Question]:
        """Return nothing, since these questions have no media to prefetch."""
        return []
