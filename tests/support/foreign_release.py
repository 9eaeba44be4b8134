"""Build a small release of the shape that other teams publish, with `tar` and `sha256sum` alone."""

import json
import shutil

from releases import run, write_tree
from samples import noise, noise_video, row, write_rows

ARCHIVES = ["core.tar", "environment.tar.gz", "validation_media.tar.xz"]
LAUNCH = """#!/bin/bash
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=checkpoints/sft \\
  data.train_files="[data/images/0.parquet,data/videos/0.parquet]" data.val_files=data/images/0.parquet \\
  data.train_batch_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.rollout.n=2 \\
  actor_rollout_ref.rollout.name=hf data.max_response_length=4 data.max_prompt_length=2000 \\
  trainer.total_training_steps=2
"""


def build(folder, model=None):
    """Return the release's folder. `SHA256SUMS` has only the archives, and nothing lists the README."""
    trees = write_tree(
        folder / "trees",
        {
            "core/trainer/loss.py": "LOSS = 1\n",
            "env/bin/tool": "#!/bin/sh\n",
            "env/lib/libx.so.1": "x",
            "validation/a.txt": "a",
        },
    )
    (trees / "env/bin/python").symlink_to("/usr/bin/python3")
    (trees / "env/lib/libx.so").symlink_to("libx.so.1")
    (trees / "env/lib64").symlink_to("lib")
    (trees / "env/lib/copy.so").hardlink_to(trees / "env/lib/libx.so.1")
    (trees / "env/include").mkdir()
    release = write_tree(
        folder / "release",
        {
            "README.md": "# Required cumulative fix\nRun fixes/apply_fixes.py.\n",
            "fixes/apply_fixes.py": "open('ran', 'w')\n",
            "commands/1_dense.sh": LAUNCH,
        },
    )
    for archive, tree in zip(ARCHIVES, ("core", "./env", "validation"), strict=True):
        run("tar", "-caf", release / archive, tree, cwd=trees)
    (release / "data/videos").mkdir(parents=True)
    noise_video(release / "data/videos/0.mp4", 4)
    write_rows(release / "data/images/0.parquet", [row(f"<image>{i}?", [noise(64, 64, i)]) for i in range(4)])
    write_rows(release / "data/videos/0.parquet", [row(f"<video>{i}?", videos=["/home/a/0.mp4"]) for i in range(4)])
    if model:
        shutil.copytree(model, release / "checkpoints/sft")
    (release / "SHA256SUMS").write_text(run("sha256sum", *ARCHIVES, cwd=release))
    others = [str(path.relative_to(release)) for path in sorted(release.glob("*/**/*")) if path.is_file()]
    digests = [line.split()[0] for line in run("sha256sum", *others, cwd=release).splitlines()]
    entries = [
        {"path": path, "bytes": (release / path).stat().st_size, "sha256": digest}
        for path, digest in zip(others, digests, strict=True)
    ]
    (release / "RELEASE_FILES.json").write_text(json.dumps({"version": "v1.2", "total_bytes": 9, "files": entries}))
    return release
