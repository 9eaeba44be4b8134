"""Define what a sandbox holds and may use, as the arguments of `bwrap`."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from reelrl.errors import InputError, ReelError, suggest

MB = 2**20
NOBODY = 65534
OWN = "/opt/reelrl"  # the host's paths are not kept, because a task may want one of them for itself
PYTHON = f"{OWN}/bin/python3"
ENVIRONMENT = {
    "PATH": f"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{OWN}/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    # These libraries would start a thread for each of the host's cores, which counts as a process.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_SYSTEM = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_ETC = ("alternatives", "fonts", "ld.so.cache", "mime.types", "os-release", "protocols", "services", "terminfo")
_FOLDERS = ("/etc", "/home", "/root", "/run", "/tmp", "/var/tmp", "/usr/local/bin", f"{OWN}/bin")
_PROMPT = "PS1='root@sandbox:\\w# '\n"
_FILES = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\n",
    "/etc/group": "root:x:0:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/profile": _PROMPT,
    "/root/.bashrc": _PROMPT,
    "/root/.profile": ". ~/.bashrc\n",
    f"{OWN}/bin/python": '#!/bin/sh\nexec python3 "$@"\n',
}


class SandboxError(ReelError):
    """A sandbox could not start, or has died. A command that fails inside it is not such an error."""


@dataclass(frozen=True)
class SandboxLimits:
    """SandboxLimits bound what one sandbox may use."""

    memory_mb: int = 2048  # for all its processes together
    disk_mb: int = 1024  # for its files, which are kept in the host's memory
    processes: int = 256  # threads count too
    output_bytes: int = MB  # kept of each command's stdout, and of its stderr
    download_mb: int = 64  # for each copy out of the sandbox

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the limits that a user has written, or raise InputError."""
        names = [field.name for field in fields(cls)]
        for name, value in keywords.items():
            if name not in names:
                raise InputError(f"the bubblewrap sandbox has no limit named {name}; {suggest(name, names)}")
            if type(value) is not int or value < 1:
                raise InputError(f"the bubblewrap sandbox's {name} is {value!r}; make it a whole number above 0")
        return cls(**keywords)


def find_program(name: str) -> str | None:
    """Return the path of a program that is where `make harbor` puts it, or beside this Python, or on PATH."""
    folders = [f"{sys.prefix}/harbor/bin", f"{sys.prefix}/bin", *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def is_host_root() -> bool:
    """Return whether this is root with `nobody` to switch to, which root in a rootless container may lack."""
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return os.geteuid() == 0 and any(first <= NOBODY < first + length for first, _, length in ranges)


def sandbox_arguments(limits: SandboxLimits, read_only: Mapping[str, Path], volumes: Mapping[str, int]) -> list[str]:
    """Return the arguments of `bwrap` that make the sandbox's files and start its first process."""
    arguments = ["--unshare-all", "--unshare-user", "--hostname", "sandbox", "--die-with-parent", "--new-session"]
    arguments += ["--size", str(limits.disk_mb * MB), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
    volumes = {"/dev/shm": min(64, limits.disk_mb), **volumes}
    for folder in _FOLDERS:
        arguments += ["--dir", folder]
    for folder, size_mb in volumes.items():
        arguments += ["--size", str(size_mb * MB), "--tmpfs", folder]
    system = [f"{parent}/{name}" for parent in ("/usr", "") for name in _SYSTEM] + [f"/etc/{name}" for name in _ETC]
    for path in filter(Path.exists, map(Path, system)):
        arguments += ["--symlink", str(path.readlink())] if path.is_symlink() else ["--ro-bind", str(path)]
        arguments.append(str(path))
    files = dict(_FILES)
    for name, program in (("python3", sys.executable), ("tmux", find_program("tmux"))):
        if program:
            mounts, files[f"{OWN}/bin/{name}"] = _relocate(name, Path(program).resolve())
            arguments += mounts
    for target, source in {f"{OWN}/init.py": Path(__file__).with_name("init.py"), **read_only}.items():
        arguments += ["--ro-bind", str(source), target]
    rlimits = {
        "RLIMIT_DATA": limits.memory_mb * MB,
        "RLIMIT_FSIZE": limits.disk_mb * MB,
        "RLIMIT_NPROC": limits.processes,
        "RLIMIT_CORE": 0,
    }
    config = {"memory": limits.memory_mb * MB, "rlimits": rlimits, "files": files, "writable": ["/", *volumes]}
    init = ["/bin/sh", "-c", files[PYTHON], "init", "-I", "-S", f"{OWN}/init.py", json.dumps(config)]
    return [*arguments, "--remount-ro", "/dev", "--chdir", "/", "--as-pid-1", *init]


def _relocate(name: str, program: Path) -> tuple[list[str], str]:
    """Return the mounts that bring a program and its libraries into the sandbox, and a script that starts it there."""
    if program.is_relative_to("/usr") and program.parts[2] in _SYSTEM:
        return [], f'#!/bin/sh\nexec {program} "$@"\n'
    prefix, moved = Path(sys.base_prefix) if name == "python3" else program.parent.parent, f"{OWN}/{name}"
    mounts = ["--ro-bind", str(program), f"{moved}/bin/{name}"]
    for folder in ("lib", "lib64"):
        mounts += ["--ro-bind-try", str(prefix / folder), f"{moved}/{folder}"]
        for packages in prefix.glob(f"{folder}/python*/site-packages"):  # the user's own code may be installed there
            hidden = f"{moved}/{packages.relative_to(prefix)}"
            mounts += [] if packages.is_symlink() else ["--tmpfs", hidden, "--remount-ro", hidden]
    # A Python may name its libpython by an absolute path. tmux must not pass such a variable on to the task's shell.
    libraries = f"LD_LIBRARY_PATH={moved}/lib " if name == "python3" else ""
    return mounts, f'#!/bin/sh\n{libraries}exec {moved}/bin/{name} "$@"\n'
