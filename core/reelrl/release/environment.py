"""Record a Python environment as exact versions, with a script that restores it."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from reelrl.errors import InputError, brief
from reelrl.files import write_json
from reelrl.release.spec import EnvironmentSpec

log = logging.getLogger(__name__)

# Runs in the environment itself, which need not have reelrl. torch is not imported: its version file says enough.
_PROBE = """
import importlib.metadata, importlib.util, json, os, platform, runpy
torch = importlib.util.find_spec("torch")
build = runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py")) if torch else {}
found = [(d.metadata["Name"], d.version, d.read_text("direct_url.json"), str(d.locate_file("")))
         for d in importlib.metadata.distributions()]
print(json.dumps({"python": platform.python_version(), "platform": platform.system() + " " + platform.machine(),
                  "cuda": build.get("cuda"), "found": found}))
"""
_RESTORE = """\
#!/usr/bin/env bash
# Restores the environment "{name}". Usage: [PYTHON=python{short}] bash restore.sh [FOLDER]
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
root="$(cd "$here/../.." && pwd)"
target="${{1:-$root/{folder}}}"
python="${{PYTHON:-$(command -v python{short} || echo python3)}}"
"$python" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "{short}")' ||
    echo "warning: this environment was recorded on Python {short}; set PYTHON to that version if pip fails" >&2
"$python" -m venv "$target"
"$target/bin/python" -m pip install --quiet --no-deps {index}--requirement "$here/requirements.txt"
{install}echo "Restored {name} in $target"
"""
_INSTALL = '"$target/bin/python" -m pip install --quiet --no-deps --no-index --no-build-isolation --editable "$root"\n'


def record_environment(name: str, spec: EnvironmentSpec, source: Path, out: Path, folder: str) -> dict[str, Any]:
    """Write an environment's requirements, description and restore.sh in `out`, and return the description.

    `folder` is where the script creates the virtual environment, relative to the release.
    """
    python = source / Path(spec.python).expanduser() if spec.python else Path(sys.executable)
    facts = json.loads(_run(name, python, "-I", "-c", _PROBE).splitlines()[-1])
    packages, requirements = {}, {}
    for package, (version, origin) in _installed(facts.pop("found")).items():
        if "dir_info" not in origin:
            packages[package] = version
            requirements[package] = _requirement(package, version, origin, spec.wheels)
        elif not spec.install_source or not unquote(f"{origin['url']}/").startswith(f"file://{source.resolve()}/"):
            log.warning(f"{package} was installed from a folder, so restore.sh can't fetch it for {name} by name")
    nccl = [version for package, version in sorted(packages.items()) if package.startswith("nvidia-nccl")]
    facts |= {"nccl": nccl[-1] if nccl else None, "packages": dict(sorted(packages.items()))}
    write_json(out / "environment.json", facts)
    (out / "requirements.txt").write_text("".join(f"{line}\n" for _, line in sorted(requirements.items())))
    if spec.wheels:
        _run(name, python, "-m", "pip", "wheel", "--no-deps", "-r", out / "requirements.txt", "-w", out / "wheels")
        (out / "requirements.txt").write_text("".join(f"{p}=={v}\n" for p, v in facts["packages"].items()))
    script = _RESTORE.format(
        name=name,
        short=facts["python"].rpartition(".")[0],
        folder=folder,
        index='--no-index --find-links "$here/wheels" ' if spec.wheels else "",
        install=_INSTALL if spec.install_source else "",
    )
    (out / "restore.sh").write_text(script)
    (out / "restore.sh").chmod(0o755)
    return facts | {"folder": folder}


def _installed(found: list[list[Any]]) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return each package's version and origin.

    A package installed from a folder must never be requested from an index, where its name may be someone else's.
    """
    installed: dict[str, tuple[str, dict[str, Any]]] = {}
    for name, version, direct_url, location in found:
        origin = json.loads(direct_url or "{}")
        if not origin and not {"site-packages", "dist-packages"} & set(Path(location).parts):
            origin = {"dir_info": {}, "url": f"file://{location}"}  # an egg-info beside its source
        if name and name != "pip":  # the first on the path is the one in use
            installed.setdefault(re.sub(r"[-_.]+", "-", name).lower(), (version, origin))
    return installed


def _requirement(package: str, version: str, origin: dict[str, Any], wheels: bool) -> str:
    url = re.sub(r"(?<=://)[^/@]*@", "", origin.get("url", ""))
    if url and (wheels or not url.startswith("file:")):
        vcs = origin.get("vcs_info")
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{package} @ " + (f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url) + folder
    if (url or "+" in version) and not wheels:
        log.warning(f"{package} {version} did not come from PyPI, so a recipient may not find it; pack with --wheels")
    return f"{package}=={version}"


def _run(name: str, python: Path, *arguments: str | Path) -> str:
    try:
        result = subprocess.run([python, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise InputError(f"environments.{name}.python: {python} can't be run ({brief(error)}); correct it") from error
    if result.returncode:
        last = (result.stderr.strip().splitlines() or ["no message"])[-1]
        raise InputError(f"the environment {name} can't be recorded ({last}); fix it, or leave it out of release.yaml")
    return result.stdout
