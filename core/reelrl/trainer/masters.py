"""Run AdamW on float32 master weights, whatever precision the model runs in."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import row_span
from reelrl.models.cpu import ADDS_IN_PLACE
from reelrl.trainer.backend import STATE, GradientAccumulator, OptimizerConfig, ReadRows, Tensors


class MasterWeights:
    """MasterWeights is the back end of a rank that holds whole weights, and the base of the FSDP2 back end.

    At RL's learning rates an update is smaller than bfloat16 can hold, hence the masters. A float32 weight is its own
    master. Offloading puts the masters and the moments in host memory.
    """

    _reused: Mapping[str, Tensor] = {}

    def __init__(self, weights: Tensors, adam: OptimizerConfig, offload: bool) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self._accumulator = GradientAccumulator(weights)
        self._reused = {name: w for name, w in weights.items() if w.is_cpu and w.dtype == torch.float32}
        for weight in self._reused.values():
            setattr(weight, ADDS_IN_PLACE, True)
        self._hold(weights, RankGroup(), adam, offload)

    def _hold(self, weights: Tensors, shards: RankGroup, adam: OptimizerConfig, offload: bool) -> None:
        self._shards, self._max_norm = shards, adam.max_norm
        self._weights = {name: weight.detach() for name, weight in weights.items()}
        self.spans = {name: row_span(shape[0], shards.index, shards.size) for name, shape in self.shapes.items()}
        self.masters = {
            name: weight.to("cpu" if offload else weight.device, torch.float32, copy=offload)
            for name, weight in self._weights.items()
        }
        self._adam = adam.build([master for master in self.masters.values() if master.numel()] or [torch.zeros(1)])

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def release_weights(self) -> None:
        """Do nothing, since nothing is gathered."""

    def full_tensor(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def device_tensors(self) -> Iterable[Tensor]:
        return [*self.masters.values(), *(moment for state in self._adam.state.values() for moment in state.values())]

    def take_gradients(self) -> Tensors:
        """Return and clear this rank's rows of its replica's gradient, in float32."""
        return {name: self._accumulator.take(name) for name in self.shapes}

    def step(self, lr: float, reduce_gradients: Callable[[Tensors], None]) -> float:
        reduce_gradients(gradients := self.take_gradients())
        norm = math.hypot(*self._shards.all_gather_object(float(torch.nn.utils.get_total_norm(gradients.values()))))
        if math.isfinite(norm):
            if norm > self._max_norm:
                torch._foreach_mul_(list(gradients.values()), self._max_norm / (norm + 1e-6))
            for name, master in self.masters.items():
                master.grad = gradients[name].to(master.device)
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            self._adam.zero_grad()
            self.copy_to_model()
        for name, weight in self._reused.items():  # on a CPU, fresh memory costs more than clearing
            weight.grad = gradients[name].zero_()
        return norm

    def copy_to_model(self) -> None:
        """Copy the master weights into the model."""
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
        self.copy_to_model()
