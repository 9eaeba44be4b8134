"""500 steps on two ranks with a lag, tools and compression, under damaged media, random kills and a full disk."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median

import pytest

from arms import ARMS
from runs import outcome, status
from samples import cut_video, mixed_rows, noise, row, write_rows

DISK = os.environ.get("SOAK_DISK")
pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(not DISK, reason="run `make soak`")]
STEPS = int(os.environ.get("SOAK_STEPS", 500))
FAULTS = ["kill", "full", "term", "kill", "worker", "full", "kill"]
ATTEMPTS = count()


class Attempt:
    """Two ranks of the real command. All that they start is known by a mark in its environment."""

    def __init__(self, arguments, folder, scratch):
        name = f"{os.getpid()}-{next(ATTEMPTS)}"
        self.folder, self.log, self.mark = folder, scratch / f"{name}.log", f"SOAK_ATTEMPT={name}\0".encode()
        command = [sys.executable, "-m", "reelrl", "train", *arguments, f"run.dir={folder}"]
        command.append(f"parallel.rendezvous=file://{scratch}/{name}")
        shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "SOAK_ATTEMPT": name}
        shared["PYTHONPATH"] = os.pathsep.join(sys.path)
        with self.log.open("a") as log:
            self.ranks = [
                subprocess.Popen(
                    command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}, stdout=log, stderr=log
                )
                for r in "01"
            ]

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [path] * (self.mark in (path / "environ").read_bytes())
        return found

    def usage(self):
        """Megabytes, open files and processes."""
        found, pages, files = self.processes(), 0, 0
        for path in found:
            with suppress(OSError):
                pages += int((path / "statm").read_text().split()[1])
                files += len(list((path / "fd").iterdir()))
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, files, len(found)

    def steps(self):
        """Each step that it has reached, twice a second, while it lives."""
        while any(rank.poll() is None for rank in self.ranks):
            said = [line for line in self.log.read_text().splitlines() if line.startswith("step ") and "/" in line]
            yield int(said[-1].split()[1].partition("/")[0]) if said else 0
            time.sleep(0.5)

    def end(self):
        codes = [rank.wait(200) for rank in self.ranks]
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not self.processes() and "Traceback" not in self.log.read_text(), self.log.read_text()[-3000:]
        return codes


def strike(fault, attempt, dice):
    victim, ballast = dice.choice(attempt.ranks), attempt.folder.with_name("ballast")
    if fault == "full":
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while any(rank.poll() is None for rank in attempt.ranks):
                with suppress(OSError):
                    file.write(bytes(1 << 20))
                    continue
                time.sleep(0.02)
        assert attempt.end() == [1, 1] and "free some space" in attempt.log.read_text()
        ballast.unlink()
    elif fault == "worker":  # an idle one: the run has to go on as if nothing had happened
        for rank in attempt.ranks:
            rank.send_signal(signal.SIGSTOP)
        time.sleep(3)
        own = {int(path.name) for path in attempt.processes()} - {rank.pid for rank in attempt.ranks}
        os.kill(max(own), signal.SIGKILL)
        time.sleep(1)
        for rank in attempt.ranks:
            rank.send_signal(signal.SIGCONT)
    else:
        victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        assert all(attempt.end())


def test_a_battered_run_ends_as_an_unbroken_one_whose_resources_stay_flat(run_arguments, tmp_path):
    cut = cut_video(tmp_path / "cut.mp4", [noise(64, 64, i) for i in range(30)], [i / 10 for i in range(30)])
    (junk := tmp_path / "junk.mp4").write_bytes(random.Random(0).randbytes(5000))
    rows = write_rows(
        tmp_path / "rows.parquet", [*mixed_rows(tmp_path), *(row("<video>", videos=[v]) for v in (cut, junk))]
    )
    settings = [f"data.train={rows}", f"data.val={rows}", f"train.steps={STEPS}", "train.test_freq=100"]
    settings += [
        "train.prompts_per_step=2",
        "train.lr=2e-5",
        "parallel.silence_s=30",
    ]
    settings += ["rollout.lag=1", "rollout.max_turns=2", "tools.describe=false", "tools.unit=thousandths"]
    settings += [*ARMS["3_signed_ema_b50"], "compress.activations.method=quantize", "compress.anchor.rank=4"]
    settings += ["compress.gradients.factor_dtype=bfloat16", "compress.anchor.cadence=5", "compress.anchor.delay=5"]
    arguments = run_arguments("unused", *settings, model="qwen3_vl+tools")

    whole = Attempt(arguments, tmp_path / "whole", tmp_path)
    usage = [(step, whole.usage()) for step in whole.steps()]
    assert whole.end() == [0, 0]
    early, late = (
        list(map(median, zip(*(found for step, found in usage if start < step / STEPS < start + 0.15), strict=True)))
        for start in (0.22, 0.82)
    )
    print(f"\nMB, open files and processes: {early} early, and {late} late")
    assert late[0] < 1.03 * early[0] and late[1] <= early[1] + 4 and late[2] <= early[2] + 1

    dice, folder, attempt = random.Random(0), Path(DISK, "run"), None
    for number, fault in enumerate(FAULTS):
        attempt = attempt or Attempt(arguments, folder, tmp_path)
        due = (number + dice.uniform(0.3, 1)) * STEPS / (len(FAULTS) + 1)
        assert any(step >= due for step in attempt.steps()), attempt.log.read_text()[-3000:]
        time.sleep(dice.random())
        strike(fault, attempt, dice)
        attempt = attempt if fault == "worker" else None
    last = Attempt(arguments, folder, tmp_path)
    list(last.steps())
    assert last.end() == [0, 0] and status(folder) == "finished"
    metrics, files = outcome(folder)
    assert (metrics, files) == outcome(tmp_path / "whole")
    assert len(metrics) == STEPS + 1 and metrics[-1]["grad_norm"] > 0
    assert min(sum(line.get(f"rows/{what}", 0) for line in metrics) for what in ("skipped", "recovered")) > STEPS / 20
    assert sum(line.get("tools/calls", 0) for line in metrics) > STEPS and metrics[-1]["rollout/staleness"] == 1
    assert metrics[-1]["anchor/fires"] == STEPS // 5
    assert not list(folder.rglob("*.partial"))
