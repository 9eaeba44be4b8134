"""Check the layout of the ranks, the GPUs and the ports."""

import os

import torch

from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.checks.preflight.sizes import size_text
from reelrl.engines.packed_weights import can_pack
from reelrl.engines.servers.processes import free_ports, gpu_sets
from reelrl.errors import InputError, count
from reelrl.models.cpu import ONEDNN
from reelrl.models.sequence_parallel import check_sequence_size


def batch(run: PlannedRun) -> str:
    """Check that the replicas divide the ranks, and that each rank gets a group of every mini-batch."""
    launch, train = run.launch, run.settings.train
    launch.check(run.settings.parallel)
    key = "mini_batch_prompts" if train.mini_batch < train.prompts_per_step else "prompts_per_step"
    if (groups := getattr(train, key)) < launch.size:
        raise PreflightWarning(
            f"train.{key} is {groups}, so that some of the {launch.size} ranks have nothing to do; raise it"
        )
    return f"{count(groups, 'group')} in each optimizer step, on {count(launch.size, 'rank')}"


def sequence(run: PlannedRun) -> str:
    """Check that the model's heads can be split as `parallel.sequence` asks."""
    check_sequence_size(run.bare_family, run.settings, run.launch.size)
    size = run.settings.parallel.sequence
    if size > run.launch.local_size and run.on_gpu:
        raise PreflightWarning(
            f"parallel.sequence is {size}, so that every layer would exchange its heads between nodes; "
            f"keep it within a node's {run.launch.local_size} ranks"
        )
    return f"{size} ranks split each micro-batch" if size > 1 else "each rank runs whole micro-batches"


def devices(run: PlannedRun) -> str:
    """Check that the node has the GPUs and the precision that the run asks for."""
    settings, ranks = run.settings, run.launch.local_size
    dtype = str(run.dtype).removeprefix("torch.")
    if memory := run.target.gpu_memory:
        return f"{count(ranks, 'GPU')} of {size_text(memory)} on each node, as described, in {dtype}"
    if not run.on_gpu:
        if settings.server.gpus:
            raise InputError(
                "server.gpus (SERVING_GPUS) names GPUs, and this run is on the CPU; unset it, or check the driver"
            )
        is_emulated = dtype == "bfloat16" and ONEDNN and not can_pack(run.dtype)
        return f"CPU, {dtype}" + (", which this CPU only emulates, so float32 is faster" if is_emulated else "")
    if ranks > (found := torch.cuda.device_count()):
        raise InputError(f"{ranks} ranks are to run on a node with {count(found, 'GPU')}; lower NGPUS_PER_NODE")
    if dtype == "bfloat16" and not torch.cuda.is_bf16_supported():
        raise InputError(f"{torch.cuda.get_device_name()} has no bfloat16; set model.dtype=float32")
    if _own_servers(run) and min(settings.server.gpus, default=ranks) < ranks:
        raise InputError(
            f"server.gpus names GPU {min(settings.server.gpus)}, and the first {ranks} train; "
            "name later ones, or none to colocate the servers with the trainer"
        )
    return f"{ranks} of {found} × {torch.cuda.get_device_name()} train, in {dtype}"


def ports(run: PlannedRun) -> str:
    """Check that the servers' ports and the rendezvous port are free."""
    settings, launch, free = run.settings, run.launch, []
    if (servers := _own_servers(run)) and settings.server.port:
        free += free_ports("127.0.0.1", settings.server.port, servers)
    hosts_rendezvous = launch.size > launch.local_size and os.environ.get("NODE_RANK", "0") == "0"
    if hosts_rendezvous and "RANK" not in os.environ:  # under torchrun, the port is already open
        if not (port := os.environ.get("MASTER_PORT", "29500")).isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"MASTER_PORT is {port!r}; give a number from 1 to 65535")
        free += free_ports("127.0.0.1", int(port), 1, "MASTER_PORT")
    return f"free: {', '.join(map(str, free))}" if free else "no fixed port is needed"


def _own_servers(run: PlannedRun) -> int:
    """Return how many servers the run would start on this node."""
    rollout = run.settings.rollout
    return 0 if rollout.engine == "embedded" or rollout.url else len(gpu_sets(run.settings, run.launch.local_size))
