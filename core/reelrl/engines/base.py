"""What the loop asks of whatever samples for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from reelrl.types import Episode, Modality, Prompt

GAP = "logprob_gap/"  # with a modality, the metric of how far the sampler and the trainer are apart
_T = TypeVar("_T")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    stop_text: str | None = None  # ends a turn, and stays in it


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seeds: Sequence[int]  # one for each sample
    history: Episode | None = None  # what follows the prompt so far; it ends in an observation, and has one seed
    budget: int | None = None  # new tokens, where the context leaves fewer than `Sampling.max_new_tokens`
    modality: Modality = "text"  # of its question

    def __len__(self) -> int:
        return len(self.prompt) + (len(self.history.ids) if self.history else 0)


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Episode]]:
        """For each request, one turn for each seed: ids as sampled, and no placeholder among them.

        Log-probs are taken after the temperature, and before top-k, top-p and the minimum length cut anything,
        as the trainer takes them.
        """
        ...

    def keeping_prompts(self) -> AbstractContextManager[None]:
        """Within this, the weights stay as they are, and later requests may repeat a prompt."""
        ...

    def run(self, work: Callable[[], _T]) -> _T:
        """All ranks call this around a batch's sampling. `work` may be started again, so it must change nothing."""
        ...

    def report(self, measured: dict[str, float]) -> dict[str, float]:
        """A step's metrics, with the engine's own since the last report. All ranks call it."""
        ...
