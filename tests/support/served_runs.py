"""The run that real servers and recorded replies both have to pass, and a look at the processes that a run leaves."""

from pathlib import Path

from runs import lines, weights
from samples import encoded, noise, row, write_rows

TOLERANCE = 1e-3
SETTINGS = [
    "model.device=cpu",
    "model.freeze_vision=false",
    "data.image.max_pixels=16384",
    "data.video.max_pixels=4096",
    "reward.function=toy_rewards:letters",
    "reward.workers=1",
    "rollout.temperature=0.7",
    "rollout.samples=6",
    "rollout.max_new_tokens=8",
    "rollout.max_turns=2",
    "tools.describe=false",
    "tools.unit=thousandths",
    "tools.clip_frames=2",
    "train.prompts_per_step=3",
    "train.steps=3",
    "train.lr=1e-3",
]


def arguments(model, folder, *more, kinds=("text", "image", "video")):
    """Each step has the same media, so that a server's caches would show. Frames are exact on every machine."""
    frames = [{"bytes": encoded(noise(64, 64, seed))} for seed in range(4)]
    rows = {
        "text": row("Why?"),
        "image": row("<image>What is this?", [noise(128, 64)]),
        "video": row("<video>What happens?", videos=[{"video": frames}]),
    }
    shard = write_rows(folder / "rows.parquet", [rows[kind] for kind in kinds])
    return [f"model.path={model}", f"data.train={shard}", f"run.dir={folder / 'run'}", *SETTINGS, *more]


def gaps(history):
    return [{key: gap for key, gap in line.items() if key.startswith("logprob_gap/")} for line in history]


def assert_agrees(history, tolerance=TOLERANCE, kinds=("text", "image", "video")):
    for found in gaps(history):
        assert found.keys() == {f"logprob_gap/{kind}" for kind in kinds} and max(found.values()) < tolerance, found


def assert_whole_run(history, folder, start):
    """Check for three steps that agree, images and clips from tools, and a tower that differs from `start`'s."""
    assert [line["step"] for line in history] == [1, 2, 3]
    assert_agrees(history)
    groups = [group for path in (folder / "run/trajectories").iterdir() for group in lines(path)]
    observations = [seen for group in groups for episode in group["episodes"] for seen in episode["observations"]]
    assert {medium["kind"] for seen in observations for medium in seen["media"]} == {"image", "video"}
    before = start.model.state_dict()
    assert any(
        "visual" in name and (weight - before[name]).abs().max() > 1e-3
        for name, weight in weights(folder / "run").items()
    )


def processes_with(marker):
    """Return the ids of the live processes with this marker in their environment, which a run's children inherit."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found
