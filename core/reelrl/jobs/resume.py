"""Decide where a run starts, and refuse to go on with a different experiment."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelrl.checks.inputs import Inputs
from reelrl.config import Settings, experiment_changes
from reelrl.config.functions import CORRECTABLE, named_functions
from reelrl.errors import InputError
from reelrl.runs.checkpoint import Checkpoint, Progress, newest_checkpoint
from reelrl.runs.folder import VALIDATED, RunFolder, has_trained
from reelrl.user_code import is_from_python
from reelrl.user_code.sources import source_files

_ORDER_SETTINGS = ("data.weights", "data.shuffle", "data.val_fraction", "data.max_train_rows", "train.seed")


@dataclass(frozen=True)
class Start:
    """A Start is the point that a run goes on from."""

    progress: Progress
    checkpoint: Checkpoint | None = None
    keeps_history: bool = True  # false where the folder holds only another experiment's false start
    branch_changes: tuple[str, ...] = ()  # how a branch differs from the experiment that wrote its checkpoint


def find_start(folder: RunFolder, inputs: Inputs) -> Start:
    """Return the run's newest checkpoint, the one that it branches from, or its very beginning."""
    record, own = folder.record(), newest_checkpoint(folder.checkpoints)
    changes = _changes(record["settings"], record["digests"], inputs) if record else []
    if record and record["job"] != inputs.job:
        changes = [f"it is a run of `reelrl {record['job']}`"]
    if record and changes and (own or any(map(has_trained, folder.metrics()))):
        branch = f", with run.branch_from={own.path} to go on from its checkpoint" if own else ""
        specs = [spec for own in named_functions(Settings.model_validate(record["settings"])).values() for spec in own]
        # Its own settings help only where one of those differs, and not where a file does.
        can_resume = not any(map(is_from_python, specs)) and not _edited(record["settings"], record["digests"], inputs)
        ranks = f" (under torchrun, for its {recorded_ranks(record)} ranks)" * (recorded_ranks(record) > 1)
        resume = f"resume it under its own settings with `reelrl {record['job']} {folder.path}`{ranks}, " * can_resume
        raise InputError(
            f"{folder.path} holds a different experiment: {', '.join(changes)}; "
            f"undo that, {resume}or set another run.dir (EXP_NAME in a launch command){branch}"
        )
    if own:
        return Start(own.progress, own)
    if inputs.settings.run.branch_from:
        parent = Checkpoint.read(Path(inputs.settings.run.branch_from).expanduser())
        others = [c for c in _changes(parent.settings, parent.digests, inputs) if not c.startswith("run.branch_from")]
        return Start(_branch(parent, inputs), parent, not changes, tuple(others))
    return Start(Progress(0, {}, {"step": 0}), None, not changes)


def recorded_ranks(record: dict[str, Any]) -> int:
    """Return the number of ranks on which the run last trained."""
    return int(record.get("machine", {}).get("ranks", 1))


def is_finished(folder: RunFolder, inputs: Inputs) -> bool:
    """Return whether the same command has already run to its end here, so that there is nothing to load."""
    record, history = folder.record(), folder.metrics()
    done = bool(record and history and record["status"] == "finished")
    return done and history[-1]["step"] >= inputs.settings.train.steps and (not inputs.val or VALIDATED in history[-1])


def corrections(record: dict[str, Any], inputs: Inputs) -> list[str]:
    """Describe the rewards and tools whose source has changed since the run last trained."""
    found = []
    for key in CORRECTABLE:
        if (digest := inputs.source_digests.get(key)) and record["digests"].get(key, digest) != digest:
            specs = named_functions(inputs.settings).get(key, ["reward.judge.prompt"])
            imports = ", or a module that it imports," * any(source_files(spec)[1:] for spec in specs)
            found.append(f"the {'code' if is_from_python(specs[0]) else 'file'} of {' or '.join(specs)}{imports}")
    return found


def _changes(settings: dict[str, Any], digests: dict[str, str], inputs: Inputs) -> list[str]:
    content = [f"the content of {key}{_files(key, inputs.settings)}" for key in _other_content(digests, inputs)]
    return experiment_changes(settings, inputs.settings) + content


def _other_content(digests: dict[str, str], inputs: Inputs) -> list[str]:
    return [key for key, digest in inputs.digests.items() if digests.get(key, digest) != digest]


def _edited(settings: dict[str, Any], digests: dict[str, str], inputs: Inputs) -> bool:
    """Return whether a function has other source under the same name, or content differs and no setting does."""
    before, now = named_functions(Settings.model_validate(settings)), named_functions(inputs.settings)
    keys = _other_content(digests, inputs)
    if any(key in now and now[key] == before.get(key) for key in keys):
        return True
    return bool(keys) and not experiment_changes(settings, inputs.settings)


def _files(key: str, settings: Settings) -> str:
    """Name the source files that a setting's hash covers, if it names a function."""
    files = [os.path.relpath(file) for spec in named_functions(settings).get(key, ()) for file in source_files(spec)]
    imports = f", or what it imports: {', '.join(files[1:9])}{', ...' * bool(files[9:])}" * bool(files[1:])
    return f" ({files[0]}{imports})" if files else ""


def _branch(parent: Checkpoint, inputs: Inputs) -> Progress:
    """Return a branch's progress. It keeps its parent's place in the data only if the order is the same."""
    parent.check_model(inputs.model.digest, inputs.model.name)
    changes = _changes(parent.settings, parent.digests, inputs)
    reordered = any(change.startswith(_ORDER_SETTINGS) or change.endswith("data.train") for change in changes)
    position = {} if reordered else parent.progress.position
    return replace(parent.progress, position=position, metrics={"step": parent.progress.step})
