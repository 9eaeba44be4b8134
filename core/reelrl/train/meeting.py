"""Join the other ranks, if torchrun started any, and make sure that they were given the same run."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reelrl.config import experiment_changes
from reelrl.errors import InputError
from reelrl.parallel.layout import Launch
from reelrl.parallel.ranks import Ranks
from reelrl.train.checks import Inputs

log = logging.getLogger(__name__)


@contextmanager
def joined(inputs: Inputs) -> Iterator[Ranks]:
    launch, settings = Launch.from_environment(), inputs.settings
    if launch.size == 1:
        _say_if_idle(inputs, 1)
        yield Ranks()
        return
    from reelrl.parallel.joining import join
    from reelrl.policy.weights import choose_device

    with join(launch, settings.parallel, choose_device(settings.model).type == "cuda") as ranks:
        first, digests = ranks.first(lambda: (settings.model_dump(mode="json"), inputs.digests))

        def compare() -> None:
            changes = experiment_changes(first, settings) + [k for k in digests if inputs.digests.get(k) != digests[k]]
            paces = ("steps", "save_freq", "test_freq", "shared_prefix")
            changes += [f"train.{key}" for key in paces if first["train"][key] != getattr(settings.train, key)]
            if changes:
                raise InputError(f"rank {ranks.rank} differs from rank 0 in {', '.join(changes)}; give all the same")

        ranks.together(compare)
        _say_if_idle(inputs, ranks.replicas.size)
        yield ranks


def _say_if_idle(inputs: Inputs, replicas: int) -> None:
    if replicas == 1 and inputs.job != "eval" and inputs.settings.compress.gradients.method != "none":
        log.warning("with one replica, gradients are compressed and not sent; parallel.replicas sets their number")


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Each rank writes its part of a checkpoint, so find out now, and not at the first save."""
    if ranks.size == 1:
        return
    token = ranks.first(lambda: folder / f".{uuid.uuid4().hex}.partial")
    ranks.first(token.touch)
    blind = [rank for rank, sees in enumerate(ranks.together(token.exists)) if not sees]
    ranks.first(token.unlink)
    if blind:
        raise InputError(f"rank {blind[0]} does not see {folder}; put run.dir on a file system that all nodes share")
