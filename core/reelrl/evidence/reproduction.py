"""Download a release, repeat its recorded runs and compare the results. A second attempt skips finished steps."""

import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reelrl.config import load_settings
from reelrl.config.functions import named_functions
from reelrl.data.inventory import check_data
from reelrl.distributed.layout import torchrun_on_this_node
from reelrl.errors import InputError, ReelError, suggest
from reelrl.evidence.audit import Audit
from reelrl.evidence.bundle import INDEX
from reelrl.evidence.comparison import Comparison, compare
from reelrl.evidence.plugins import function_overrides
from reelrl.evidence.recorded import RecordedRun
from reelrl.files import file_digest, folder_contents, joint_digest, read_json, write_json
from reelrl.masking import mask_options
from reelrl.release.contents import EVIDENCE, PATCHER
from reelrl.release.fetch import fetch
from reelrl.release.listing import LISTING
from reelrl.release.series import later_fixes
from reelrl.release.unpack import unpack
from reelrl.types import ShowProgress
from reelrl.user_code import is_from_python

STATE, CONVERTER = ".reproduce.json", "tools/convert_video_metadata.py"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReproductionStep:
    """A ReproductionStep is one command to run in the unpacked release."""

    title: str
    command: list[str]
    once: bool = True  # whether a later attempt skips it once it has succeeded

    def __str__(self) -> str:
        return shlex.join(mask_options(self.command))


class Reproduction:
    """A Reproduction repeats a release's runs in a working folder: call `plan`, and then `run` with its steps."""

    def __init__(self, release: str, work: Path, show: ShowProgress, key: Path | None = None) -> None:
        """Fetch, verify and unpack the release. None of its code runs yet."""
        self.work, source = work.absolute(), Path(release).expanduser()
        if not source.exists() and (source.parent.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", release)):
            raise InputError(f"{release} does not exist; give a packed release's folder, or owner/name on the Hub")
        if not (self.work / STATE).exists():
            if not (self.work / LISTING).exists() and folder_contents(self.work):
                raise InputError(f"{work} holds other files; choose a new folder with --out")
            write_json(self.work / STATE, {})
        if not source.exists():
            fetch(release, source := self.work, None, (), show)
        unpack(source, self.work, check_data, show, key)
        self._later_fixes = later_fixes(source)
        self._state = {"first_fixes": [fix.id for fix in self._later_fixes]} | read_json(self.work / STATE)
        if not (self.work / EVIDENCE / INDEX).is_file():
            raise InputError(
                f"{release} has no {EVIDENCE}/{INDEX}, so there is nothing to compare with; "
                "ask its author to run `reelrl bundle`"
            )
        names = read_json(self.work / EVIDENCE / INDEX)["runs"]
        self.recorded = {name: RecordedRun(self.work / EVIDENCE / "runs" / Path(name).name) for name in names}

    def plan(
        self,
        chosen: Sequence[str],
        settings: Sequence[str],
        own_python: bool,
        tests: bool,
        audited: range | None = None,
    ) -> list[ReproductionStep]:
        """Return the commands that reproduce the chosen runs, or all runs if none is chosen.

        `settings` are `key=value` overrides. `own_python` uses this Python environment instead of the release's.
        With `audited`, only those steps are replayed, and neither the preflight nor the tests run first.
        """
        for name in set(chosen) - self.recorded.keys():
            raise InputError(f"the release has no run {name}; {suggest(name, self.recorded)}")
        for word in (word for word in settings if "=" not in word):
            raise InputError(f"{word} is not key=value; to choose a run, give --run {word}")
        for name in chosen or self.recorded:
            used = load_settings([str(self.recorded[name].path / "config.yaml"), *settings])
            for key, spec in ((key, spec) for key, specs in named_functions(used).items() for spec in specs):
                if is_from_python(spec):
                    raise InputError(
                        f"{name} has {key} = {spec}, which came from Python and is not in the release; "
                        f"give {key}=FILE.py:NAME, or leave the run out with --run"
                    )
        restores = [] if own_python else sorted(self.work.glob("environments/*/restore.sh"))
        self._python = str(self.work / ".venv/bin/python") if restores else sys.executable
        steps = [ReproductionStep("apply the fixes", [sys.executable, PATCHER], once=False)]
        for script in restores:
            restore = ["bash", str(script.relative_to(self.work))]
            steps.append(ReproductionStep(f"restore {script.parent.name}", restore))
        if (self.work / CONVERTER).exists():
            steps.append(ReproductionStep("convert the video metadata", [self._python, CONVERTER]))
        # Other settings, or a fix that has come since the first attempt, make another experiment in another folder.
        changes = [*settings, *(fix.id for fix in self._later_fixes if fix.id not in self._state["first_fixes"])]
        suffix = f"-{joint_digest(changes)[:8]}" if changes else ""
        kind = f"audited/{audited[0]}-{audited[-1]}" if audited else "reproduced"
        self._folders = {name: f"runs/{kind}/{name}{suffix}" for name in chosen or self.recorded}
        self.audits = {name: Audit(self.recorded[name], audited) for name in self._folders} if audited else {}
        runs = {
            name: [*settings, f"run.dir={folder}", "run.trackers=", "mirror.url="]
            for name, folder in self._folders.items()
        }
        for name, audit in self.audits.items():
            runs[name] += audit.overrides()
        for name, overrides in () if audited else runs.items():
            steps.append(ReproductionStep(f"preflight {name}", self._command(name, overrides, preflight=True)))
        if tests and not audited and (self.work / "Makefile").exists():
            make = ["make", "test-release", f"BIN={Path(self._python).parent}"]
            steps.append(ReproductionStep("run the tests", make))
        for name, overrides in runs.items():
            steps.append(ReproductionStep(f"train {name}", self._command(name, overrides), once=False))
        return steps

    def _command(self, name: str, overrides: list[str], preflight: bool = False) -> list[str]:
        record = self.recorded[name].record
        overrides = [*function_overrides(self.recorded[name].settings), *overrides]
        if launch := record.get("launch"):
            return ["env", *launch, *overrides, *(["--preflight", "--warn"] if preflight else [])]
        if record.get("job") != "train":
            raise InputError(f"{name} was not started by a launch command or `reelrl train`; leave it out with --run")
        machine = record.get("machine", {})
        if "nodes" in machine:
            raise InputError(
                f"{name} ran on {machine['nodes']} nodes, without a launch command; leave it out with --run"
            )
        ranks = machine.get("ranks", 1)
        launcher = torchrun_on_this_node(ranks) if ranks > 1 and not preflight else []
        job = ["preflight", "--warn", *(["--ranks", str(ranks)] if ranks > 1 else [])] if preflight else ["train"]
        words = [word for word in record["command"][2:] if word != "--json"]
        # The author may have called `reelrl.train`, or resumed with `reelrl train RUN`, whose folder a release lacks.
        if record["command"][1:2] != ["train"] or not all("=" in word or (self.work / word).exists() for word in words):
            words = [str((self.recorded[name].path / "config.yaml").relative_to(self.work))]
        return [self._python, *launcher, "-m", "reelrl", *job, *words, *overrides]

    def run(self, steps: Sequence[ReproductionStep]) -> list[Comparison]:
        """Run the planned steps, and compare each new run with the recorded one."""
        release = file_digest(self.work / LISTING)
        done = self._state.get("done", []) if self._state.get("release") == release else []
        source = os.pathsep.join(filter(None, [str(self.work / "core"), os.environ.get("PYTHONPATH")]))
        for name, audit in self.audits.items():
            audit.prepare(self.work / self._folders[name])
        for number, step in enumerate(steps, 1):
            log.info(f"[{number}/{len(steps)}] {step.title}{': done before' if str(step) in done else ''}")
            if str(step) in done:
                continue
            python = {} if step.title.startswith("restore") else {"PYTHON": self._python, "PYTHONPATH": source}
            if code := subprocess.run(step.command, cwd=self.work, env=os.environ | python, stdout=2).returncode:
                raise ReelError(f"the step `{step.title}` exited with {code}; see above, and run this again to resume")
            done += [str(step)] * step.once
            write_json(self.work / STATE, self._state | {"release": release, "done": done})
        repeated = {name: RecordedRun(self.work / folder) for name, folder in self._folders.items()}
        return [self._compare(name, run) for name, run in repeated.items()]

    def _compare(self, name: str, repeated: RecordedRun) -> Comparison:
        """Compare a run with the recorded one, and name the fixes that have changed the source since that was made."""
        recorded = self.recorded[name]
        found = self.audits[name].compare(repeated) if self.audits else compare(recorded, repeated)
        fixes = [
            f"the fix {fix.id} changed {', '.join(change.path for change in fix.changes)}"
            for fix in self._later_fixes
            if fix.id not in recorded.record.get("fixes", [])
        ]
        return replace(found, environment=[*found.environment, *fixes])
