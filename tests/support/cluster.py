"""Real ranks on this machine: child processes that meet through a file, and talk over loopback."""

import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from reelrl.config import load_settings
from reelrl.errors import ReelError
from runs import PROCESSES

LIMIT_S = 120


def on_ranks(count, function, *arguments, limit_s=LIMIT_S):
    """Each rank's result of `function(rendezvous setting, *arguments)`. All must succeed."""
    codes, results = launch(count, function, *arguments, limit_s=limit_s)
    assert codes == [0] * count, "\n".join(result for result in results if isinstance(result, str))
    return results


def launch(count, function, *arguments, limit_s=LIMIT_S):
    """(exit codes, results or errors) by rank. Ranks that hang are killed, and fail the test."""
    with tempfile.TemporaryDirectory() as folder:
        children = [PROCESSES.Process(target=_rank, args=(i, count, folder, function, arguments)) for i in range(count)]
        for child in children:
            child.start()
        deadline = time.monotonic() + limit_s
        try:
            for child in children:
                if not wait([child.sentinel], max(0, deadline - time.monotonic())):
                    pytest.fail(f"the ranks did not end within {limit_s} s")
                child.join()
        finally:
            for child in children:
                child.kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        return [child.exitcode for child in children], [f.exists() and pickle.loads(f.read_bytes()) for f in files]


def _rank(rank, count, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        result, code = function(f"parallel.rendezvous=file://{folder}/store", *arguments), 0
    except ReelError as error:
        result, code = str(error), error.exit_code
    except Exception:
        result, code = traceback.format_exc(), 3
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    sys.exit(code)


def joined(rendezvous, *arguments):
    from reelrl.distributed.initialize import init_distributed
    from reelrl.distributed.layout import Launch

    return init_distributed(Launch.from_environment(), load_settings([rendezvous, *arguments]).parallel, on_gpu=False)


def train_rank(rendezvous, arguments, job="train"):
    from runs import train

    return train([*arguments, rendezvous], job)


def signalled_rank(rendezvous, arguments, victim, *how):
    """One rank signals itself as `runs.signalled` describes."""
    from runs import arm

    if int(os.environ["RANK"]) == victim:
        arm(arguments, *how)
    return train_rank(rendezvous, arguments)
