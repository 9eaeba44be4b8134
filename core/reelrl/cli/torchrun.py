"""Wrap torchrun for the launch scripts: a failed rank prints its own error, so torchrun's traceback is dropped."""

import logging
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from reelrl.errors import brief, print_json_error


def main() -> int:
    """Run torchrun with this process's arguments, and return the exit code of the first rank that failed."""
    # Its loggers set their own levels. One prints a traceback if node 0 is the first to leave a finished run.
    logging.disable(logging.ERROR)
    try:
        run(parse_args(sys.argv[1:]))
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
