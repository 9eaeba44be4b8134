"""Let bash run a launch script up to the trainer's command, with stand-ins that record it and start nothing.

This guards against accidents in a script that the user trusts. It is not a sandbox.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from reelrl.errors import InputError
from reelrl.launch_scripts.shell import stand_in
from reelrl.launch_scripts.shell.command import EASYR1, TRAINER_MODULE, VERL, Command, Entrypoint, numbered_parameters
from reelrl.launch_scripts.shell.words import unknown

TIME_LIMIT_S = 30
_TRAINER_WORD = rf"(?:-m)?{TRAINER_MODULE}|{VERL.files}|{EASYR1.files}"
_STAND_IN_PATH = re.compile(
    rf"(?<![\w}})$/.~])[\w.~]*(?:/[\w.+-]+)*/(?:{'|'.join(map(re.escape, stand_in.NAMES))})(?![\w./-])"
)
# Every bash reads this first. The trap runs before each command, since activating an environment changes the paths.
_STARTUP = """
set -o functrace
trap '[[ ${PATH-} == "$REELRL_STAND_INS":* ]] || PATH=$REELRL_STAND_INS:${PATH-}
[[ ${PYTHONPATH-} == "$REELRL_STAND_INS":* ]] || export PYTHONPATH=$REELRL_STAND_INS:${PYTHONPATH-}' DEBUG
kill() { :; }
ulimit() { :; }
mkdir() { command mkdir "$@" || :; }
tee() { cat; }
"""
# A real Python that is started by its path imports this before its program, and becomes the stand-in.
_SITECUSTOMIZE = """
import os, sys
python = os.path.join(os.path.dirname(__file__), "python")
os.execv(python, [python] + getattr(sys, "orig_argv", [])[1:])
"""


@dataclass
class _Call:
    """A _Call is one line of the stand-ins' log."""

    name: str
    arguments: list[str]
    folder: str
    trainer_at: int | None  # the index of the argument that names the trainer's module

    def __str__(self) -> str:
        """Name the program, without the arguments that could hold a secret."""
        programs = [word for word in self.arguments if re.fullmatch(r"-c|[\w./-]+\.py", word)]
        return " ".join([self.name, *programs[:1]])


def run_script(text: str, file: Path | None, entrypoint: Entrypoint, parameters: Sequence[str]) -> Command:
    """Run a script with `parameters` as its $1, $2 and so on, and return the first trainer's command that it reaches.

    Bash runs the `file` itself if that holds exactly the text, and otherwise a copy.
    """
    preset: dict[str, str] = {}
    while True:
        calls, ending = _attempt(text, file, parameters, preset)
        trainer = next((call for call in calls if call.trainer_at is not None), None)
        if trainer or (late := _late_default(text, ending)).keys() <= preset.keys():
            break
        preset |= late
    skipped = ", ".join(dict.fromkeys(str(call) for call in calls if call.trainer_at is None))
    if not trainer:
        raise InputError(
            f"under --run, it {ending} before it started {entrypoint.module}"
            + f" (these commands were skipped: {skipped})" * bool(skipped)
            + "; give it what it needs, or remove the line at which it stops"
        )
    module, *words = trainer.arguments[trainer.trainer_at :]
    if not entrypoint.is_started_by(module):
        raise entrypoint.refuse_other(module)
    notes = ["the script was stopped at the first command that starts the trainer, so no later one is translated"]
    notes += [f"these commands of the script were skipped: {skipped}"] * bool(skipped)
    notes += [
        f"the script reads ${name} before it sets its default, so it was run again with {name}={value}"
        for name, value in preset.items()
    ]
    used = parameters[: numbered_parameters(text)]  # "$@" passes these on too
    return Command([word for word in words if word not in used], Path(trainer.folder), notes)


def _late_default(text: str, ending: str) -> dict[str, str]:
    """Return the script's own default for the variable at which `set -u` stopped it, if it sets one further down."""
    unbound = re.search(r"(\w+): unbound variable", ending)
    default = unbound and re.search(rf"""\b{unbound[1]}="?\$\{{{unbound[1]}:-([\w./-]*)\}}""", text)
    return {unbound[1]: default[1]} if unbound and default else {}


def _attempt(
    text: str, file: Path | None, parameters: Sequence[str], preset: dict[str, str]
) -> tuple[list[_Call], str]:
    """Run the script once, with the variables in `preset`, and return the stand-ins' calls and how it ended."""
    with TemporaryDirectory(prefix="reelrl-") as name:
        scratch = Path(name)
        if not (file and file.is_file() and file.read_bytes() == text.encode()):
            (file := scratch / "script.sh").write_bytes(text.encode())
        ending = _run([str(file), *parameters], text, preset, scratch)
        calls = [_Call(**json.loads(line)) for line in (scratch / "calls").read_text().split("\n")[:-1]]
    for call in calls:
        call.arguments = [_mark_unknown(word, scratch) for word in call.arguments]
    return calls, ending


def _mark_unknown(word: str, scratch: Path) -> str:
    word = word.replace(stand_in.PLACEHOLDER, unknown("it holds the output of a command that --run skips"))
    return word.replace(str(scratch), unknown("it holds the script's own folder, and --run ran a copy of the script"))


def _run(arguments: list[str], text: str, preset: dict[str, str], scratch: Path) -> str:
    """Run the script until it reaches a trainer, ends or runs out of time, and say how it ended.

    Every process of the script inherits one end of a socket. The other end therefore closes only when all have ended,
    including a trainer's command that was put in the background.
    """
    if not (bash := shutil.which("bash")):
        raise InputError("--run needs bash; install it")
    ours, theirs = socket.socketpair()
    with ours, theirs, (scratch / "output").open("w+b") as output:
        script = subprocess.Popen(
            [bash, "--", *arguments],
            env=os.environ | preset | _install_stand_ins(scratch, theirs.fileno(), text),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        try:
            theirs.close()
            ours.settimeout(TIME_LIMIT_S)
            ours.recv(1)
            ending = "ended"
        except TimeoutError:
            ending = f"was stopped after {TIME_LIMIT_S} seconds"
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
                os.killpg(script.pid, signal.SIGKILL)
            script.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - 8192))
        lines = output.read().decode(errors="replace").splitlines()
    noise = ("+", "[[ ", stand_in.PLACEHOLDER)  # from set -x, and from the stand-ins
    messages = [line for line in lines if line.strip() and not line.startswith(noise)]
    return ending + (f' with "{messages[-1][:300]}"' if messages else "")


def _install_stand_ins(scratch: Path, socket_number: int, text: str) -> dict[str, str]:
    """Write the stand-ins, and return the environment variables that make bash and Python use them."""
    (folder := scratch / "bin").mkdir()
    (log := scratch / "calls").touch()
    program = [sys.executable, "-I", "-S", stand_in.__file__, str(log), str(socket_number), _TRAINER_WORD]
    (wrapper := scratch / "stand-in").write_text(f'#!/bin/sh\nexec {shlex.join(program)} "$0" "$@"\n')
    wrapper.chmod(0o700)
    if not os.access(wrapper, os.X_OK):  # bash would pass over the stand-ins, and find the real commands
        raise InputError(f"--run can't execute files in {scratch.parent}; set TMPDIR to a folder where it can")
    for name in stand_in.NAMES:
        (folder / name).symlink_to(wrapper)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    # A function may be named like a path, which covers an interpreter that only the script's own machine has.
    paths = {os.path.expanduser(path) for path in _STAND_IN_PATH.findall(text)}  # noqa: PTH111 (Path would drop "./")
    functions = [f'{path}() {{ {Path(path).name} "$@"; }}\n' for path in paths if shlex.quote(path) == path]
    (startup := scratch / "startup.sh").write_text(_STARTUP + "".join(functions))
    return {"BASH_ENV": str(startup), "REELRL_STAND_INS": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}
