"""The watchdog, on a real store."""

import os
import subprocess
import sys
import time
from signal import SIGCONT, SIGSTOP

import pytest

# It runs the watchdog of one of two ranks until its input ends.
RANK = """
import sys, time
from torch.distributed import FileStore
from reelrl.distributed import watchdog

watchdog.BEAT_S, watchdog.GRACE_S = 0.1, 0
store, rank = FileStore(sys.argv[1], 2), int(sys.argv[2])
dog = watchdog.Watchdog(store, rank, 2, 2, [])
while min(store.add(f"beats/{each}", 0) for each in (0, 1)) < 3:
    time.sleep(0.1)
print("both beat", flush=True)
sys.stdin.read()
dog.close()
"""


@pytest.mark.slow
def test_a_pause_of_all_ranks_is_no_silence_and_the_death_of_one_is(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, tmp_path / "store", str(rank), "--json"], text=True, **pipes)
        for rank in (0, 1)
    ]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["both beat\n"] * 2
        # As on two nodes, the signals do not arrive at the same moment.
        for rank, number, wait_s in ((1, SIGSTOP, 0.3), (0, SIGSTOP, 2.5), (0, SIGCONT, 0.3), (1, SIGCONT, 1)):
            os.kill(ranks[rank].pid, number)
            time.sleep(wait_s)
        assert [rank.poll() for rank in ranks] == [None, None]
        ranks[1].kill()
        assert ranks[0].wait(60) == 1
        assert ranks[0].stdout.read().startswith('{"error": "rank 1 has been silent for 2 s')
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
