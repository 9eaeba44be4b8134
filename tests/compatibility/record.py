"""Record format1/recorded.tar.xz with a checkout of commit f2df7a5, the release that defined format 1.

    git worktree add ../released f2df7a5
    PYTHONPATH=../released/core:../released/tests OMP_NUM_THREADS=1 .venv/bin/python tests/compatibility/record.py

Every import of reelrl and of the test helpers below resolves in that checkout. The archive holds:

    models/, data/, rewards.py    the inputs of the jobs in recorded_cases.py
    reference/CASE.json           a job's replies by seed, and its metrics, trajectories and gradients
    runs/RUN/, runs/RUN.json      a run folder with a checkpoint, and the same record of the steps after resuming it
    release/, fixed/              a packed release with one fix, and its source once that fix is applied
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from recorded_cases import (
    ARCHIVE,
    OLD_RUNS,
    REFERENCE_CASES,
    RESUMED_STEPS,
    TEXT_MODELS,
    VISION_MODELS,
    job_of,
    ranks_of,
    results,
)
from reelrl.rollout.embedded import EmbeddedEngine
from reelrl.rollout.sampler import Sampler
from safetensors.torch import load_file, save_file

import reelrl
import releases
import tiny
from cluster import on_ranks
from reelrl.release.leaks import find_secret
from runs import saved, train
from samples import noise, row, write_rows

COMMIT = "f2df7a5"
REWARDS = '''import zlib


def checksum(solution_str):
    """Return an arbitrary but fixed score, so that the replies of a group differ in reward."""
    return zlib.crc32(solution_str.encode()) % 101 / 100
'''


def write_models():
    for name in VISION_MODELS + TEXT_MODELS:
        tiny.build(name, Path("models", name))
    width = {"hidden_size": 16, "intermediate_size": 16}  # keeps the checkpoints small
    vision = width | {"out_hidden_size": 16}
    tiny.build("qwen3_vl+tools", Path("models/narrow"), vision, **width, num_attention_heads=2, num_key_value_heads=1)
    for path in Path("models").glob("*/model.safetensors"):
        # Weights with few distinct values compress to a sixth of their size.
        save_file({name: _coarse(weight) for name, weight in load_file(path).items()}, path, {"format": "pt"})


def _coarse(weight):
    step = 2.0 ** torch.log2(weight.std().nan_to_num(1) / 2).floor()
    return (weight / step).round() * step + 0.0  # adding 0 turns -0 into 0


def write_data():
    """Videos are lists of PNG frames, which decode to the same pixels on every machine."""

    def picture(width, seed):
        return noise(width // 8, 8, seed).resize((width, 64), Image.Resampling.NEAREST)

    def video(first, count):
        names = [f"frame{first + i}.png" for i in range(count)]
        for i, name in enumerate(names):
            picture(64, first + i).save(Path("data", name))
        return {"video": names}

    Path("data").mkdir()
    Path("rewards.py").write_text(REWARDS)
    text = [row("Why" + "?" * (1 + 5 * i), answer="because"[i:], id=f"text{i}") for i in range(4)]
    images = [row("<image>What is it?", [picture(96 + 32 * i, i)], answer="noise", id=f"image{i}") for i in range(2)]
    videos = [row("<video>What moves?", videos=[video(10 * i, 2 + 2 * i)], id=f"video{i}") for i in (1, 2)]
    both = row("<video> and <image> differ?", [picture(64, 3)], [video(30, 4)], answer="yes", id="both")
    write_rows(Path("data/text.parquet"), text)
    write_rows(Path("data/mixed.parquet"), [text[0], images[0], videos[0], both])
    write_rows(Path("data/visual.parquet"), [images[0], videos[0], images[1], videos[1]])


@contextmanager
def recording_replies(perturb):
    """Yield a mapping from each seed to the reply that the embedded engine sampled with it.

    Sampling is steered, while the log-probs stay the model's: replies end early more often, so that their lengths
    differ, and call only a tool that fits the row, so that no episode depends on the wording of an error.
    """
    replies, bias, generate, choose = {}, {}, EmbeddedEngine.generate, Sampler._choose

    def steered_choice(sampler, logprobs):
        logprobs = logprobs.clone()
        logprobs[:, list(bias)] += torch.tensor(list(bias.values()))
        return choose(sampler, logprobs)

    def generate_one(engine, request, sampling):
        tokenizer, unfit = engine._policy.family.tokenizer, "zoom" if request.modality == "video" else "crop_video"
        bias.clear()
        bias.update({index: -1e9 for token, index in tokenizer.get_added_vocab().items() if unfit in token})
        bias[tokenizer.eos_token_id] = 3.5
        (turns,) = generate(engine, [request], sampling)
        for seed, turn in zip(request.seeds, turns, strict=True):
            if perturb:  # as an inference server's would differ, so that the importance weights are not all 1
                turn.logprobs = (turn.logprobs + np.random.default_rng(seed).normal(0, 0.3, len(turn.ids))).tolist()
            replies[seed] = {
                "ids": list(turn.ids),
                "logprobs": list(turn.logprobs),
                "entropy": turn.entropy,
                "stop_reason": str(turn.stop_reason),
            }
        return turns

    def generate_all(engine, requests, sampling):
        return [generate_one(engine, request, sampling) for request in requests]

    with patch.object(EmbeddedEngine, "generate", generate_all), patch.object(Sampler, "_choose", steered_choice):
        yield replies


def run_rank(_rendezvous, arguments, job):
    with (
        patch.object(sys, "argv", ["reelrl", job, *arguments]),
        recording_replies(any("importance_cap" in argument for argument in arguments)) as replies,
    ):
        train(arguments, job)
    return replies


def run(arguments, job="train", ranks=1):
    """Run a job, and return its replies by seed."""
    if ranks == 1:
        return run_rank(None, arguments, job)
    # The settings are stored in the run, so they must not name a temporary folder.
    by_rank = on_ranks(ranks, run_rank, [*arguments, "parallel.rendezvous=file:///proc/self/cwd/store"], job)
    Path("store").unlink(missing_ok=True)
    return {seed: reply for replies in by_rank for seed, reply in replies.items()}


def write_record(path, replies, first_step):
    """Store what the run in the folder `scratch` did, and remove that folder."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"replies": replies, "results": results(Path("scratch"), first_step, saved)}))
    shutil.rmtree("scratch")


def record_reference_values():
    for case, arguments in REFERENCE_CASES.items():
        write_record(Path(f"reference/{case}.json"), run([*arguments, "run.dir=scratch"], job_of(case)), 1)


def record_old_runs():
    for name, (arguments, step) in OLD_RUNS.items():
        run([*arguments, f"run.dir=runs/{name}", f"train.steps={step}"], ranks=ranks_of(name))
        shutil.copytree(f"runs/{name}", "scratch")
        replies = run([*arguments, "run.dir=scratch", f"train.steps={step + RESUMED_STEPS}"], ranks=ranks_of(name))
        write_record(Path(f"runs/{name}.json"), replies, step + 1)


def record_release():
    source = releases.write_tree(Path("source"), releases.TRAINER)
    changes = {"trainer/loss.py": "def loss():\n    return 2\n", "trainer/added.py": "ADDED = True\n"}
    releases.write_tree(Path("fixed"), releases.TRAINER | changes)
    releases.reelrl("fixes", "new", "001-loss", "--before", source, "--after", "fixed", "--fixes", source / "fixes")
    releases.reelrl("release", "pack", source, "--out", "release")
    shutil.rmtree(source)


def write_archive(private_paths):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    files = sorted(path for path in Path().rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    for path in files:
        assert not find_secret(str(path), path), path
        assert not any(str(private).encode() in path.read_bytes() for private in private_paths), path
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in files:
            archive.add(path, filter=anonymous)


def main():
    checkout = Path(reelrl.__file__).resolve().parents[2]
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if not head.startswith(COMMIT):
        sys.exit(f"reelrl was imported from {checkout}, which is not at {COMMIT}; set PYTHONPATH as shown in this file")
    os.environ["PYTHONPATH"] = f"{checkout}/core{os.pathsep}{checkout}/tests"  # child processes start elsewhere
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_models()
        write_data()
        record_old_runs()
        record_release()
        record_reference_values()
        write_archive([folder, checkout, sys.prefix, ARCHIVE.parents[3]])
    print(f"Wrote {ARCHIVE} ({ARCHIVE.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
