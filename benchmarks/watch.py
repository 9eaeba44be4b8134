"""Time the pages of `reelrl watch` on a run of 1,000 steps of 512 episodes, and measure the server's peak memory.

The run is generated: 64 questions a step with 8 samples of 200 tokens each, ids and log-probs included. Each view is
timed on a server that has just started, and again once the whole run is indexed. The files are in the page cache.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from reelrl.config import load_settings
from reelrl.files import write_json
from reelrl.runs.folder import RunFolder

QUESTIONS, SAMPLES, TOKENS, METRICS = 64, 8, 200, 60
WORDS = re.findall(r"\w+", __doc__)
EPISODES = "/runs/run/episodes"
VIEWS = {
    "the first page": "/",
    "the newest episodes": EPISODES,
    "one early step": f"{EPISODES}?min_step=3&max_step=3",
    "a source and a reward": f"{EPISODES}?source=video&min_reward=1",
    "a rare stop reason": f"{EPISODES}?stop_reason=context",
    "a reward that none has": f"{EPISODES}?min_reward=2",
    "one question across the steps": f"{EPISODES}?source=video&question=q7",
    "a text that only step 1 has": f"{EPISODES}?text=needle",
    "a group": "/runs/run/train/1/1",
}


def build(folder: Path, steps: int) -> None:
    dice, run = random.Random(0), RunFolder(folder)
    settings = load_settings([f"train.steps={steps}", f"train.prompts_per_step={QUESTIONS}"])
    write_json(folder / "run.json", {"status": "finished", "settings": settings.model_dump(mode="json")})
    (folder / "trajectories").mkdir()
    tokens = {
        "ids": [dice.randrange(150_000) for _ in range(TOKENS)],
        "mask": [1] * TOKENS,
        "logprobs": [-dice.expovariate(2) for _ in range(TOKENS)],
    }
    arrays, texts = compact(tokens)[:-1], [" ".join(dice.choices(WORDS, k=TOKENS * 3 // 4)) for _ in range(1000)]

    def episode(step: int) -> str:
        value = float(dice.random() < 0.3 + 0.5 * step / steps)
        rest = {
            "entropy": dice.random(),
            "stop_reason": "context" if dice.random() < 2e-5 else "end",
            "text": dice.choice(texts) + " Needle" * (step == 1),
            "reward": {"value": value, "accuracy": value, "parts": {"choice": value}, "error": None, "answer": "B"},
            "advantage": value - 0.5,
        }
        return f"{arrays},{compact(rest | {'calls': [], 'observations': [], 'notes': []})[1:]}"

    for step in range(1, steps + 1):
        with run.trajectory_path("train", step).open("w") as file:
            for number in dice.sample(range(5000), QUESTIONS):
                group = {
                    "id": f"q{number}",
                    "source": ("image", "video")[number % 2],
                    "question": texts[number % 999][:200],
                }
                episodes = ",".join(episode(step) for _ in range(SAMPLES))
                file.write(f'{compact(group | {"prompt_ids": tokens["ids"]})[:-1]},"episodes":[{episodes}]}}\n')
        names = ["reward/mean", "entropy", "response_length", "time/step_s", "time/tokens_per_s", "time/mfu", "loss"]
        names += [f"other/{number}" for number in range(METRICS - len(names))]
        run.append_metrics({"step": step} | {name: 1 + dice.random() for name in names})


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@contextmanager
def server(run: Path, peaks: list[float]) -> Iterator[str]:
    """Yield a new server's URL, and add its peak memory in MB to `peaks`."""
    command = [sys.executable, "-m", "reelrl", "watch", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().strip()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3)
        finally:
            process.terminate()


def fetch(url: str) -> tuple[float, bool]:
    """Return the seconds that a page took, and whether it was complete."""
    started = time.perf_counter()
    with urlopen(url) as response:
        is_complete = b'data-version=""' not in response.read()
    return time.perf_counter() - started, is_complete


def cell(seconds: float, is_complete: bool) -> str:
    return f"{seconds:.2f} s" + ", in part" * (not is_complete)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build(run := Path(scratch, "run"), options.steps)
        size, peaks, cold = sum(path.stat().st_size for path in run.rglob("*.jsonl")), [], {}
        for name, path in VIEWS.items():
            with server(run, peaks) as url:
                cold[name] = fetch(url + path)
        with server(run, peaks) as url:
            started = time.perf_counter()
            while not fetch(f"{url}{EPISODES}?min_reward=3")[1]:
                pass
            indexed = time.perf_counter() - started
            print("| view | just started | indexed |\n|---|---|---|")
            for name, path in VIEWS.items():
                print(f"| {name} | {cell(*cold[name])} | {cell(*fetch(url + path))} |")
        print(f"\n{size / 1e9:.1f} GB were indexed in {indexed:.0f} s. The server's peak was {max(peaks):.0f} MB.")
