"""torchrun for the launch commands. A rank has said what went wrong, so this gives its exit code and no traceback."""

import logging
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from reelrl.errors import brief


def main() -> int:
    # Its loggers set their own levels. One prints a traceback if node 0 is the first to leave a finished run.
    logging.disable(logging.ERROR)
    try:
        run(parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"error: rank {rank} was ended by {failure.signal_name()}; run this again to go on", file=sys.stderr)
        return max(1, failure.exitcode)
    except SignalException as error:
        return 128 + error.sigval
    except RuntimeError as error:
        print(f"error: the nodes lost or never found each other ({brief(error)}); check MASTER_ADDR", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
