"""Estimate by arithmetic the memory that a rank needs. This is instant, and rougher than a dry run."""

import math
from dataclasses import dataclass

from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.sizes import FLOAT32, ModelSizes
from reelrl.models.head import CHUNK_VOCABULARY, KEPT_TILES

LOGIT_TILES = KEPT_TILES + 3  # that exist together in the backward pass


@dataclass(frozen=True)
class MemoryEstimate:
    """A MemoryEstimate holds one rank's needs in bytes. `required` is counted, and the rest of `peak` is estimated."""

    required: float  # weights and optimizer state, with the embedded engine's copy of the weights if it has one
    peak: float  # with the gradients and activations of training, or the caches of sampling


def estimate_memory(run: PlannedRun, sizes: ModelSizes) -> MemoryEstimate:
    """Add what a rank always holds to the most that any one phase needs: loading, sampling, scoring or training."""
    settings = run.settings
    has_copy = settings.objective.uses_reference and not settings.model.lora.enabled
    reference = sizes.model_bytes * has_copy / sizes.shards
    offloaded_reference = reference * (settings.model.offload_reference and sizes.on_gpu)
    resident = sizes.models * _trainer_state(run, sizes) + reference - offloaded_reference
    training = _gradients_and_gathered_weights(run, sizes) + _activations(run, sizes.itemsize)
    engine_copy = caches = 0
    if settings.rollout.engine == "embedded":  # it samples from an unsharded trainer's own weights
        engine_copy, caches = sizes.model_bytes * (sizes.shards > 1), _kv_cache(run, sizes.itemsize)
        if (
            settings.rollout.lag
        ):  # its copy stays, apart from the frozen weights that it can share, and it runs meanwhile
            resident += engine_copy or sizes.trained * sizes.itemsize
            engine_copy, training, offloaded_reference = 0, training + caches, offloaded_reference + caches
    required = max(resident + engine_copy, sizes.model_bytes)
    return MemoryEstimate(required, max(required, resident + max(training, engine_copy + caches, offloaded_reference)))


def sharded_state(run: PlannedRun) -> float:
    """Return the bytes of weights, gradients and optimizer state that the back end gives a rank."""
    sizes = ModelSizes(run)
    return sizes.models * _trainer_state(run, sizes) + _gradients_and_gathered_weights(run, sizes)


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


def micro_batch_tokens(run: PlannedRun) -> int:
    """Return the most tokens in one forward and backward pass, as `batching.packing` fills them with full replies."""
    settings, prompt, reply = run.settings, run.prompt_tokens, run.reply_tokens
    budget, samples = settings.train.micro_batch_tokens * settings.parallel.sequence, settings.rollout.samples
    if not (settings.train.shared_prefix and run.bare_family.shares_prefix):  # each row repeats the prompt
        return max(prompt + reply, min(budget, samples * (prompt + reply)))
    one_tree = prompt + max(reply, min(max(budget, prompt), samples * reply))
    groups = math.ceil(settings.train.mini_batch / run.launch.size)
    return max(one_tree, min(budget, groups * one_tree))


def _activations(run: PlannedRun, itemsize: int) -> int:
    """Estimate the bytes that the language model and its head hold for the backward pass of one micro-batch."""
    settings, config, tokens = run.settings, run.bare_family.config.get_text_config(), micro_batch_tokens(run)
    hidden, layers = config.hidden_size, config.num_hidden_layers
    block = 10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    recomputes = settings.model.activation_checkpointing or settings.model.offload_activations
    per_token = layers * hidden + block if recomputes else layers * block
    logits = min(tokens * config.vocab_size, settings.train.logprob_chunk * CHUNK_VOCABULARY)
    return tokens * per_token * itemsize // settings.parallel.sequence + LOGIT_TILES * logits * FLOAT32


def _kv_cache(run: PlannedRun, itemsize: int) -> int:
    """Estimate the bytes of the embedded engine's keys and values: `rollout.batch_tokens`, or what it can use."""
    rollout, config = run.settings.rollout, run.bare_family.config.get_text_config()
    groups = math.ceil(run.settings.train.prompts_per_step / run.launch.size)
    usable = groups * (run.prompt_tokens + rollout.samples * run.reply_tokens)
    tokens = rollout.batch_tokens if rollout.max_turns > 1 else min(rollout.batch_tokens, usable)
    tokens = max(tokens, run.prompt_tokens + run.reply_tokens)
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return tokens * config.num_hidden_layers * 2 * kv_heads * head_size * itemsize
