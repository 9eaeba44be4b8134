"""Check the releases that hold a run's data, its model, this source or the current folder."""

import os
import re
from pathlib import Path

import reelrl
from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.config import Settings
from reelrl.engines.servers.pool import KINDS
from reelrl.errors import ReelError, count
from reelrl.files import read_json
from reelrl.release import apply_fixes
from reelrl.release.hashing import Expected
from reelrl.release.listing import LISTING
from reelrl.release.verify import verify
from reelrl.runs import provenance

SOURCE = Path(reelrl.__file__).parent
SMALL_BYTES = 16 << 20
SKIP_HINT = "or set run.skip_checks=release"


def integrity(run: PlannedRun) -> str:
    """Check each release against its listing. An error in one release comes before a warning in another."""
    used, found, warnings = _used_paths(run.settings), [], []
    hashed = run.inputs.model.files if run.inputs else {}  # the run has hashed these already
    for root in _roots(run.settings):
        try:
            found.append(_check(root, [path for path in used if root in path.parents], hashed))
        except PreflightWarning as warning:
            warnings.append(warning)
    if warnings:
        raise warnings[0]
    return "; ".join(found) or "this run uses no release"


def _check(root: Path, used: list[Path], hashed: dict[Path, str]) -> str:
    """Check one release. To stay quick, only the run's own files and small ones are hashed, and no data shard."""

    def is_used(path: str) -> bool:
        return any((root / path).is_relative_to(p if p.is_dir() else p.parent) for p in used)

    def worth_hashing(file: Expected) -> bool:
        if hashed.get(root / file.path) == file.sha256:
            return False
        if file.path.startswith("data/"):
            return file.path.endswith(".json")
        return is_used(file.path) or (file.size or 0) <= SMALL_BYTES

    report = verify(root, quick=True, still_hash=worth_hashing)
    if damaged := [path for path in (*report.changed, *report.missing) if is_used(path)]:
        raise ReelError(f"{root / damaged[0]} {report.reasons[damaged[0]]}; fetch or unpack it again, {SKIP_HINT}")
    included = _check_fixes(root)
    if lines := report.lines():
        more = f", and {len(lines) - 1} more" if len(lines) > 1 else ""
        raise PreflightWarning(
            f"{root} differs from its release ({lines[0]}{more}); unless you meant that, {report.remedy()}"
        )
    return f"{root}: {count(report.checked, 'file')} as listed, with {included} of its fixes"


def _check_fixes(root: Path) -> int:
    """Check that the release's fixes have been applied, and return how many it includes."""
    if not (root / "fixes" / apply_fixes.SERIES).is_file() or not (root / "core").is_dir():
        return 0
    try:
        states = apply_fixes.plan_apply(root, apply_fixes.read_series(root / "fixes")).states
    except apply_fixes.Refused as error:
        raise PreflightWarning(str(error)) from error
    if waiting := [name for name, state in states.items() if state in ("pending", "refused")]:
        kind = ReelError if root in SOURCE.parents else PreflightWarning
        raise kind(f"{root} lacks the fix {', '.join(waiting)}; run its tools/apply_fixes.py, {SKIP_HINT}")
    return sum(state != "optional" for state in states.values())


def versions(run: PlannedRun) -> str:
    """Compare the installed packages with those of the first release that records any."""
    installed = {name: version.partition("+")[0] for name, version in provenance.versions().items()}
    for root in _roots(run.settings):
        recorded, remedy = _recorded_versions(root)
        compared = {name: recorded[name].partition("+")[0] for name in sorted(recorded.keys() & installed.keys())}
        if other := [f"{name} is {installed[name]}, not {v}" for name, v in compared.items() if v != installed[name]]:
            raise PreflightWarning(f"{', '.join(other)} as in {root}, so that results may differ; {remedy}")
        if compared:
            return f"as in the release: {', '.join(f'{name} {version}' for name, version in compared.items())}"
    return f"torch {installed['torch']}, transformers {installed['transformers']}; no release names others"


def _recorded_versions(root: Path) -> tuple[dict[str, str], str]:
    """Return the package versions that a release records for the trainer, and how to install them."""
    for path in sorted(root.glob("environments/*/environment.json")):
        packages = read_json(path).get("packages", {})
        if "transformers" in packages and not packages.keys() & KINDS.keys():
            return packages, f"run {path.with_name('restore.sh')}"
    path = root / "constraints.txt"
    pins = re.findall(r"(?m)^([\w.-]+)==([\w.+]+)", path.read_text(errors="replace")) if path.is_file() else []
    return dict(pins), f"install with --constraint {path}"


def _used_paths(settings: Settings) -> list[Path]:
    """Return the local paths of the run's data and model."""
    names = filter(None, (*settings.data.train, *settings.data.val, *settings.model.sources.values()))
    return [Path(os.path.abspath(path)) for name in names if os.path.exists(path := Path(name).expanduser())]  # noqa: PTH100, PTH110


def _roots(settings: Settings) -> list[Path]:
    """Return the root folder of each release that the run uses."""
    starts = [*_used_paths(settings), SOURCE, Path.cwd()]
    nearest = (next((p for p in (start, *start.parents) if (p / LISTING).is_file()), None) for start in starts)
    return list(dict.fromkeys(filter(None, nearest)))
