"""AdamW on float32 weights, whatever precision the model runs in, and its learning-rate schedule."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter

from reelrl.config.schema import TrainSettings
from reelrl.errors import Diverged, InputError, ReelError, brief
from reelrl.train.checkpoint import Checkpoint

WEIGHTS = "weights.safetensors"
MOMENTS = "optimizer.safetensors"
MAX_NONFINITE_STREAK = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For a step counted from 1. A decay reaches its floor one step after the last, so that each step learns."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    if settings.schedule == "constant":
        return settings.lr
    left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)


class Optimizer:
    """At RL's learning rates an update is smaller than bfloat16 can hold, so those weights get float32 masters.

    Offloading puts the masters in host memory. A float32 weight that is not offloaded is its own master.
    """

    def __init__(self, weights: dict[str, Parameter], settings: TrainSettings, offload: bool) -> None:
        self.updates = 0
        self.nonfinite_streak = 0
        self._weights, self._max_norm = weights, settings.max_grad_norm
        self._masters: dict[str, Tensor] = dict(weights)
        self._sums: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if offload or weight.dtype != torch.float32:
                self._masters[name] = weight.detach().to("cpu" if offload else weight.device, torch.float32, copy=True)
                weight.register_post_accumulate_grad_hook(partial(self._accumulate, name))
        self._adam = torch.optim.AdamW(
            self._masters.values(), settings.lr, settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    def _accumulate(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        self._sums[name] = self._sums[name].add_(weight.grad) if name in self._sums else weight.grad.float()
        weight.grad = None

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm before clipping."""
        gradients = self._take_gradients()
        norm = float(torch.nn.utils.get_total_norm(gradients))
        self.nonfinite_streak = 0 if math.isfinite(norm) else self.nonfinite_streak + 1
        if self.nonfinite_streak >= MAX_NONFINITE_STREAK:
            raise Diverged(
                f"{self.nonfinite_streak} gradients in a row were not finite; lower train.lr and start again"
            )
        if self.nonfinite_streak:
            return norm
        if norm > self._max_norm:
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
        for master, gradient in zip(self._masters.values(), gradients, strict=True):
            master.grad = gradient.to(master.device)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()
        self.updates += 1
        self._publish()
        return norm

    def _take_gradients(self) -> list[Tensor]:
        """A weight that no row reached gets zeros, so that skipping a backward pass changes nothing in Adam."""
        gradients = []
        for name, weight in self._weights.items():
            gradient, weight.grad = self._sums.pop(name, weight.grad), None
            gradients.append(torch.zeros_like(weight, dtype=torch.float32) if gradient is None else gradient)
        return gradients

    def _publish(self) -> None:
        for name, weight in self._weights.items():
            if self._masters[name] is not weight:
                weight.detach().copy_(self._masters[name])

    def save(self, folder: Path) -> None:
        states = {name: self._adam.state[master] for name, master in self._masters.items()} if self.updates else {}
        moments = {f"{name}/{moment}": state[moment] for name, state in states.items() for moment in _MOMENTS}
        try:
            save_file({name: master.detach().contiguous() for name, master in self._masters.items()}, folder / WEIGHTS)
            save_file({name: moment.contiguous() for name, moment in moments.items()}, folder / MOMENTS)
        except SafetensorError as error:
            raise ReelError(f"can't write a checkpoint in {folder.parent} ({brief(error)}); free some space") from error

    def load(self, checkpoint: Checkpoint) -> None:
        load_trained(checkpoint, self._masters)
        self._publish()
        self.updates, self.nonfinite_streak = checkpoint.progress.updates, checkpoint.progress.nonfinite_streak
        with safe_open(checkpoint.verified(MOMENTS), "pt") as file:
            for name, master in self._masters.items() if self.updates else ():
                state = {key: torch.empty_like(master).copy_(file.get_tensor(f"{name}/{key}")) for key in _MOMENTS}
                self._adam.state[master] = state | {"step": torch.tensor(float(self.updates), device=master.device)}


@torch.no_grad()
def load_trained(checkpoint: Checkpoint, weights: dict[str, Tensor] | dict[str, Parameter]) -> None:
    with safe_open(checkpoint.verified(WEIGHTS), "pt") as file:
        saved = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        if differing := saved.items() ^ {name: tuple(weight.shape) for name, weight in weights.items()}.items():
            raise InputError(
                f"{checkpoint.path} trained other weights than these settings do, such as {min(differing)[0]}; "
                "keep its model.trainable, model.freeze_vision and model.lora"
            )
        for name, weight in weights.items():
            weight.copy_(file.get_tensor(name))
