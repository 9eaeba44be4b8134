"""Decide which files go into a release, and refuse those that must not."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from reelrl.errors import InputError
from reelrl.release import apply_fixes
from reelrl.release.leaks import absolute_paths, find_secret
from reelrl.release.listing import CARD, DOCUMENTS, MANIFESTS, Listing, ReleaseEntry
from reelrl.release.plugins import missing_plugin_files
from reelrl.release.records import mask_records
from reelrl.release.selection import SelectData
from reelrl.release.spec import SPEC, ReleaseSpec
from reelrl.release.sums import SIGNATURE
from reelrl.release.tree import matches, source_files, walk

PAYLOAD = ("commands", "data", "fixes", "tools")
# The rest of checkpoints/ holds local exports, of which only those named in release.yaml are packed.
CHECKPOINT_NOTES = ("checkpoints/README.md", "checkpoints/pinned.json")
EVIDENCE = "evidence"
PATCHER = "tools/apply_fixes.py"
log = logging.getLogger(__name__)


@dataclass
class ReleaseContents:
    """ReleaseContents lists what goes into a release. Each dict maps a path in the release to a local file."""

    source: dict[str, Path] = field(default_factory=dict)
    loose: dict[str, Path] = field(default_factory=dict)
    validation_media: dict[str, Path] = field(default_factory=dict)
    checkpoints: list[str] = field(default_factory=list)
    pinned: list[ReleaseEntry] = field(default_factory=list)
    data_layout: str = ""

    @property
    def files(self) -> dict[str, Path]:
        """Return every selected file, whether it is archived or not."""
        return self.source | self.loose | self.validation_media


def choose_contents(
    work: Path, tree: Path, spec: ReleaseSpec, select_data: SelectData | None, out: Path, scratch: Path
) -> ReleaseContents:
    """Select the files to pack, and check their names, links and secrets.

    `tree` is the source to pack. The fixes, and what git does not track, come from the working copy `work`. The two
    differ only with --ref. Masked copies of records are made under `scratch`.
    """
    contents = ReleaseContents()
    not_source = [*PAYLOAD, EVIDENCE, "checkpoints", *spec.checkpoints, *DOCUMENTS, *MANIFESTS, SIGNATURE]
    contents.source = {path: tree / path for path in source_files(tree) if not matches(path, not_source)}
    contents.loose = {path: tree / path for folder in ("commands", "tools") for path in walk(tree, folder)}
    contents.loose |= {path: work / path for path in walk(work, "fixes")}
    contents.loose |= {path: tree / path for path in walk(tree, EVIDENCE)}
    contents.loose |= {path: tree / path for path in CHECKPOINT_NOTES if (tree / path).is_file()}

    home = tree if (tree / "data").is_dir() else work
    if selection := select_data and select_data(home / "data"):
        contents.data_layout = selection.layout
        contents.loose |= {f"data/{path}": home / "data" / path for path in selection.files}
        for folder in spec.extra_data:
            if not (paths := walk(home, f"data/{folder}")):
                raise InputError(f"{SPEC} names {folder} in extra_data, and data/{folder} has no files; correct it")
            contents.loose |= {path: home / path for path in paths if not matches(path, [f"data/{folder}/local"])}
        contents.validation_media = {f"data/{p}": contents.loose.pop(f"data/{p}") for p in selection.validation_media}
    else:
        contents.loose |= {path: home / path for path in walk(home, "data") if not matches(path, ["data/local"])}

    for folder in spec.checkpoints:
        if paths := walk(work, folder):
            contents.checkpoints.append(folder)
            contents.loose |= {path: work / path for path in paths}
        elif not spec.pinned:
            raise InputError(f"{SPEC} names the checkpoint {folder}, which does not exist; export it there first")
        else:
            log.warning(f"there is no export in {folder}, so the release starts from the pinned model")
    if spec.pinned and not contents.checkpoints:
        contents.pinned = Listing.read((tree if (tree / spec.pinned).exists() else work) / spec.pinned).pinned

    if not contents.checkpoints and not contents.pinned and any("{model}" in step.run for step in spec.steps):
        raise InputError(f"a step in {SPEC} uses {{model}}, and there is none; set checkpoints or pinned")

    left_out = [*spec.exclude, PATCHER]
    if out.resolve().is_relative_to(work.resolve()):
        left_out.append(str(out.resolve().relative_to(work.resolve())))
    for files in (contents.source, contents.loose):
        for path in [path for path in files if matches(path, left_out)]:
            del files[path]
    if not contents.source:
        raise InputError(f"{work} has no source files to pack; give the trainer's folder, unpacked")
    for path, file in missing_plugin_files(contents.files, work, tree, spec).items():
        # Source that git ignores is not in the tree of a --ref, and `_check` takes what lies outside that for a link.
        is_loose = matches(path, not_source) or not file.is_relative_to(tree.resolve())
        (contents.loose if is_loose else contents.source)[path] = file
    copies, secrets = mask_records(contents.files, scratch)
    _check(contents, tree, spec, copies, secrets)
    for files in (contents.source, contents.loose):
        files.update({path: copy for path, copy in copies.items() if path in files})
    return contents


def _check(contents: ReleaseContents, tree: Path, spec: ReleaseSpec, copies: dict[str, Path], known: set[str]) -> None:
    secrets = []
    readme = {CARD: tree / CARD} if (tree / CARD).is_file() else {}  # published as part of the dataset card
    for path, source in (contents.files | readme).items():
        if not path.isprintable() or not apply_fixes.stays_inside(path):
            raise InputError(f"{path!r} is not a portable file name; rename it, or exclude it in {SPEC}")
        # Data and weights are often links into a cache. Source that points elsewhere is more likely a mistake.
        if not source.is_file() or (path in contents.source and not source.resolve().is_relative_to(tree.resolve())):
            raise InputError(f"{source} is not a file, or links out of the tree; replace it, or exclude it in {SPEC}")
        if not matches(path, spec.allow_secrets) and (secret := find_secret(path, copies.get(path, source), known)):
            secrets.append(secret)
    if secrets:
        shown = "; ".join(secrets[:5]) + (f"; and {len(secrets) - 5} more" if len(secrets) > 5 else "")
        raise InputError(f"{shown}: remove it, or list the file under exclude or allow_secrets in {SPEC}")
    for path in (path for path in contents.loose if path.startswith("commands/")):
        for warning in absolute_paths(path, contents.loose[path]):
            log.warning(warning)
