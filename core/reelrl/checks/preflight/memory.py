"""Check that a run fits its GPUs and its host, by a dry run of its step where that matters, and else by an estimate."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from reelrl.checks.preflight.memory_estimate import MemoryEstimate, estimate_memory
from reelrl.checks.preflight.memory_needs import DryRunner, Limits, MemoryNeeds
from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.checks.preflight.remedies import find_remedies
from reelrl.checks.preflight.sizes import ModelSizes, size_text
from reelrl.errors import ReelError, count
from reelrl.workers import CallFailed

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
PLAINLY_FITS = 1 / 3  # a run whose estimate is below this share of a GPU starts without waiting for a dry run
NO_REMEDY = "No setting that was tried fits; use more GPUs, shorter windows or model.lora.rank"


def memory(run: PlannedRun) -> str:
    """Say what a rank needs. If that does not fit, name the smallest change of settings with which it would."""
    sizes, settings = ModelSizes(run), run.settings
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
    run.details["memory"], found = needs.as_json(), _describe(run, needs, limits)
    if limits.load(needs) > 1:
        remedies = [
            f"{' '.join(f'{key}={str(value).lower()}' for key, value in changes.items())} ({_short(fitting, limits)})"
            for changes, fitting in find_remedies(run, runner, limits, needs)
        ]
        remedy = f"It would fit with {', or with '.join(remedies)}" if remedies else NO_REMEDY
        if limits.load(needs, reserve=0) > 1:
            raise ReelError(f"it does not fit: {found}. {remedy}")
        raise PreflightWarning(f"it leaves little room for CUDA, NCCL and fragmentation: {found}. {remedy}")
    if syncs := needs.report.syncs:
        found += f". The passes wait for the GPU: {', '.join(f'{place} ({n} times)' for place, n in syncs.items())}"
    return found


def _describe(run: PlannedRun, needs: MemoryNeeds, limits: Limits) -> str:
    plan, report = needs.plan, needs.report
    window = f"{count(plan.prompt_tokens, 'prompt token')} and {plan.reply_tokens:,} of replies"
    if not run.prompt_tokens:
        window += " (no prompt was tried; give --prompt-tokens)"
    of_host = "on each host" if math.isinf(limits.host) else f"of the host's {size_text(limits.host)}"
    host = f"{size_text(needs.host)} {of_host}"
    gpu = f"{size_text(needs.gpu)} of a GPU's {size_text(limits.gpu)}, in the {needs.phase}, and " if limits.gpu else ""
    return f"a dry run with {window} computes {gpu}{host}. Stand-ins ran for {', '.join(report.stand_ins)}"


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
