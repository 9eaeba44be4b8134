"""Connect to the other ranks, if torchrun started any, and make sure that they were given the same run."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from reelrl.checks.inputs import Inputs, Job
from reelrl.checks.startup import checked_inputs
from reelrl.config import Settings, experiment_changes
from reelrl.config.functions import named_functions
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.errors import InputError
from reelrl.user_code import is_from_python

_PACE = ("steps", "save_freq", "test_freq", "shared_prefix")  # may change on resume, and not between ranks
log = logging.getLogger(__name__)


@contextmanager
def start_ranks(settings: Settings, job: Job) -> Iterator[tuple[Inputs, Ranks]]:
    """Connect the ranks, and only then check the inputs, so that one node's missing file ends all of them."""
    launch = Launch.from_environment()
    launch.check(settings.parallel)
    with _connected(launch, settings) as ranks, checked_inputs(settings, job) as inputs:
        first, digests = ranks.run_on_rank0(lambda: (inputs.settings.model_dump(mode="json"), inputs.digests))
        ranks.run_and_gather(lambda: _compare(inputs, first, digests, ranks.rank) if ranks.rank else None)
        if job != "eval" and settings.compress.gradients.method != "none" and ranks.replicas.size == 1:
            log.warning("with one replica, gradients are compressed and not sent; parallel.replicas sets their number")
        yield inputs, ranks


def _connected(launch: Launch, settings: Settings) -> AbstractContextManager[Ranks]:
    if launch.size == 1:
        return nullcontext(Ranks())
    from reelrl.distributed.initialize import init_distributed
    from reelrl.models.loading import choose_device

    return init_distributed(launch, settings.parallel, choose_device(settings.model).type == "cuda")


def _compare(inputs: Inputs, first: dict[str, Any], digests: dict[str, str], rank: int) -> None:
    # The hash of a function from Python covers the values that it uses, and its rank may be one of them.
    passed = {key for key, specs in named_functions(inputs.settings).items() if is_from_python(specs[0])}
    changes = experiment_changes(first, inputs.settings)
    changes += [key for key in digests if key not in passed and inputs.digests.get(key) != digests[key]]
    changes += [f"train.{key}" for key in _PACE if first["train"][key] != getattr(inputs.settings.train, key)]
    if changes:
        raise InputError(f"rank {rank} differs from rank 0 in {', '.join(changes)}; give all the same")


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Make sure that all ranks see the run's folder, since each writes its part of a checkpoint there."""
    if ranks.size == 1:
        return
    token = ranks.run_on_rank0(lambda: folder / f".{uuid.uuid4().hex}.partial")
    ranks.run_on_rank0(token.touch)
    blind = [rank for rank, sees in enumerate(ranks.run_and_gather(token.exists)) if not sees]
    ranks.run_on_rank0(token.unlink)
    if blind:
        raise InputError(f"rank {blind[0]} does not see {folder}; put run.dir on a file system that all nodes share")
