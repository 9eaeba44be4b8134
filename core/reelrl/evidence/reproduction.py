"""Take a release from its download to the comparison with its recorded runs. Steps that are done are not repeated."""

import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reelrl.config import load_settings
from reelrl.data.inventory import check_data
from reelrl.errors import InputError, ReelError, suggest
from reelrl.evidence.bundle import INDEX
from reelrl.evidence.comparison import Comparison, compare
from reelrl.evidence.recorded import Recorded
from reelrl.files import file_digest, joint_digest, read_json, write_json
from reelrl.release.contents import EVIDENCE, PATCHER
from reelrl.release.fetch import fetch
from reelrl.release.listing import LISTING
from reelrl.release.unpack import unpack
from reelrl.types import ShowProgress

STATE, CONVERTER = ".reproduce.json", "tools/convert_video_metadata.py"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    title: str
    words: list[str]
    once: bool = True

    def __str__(self) -> str:
        return shlex.join(self.words)


class Reproduction:
    def __init__(self, release: str, work: Path, show: ShowProgress) -> None:
        """Fetches, verifies and unpacks, for which none of the release's code runs."""
        self.work, source = work.absolute(), Path(release).expanduser()
        if not source.exists() and (source.parent.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", release)):
            raise InputError(f"{release} does not exist; give a packed release's folder, or owner/name on the Hub")
        if not (self.work / STATE).exists():
            if not (self.work / LISTING).exists() and self.work.exists() and any(self.work.iterdir()):
                raise InputError(f"{work} holds other files; choose a new folder with --out")
            write_json(self.work / STATE, {})
        if not source.exists():
            fetch(release, source := self.work, None, (), show)
        unpack(source, self.work, check_data, show)
        if not (self.work / EVIDENCE / INDEX).is_file():
            raise InputError(
                f"{release} has no {EVIDENCE}/{INDEX}, so there is nothing to compare with; "
                "ask its author to run `reelrl bundle`"
            )
        names = read_json(self.work / EVIDENCE / INDEX)["runs"]
        self.recorded = {name: Recorded(self.work / EVIDENCE / "runs" / Path(name).name) for name in names}

    def plan(self, chosen: Sequence[str], settings: Sequence[str], own_python: bool, tests: bool) -> list[Step]:
        """`own_python` runs the release's source in this environment, in place of the one that it recorded."""
        for name in set(chosen) - self.recorded.keys():
            raise InputError(f"the release has no run {name}; {suggest(name, self.recorded)}")
        for word in (word for word in settings if "=" not in word):
            raise InputError(f"{word} is not key=value; to choose a run, give --run {word}")
        for name in chosen or self.recorded:
            load_settings([str(self.recorded[name].path / "config.yaml"), *settings])
        restores = [] if own_python else sorted(self.work.glob("environments/*/restore.sh"))
        self._python = str(self.work / ".venv/bin/python") if restores else sys.executable
        steps = [Step("apply the fixes", [sys.executable, PATCHER], once=False)]
        steps += [Step(f"restore {p.parent.name}", ["bash", str(p.relative_to(self.work))]) for p in restores]
        steps += [Step("convert the video metadata", [self._python, CONVERTER])] * (self.work / CONVERTER).exists()
        # Other settings are another experiment, and so get another folder.
        suffix = f"-{joint_digest(settings)[:8]}" if settings else ""
        self._folders = {name: f"runs/reproduced/{name}{suffix}" for name in chosen or self.recorded}
        runs = {
            name: [*settings, f"run.dir={folder}", "run.trackers=", "mirror.url="]
            for name, folder in self._folders.items()
        }
        for name, more in runs.items():
            steps.append(Step(f"preflight {name}", self._command(name, more, preflight=True)))
        if tests and (self.work / "Makefile").exists():
            steps.append(Step("run the tests", ["make", "test-release", f"BIN={Path(self._python).parent}"]))
        return steps + [Step(f"train {name}", self._command(name, more), once=False) for name, more in runs.items()]

    def _command(self, name: str, more: list[str], preflight: bool = False) -> list[str]:
        record = self.recorded[name].record
        if launch := record.get("launch"):
            return ["env", *launch, *more, *(["--preflight", "--warn"] if preflight else [])]
        if record.get("command", [""] * 2)[1:2] != ["train"] or record.get("machine", {}).get("ranks", 1) > 1:
            raise InputError(f"{name} was not started by a launch command or `reelrl train`; leave it out with --run")
        job = ["preflight", "--warn"] if preflight else ["train"]
        return [
            self._python,
            "-m",
            "reelrl",
            *job,
            *(word for word in record["command"][2:] if word != "--json"),
            *more,
        ]

    def carry_out(self, steps: Sequence[Step]) -> list[Comparison]:
        release, path = file_digest(self.work / LISTING), self.work / STATE
        state = read_json(path)
        done = state.get("done", []) if state.get("release") == release else []
        source = os.pathsep.join(filter(None, [str(self.work / "core"), os.environ.get("PYTHONPATH")]))
        for number, step in enumerate(steps, 1):
            log.info(f"[{number}/{len(steps)}] {step.title}{': done before' if str(step) in done else ''}")
            if str(step) in done:
                continue
            python = {} if step.title.startswith("restore") else {"PYTHON": self._python, "PYTHONPATH": source}
            if code := subprocess.run(step.words, cwd=self.work, env=os.environ | python, stdout=2).returncode:
                raise ReelError(f"the step `{step.title}` ended with {code}; see above, and run this again to go on")
            done += [str(step)] * step.once
            write_json(path, {"release": release, "done": done})
        return [compare(self.recorded[name], Recorded(self.work / folder)) for name, folder in self._folders.items()]
