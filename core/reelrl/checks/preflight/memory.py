"""Check that a run fits its GPUs and its host, by a dry run of its step where that matters, and else by an estimate."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from reelrl.checks.preflight.memory_estimate import MemoryEstimate, estimate_memory
from reelrl.checks.preflight.memory_needs import DryRunner, Limits, MemoryNeeds
from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.checks.preflight.remedies import Changes, find_remedies
from reelrl.checks.preflight.sizes import ModelSizes, size_text
from reelrl.errors import ReelError
from reelrl.workers import CallFailed

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
PLAINLY_FITS = 1 / 3  # a run whose estimate is below this share of a GPU starts without waiting for a dry run
GPU_ADVICE = "shard over more GPUs, shorten the window, or train adapters with model.lora.rank=16"
HOST_ADVICE = "use more nodes, or lower train.prompts_per_step, data.prefetch_mb or model.feature_cache_mb"


def memory(run: PlannedRun) -> str:
    """Say what a rank needs. If that does not fit, name the smallest change of settings with which it would."""
    sizes, settings = ModelSizes(run), run.settings
    if run.context and run.prompt_tokens >= run.context:
        raise ReelError(
            f"a prompt of {run.prompt_tokens:,} tokens leaves no room for a reply in the context of {run.context:,}; "
            "lower --prompt-tokens, or raise rollout.context"
        )
    estimate, has = estimate_memory(run, sizes), available_memory(run, run.on_gpu)
    if sizes.model_bytes > has:
        raise ReelError(
            f"the model takes {size_text(sizes.model_bytes)}, and a rank has {size_text(has)}; each rank loads it "
            "whole before sharding, so use a smaller model or model.dtype, or give each rank more memory"
        )
    is_wanted = run.target.host_memory or (run.on_gpu and not (run.inputs and estimate.peak < PLAINLY_FITS * has))
    if not (is_wanted and settings.train.shared_prefix and run.bare_family.shares_prefix):
        return _judge_estimate(estimate, has)
    runner, limits = DryRunner(run), Limits(has if run.on_gpu else None, host_memory(run))
    try:
        return _judge_dry_run(run, runner, limits)
    except CallFailed as error:
        _judge_required(estimate, has)
        raise PreflightWarning(
            f"the dry run failed ({error}); by a rough estimate a rank needs {size_text(estimate.peak)}, "
            f"and has {size_text(has)}; measure it with `reelrl preflight --smoke`"
        ) from error


def _judge_dry_run(run: PlannedRun, runner: DryRunner, limits: Limits) -> str:
    needs = runner.needs(run.settings)
    run.details["memory"], found, notes = needs.as_json(), _describe(run, needs, limits), _notes(run, needs, limits)
    if limits.load(needs) <= 1:
        return _lines(found, *notes)
    remedies = [
        f"It would fit with {_as_arguments(changes)} ({_short(fitting, limits)})."
        for changes, fitting in find_remedies(run, runner, limits, needs)
    ]
    advice = HOST_ADVICE if needs.host > limits.host else GPU_ADVICE
    remedies = remedies or [f"No setting that only trades time for memory makes it fit; {advice}."]
    if limits.load(needs, reserve=0) > 1:
        raise ReelError(_lines(f"it does not fit: {found}", *remedies, *notes))
    found = f"it leaves little room for CUDA, NCCL and fragmentation: {found}"
    raise PreflightWarning(_lines(found, *remedies, *notes))


def _lines(*lines: str) -> str:
    return "\n".join(lines)


def _as_arguments(changes: Changes) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


def _describe(run: PlannedRun, needs: MemoryNeeds, limits: Limits) -> str:
    window = f"{needs.plan.prompt_tokens:,} + {needs.plan.reply_tokens:,} tokens"
    of_host = "on each host" if math.isinf(limits.host) else f"of the host's {size_text(limits.host)}"
    gpu = f"{size_text(needs.gpu)} of a GPU's {size_text(limits.gpu)}, and " if limits.gpu else "for a run on CPUs "
    return f"a dry run with {window} computes {gpu}{size_text(needs.host)} {of_host}."


def _notes(run: PlannedRun, needs: MemoryNeeds, limits: Limits) -> Iterator[str]:
    """Yield what the figures consist of, and what they leave out."""
    rollout, report = run.settings.rollout, needs.report
    if limits.gpu:
        yield f"A GPU's peaks: {_listed(report.peaks)}."
    yield f"Each rank's host memory: {_listed(needs.host_parts)}."
    if not run.prompt_tokens:
        yield "No prompt could be tried, so this leaves the prompts out; give --prompt-tokens."
    if run.reply_tokens < rollout.max_sampled_tokens:
        yield f"The context of {run.context:,} tokens limits the replies to {run.reply_tokens:,}."
    if rollout.engine != "embedded":
        yield f"The {rollout.engine} servers' own memory is left out."
    if report.syncs:
        yield f"The passes wait for the GPU: {', '.join(f'{place} ({n} times)' for place, n in report.syncs.items())}."
    yield f"Stand-ins ran for {', '.join(report.stand_ins)}."


def _listed(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items())


def _short(needs: MemoryNeeds, limits: Limits) -> str:
    return (f"{size_text(needs.gpu)} on a GPU, " if limits.gpu else "") + f"{size_text(needs.host)} on the host"


def _judge_required(needs: MemoryEstimate, has: float) -> None:
    """Fail if the weights and optimizer state can't fit."""
    if needs.required > has:
        raise ReelError(
            f"a rank's weights and optimizer take {size_text(needs.required)}, and it has {size_text(has)}; "
            "shard over more ranks, or set model.lora.rank or model.offload_optimizer"
        )


def _judge_estimate(needs: MemoryEstimate, has: float) -> str:
    """Warn if the estimated peak does not fit."""
    _judge_required(needs, has)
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


def available_memory(run: PlannedRun, on_gpu: bool) -> float:
    """Return the bytes of a GPU, or this rank's equal share of its node's memory."""
    if on_gpu:
        return run.target.gpu_memory or torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return host_memory(run) / run.launch.local_size


def host_memory(run: PlannedRun) -> float:
    """Return the bytes of a node. Where other GPUs are described and their host is not, this machine's don't count."""
    if run.target.host_memory or run.target.gpu_memory:
        return run.target.host_memory or math.inf
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # there is no limit, or it says `max`
        total = min(total, int(CGROUP_LIMIT.read_text()))
    return total
