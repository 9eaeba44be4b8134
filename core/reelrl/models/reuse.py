"""Prompts whose forward pass in sampling is kept, with its graph, for the update on the same weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from reelrl.models.cache import Prefix
from reelrl.types import Prompt


def token_bytes(config: Any, width: int, checkpointing: bool) -> int:
    """About what the language model keeps of a token for the backward pass, in numbers of `width` bytes."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    block = 10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    return width * (layers * hidden + block if checkpointing else layers * block)


class KeptPasses:
    def __init__(self, model: torch.nn.Module, token_bytes: int) -> None:
        self._model, self._token_bytes, self._room = model, token_bytes, 0
        self._kept: dict[int, tuple[Prompt, Prefix]] = {}  # by the prompt's identity

    @contextmanager
    def keeping(self, budget: int) -> Iterator[None]:
        """Inside, passes are kept until one does not fit these bytes."""
        self._room = budget
        try:
            yield
        finally:
            self._room = 0

    def run(self, prompt: Prompt, forward: Callable[[Prompt], Prefix]) -> Prefix:
        if id(prompt) in self._kept:
            return self._kept[id(prompt)][1]
        if (estimate := len(prompt) * self._token_bytes) >= self._room:
            return forward(prompt)
        held: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            found = forward(prompt)
        weights = {weight.untyped_storage().data_ptr() for weight in self._model.parameters()}
        # The estimate leaves out a tower that trains, and the count leaves out the keys and values of frozen blocks.
        self._room -= max(estimate, sum(size for address, size in held.items() if address not in weights))
        if self._room < 0:
            return found.with_each(Tensor.detach)
        self._kept[id(prompt)] = prompt, found
        return found

    def take(self, prompt: Prompt) -> Prefix | None:
        return self._kept.pop(id(prompt), (prompt, None))[1]

    def clear(self) -> None:
        self._kept.clear()
