"""This program takes the place of `python`, `ray` and other commands while `--run` runs a launch script.

It is started as `stand_in.py LOG SOCKET TRAINER_PATTERN NAME ARGUMENT...`, and can import only the standard library.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path

_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 16)))
_LAUNCHERS = (*_PYTHONS, "ray", "uv", "torchrun", "srun", "conda")
_INSTALLERS = ("pip", "pip3", "mamba", "micromamba", "module", "apt", "apt-get")
_NETWORK = ("curl", "wget", "hf", "huggingface-cli", "wandb", "scp", "rsync")
_ELSEWHERE = ("ssh", "docker", "kubectl", "sbatch", "tmux", "screen", "sudo")  # these run commands past the stand-ins
NAMES = (*_LAUNCHERS, *_INSTALLERS, *_NETWORK, *_ELSEWHERE, "rm", "pkill", "killall", "sleep")
# This is printed in place of a result. It is no valid number or name, so bash can't silently compute with it.
PLACEHOLDER = "@not-run@"
# Scripts import these to find out whether the machine has other accelerators than NVIDIA's.
_OTHER_ACCELERATORS = re.compile(r"\b(torch_(npu|mlu|musa|xla)|habana_frameworks|intel_extension_for_pytorch)\b")


def main(log: str, socket: str, trainer_pattern: str, path: str, *arguments: str) -> int:
    """Record the call, and return the exit code that the script should see."""
    name = Path(path).name
    found = (i for i, word in enumerate(arguments) if name in _LAUNCHERS and re.fullmatch(trainer_pattern, word))
    start = next(found, None)
    if start is None and name == "ray" and arguments[:2] == ("job", "submit") and "--" in arguments[:-1]:
        job = arguments[arguments.index("--") + 1 :]  # such as `bash train.sh`, which then meets the stand-ins too
        os.execvp(job[0], job)
    with Path(log).open("ab", buffering=0) as file:  # one write, since calls in the background may overlap
        call = {"name": name, "arguments": arguments, "folder": str(Path.cwd()), "trainer_at": start}
        file.write(json.dumps(call).encode() + b"\n")
    if start is not None:
        os.write(int(socket), b"!")
        os.read(int(socket), 1)  # wait to be killed, so that nothing after the trainer's command runs
        os.killpg(0, signal.SIGKILL)  # `timeout` and `setsid` start a process group of their own, which is still there
    code = arguments[arguments.index("-c") + 1] if "-c" in arguments[:-1] else None
    if code and _OTHER_ACCELERATORS.search(code):
        return 1
    if name in (*_PYTHONS, "uv", "curl", "wget") and (code is None or re.search("print|stdout", code)):
        print(PLACEHOLDER)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
