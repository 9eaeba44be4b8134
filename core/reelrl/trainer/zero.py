"""Shard over all ranks with DeepSpeed's ZeRO, stages 1 to 3. It reduces, clips and applies the gradient itself."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import row_span
from reelrl.models.policy import Policy
from reelrl.trainer.backend import STATE, OptimizerConfig, ReadRows, Tensors
from reelrl.trainer.zero_module import ZeroModule

BUCKET_ELEMENTS = 50_000_000


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("DEEPSPEED_LOG_LEVEL", "error")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # of calls that it makes
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # it logs to standard output
    # On a CPU it would spend minutes compiling an all-reduce that only its inference engine uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _configuration(stage: int, dtype: torch.dtype, max_norm: float, elements: int) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, elements + 1024)
    zero = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": False}
    # The order of the passes changes from step to step, so nothing may be fetched ahead or kept by a recorded trace.
    zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": max_norm,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"} if stage > 1 else {},  # in stage 1 that picks another optimizer
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }


class Zero:
    """Zero is the back end for `parallel.backend=zero1`, `zero2` and `zero3`."""

    def __init__(self, policy: Policy, group: RankGroup, adam: OptimizerConfig, stage: int) -> None:
        self._deepspeed, self._group, self._stage = _import_deepspeed(policy.device), group, stage
        self._dtype, self._module = policy.dtype, ZeroModule(dict(policy.trainable_weights()), policy.blocks)
        self._trained = self._module.trained
        self.shapes = {name: weight.shape for name, weight in self._trained.items()}
        if stage == 3:  # a block may use a child's weight without calling the child
            self._deepspeed.utils.set_z3_leaf_modules(self._module, list({type(block) for block in policy.blocks}))
        self._adam = adam.build(list(self._trained.values()))
        configuration = _configuration(stage, policy.dtype, adam.max_norm, sum(s.numel() for s in self.shapes.values()))
        self._engine = self._deepspeed.initialize(model=self._module, optimizer=self._adam, config=configuration)[0]
        for weight in self._trained.values():  # DeepSpeed takes the ranks' mean, and the losses carry their own weights
            weight.register_hook(lambda gradient: gradient * group.size)

    def backward(self, loss: Tensor, is_last: bool = False) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def release_weights(self) -> None:
        """Do nothing, since stage 3 frees each block after its forward pass."""

    def full_tensor(self, weight: Tensor) -> Tensor:
        is_sharded = hasattr(weight, "ds_id")
        with self._deepspeed.zero.GatheredParameters([weight], enabled=is_sharded):
            return weight.detach().to(self._dtype, copy=is_sharded)

    def device_tensors(self) -> Iterable[Tensor]:
        weights = [getattr(weight, "ds_tensor", weight) for weight in self._module.parameters()]
        moments = [moment for state in self._adam.state.values() for moment in state.values()]
        return [*weights, *self._adam.state, *moments]  # the state's keys are the float32 master weights

    def step(self, lr: float, reduce_gradients: Callable[[Tensors], None]) -> float:
        for proxy in self._module.proxies:
            self.backward(proxy())
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()
        self._module.copy_to_model()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    def state(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        utils = self._deepspeed.utils
        for name, weight in self._trained.items():
            is_weight = kind == STATE[0]
            whole = (
                utils.safe_get_full_fp32_param(weight)
                if is_weight
                else utils.safe_get_full_optimizer_state(weight, kind)
            )
            span = row_span(len(whole), self._group.index, self._group.size)
            yield name, whole[span.start : span.stop].to("cpu", copy=True)

    def restore(self, read: ReadRows, updates: int) -> None:
        self._idle_step()  # Adam has no state to overwrite before its first
        for name, weight in self._trained.items():
            for kind in STATE if updates else STATE[:1]:
                whole = read(kind, name, range(self.shapes[name][0])).to(self._engine.device)
                self._set(weight, kind, whole)
                if kind == STATE[0]:
                    with self._deepspeed.zero.GatheredParameters([weight], 0, enabled=self._stage == 3):
                        weight.data.copy_(whole)
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        self._module.copy_to_model()

    def _set(self, weight: Any, kind: str, whole: Tensor) -> None:
        utils = self._deepspeed.utils
        master, moment, value = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state, whole
        if self._stage == 3:  # whose own cut of a whole tensor fails where the ranks don't divide it
            master, moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            value = pad(whole.flatten(), (0, -whole.numel() % self._group.size)).view(self._group.size, -1)
            value = value[self._group.index]
        if kind == STATE[0]:
            master(weight, value)
        else:
            moment(weight, value, kind)

    @torch.enable_grad()
    def _idle_step(self) -> None:
        self.step(0.0, lambda gradients: None)
