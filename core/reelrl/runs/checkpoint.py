"""Save, find, verify and prune checkpoint folders. The trainer supplies the tensors in them."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from reelrl.config.schema import ModelSettings
from reelrl.errors import InputError
from reelrl.files import atomic, file_digests, link_or_copy, read_json, remove_folder, write_json
from reelrl.masking import mask_options

if TYPE_CHECKING:
    from reelrl.distributed.ranks import Ranks

STATE, NAME = "state.json", r"global_step_\d+"


@dataclass(frozen=True)
class Progress:
    """Progress holds the state that resuming needs, apart from tensors.

    There is no random state to save, because every seed is derived from the step and the sample.
    """

    step: int
    position: dict[str, int]  # in the training data
    metrics: dict[str, Any]  # of that step
    updates: int = 0  # optimizer steps applied so far
    nonfinite_streak: int = 0  # consecutive optimizer steps skipped for a non-finite gradient
    critic_updates: int = 0
    critic_nonfinite_streak: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """A Checkpoint is a `global_step_N` folder, as its `state.json` describes it."""

    path: Path
    progress: Progress
    settings: dict[str, Any]
    digests: dict[str, str]  # of the starting model and the data
    files: dict[str, str]  # the SHA-256 of each tensor file, by name

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (path / STATE).is_file():
            raise InputError(f"{path} is not a checkpoint: it has no {STATE}; give a checkpoints/global_step_N folder")
        state = read_json(path / STATE)
        try:
            return cls(path, Progress(**state["progress"]), state["settings"], state["digests"], state["files"])
        except (KeyError, TypeError) as error:
            raise InputError(f"{path / STATE} is incomplete; remove {path} to use an earlier checkpoint") from error

    def paths(self, kind: str) -> list[Path]:
        """Return the files of one kind, such as `weights.safetensors`, or its shards if several ranks wrote it."""
        return [self.path / name for name in sorted(self.files) if re.fullmatch(rf"{kind}(-\d+)?\.safetensors", name)]

    def verify(self, names: list[str]) -> None:
        """Raise InputError if one of these files is missing or does not match its recorded digest."""
        present = [name for name in names if (self.path / name).is_file()]
        found = dict(zip(present, file_digests(self.path / name for name in present), strict=True))
        for name in (name for name in names if found.get(name) != self.files[name]):
            raise InputError(
                f"{self.path / name} is missing or damaged; copy it again, or remove {self.path} to use an earlier one"
            )

    def check_model(self, digest: str, name: str) -> None:
        """Raise InputError unless training started from this model, which supplies all the frozen weights."""
        if self.digests["model"] != digest:
            started = ModelSettings.model_validate(self.settings["model"]).sources
            remedy = " and ".join(f"{key} to {path}" for key, path in started.items())
            raise InputError(f"{self.path} started from other model files than {name}'s; set {remedy}")


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoint folders, oldest first. One that is still being written has another name."""
    return sorted((path for path in folder.glob("global_step_*") if re.fullmatch(NAME, path.name)), key=step_of)


def step_of(checkpoint: Path | str) -> int:
    """Return the step in a checkpoint folder's name."""
    return int(str(checkpoint).rpartition("_")[2])


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    paths = list_checkpoints(folder)
    return Checkpoint.read(paths[-1]) if paths else None


def save_checkpoint(
    folder: Path,
    progress: Progress,
    settings: dict[str, Any],
    digests: dict[str, str],
    ranks: "Ranks",
    write_tensors: Callable[[Path], list[Path]],
) -> Path:
    """Save a checkpoint atomically, and return its path. All ranks must call this.

    Each rank's `write_tensors` writes into one shared temporary folder, and returns the files that it wrote.
    Rank 0 then adds `state.json` and renames the folder.
    """
    path = folder / f"global_step_{progress.step}"
    with ExitStack() as stack:

        def begin() -> Path:
            (scratch := stack.enter_context(atomic(path))).mkdir()
            return scratch

        written = write_tensors(scratch := ranks.run_on_rank0(begin))
        found = ranks.run_and_gather(
            lambda: list(zip((file.name for file in written), file_digests(written), strict=True))
        )
        files = dict(sorted(pair for pairs in found for pair in pairs))
        state = {"progress": asdict(progress), "settings": mask_options(settings), "digests": digests, "files": files}
        ranks.run_on_rank0(lambda: write_json(scratch / STATE, state, exact=True))
        ranks.run_on_rank0(stack.close)
    return path


def link_checkpoint(path: Path, folder: Path) -> None:
    """Put a checkpoint into another folder of checkpoints, without copying its tensors where they can be linked."""
    with atomic(folder / path.name) as scratch:
        for name in (*Checkpoint.read(path).files, STATE):
            link_or_copy(path / Path(name).name, scratch / Path(name).name, link=name != STATE)


def prune_checkpoints(folder: Path, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints. With `keep` at 0, delete none."""
    for path in list_checkpoints(folder)[:-keep] if keep else []:
        remove_folder(path)
