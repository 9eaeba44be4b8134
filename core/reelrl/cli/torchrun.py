"""Wrap torchrun with defaults that suit a run. A failed rank prints its own error, so the traceback is dropped."""

import logging
import os
import socket
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from reelrl.errors import PRINTED_ERRORS, brief, print_json_error

SAVE_S = 280  # how long a rank may take to save a checkpoint after a signal
MAX_THREADS = 8
LOOPBACK = "127.0.0.1"


def _set_defaults(ranks: int, is_one_node: bool) -> None:
    """Divide the cores among the ranks, and keep a single node's traffic on loopback. The user's variables win."""
    defaults = {
        "OMP_NUM_THREADS": str(min(MAX_THREADS, max(1, (os.cpu_count() or 1) // ranks))),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_S),
    }
    if is_one_node and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.update({name: value for name, value in defaults.items() if not os.environ.get(name)})


@contextmanager
def _meeting_on_loopback(options: Namespace) -> Iterator[None]:
    """Replace `--standalone`, whose store would listen on every interface, by a store on a free port of loopback.

    torchrun's static rendezvous shares a multi-tenant store that this process already serves on its port.
    """
    listener = socket.create_server((LOOPBACK, 0))
    options.standalone, options.master_addr, options.master_port = False, LOOPBACK, listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, options.master_port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield
    del store


def main() -> int:
    """Run torchrun with this process's arguments, and return the exit code of the first rank that failed."""
    # Its loggers set their own levels. One prints a traceback if node 0 is the first to leave a finished run.
    logging.disable(logging.ERROR)
    options = parse_args(sys.argv[1:])
    _set_defaults(int(options.nproc_per_node), options.standalone)
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            _meeting_on_loopback(options) if options.standalone else nullcontext(),
        ):
            os.environ[PRINTED_ERRORS] = folder
            run(options)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"error: rank {rank} was ended by {failure.signal_name()}; run this again to resume", file=sys.stderr)
        if 0 in error.failures and error.failures[0].exitcode < 0:  # otherwise rank 0 has printed the object
            print_json_error(f"rank {rank} ended with {failure.exitcode}; see standard error, and run this again")
        return max(1, failure.exitcode)
    except SignalException as error:
        return 128 + error.sigval
    except RuntimeError as error:
        message = f"the rendezvous between the nodes failed ({brief(error)}); check MASTER_ADDR"
        print(f"error: {message}", file=sys.stderr)
        print_json_error(message)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
