"""Estimate the memory that a rank needs, and check it against what the rank has."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.checks.preflight.sizes import FLOAT32, ModelSizes, size_text
from reelrl.errors import ReelError

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
LOGIT_COPIES = 4  # of one chunk's logits, in the backward pass of the log-softmax


@dataclass(frozen=True)
class MemoryEstimate:
    """A MemoryEstimate holds one rank's needs in bytes. `required` is counted, and the rest of `peak` is estimated."""

    required: float  # weights and optimizer state, with the embedded engine's copy of the weights if it has one
    peak: float  # with the gradients and activations of training, or the caches of sampling


def memory(run: PlannedRun) -> str:
    """Fail if the weights and optimizer state can't fit, and warn if the estimated peak does not."""
    sizes = ModelSizes(run)
    needs, has = estimate_memory(run, sizes), available_memory(run, sizes.on_gpu)
    if sizes.model_bytes > has:
        raise ReelError(
            f"the model takes {size_text(sizes.model_bytes)}, and a rank has {size_text(has)}; each rank loads it "
            "whole before sharding, so use a smaller model or model.dtype, or give each rank more memory"
        )
    if needs.required > has:
        raise ReelError(
            f"a rank's weights and optimizer take {size_text(needs.required)}, and it has {size_text(has)}; "
            "shard over more ranks, or set model.lora.rank or model.offload_optimizer"
        )
    if needs.peak > has:
        raise PreflightWarning(
            f"a rank may need about {size_text(needs.peak)}, and has {size_text(has)}; "
            "set model.activation_checkpointing=true, lower train.micro_batch_tokens and rollout.batch_tokens, "
            "or measure it with `reelrl preflight --smoke`"
        )
    return (
        f"about {size_text(needs.peak)} of a rank's {size_text(has)}, "
        f"of which {size_text(needs.required)} are weights and optimizer"
    )


def estimate_memory(run: PlannedRun, sizes: ModelSizes) -> MemoryEstimate:
    """Add what a rank always holds to the most that any one phase needs: loading, sampling, scoring or training."""
    settings = run.settings
    reference = sizes.model_bytes * bool(settings.objective.kl_coef and not settings.model.lora.rank)
    offloaded_reference = reference * (settings.model.offload_reference and sizes.on_gpu)
    resident = sizes.models * _trainer_state(run, sizes) + reference - offloaded_reference
    training = _gradients_and_gathered_weights(run, sizes) + _activations(run, sizes.itemsize)
    engine_copy = caches = 0
    if settings.rollout.engine == "embedded":  # it samples from an unsharded trainer's own weights
        engine_copy, caches = sizes.model_bytes * (sizes.shards > 1), _kv_cache(run, sizes.itemsize)
    required = max(resident + engine_copy, sizes.model_bytes)
    return MemoryEstimate(required, max(required, resident + max(training, engine_copy + caches, offloaded_reference)))


def _trainer_state(run: PlannedRun, sizes: ModelSizes) -> float:
    """Return the bytes of one trainer's weights, float32 master weights, Adam's moments and error feedback."""
    backend, offload, shards = run.settings.parallel.backend, run.settings.model.offload_optimizer, sizes.shards
    weights: float
    if shards == 1:
        weights, has_masters = sizes.model_bytes, offload or sizes.itemsize != FLOAT32
    elif backend == "fsdp2":  # the shards of the trained weights are in float32, and serve as the masters
        weights = ((sizes.total - sizes.trained) * sizes.itemsize + sizes.trained * FLOAT32) / shards
        has_masters = offload
    else:  # DeepSpeed holds the blocks, and a second copy of the other weights that train
        managed = (sizes.total - sizes.outer + sizes.outer_trained) / (shards if backend == "zero3" else 1)
        weights, has_masters = (sizes.outer + managed) * sizes.itemsize, True
    optimizer = 0 if offload and sizes.on_gpu else sizes.trained * FLOAT32 * (2 + has_masters)
    gradients = sizes.trained * FLOAT32 * (backend == "zero3")  # this stage never frees its buffer for them
    return weights + (optimizer + gradients + sizes.error_feedback) / shards


def _gradients_and_gathered_weights(run: PlannedRun, sizes: ModelSizes) -> float:
    """Return the bytes that an optimizer step needs besides activations. PowerSGD's estimate is a second gradient."""
    backend = run.settings.parallel.backend
    own = (sizes.trained * FLOAT32 * (backend != "zero3") + sizes.error_feedback) / sizes.shards
    if sizes.shards == 1:
        return own
    whole = {
        "fsdp2": sizes.outer + 2 * sizes.block,  # gathered weights: one block runs while the next is fetched
        "zero1": sizes.trained,  # gradients, which this stage does not shard
        "zero2": 0,
        "zero3": sizes.block,
    }[backend]
    return own + whole * sizes.itemsize + sizes.outer_trained * FLOAT32  # outer gradients add up unsharded


def _reply_tokens(run: PlannedRun) -> int:
    return run.settings.rollout.max_new_tokens * run.settings.rollout.max_turns


def micro_batch_tokens(run: PlannedRun) -> int:
    """Return the most tokens in one forward and backward pass, as `batching.packing` fills them with full replies."""
    settings, prompt, reply = run.settings, run.longest_prompt, _reply_tokens(run)
    budget, samples = settings.train.micro_batch_tokens, settings.rollout.samples
    if not (settings.train.shared_prefix and run.family.shares_prefix):  # each row repeats the prompt
        return max(prompt + reply, min(budget, samples * (prompt + reply)))
    one_tree = prompt + max(reply, min(max(budget, prompt), samples * reply))
    groups = math.ceil(settings.train.mini_batch / run.launch.size)
    return max(one_tree, min(budget, groups * one_tree))


def _activations(run: PlannedRun, itemsize: int) -> int:
    """Estimate the bytes that the language model and its head hold for the backward pass of one micro-batch."""
    settings, config, tokens = run.settings, run.family.config.get_text_config(), micro_batch_tokens(run)
    hidden, layers = config.hidden_size, config.num_hidden_layers
    block = 10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    per_token = layers * hidden + block if settings.model.activation_checkpointing else layers * block
    logits = min(tokens, settings.train.logprob_chunk) * config.vocab_size
    return tokens * per_token * itemsize + LOGIT_COPIES * logits * FLOAT32


def _kv_cache(run: PlannedRun, itemsize: int) -> int:
    """Estimate the bytes of the embedded engine's keys and values: a decoding batch's, and the cached prefixes'."""
    rollout, config = run.settings.rollout, run.family.config.get_text_config()
    groups = math.ceil(run.settings.train.prompts_per_step / run.launch.size)
    tokens = min(rollout.batch_tokens, groups * rollout.samples * (run.longest_prompt + _reply_tokens(run)))
    if rollout.max_turns > 1:  # the prefix cache has one budget for prompts, and one for later turns
        tokens += min(rollout.batch_tokens, groups * run.longest_prompt) + tokens
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return tokens * config.num_hidden_layers * 2 * kv_heads * head_size * itemsize


def available_memory(run: PlannedRun, on_gpu: bool) -> float:
    """Return the bytes of a GPU, or this rank's equal share of the node's or the container's memory."""
    if on_gpu:
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # there is no limit, or it says `max`
        total = min(total, int(CGROUP_LIMIT.read_text()))
    return total / run.launch.local_size
