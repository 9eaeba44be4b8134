"""Two "nodes" in network namespaces, joined by a link of limited speed: dense against compressed gradient sync.

Each node runs a launch command under its own torchrun, on SmolVLM2-256M and the sample. The bytes that a step reports
are checked against the interface's counter. It needs `unshare`, `ip` and `tc`, and changes no network but its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

COMMANDS = Path(__file__).parents[1] / "commands"
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
INSIDE = "--inside"


def shell(command: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "sh", "-ec", command], check=True)


def bytes_sent() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return int(next(line for line in lines if "node0:" in line).split()[9])


def train(arm: str, steps: int, other: tuple[str, ...]) -> tuple[float, float, float]:
    """After the first step: the median seconds, and the mean bytes as reported and as the interface counted."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["bash", str(COMMANDS / f"{arm}.sh"), f"run.dir={folder}/run", f"train.steps={steps}"]
        shared = os.environ | {"NNODES": "2", "NGPUS_PER_NODE": "1", "MASTER_ADDR": "10.0.0.1", "OMP_NUM_THREADS": "1"}
        shared |= {"SAVE_FREQ": "0", "TEST_FREQ": "0", "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
        with Path(folder, "log").open("w") as log:
            nodes = [
                subprocess.Popen(
                    [*prefix, *command],
                    env=shared | {"NODE_RANK": str(rank), "GLOO_SOCKET_IFNAME": f"node{rank}"},
                    stdout=log,
                    stderr=log,
                )
                for rank, prefix in enumerate(((), other))
            ]
        metrics, counter = Path(folder, "run/metrics.jsonl"), []
        while any(node.poll() is None for node in nodes):
            if metrics.exists() and metrics.read_text().count("\n") > len(counter):
                counter.append(bytes_sent())
            time.sleep(0.05)
        if any(node.returncode for node in nodes):
            sys.exit(Path(folder, "log").read_text())
        timed = [json.loads(line) for line in metrics.read_text().splitlines()[1:]]
    reported = sum(step["comm/bytes_sent"] for step in timed) / len(timed)
    return median(step["time/step_s"] for step in timed), reported, (counter[-1] - counter[0]) / len(timed)


def compare(rates: list[str], steps: int) -> None:
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert holder.stdout is not None
    holder.stdout.readline()
    other = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
    shell(f"ip link add node0 type veth peer name node1 netns {holder.pid}")
    print("| link | command | step | bytes reported | bytes at the interface |\n" + "|---" * 5 + "|")
    for rate in rates:
        for rank, prefix in enumerate(((), other)):
            shell(
                f"ip addr replace 10.0.0.{rank + 1}/24 dev node{rank}; ip link set node{rank} up; ip link set lo up",
                prefix,
            )
            shell(f"tc qdisc replace dev node{rank} root tbf rate {rate} burst 512kb latency 100ms", prefix)
        for arm in ("1_dense", "2_powersgd"):
            seconds, reported, counted = train(arm, steps, other)
            print(
                f"| {rate} | {arm} | {seconds:.1f} s | {reported / 1e6:.2f} MB | {counted / 1e6:.2f} MB |", flush=True
            )
            if not reported <= counted <= 1.1 * reported:
                sys.exit("the interface's counter does not confirm the reported bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", default=["1gbit", "100mbit"], help="As tc spells them.")
    parser.add_argument("--timed-steps", type=int, default=2)
    parser.add_argument(INSIDE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        compare(options.rates, 1 + options.timed_steps)
    else:
        from reelrl.config.schema import ModelSettings
        from reelrl.models.source import find_model

        os.environ["MODEL_PATH"] = str(find_model(ModelSettings(path=MODEL)).folder)  # the nodes can't reach the Hub
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, INSIDE])
