"""Initialise torch.distributed, and shut it down however the run ends."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reelrl.config.schema import ParallelSettings
from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.distributed.watchdog import JOIN_S, LOST, Watchdog
from reelrl.errors import InputError, ReelError, brief

COLLECTIVE_TIMEOUT = timedelta(hours=12)  # a rank may wait that long for another's sampling; deaths are the watchdog's
_jobs = itertools.count()  # a script may run several jobs, and torchrun's store keeps the keys of the earlier ones


@contextmanager
def init_distributed(launch: Launch, settings: ParallelSettings, on_gpu: bool) -> Iterator[Ranks]:
    """Set up the process groups and the watchdog, and yield this process's view of the ranks."""
    if on_gpu:
        if launch.local_rank >= torch.cuda.device_count():
            found = torch.cuda.device_count()
            raise InputError(f"{launch.local_size} ranks were started on a node with {found} GPUs; start one for each")
        torch.cuda.set_device(launch.local_rank)
    if dist.is_initialized():
        raise InputError("torch.distributed is already initialised; call destroy_process_group before reelrl starts")
    try:
        store, _, _ = next(
            dist.rendezvous(settings.rendezvous, launch.rank, launch.size, timeout=timedelta(seconds=JOIN_S))
        )
    except (RuntimeError, ValueError) as error:
        raise ReelError(
            f"the ranks could not connect ({brief(error)}); check MASTER_ADDR, MASTER_PORT and NNODES"
        ) from error
    store = dist.PrefixStore(f"reelrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}", store)
    on_abort: list[Callable[[str], None]] = []
    watchdog = Watchdog(store.clone(), launch.rank, launch.size, settings.silence_s, on_abort)
    try:
        dist.init_process_group("nccl" if on_gpu else "gloo", None, COLLECTIVE_TIMEOUT, launch.size, launch.rank, store)
        ranks = Ranks([_group(partition, on_gpu) for partition in launch.partitions(settings, on_gpu)])
        ranks.on_abort, ranks.explain = on_abort, lambda error: _explained(error, watchdog, launch.rank)
        with ranks.explaining():
            yield ranks
            ranks.world.all_gather_object(None)
    finally:
        watchdog.close()
    dist.destroy_process_group()


def second_world(ranks: Ranks) -> Ranks:
    """Return the same ranks over a connection of their own, for a thread whose collectives run beside the trainer's.

    They can exchange only objects, and only among all ranks.
    """
    ranks.background = Ranks([_group([list(range(ranks.size))], on_gpu=False)])
    return ranks.background


def _group(partition: list[list[int]], on_gpu: bool) -> RankGroup:
    def make(backend: str) -> Any:
        return dist.new_subgroups_by_enumeration(partition, COLLECTIVE_TIMEOUT, backend)[0]

    if len(partition[0]) == 1:
        return RankGroup()
    objects = make("gloo")
    return RankGroup(make("nccl") if on_gpu else objects, objects)


def _explained(error: BaseException, watchdog: Watchdog, rank: int) -> BaseException:
    """Tell the others of this rank's error. A broken connection is only the echo of theirs."""
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error)):
        return ReelError(watchdog.report(LOST))
    kind = "" if isinstance(error, ReelError) else f"{type(error).__name__}: "
    watchdog.report(f"rank {rank} failed: {kind}{str(error) if isinstance(error, ReelError) else brief(error)}")
    return error
