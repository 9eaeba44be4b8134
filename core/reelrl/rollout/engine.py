"""What the loop asks of whatever samples for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from reelrl.types import Episode, Prompt


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seeds: Sequence[int]  # one for each sample


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Episode]]:
        """For each request, one episode for each seed: ids as sampled, and no placeholder among them.

        Log-probs are taken after the temperature, and before top-k, top-p and the minimum length cut anything,
        as the trainer takes them.
        """
        ...
