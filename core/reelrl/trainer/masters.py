"""Run AdamW on float32 master weights, whatever precision the model runs in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import row_span
from reelrl.models.cpu import ADDS_IN_PLACE
from reelrl.trainer.backend import STATE, GradientAccumulator, OptimizerConfig, ReadRows, Tensors


class MasterAdamW:
    """MasterAdamW is the optimizer of one rank's rows of the trained weights.

    At RL's learning rates an update is smaller than bfloat16 can hold, hence the masters. A float32 weight is its own
    master. Offloading puts the masters and the moments in host memory.
    """

    def __init__(
        self, weights: Tensors, shapes: dict[str, torch.Size], shards: RankGroup, adam: OptimizerConfig, offload: bool
    ) -> None:
        """Take this rank's rows of the model's weights, and the shapes of the whole ones."""
        self._shards, self._max_norm = shards, adam.max_norm
        self._weights = {name: weight.detach() for name, weight in weights.items()}
        self.spans = {name: row_span(shape[0], shards.index, shards.size) for name, shape in shapes.items()}
        self.masters = {
            name: weight.to("cpu" if offload else weight.device, torch.float32, copy=offload)
            for name, weight in self._weights.items()
        }
        self._adam = adam.build([master for master in self.masters.values() if master.numel()] or [torch.zeros(1)])

    def device_tensors(self) -> Iterable[Tensor]:
        return [*self.masters.values(), *(moment for state in self._adam.state.values() for moment in state.values())]

    def step(self, lr: float, gradients: Tensors) -> float:
        """Clip and apply the gradient, unless it is not finite, and return its norm before clipping."""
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


class AdamWBackend(ABC):
    """An AdamWBackend holds a MasterAdamW. Its subclasses differ in how the passes get weights and give gradients."""

    def __init__(self, shapes: dict[str, torch.Size], optimizer: MasterAdamW) -> None:
        self.shapes, self.optimizer = shapes, optimizer

    @abstractmethod
    def take_gradients(self) -> Tensors:
        """Return and clear this rank's rows of its replica's gradient, in float32."""

    def step(self, lr: float, reduce_gradients: Callable[[Tensors], None]) -> float:
        reduce_gradients(gradients := self.take_gradients())
        norm = self.optimizer.step(lr, gradients)
        self._reuse(gradients)
        return norm

    def _reuse(self, gradients: Tensors) -> None:  # noqa: B027
        """Take back the memory of gradients that have been applied."""

    def device_tensors(self) -> Iterable[Tensor]:
        return self.optimizer.device_tensors()

    def state(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        return self.optimizer.state(kind)

    def restore(self, read: ReadRows, updates: int) -> None:
        self.optimizer.restore(read, updates)


class WholeWeights(AdamWBackend):
    """WholeWeights is the back end of a rank that shards nothing."""

    def __init__(self, weights: Tensors, adam: OptimizerConfig, offload: bool) -> None:
        shapes = {name: weight.shape for name, weight in weights.items()}
        super().__init__(shapes, MasterAdamW(weights, shapes, RankGroup(), adam, offload))
        self._accumulator = GradientAccumulator(weights)
        self._reused = {name: w for name, w in weights.items() if w.is_cpu and w.dtype == torch.float32}
        for weight in self._reused.values():
            setattr(weight, ADDS_IN_PLACE, True)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def release_weights(self) -> None:
        """Do nothing, since nothing is gathered."""

    def full_tensor(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def take_gradients(self) -> Tensors:
        return {name: self._accumulator.take(name) for name in self.shapes}

    def _reuse(self, gradients: Tensors) -> None:
        for name, weight in self._reused.items():  # on a CPU, fresh memory costs more than clearing
            weight.grad = gradients[name].zero_()
