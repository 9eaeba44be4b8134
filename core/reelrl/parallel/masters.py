"""AdamW on float32 masters of this rank's rows, whatever precision the model runs in."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from reelrl.distributed.group import Group
from reelrl.distributed.layout import row_span
from reelrl.parallel.backend import STATE, AdamW, ReadRows, Tensors

# Set on a weight whose `.grad` no engine watches, so that a layer may add to it directly.
ADDS_IN_PLACE = "adds_in_place"


class Sums:
    """Gradients that add up in float32: bfloat16 would round each micro-batch away."""

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self._sums: Tensors = {}
        for name, weight in weights.items():
            if weight.dtype != torch.float32:
                weight.register_post_accumulate_grad_hook(partial(self._accumulate, self._sums, name))

    @staticmethod  # a hook that held `self` would keep the weights alive in a cycle
    def _accumulate(sums: Tensors, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        sums[name] = sums[name].add_(weight.grad) if name in sums else weight.grad.float()
        weight.grad = None

    def __contains__(self, name: str) -> bool:
        return name in self._sums or self._weights[name].grad is not None

    def take(self, name: str) -> Tensor:
        """A weight that no row reached gets zeros, so that skipping a backward pass changes nothing in Adam."""
        weight = self._weights[name]
        gradient, weight.grad = self._sums.pop(name, weight.grad), None
        return torch.zeros_like(weight, dtype=torch.float32) if gradient is None else gradient


class Masters:
    """At RL's learning rates an update is smaller than bfloat16 can hold. A float32 weight is its own master.

    Offloading puts the masters and the moments in host memory. This class is the back end for a rank that holds
    whole weights; FSDP2 builds on it.
    """

    lockstep = False
    _reused: Mapping[str, Tensor] = {}

    def __init__(self, weights: Tensors, adam: AdamW, offload: bool) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self._sums = Sums(weights)
        self._reused = {name: w for name, w in weights.items() if w.is_cpu and w.dtype == torch.float32}
        for weight in self._reused.values():
            setattr(weight, ADDS_IN_PLACE, True)
        self._hold(weights, Group(), adam, offload)

    def _hold(self, weights: Tensors, shards: Group, adam: AdamW, offload: bool) -> None:
        self._shards, self._max_norm = shards, adam.max_norm
        self._weights = {name: weight.detach() for name, weight in weights.items()}
        self.spans = {name: row_span(shape[0], shards.index, shards.size) for name, shape in self.shapes.items()}
        self.masters = {
            name: weight.to("cpu" if offload else weight.device, torch.float32, copy=offload)
            for name, weight in self._weights.items()
        }
        self._adam = adam.build([master for master in self.masters.values() if master.numel()] or [torch.zeros(1)])

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def take_gradients(self) -> Tensors:
        """This rank's rows, in float32, summed over the passes of all the ranks that share its copy."""
        return {name: self._sums.take(name) for name in self.shapes}

    def step(self, lr: float, adjust: Callable[[Tensors], None]) -> float:
        adjust(gradients := self.take_gradients())
        norm = math.hypot(*self._shards.gather(float(torch.nn.utils.get_total_norm(gradients.values()))))
        if math.isfinite(norm):
            if norm > self._max_norm:
                torch._foreach_mul_(list(gradients.values()), self._max_norm / (norm + 1e-6))
            for name, master in self.masters.items():
                master.grad = gradients[name].to(master.device)
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            self._adam.zero_grad()
            self.publish()
        for name, weight in self._reused.items():  # on a CPU, fresh memory costs more than clearing
            weight.grad = gradients[name].zero_()
        return norm

    def publish(self) -> None:
        """Have the model run on what the masters now hold."""
        for name, weight in self._weights.items():
            if self.masters[name] is not weight:
                weight.copy_(self.masters[name])

    def state(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        for name, master in self.masters.items():
            yield name, master if kind == STATE[0] or not master.numel() else self._adam.state[master][kind]

    def restore(self, read: ReadRows, updates: int) -> None:
        for name, master in ((name, master) for name, master in self.masters.items() if master.numel()):
            master.copy_(read(STATE[0], name, self.spans[name]))
            if updates:
                moments = {
                    kind: torch.empty_like(master).copy_(read(kind, name, self.spans[name])) for kind in STATE[1:]
                }
                self._adam.state[master] = moments | {"step": torch.tensor(float(updates), device=master.device)}
        self.publish()
