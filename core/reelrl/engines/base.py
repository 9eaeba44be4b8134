"""Define the Engine protocol, through which rollouts generate tokens and the trainer sends its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from reelrl.errors import ReelError
from reelrl.types import Completion, Span

if TYPE_CHECKING:
    from torch import Tensor


class EngineLost(ReelError):
    """A server is down, or has lost the trainer's weights. Sampling can start again once it is back."""


@dataclass(frozen=True)
class SamplingParams:
    """SamplingParams say how to sample one reply."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_text: str | None = None  # ends a turn, and stays in it


@dataclass(frozen=True)
class WeightUpdate:
    """A WeightUpdate streams the trainer's current weights, whole.

    A sharded trainer gathers each tensor as it is read, so all ranks have to read a stream together, to its end.
    """

    version: int  # the number of optimizer steps that the weights have had
    # All weights under the trainer's names, with LoRA adapters as they are.
    parameters: Callable[[], Iterator[tuple[str, "Tensor"]]]
    # Buckets under a checkpoint's names, with adapters merged. With False, only what training changes.
    merged_buckets: Callable[[bool], Iterator[dict[str, "Tensor"]]]


class Engine(Protocol):
    """An Engine generates tokens from the weights that `load_weights` last gave it.

    For each batch of rollouts, all ranks call `load_weights`, then their episodes call `generate` concurrently, and
    then all ranks call `sleep`. With `rollout.lag`, the trainer's weights change once `load_weights` has returned, and
    several batches may follow one call of it.
    """

    def load_weights(self, update: WeightUpdate) -> None:
        """Wake up, and sample from these weights from now on."""

    async def generate(self, context: Span, params: SamplingParams, seed: int) -> Completion:
        """Sample one reply, as a span whose parent is `context`.

        Log-probs are taken as the trainer takes them: after the temperature, and before top-k, top-p and the minimum
        length cut anything.
        """

    def count_episodes(self, change: int) -> None:
        """Track how many episodes may call `generate` next, for an engine that waits to batch them all."""

    def sleep(self) -> None:
        """Free the device memory that the trainer needs."""
