"""Describe how each trainer is started, and what is learnt from a script that starts one."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from reelrl.errors import InputError


@dataclass(frozen=True)
class Entrypoint:
    """An Entrypoint is the Python module that starts one trainer."""

    trainer: str
    module: str
    modules: str  # a regular expression for the module, and for others that read the same config
    files: str  # the same for `python path/to/file.py`

    def is_started_by(self, word: str) -> bool:
        """Return whether an argument of Python names this trainer's module or its file."""
        return bool(re.fullmatch(rf"(?:-m)?{self.modules}|{self.files}", word))

    def refuse_other(self, word: str) -> InputError:
        """Return the error for a script that starts another module than this one."""
        if other := next((other for other in (VERL, EASYR1) if other.is_started_by(word)), None):
            return InputError(f"it starts {other.trainer}; use `reelrl from-{other.trainer.lower()}`")
        if "sft_trainer" in word:
            return InputError(f"it starts {word}, and only RL is translated; for SFT, see `reelrl sft --help`")
        if re.search("one_step_off|fully_async", word):
            return InputError(
                f"it starts {word}, which samples while it trains; write {self.module} there, remove the recipe's own "
                "options, and train the result with rollout.lag=1, and with server.gpus or rollout.url for the samplers"
            )
        return InputError(
            f"it starts {word}, whose defaults are not known; to take {self.trainer}'s, write {self.module} there"
        )


VERL = Entrypoint(
    "verl", "verl.trainer.main_ppo", r"verl\.trainer\.main_ppo(?:_sync)?", r"[^\s=]*main_ppo(?:_sync)?\.py"
)
EASYR1 = Entrypoint("EasyR1", "verl.trainer.main", r"verl\.trainer\.main", r"[^\s=]*trainer/main\.py")
# This matches the modules of both, and those of verl's recipes and of its SFT trainers.
TRAINER_MODULE = r"(?:recipe|verl)\.[\w.]*(?:main|sft_trainer)\w*"


def numbered_parameters(script: str) -> int:
    """Return the highest N for which a script reads $N, outside its comment lines."""
    code = re.sub(r"(?m)^\s*#.*", "", script)
    return max((int(braced or bare) for braced, bare in re.findall(r"\$(?:\{(\d{1,3})|(\d))", code)), default=0)


@dataclass
class Command:
    """A Command holds the trainer's arguments, the folder that it starts in, and what the user should be told."""

    words: list[str]
    folder: Path = field(default_factory=Path)
    notes: list[str] = field(default_factory=list)
    file: Path | None = None  # the script or the config that it came from

    def folder_with(self, *names: object) -> Path:
        """Return the folder to start in: the command's, or the nearest above its file that has one of the named files.

        Scripts are written to be started from their repository's root, which the user need not be in.
        """
        folders = [self.folder, *(self.file.resolve().parents if self.file else ())]
        files = [name for name in names if name and isinstance(name, str)]
        return next((own for own in folders if any((own / name).is_file() for name in files)), self.folder)
