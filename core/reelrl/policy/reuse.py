"""Prompts whose forward pass in sampling is kept, with its graph, for the update on the same weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from reelrl.types import Prompt

_T = TypeVar("_T")


class KeptPasses(Generic[_T]):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._room = model, 0
        self._kept: dict[int, tuple[Prompt, _T]] = {}  # by the prompt's identity

    @contextmanager
    def keeping(self, budget: int) -> Iterator[None]:
        """Inside, passes are kept until one does not fit these bytes."""
        self._room = budget
        try:
            yield
        finally:
            self._room = 0

    def run(self, prompt: Prompt, forward: Callable[[Prompt], _T]) -> _T:
        if id(prompt) in self._kept:
            return self._kept[id(prompt)][1]
        if self._room <= 0:
            return forward(prompt)
        held: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            found = forward(prompt)
        weights = {weight.untyped_storage().data_ptr() for weight in self._model.parameters()}
        self._room -= sum(size for address, size in held.items() if address not in weights)
        if self._room >= 0:
            self._kept[id(prompt)] = prompt, found
        return found

    def take(self, prompt: Prompt) -> _T | None:
        return self._kept.pop(id(prompt), (prompt, None))[1]

    def clear(self) -> None:
        self._kept.clear()
