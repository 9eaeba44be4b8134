"""Work out what a GPU and a node need: the dry run's tensors, and what the run keeps in host memory beside them."""

import math
from dataclasses import dataclass
from typing import Any

from reelrl.checks.preflight.memory_estimate import sharded_state
from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.sizes import FLOAT32, ModelSizes
from reelrl.config import Settings
from reelrl.dry_run.step import DryRunPlan, DryRunReport, dry_run
from reelrl.models.kernels import fla_problem, triton_problem
from reelrl.workers import WorkerPool

DRY_RUN_TIMEOUT_S = 600
GPU_RESERVE = 0.1  # of a GPU's memory, for CUDA's context, NCCL's buffers and the allocator's fragmentation
PROCESS_BYTES = 3e9  # Python, torch and CUDA's libraries, in each rank
TOKEN_BYTES = 72  # a sampled token and its log-prob, as Python objects in two tuples


@dataclass(frozen=True)
class MemoryNeeds:
    """MemoryNeeds has the bytes that one GPU and one node need at their peaks."""

    plan: DryRunPlan
    report: DryRunReport
    gpu: float
    host_parts: dict[str, float]  # of one rank

    @property
    def host(self) -> float:
        return sum(self.host_parts.values()) * self.plan.launch.local_size

    @property
    def phase(self) -> str:
        """Return the phase in which the device is fullest."""
        return max(self.report.peaks, key=self.report.peaks.__getitem__)

    def as_json(self) -> dict[str, Any]:
        plan, report = self.plan, self.report
        return {
            "prompt_tokens": plan.prompt_tokens,
            "reply_tokens": plan.reply_tokens,
            "micro_batch_tokens": report.micro_batch_tokens,
            "gpu_bytes": round(self.gpu),
            "host_bytes": round(self.host),
            "device_bytes_by_phase": report.peaks,
            "rank_host_bytes": {name: round(size) for name, size in self.host_parts.items()},
            "host_syncs": report.syncs,
            "stand_ins": report.stand_ins,
        }


@dataclass(frozen=True)
class Limits:
    """Limits has the bytes of one GPU, if the run uses any, and of one node."""

    gpu: float | None
    host: float

    def load(self, needs: MemoryNeeds, reserve: float = GPU_RESERVE) -> float:
        """Return the share that is needed of whichever is fuller. The run fits where this is at most 1."""
        return max(needs.gpu / (self.gpu * (1 - reserve)) if self.gpu else 0, needs.host / self.host)


class DryRunner:
    """The DryRunner runs dry runs in a child process, since they need a process group of their own."""

    def __init__(self, run: PlannedRun) -> None:
        self._run, self._pool = run, WorkerPool(1, [], {"CUDA_VISIBLE_DEVICES": ""})
        run.stack.callback(self._pool.close)

    def needs(self, settings: Settings) -> MemoryNeeds:
        """Return what the run would need with these settings."""
        run = self._run.with_settings(settings)
        # DeepSpeed does not run on `meta` tensors. FSDP2 stands in for it, and the difference in their state is added.
        is_zero = settings.parallel.backend != "fsdp2"
        fsdp = run.with_changes({"parallel.backend": "fsdp2", "parallel.replicas": 1}) if is_zero else run
        with_fla = bool(run.target.gpu_memory) or not (run.on_gpu and (triton_problem() or fla_problem()))
        window = max(1, run.prompt_tokens), run.reply_tokens
        plan = DryRunPlan(fsdp.settings, run.bare_model, run.launch, *window, run.on_gpu, with_fla)
        report: DryRunReport = self._pool.call(dry_run, (plan,), DRY_RUN_TIMEOUT_S)
        device = report.peak + sharded_state(run) - sharded_state(fsdp)
        host = _host_parts(run) | ({"offloaded": report.offloaded} if run.on_gpu else {"tensors": device})
        return MemoryNeeds(plan, report, device * run.on_gpu, {name: size for name, size in host.items() if size})


def _host_parts(run: PlannedRun) -> dict[str, float]:
    """Return what one rank holds in host memory, apart from what the dry run sees."""
    settings, sizes, anchor = run.settings, ModelSizes(run), run.settings.compress.anchor
    episodes = settings.train.prompts_per_step * settings.rollout.samples
    groups = math.ceil(settings.train.prompts_per_step / run.launch.size)
    # The pending snapshots, one for lookahead, the weights that are set aside during a replay, and the average.
    copies = anchor.enabled * (math.ceil(anchor.delay / anchor.cadence) + 3 + (anchor.lookahead != "none"))
    is_colocated = settings.rollout.engine != "embedded" and not (settings.rollout.url or settings.server.gpus)
    return {
        "libraries": PROCESS_BYTES if run.on_gpu else PROCESS_BYTES / 3,
        "episodes": episodes * run.reply_tokens * TOKEN_BYTES,  # every rank has all of a step's
        "media": _media_bytes(run, groups),
        "anchor": copies * sizes.trained * FLOAT32 / sizes.shards,
        "trainer during rollouts": sharded_state(run) * (is_colocated and run.on_gpu),
    }


def _media_bytes(run: PlannedRun, groups: int) -> float:
    """Return the bytes of a rank's prompts, taken to be all video, with those that are prefetched and the cache."""
    family, settings = run.bare_family, run.settings
    if not (media := family.blank_prompt(max(1, run.prompt_tokens), settings.data.video.max_pixels).media):
        return 0
    pixels = groups * media.nbytes
    return pixels + min(pixels, settings.data.prefetch_mb * 1e6) + settings.model.feature_cache_mb * 1e6
