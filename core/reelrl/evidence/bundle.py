"""Write the evidence bundle: the files that a release needs to judge, reproduce and audit its runs."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reelrl.config.masked import masked_content
from reelrl.errors import InputError
from reelrl.evidence.criteria import Criteria
from reelrl.evidence.plugins import copy_outside_functions, rename_functions
from reelrl.evidence.recorded import Arm, RecordedRun
from reelrl.evidence.report import report
from reelrl.evidence.verdict import judge
from reelrl.evidence.verdict_text import markdown
from reelrl.files import atomic, file_digest, read_json, remove_folder, write_json, write_text
from reelrl.markdown import escape
from reelrl.output_lock import replacing
from reelrl.release.pins import pinned_files
from reelrl.runs.checkpoint import link_checkpoint, list_checkpoints, step_of
from reelrl.runs.folder import MIRRORED

INDEX = "index.json"
PRESENT, PINNED, REPORTS_ONLY = "present", "pinned upstream", "reports only"
log = logging.getLogger(__name__)


def write_bundle(arms: Sequence[Arm], criteria: Criteria, out: Path, checkpoints: Sequence[int] = ()) -> dict[str, Any]:
    """Write the bundle to `out`, with the runs' checkpoints of these steps, and return its index.

    The parent of `out` is taken as the release's root, and absolute paths inside it are rewritten as relative ones.
    """
    with replacing(out):
        return _write_bundle(arms, criteria, out, checkpoints)


def _write_bundle(arms: Sequence[Arm], criteria: Criteria, out: Path, checkpoints: Sequence[int]) -> dict[str, Any]:
    if out.exists() and any(out.iterdir()) and not (out / INDEX).is_file():
        raise InputError(f"{out} is not empty, and is no evidence bundle; choose another folder")
    root, runs = out.absolute().parent, [run for arm in arms for run in arm.runs if run.metrics]
    if len({run.name for run in runs}) < len(runs):
        raise InputError("two of the runs' folders have the same name; rename one")
    verdict = judge(arms, criteria)
    texts = {"verdict.md": markdown(verdict), "verdict.json": json.dumps(verdict.as_json(), indent=1) + "\n"}
    texts["report.html"] = report(arms, verdict, 24)
    with atomic(out) as scratch:
        for name, text in texts.items():
            write_text(scratch / name, _make_relative(text, root))
        for run in runs:
            for step in checkpoints:
                _add_checkpoint(run, step, scratch / "runs" / run.name / "checkpoints")
            renamed = copy_outside_functions(run.settings, root, scratch, out.name)
            for path in _bundled_files(run, bool(checkpoints)):
                write_text(
                    scratch / "runs" / run.name / path.relative_to(run.path),
                    _make_relative(rename_functions(masked_content(path).decode(), renamed), root),
                )
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        artifacts = [_artifact(f"{out.name}/{path.relative_to(scratch)}", file_digest(path), PRESENT) for path in files]
        artifacts += {
            found["name"]: found for run in runs for found in _inputs_and_outputs(run, root, checkpoints)
        }.values()
        write_json(
            scratch / INDEX,
            index := {"verdict": verdict.verdict, "runs": [run.name for run in runs], "artifacts": artifacts},
        )
        if out.exists():
            remove_folder(out)
    return index


def _make_relative(text: str, root: Path) -> str:
    plain, in_markdown = re.escape(str(root)), re.escape(escape(str(root)))
    return re.sub(rf"(?<![\w./-])({plain}|{in_markdown})/", "", text)


def _add_checkpoint(run: RecordedRun, step: int, out: Path) -> None:
    if not (path := run.folder.checkpoints / f"global_step_{step}").is_dir():
        kept = ", ".join(str(step_of(each)) for each in list_checkpoints(run.folder.checkpoints)) or "none"
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has: {kept}")
    link_checkpoint(path, out)


def _bundled_files(run: RecordedRun, all_steps: bool) -> list[Path]:
    """Return the run's records, its validations, and the trajectories of all steps, or of the first and the last."""
    names = ["run.json", "config.yaml", "metrics.jsonl", MIRRORED]
    paths = [run.path / name for name in names]
    paths += [
        run.folder.trajectory_path("train", step)
        for step in (range(1, run.last_step + 1) if all_steps else sorted({1, run.last_step}))
    ]
    return [path for path in (*paths, *run.validations.values()) if path and path.exists()]


def _inputs_and_outputs(run: RecordedRun, root: Path, bundled: Sequence[int]) -> Iterator[dict[str, str]]:
    """Yield an index entry for the run's model, each data split and each checkpoint file."""
    digests, settings = run.record.get("digests", {}), run.settings
    data, model = settings.data, list(settings.model.sources.values()) or [""]
    used = {"model": model, "data.train": data.train, "data.val": data.train if data.val_fraction else data.val}
    for key, names in ((key, names) for key, names in used.items() if key in digests):
        elsewhere = [name for name in names if not (Path(name).exists() and Path(name).absolute().is_relative_to(root))]
        is_pinned = key == "model" and elsewhere == names[:1] and pinned_files(names[0])
        state = PRESENT if not elsewhere else PINNED if is_pinned else REPORTS_ONLY
        if any(Path(name).exists() for name in elsewhere):
            log.warning(
                f"{run.name} can't be reproduced from the release: its {key} is outside {root.resolve()}, "
                "the folder above --out; put the bundle beside it, or train from a copy in that folder"
            )
        yield _artifact(f"{key}: {_make_relative(', '.join(names), root)}", digests[key], state)
    for state_file in sorted(run.path.glob("checkpoints/global_step_*/state.json")):
        for name, digest in () if step_of(state_file.parent) in bundled else read_json(state_file)["files"].items():
            yield _artifact(f"{run.name}: {state_file.parent.name}/{name}", digest, REPORTS_ONLY)


def _artifact(name: str, digest: str, availability: str) -> dict[str, str]:
    return {"name": name, "sha256": digest, "availability": availability}
