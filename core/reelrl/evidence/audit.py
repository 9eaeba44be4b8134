"""Replay a few steps of a recorded run from the checkpoint before them, and find the first value that differs."""

import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from reelrl.errors import InputError, ReelError
from reelrl.evidence.comparison import Comparison, environment_changes
from reelrl.evidence.recorded import RecordedRun, read_trajectories
from reelrl.files import remove_folder, write_json
from reelrl.runs.checkpoint import link_checkpoint, list_checkpoints, step_of
from reelrl.runs.folder import NOT_REPEATABLE, VALIDATED, RunFolder
from reelrl.runs.mirror import Mirror

ROUNDING = {"rel_tol": 1e-3, "abs_tol": 1e-4}  # of what the model computes
EXACT = {"rel_tol": 1e-9, "abs_tol": 1e-12}  # of what follows from the sampled tokens alone
_FROM_TOKENS = re.compile(r"reward|accuracy|val/(?!loss)|groups/|tools/|\w*length|episode")
_NO_EPISODE = ("a further episode", None, None)
_NOISE = "logprob_gap/"  # this is itself the size of a rounding error


def parse_steps(text: str) -> range:
    """Return the steps from A to B, both included."""
    found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise InputError(
            f"--steps {text} is not A:B; give the first and the last step to replay, from 1, such as 11:12"
        )
    return range(int(found[1]), int(found[2] or found[1]) + 1)


class Audit:
    """An Audit replays some steps of one run, from the newest checkpoint before them, or else from the run's start."""

    def __init__(self, recorded: RecordedRun, steps: range) -> None:
        if steps[-1] > recorded.last_step:
            raise InputError(f"--steps: {recorded.name} ends at step {recorded.last_step}; choose earlier steps")
        self._recorded, self._steps = recorded, steps
        self._shipped = {step_of(path): path for path in list_checkpoints(recorded.folder.checkpoints)}
        mirrored = recorded.mirrored_steps if recorded.settings.mirror.url else []
        self._start = max((step for step in (*self._shipped, *mirrored) if step < steps[0]), default=0)

    def describe(self) -> str:
        """Say which steps will run, and where their checkpoint comes from."""
        origin = "the release's checkpoint" if self._start in self._shipped else f"{self._recorded.settings.mirror.url}"
        origin = origin if self._start else "its start"
        more = ", since it has no later checkpoint before those that you chose" * (self._start + 1 < self._steps[0])
        return f"{self._recorded.name}: steps {self._start + 1} to {self._steps[-1]} will run, from {origin}{more}."

    def overrides(self) -> list[str]:
        """Return the settings that stop the run after the last step, and that spare it all other work."""
        is_validated = any(step in self._steps for step in self._recorded.curve(VALIDATED))
        # Releases from before `train.stop_step` know only the first, which would change a decaying learning rate.
        key = "train.steps" if self._recorded.settings.train.schedule == "constant" else "train.stop_step"
        return [f"{key}={self._steps[-1]}", "train.save_freq=0", *["train.test_freq=0"] * (not is_validated)]

    def prepare(self, folder: Path) -> None:
        """Make a run folder that holds the checkpoint, so that training resumes from there."""
        if folder.exists():
            remove_folder(folder)
        replay = RunFolder(folder)
        if self._start in self._shipped:
            link_checkpoint(self._shipped[self._start], replay.checkpoints)
        elif self._start:
            Mirror(replay, self._recorded.settings).restore(self._start)
            if not list_checkpoints(replay.checkpoints):
                raise ReelError(
                    f"{self._recorded.settings.mirror.url} no longer has step {self._start}; ask the author"
                )
        if self._start:  # with this record, the trainer also checks that the model, data and settings are the author's
            write_json(folder / "run.json", self._recorded.record | {"status": "interrupted"})

    def compare(self, replayed: RecordedRun) -> Comparison:
        """Compare each step's metrics, and the tokens and rewards of its episodes where the release has them."""
        name, environment = self._recorded.name, environment_changes(self._recorded, replayed)
        rounded, count = None, 0
        for step in self._steps:
            for key, old, new in self._values(step, replayed):
                count += 1
                if old == new or (old != old and new != new):
                    continue
                change = f"at step {step}, {key}: {old} -> {new}"
                if not _is_rounding(key, old, new):
                    return Comparison(name, "different", [f"first {change}"], environment)
                rounded = rounded or f"the first difference is {change}"
        compared = f"{count:,} recorded values of steps {self._steps[0]} to {self._steps[-1]}"
        return Comparison(
            name, "within rounding" if rounded else "identical", [*filter(None, [compared, rounded])], environment
        )

    def _values(self, step: int, replayed: RecordedRun) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name, the recorded value and the replayed value of all that a step recorded."""
        runs = self._recorded, replayed
        old, new = (next((line for line in run.metrics if line["step"] == step), {}) for run in runs)
        if not old:
            yield "the line in metrics.jsonl", "missing", "present"
        # The rewards come first, since the loss and the gradient follow from them.
        keys = [key for key in old if not key.startswith(NOT_REPEATABLE)]
        keys.sort(key=lambda key: not key.startswith("reward"))
        yield from ((key, old[key], new.get(key)) for key in keys)
        for kind in ("train", "val"):
            paths = [run.folder.trajectory_path(kind, step) for run in runs]
            if paths[0].exists():
                own, other = (_episodes(path) if path.exists() else () for path in paths)
                for (label, ids, reward), (_, new_ids, new_reward) in zip_longest(own, other, fillvalue=_NO_EPISODE):
                    yield f"the tokens of {label}", "as recorded", "as recorded" if ids == new_ids else "others"
                    yield f"reward of {label}", reward, new_reward


def _episodes(path: Path) -> Iterator[tuple[str, Any, Any]]:
    for line in read_trajectories(path):
        for number, episode in enumerate(line.get("episodes", ())):
            yield (
                f"question {line.get('id')}, sample {number}",
                episode.get("ids"),
                episode.get("reward", {}).get("value"),
            )


def _is_rounding(key: str, old: Any, new: Any) -> bool:
    if not (isinstance(old, int | float) and isinstance(new, int | float)):
        return False
    return key.startswith(_NOISE) or math.isclose(old, new, **(EXACT if _FROM_TOKENS.match(key) else ROUNDING))
