"""Trade time for the memory of activations: recompute blocks, offload their inputs, and run the MLP in tiles."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from reelrl.config.schema import ModelSettings


def limit_activation_memory(model: Any, settings: ModelSettings) -> None:
    """Replace the forward passes of the model's blocks and MLPs, as the settings ask."""
    if settings.mlp_chunk:
        for name, module in model.get_decoder().named_modules():
            # This is the gated MLP of Llama, Qwen and Gemma, which treats each token alone.
            if name.endswith(".mlp") and isinstance(getattr(module, "down_proj", None), nn.Module):
                module.forward = partial(_tiled, module, module.forward, settings.mlp_chunk)
    if settings.activation_checkpointing or settings.offload_activations:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_checkpointed, module.forward, settings.offload_activations)


def _checkpointed(forward: Callable[..., Any], offload: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Recompute a block in the backward pass. transformers' own checkpointing works only in train mode."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with saved_tensors_hooks(_to_host, _from_host) if offload else nullcontext():  # these see only the block's inputs
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Copy to pinned memory without waiting. Both copies are on the stream that computes, and so stay in order."""
    return tensor.detach().to("cpu", non_blocking=True), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    return packed[0].to(packed[1], non_blocking=True)


def _tiled(mlp: nn.Module, forward: Callable[[Tensor], Tensor], chunk: int, hidden: Tensor) -> Tensor:
    """Run the MLP on `chunk` tokens at a time, and keep only its input for the backward pass (arXiv 2506.13996)."""
    if hidden.numel() <= chunk * hidden.shape[-1]:
        return forward(hidden)
    rows = hidden.reshape(-1, hidden.shape[-1])
    # The output is filled only now: a checkpointed block stops its recomputation once the input has been saved.
    output = _TiledGradient.apply(mlp, chunk, rows, *_trained(mlp).values())
    with torch.no_grad():
        for tile, result in zip(rows.split(chunk), output.detach().split(chunk), strict=True):
            result.copy_(forward(tile))
    return output.view_as(hidden)


def _trained(mlp: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in mlp.named_parameters() if weight.requires_grad}


class _TiledGradient(torch.autograd.Function):
    """This function allocates an MLP's output. Its backward pass runs the MLP again, a tile at a time.

    The weights' gradients add up in float32, and reach the weights once, as FSDP2 and ZeRO expect.
    """

    @staticmethod
    def forward(context: Any, mlp: nn.Module, chunk: int, rows: Tensor, *weights: Tensor) -> Tensor:
        context.mlp, context.chunk = mlp, chunk
        context.save_for_backward(rows)
        return torch.empty_like(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), mlp, chunk = context.saved_tensors, context.mlp, context.chunk
        weights = {name: weight.detach().requires_grad_() for name, weight in _trained(mlp).items()}  # without hooks
        of_rows, sums = torch.empty_like(rows), [torch.zeros_like(w, dtype=torch.float32) for w in weights.values()]
        for tile, of_output, of_tile in zip(*(t.split(chunk) for t in (rows.detach(), gradient, of_rows)), strict=True):
            with torch.enable_grad():
                output = torch.func.functional_call(mlp, weights, (tile.requires_grad_(),))
            found = torch.autograd.grad(output, [tile, *weights.values()], of_output)
            of_tile.copy_(found[0])
            for total, part in zip(sums, found[1:], strict=True):
                total.add_(part)
        return None, None, of_rows, *sums
