"""Two "nodes" in network namespaces, joined by a link of limited speed: dense against compressed gradient sync.

Each node runs a launch command under its own torchrun, on SmolVLM2-256M and the sample. The bytes that a step reports
are checked against the interface's counter.

With --weights, a trainer instead sends its weights to an SGLang server, by broadcast and as deltas. Both run in one
namespace, whose loopback is the slow link. It needs the SGLang that `make test-engines` installs.

The script needs `unshare`, `ip` and `tc`, and changes no network but its own.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

ROOT = Path(__file__).parents[1]
COMMANDS = ROOT / "commands"
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CHAT_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
INSIDE = "--inside"


def shell(command: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "sh", "-ec", command], check=True)


def bytes_sent(interface: str = "node0") -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return int(next(line for line in lines if f"{interface}:" in line).split()[9])


def train(arm: str, steps: int, other: tuple[str, ...]) -> tuple[float, float, float, float]:
    """Return a later step's median seconds, and its mean bytes: of gradients, in all, and at the interface."""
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
    gradients = fmean(step["comm/bytes_sent"] for step in timed)
    reported = fmean(step["time/comm_bytes_per_s"] * step["time/step_s"] for step in timed)
    return median(step["time/step_s"] for step in timed), gradients, reported, (counter[-1] - counter[0]) / len(timed)


def compare(rates: list[str], steps: int) -> None:
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert holder.stdout is not None
    holder.stdout.readline()
    other = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
    shell(f"ip link add node0 type veth peer name node1 netns {holder.pid}")
    print("| link | command | step | gradients | all bytes reported | bytes at the interface |\n" + "|---" * 6 + "|")
    for rate in rates:
        for rank, prefix in enumerate(((), other)):
            shell(
                f"ip addr replace 10.0.0.{rank + 1}/24 dev node{rank}; ip link set node{rank} up; ip link set lo up",
                prefix,
            )
            shell(f"tc qdisc replace dev node{rank} root tbf rate {rate} burst 512kb latency 100ms", prefix)
        for arm in ("1_dense", "2_powersgd"):
            seconds, gradients, reported, counted = train(arm, steps, other)
            sizes = " | ".join(f"{size / 1e6:.3f} MB" for size in (gradients, reported, counted))
            print(f"| {rate} | {arm} | {seconds:.1f} s | {sizes} |", flush=True)
            if not reported <= counted <= 1.1 * reported:
                sys.exit("the interface's counter does not confirm the reported bytes")


def save_language_model(folder: Path) -> None:
    """Save SmolVLM2's language model alone, as the Llama that it is. SGLang can't be given its images."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, LlamaForCausalLM

    whole = AutoModelForImageTextToText.from_pretrained(os.environ["MODEL_PATH"], dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL_PATH"])
    tokenizer.chat_template = CHAT_TEMPLATE
    with torch.device("meta"):
        model = LlamaForCausalLM(whole.config.text_config)
    model.model, model.lm_head = whole.model.text_model, whole.lm_head
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train_on_server(folder: Path, settings: list[str]) -> tuple[list[dict], float]:
    """Return each step's metrics, and the mean bytes that the interface counted in a step after the first."""
    command = [sys.executable, "-m", "reelrl", "train", *settings, f"run.dir={folder}"]
    metrics, counter = folder / "metrics.jsonl", []
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as trainer:
        while trainer.poll() is None:
            if metrics.exists() and metrics.read_text().count("\n") > len(counter):
                counter.append(bytes_sent("lo"))
            time.sleep(0.05)
        if trainer.returncode:
            log.seek(0)
            sys.exit(log.read())
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return steps, (counter[-1] - counter[0]) / (len(steps) - 1)


def compare_weights(rates: list[str], steps: int) -> None:
    sys.path.insert(0, str(ROOT / "tests/support"))
    from real_servers import serving

    os.environ |= {"ROLLOUT_API_KEY": secrets.token_hex(16), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    shell("ip link set lo up")
    print("| link | transport | first step | later steps | of that, weight sync | bytes reported | at the interface |")
    print("|---" * 7 + "|")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_language_model(model := folder / "model")
        rows = [{"prompt": f"Say something about the number {number}.", "answer": "-"} for number in range(64)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"model.path={model}", "model.dtype=bfloat16", f"data.train={folder / 'rows.jsonl'}"]
        settings += [f"reward.function={ROOT / 'tests/support/toy_rewards.py'}:letters", "reward.workers=1"]
        settings += ["rollout.samples=4", "rollout.max_new_tokens=16", "train.prompts_per_step=2", "train.lr=1e-6"]
        settings += [f"train.steps={steps}", "train.save_freq=0", "run.skip_checks=[release]"]
        _, printed = stack.enter_context(
            serving("sglang", model, folder / "node", "model.dtype=bfloat16", "server.transport=delta")
        )
        with_deltas = " ".join(printed).split()
        without = [setting for setting in with_deltas if not setting.startswith("server.receiver=")]
        for rate in rates:
            shell(f"tc qdisc replace dev lo root tbf rate {rate} burst 512kb latency 100ms")
            for transport, own in {"broadcast": without, "delta": with_deltas}.items():
                given = [*settings, *own, f"server.transport={transport}"]
                (first, *timed), counted = train_on_server(folder / f"{rate}-{transport}", given)
                seconds = [median(step[key] for step in timed) for key in ("time/step_s", "time/weight_sync_s")]
                reported = fmean(step["comm/weight_bytes"] for step in timed)
                cells = [f"{value:.1f} s" for value in (first["time/step_s"], *seconds)]
                cells += [f"{value / 1e6:.2f} MB" for value in (reported, counted)]
                print(f"| {rate} | {transport} | {' | '.join(cells)} |", flush=True)
                if not 0.9 * reported <= counted <= 1.1 * reported + 1e6:  # the requests and replies cross it too
                    sys.exit("the interface's counter does not confirm the reported bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", help="As tc spells them; 100mbit, and for gradients also 1gbit.")
    parser.add_argument("--weights", action="store_true", help="Compare the transports of weights to a server.")
    parser.add_argument("--timed-steps", type=int, default=2)
    parser.add_argument(INSIDE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside and options.weights:
        compare_weights(options.rates or ["100mbit"], 1 + options.timed_steps)
    elif options.inside:
        compare(options.rates or ["1gbit", "100mbit"], 1 + options.timed_steps)
    else:
        from reelrl.config.schema import ModelSettings
        from reelrl.models.source import find_model

        os.environ["MODEL_PATH"] = str(find_model(ModelSettings(path=MODEL)).folder)  # the nodes can't reach the Hub
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, INSIDE])
