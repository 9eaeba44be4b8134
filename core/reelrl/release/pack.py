"""Pack a source tree into a release, and update a folder's manifests."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reelrl.errors import InputError
from reelrl.files import (
    atomic,
    check_space,
    first_validation_error,
    is_executable,
    remove_folder,
    write_json,
    write_text,
)
from reelrl.output_lock import replacing, writing_in
from reelrl.release import apply_fixes, documents
from reelrl.release.archive import write_archive
from reelrl.release.contents import CHECKPOINT_NOTES, EVIDENCE, PATCHER, PAYLOAD, ReleaseContents, choose_contents
from reelrl.release.environment import record_environment
from reelrl.release.fix_notes import NOTES, announce, write_notes
from reelrl.release.listing import (
    CARD,
    CORE,
    LAYOUT,
    MANIFESTS,
    TRANSFER,
    Listing,
    ReleaseEntry,
    describe,
    write_manifests,
)
from reelrl.release.manifests import own_listing
from reelrl.release.selection import SelectData
from reelrl.release.series import plan_on_archive, read_fixes
from reelrl.release.spec import SPEC, ReleaseSpec
from reelrl.release.sums import SIGNATURE
from reelrl.release.tree import check_out, clean_commit, matches, walk
from reelrl.release.verify import DataCheck, fix_problems, verify
from reelrl.types import ShowProgress, no_progress

VALIDATION_MEDIA = "validation_media.tar"


def pack(
    source: Path,
    out: Path,
    *,
    ref: str | None = None,
    wheels: bool = False,
    select_data: SelectData | None = None,
    check_data: DataCheck | None = None,
    show: ShowProgress = no_progress,
) -> Listing:
    """Pack `source`, a folder or the release.yaml in one, into `out`. The same inputs give the same bytes."""
    work, spec_name = (source.parent, source.name) if source.is_file() else (source, SPEC)
    with replacing(out), tempfile.TemporaryDirectory() as temporary:
        _check_replaceable(out, work)
        scratch = Path(temporary)
        tree = scratch / "tree" if ref else work
        commit = check_out(work, ref, tree) if ref else clean_commit(work)
        spec = _read_spec(tree / spec_name, work / spec_name)
        contents = choose_contents(work, tree, spec, select_data, out, scratch / "masked")
        plan = _check_fixes(tree, work)
        check_space(out, sum(path.stat().st_size for path in contents.files.values()))
        with atomic(out) as root:
            copied = list(_copy(root, contents.loose, show))
            write_notes(root, series := read_fixes(root))
            entries = describe(root, {*copied, *[NOTES] * bool(series)})
            readme = (tree / CARD).read_text(encoding="utf-8", errors="replace") if (tree / CARD).is_file() else ""
            write_text(root / CARD, announce(documents.card(spec, readme), series, plan), exact=True)
            if contents.validation_media:
                entries.append(write_archive(root, VALIDATION_MEDIA, contents.validation_media))
            environments = {}
            for number, (name, environment) in enumerate(spec.environments.items()):
                folder, environment.wheels = f"environments/{name}", environment.wheels or wheels
                target = f".venv-{name}" if number else ".venv"
                environments[name] = record_environment(name, environment, work, scratch / folder, target)
                entries.append(write_archive(root, f"{folder}.tar", {p: scratch / p for p in walk(scratch, folder)}))
            listing = _finish(root, spec, contents, entries, environments)
            listing.source_commit = commit
            write_manifests(root, listing)
            verify(root, check_data, quick=True).require(work, "correct that, and pack again")
            if out.exists():
                remove_folder(out)
    return listing


def _read_spec(*candidates: Path) -> ReleaseSpec:
    return next((ReleaseSpec.read(path) for path in candidates if path.is_file()), ReleaseSpec())


def _check_replaceable(out: Path, work: Path) -> None:
    """Raise unless `out` is empty, or is an earlier release that can be replaced without losing a file."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (listing := own_listing(out)) or not listing.is_packed:
        raise InputError(f"{out} is not empty, and is no packed release; choose a new folder")
    ours = {*MANIFESTS, SIGNATURE, *(entry.path for entry in listing.files)}
    for path in (path for path in out.rglob("*") if path.is_file() and str(path.relative_to(out)) not in ours):
        raise InputError(f"packing would remove {path}; move it away, or choose a new folder")
    for fix in (fix for fix in out.glob("fixes/*/fix.json") if not (work / fix.relative_to(out)).exists()):
        raise InputError(
            f"packing would remove the fix {fix.parent}; copy {out / 'fixes'} into {work}, or choose a new folder"
        )


def _check_fixes(tree: Path, work: Path) -> apply_fixes.FixPlan:
    plan = apply_fixes.plan_apply(tree, series) if (series := read_fixes(work)) else apply_fixes.FixPlan([])
    if plan.conflicts:
        conflict = plan.conflicts[0].partition("; ")[0].removeprefix(f"{tree}/")
        raise InputError(
            f"a recipient could not apply the fixes: {conflict}; "
            "if the source includes that fix, record it with `reelrl fixes apply --merged ID`"
        )
    apply_fixes.check_plan(tree, plan)
    return plan


def _copy(root: Path, files: Mapping[str, Path], show: ShowProgress) -> Iterator[str]:
    """Copy the files that are not archived, add apply_fixes.py and a series.json, and yield their paths."""
    series = f"fixes/{apply_fixes.SERIES}"
    if series not in files:
        write_json(root / series, {"fixes": []})
        yield series
    files = {**files, PATCHER: Path(apply_fixes.__file__)}
    for done, (path, source) in enumerate(files.items(), 1):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, root / path)
        (root / path).chmod(0o755 if path == PATCHER or is_executable(source) else 0o644)
        show("copying", done, len(files))
        yield path


def _finish(
    root: Path,
    spec: ReleaseSpec,
    contents: ReleaseContents,
    entries: list[ReleaseEntry],
    environments: dict[str, Any],
) -> Listing:
    """Write the source archive and the documents."""
    # The archive's README is the card, so that until a later fix, extracting it in place changes no listed file.
    entries = [write_archive(root, CORE, contents.source | {CARD: root / CARD}), *entries]
    payload = [*PAYLOAD, *contents.checkpoints, *[EVIDENCE] * (root / EVIDENCE).is_dir()]
    try:
        listing = Listing(name=spec.name, payload=payload, files=entries + contents.pinned)
    except ValidationError as error:
        _, clash = first_validation_error(error)
        raise InputError(f"the source clashes with the release's own files ({clash}); exclude it in {SPEC}") from error
    _write_documents(root, spec, listing, contents, environments)
    listing.files += describe(root, (CARD, TRANSFER, LAYOUT))
    return listing


def _write_documents(
    root: Path, spec: ReleaseSpec, listing: Listing, contents: ReleaseContents, environments: dict[str, Any]
) -> None:
    write_text(root / TRANSFER, documents.transfer(spec, listing, contents.checkpoints, environments), exact=True)
    write_text(root / LAYOUT, documents.layout(spec, listing, contents.data_layout), exact=True)


def refresh(root: Path, select_data: SelectData | None = None) -> Listing:
    """Rewrite the manifests: a source tree's for its whole payload, and a packed release's for its fixes alone."""
    if not (root / CORE).exists() and not (root / SPEC).is_file():
        raise InputError(f"{root} has neither {SPEC} nor {CORE}; give a source tree or a packed release")
    with writing_in(root):
        return relist_fixes(root) if (root / CORE).exists() else _relist_payload(root, select_data)


def _relist_payload(root: Path, select_data: SelectData | None) -> Listing:
    spec = ReleaseSpec.read(root / SPEC)
    selection = select_data and select_data(root / "data")
    write_notes(root, read_fixes(root))
    paths = [path for folder in PAYLOAD for path in walk(root, folder) if not matches(path, ["data/local", "*/.*"])]
    paths += [path for path in CHECKPOINT_NOTES if (root / path).is_file()]
    pinned = Listing.read(root / spec.pinned).pinned if spec.pinned else []
    listing = Listing(name=spec.name, payload=list(PAYLOAD), files=describe(root, paths) + pinned)
    _write_documents(root, spec, listing, ReleaseContents(data_layout=selection.layout if selection else ""), {})
    write_manifests(root, listing)
    return listing


def prove_series(root: Path, series: list[apply_fixes.Fix]) -> apply_fixes.FixPlan:
    """Raise unless a recipient of this packed release could apply all the required fixes."""
    if (plan := plan_on_archive(root, series)).conflicts:
        raise InputError(
            f"a recipient could not apply the fixes to {CORE}: {plan.conflicts[0]}; "
            "record each fix with --before at the archived source plus all earlier fixes"
        )
    return plan


def relist_fixes(root: Path) -> Listing:
    """Rehash only fixes/ and the README that announces them, so that damage to other files is not listed as correct."""
    for problem in fix_problems(root):
        raise InputError(f"{problem}; copy that fix again")
    if not (listing := own_listing(root)):
        raise InputError(f"reelrl did not pack {root}, so it can't rewrite its manifests; use the tools that made them")
    series, rewritten = read_fixes(root), ["fixes"]
    if listing.is_packed:
        plan = prove_series(root, series)
        cards = [
            file.sha256 for entry in listing.files for file in (entry, *(entry.members or ())) if file.path == CARD
        ]
        if apply_fixes.digest(root / CARD) not in cards:
            raise InputError(f"{root / CARD} is not as it was packed; restore it, with `tar -xf {CORE} {CARD}`")
        write_text(root / CARD, announce((root / CARD).read_text(encoding="utf-8"), series, plan), exact=True)
        rewritten.append(CARD)
    write_notes(root, series)
    listing.files = [entry for entry in listing.files if not matches(entry.path, rewritten)]
    listing.files += describe(root, [*walk(root, "fixes"), *rewritten[1:]])
    write_manifests(root, listing)
    return listing
