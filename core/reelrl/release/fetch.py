"""Download a release. Each file is moved into place only after its hash is checked, and the manifests come last."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from huggingface_hub import RepoFile, errors

from reelrl.errors import InputError, ReelError
from reelrl.files import check_space, file_digest, write_json
from reelrl.output_lock import writing_in
from reelrl.release.apply_fixes import stays_inside
from reelrl.release.extraction import is_tar
from reelrl.release.foreign import ForeignListing
from reelrl.release.hub import Repository, hub_errors, is_same, status_of, with_retries
from reelrl.release.listing import LISTING, MANIFESTS, Listing, ReleaseEntry, Upstream
from reelrl.release.manifests import read_listing
from reelrl.release.sums import SUMS, parse_sums
from reelrl.release.tree import matches
from reelrl.release.verify import FETCHED
from reelrl.types import ShowProgress, no_progress

PARTS = {
    "videos": ("*.mp4", "*.mkv", "*.mov", "*.webm", "*.avi", "*.m4v", "validation_media.tar"),
    "checkpoints": ("checkpoints",),
    "data": ("data", "validation_media.tar"),
    "environments": ("environments",),
}
STAGING, REPLACED = ".fetch/incoming", ".fetch/replaced"
THREADS, ATTEMPTS = 8, 3
MAX_BACKUP_SIZE = 16 << 20  # a file up to this size may be a user's edit, so it is backed up first
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RemoteFile:
    """A remote file has its path in the release, its source, and a function that checks a local copy."""

    path: str
    size: int
    is_valid: Callable[[Path], bool]
    repository: Callable[[], Repository]
    remote_path: str


@dataclass(frozen=True)
class FetchSummary:
    """A FetchSummary gives the fetched commit, and counts the files downloaded, already present and skipped."""

    commit: str | None
    downloaded: int
    cached: int
    left_out: int


def fetch(
    name: str | None, out: Path, revision: str | None = None, skip: Sequence[str] = (), show: ShowProgress = no_progress
) -> FetchSummary:
    """Download the repository `name` and the files that it pins. Without a name, download those that `out` pins."""
    with writing_in(out):
        return _fetch(name, out, revision, skip, show)


def _fetch(name: str | None, out: Path, revision: str | None, skip: Sequence[str], show: ShowProgress) -> FetchSummary:
    with hub_errors(name or "the pinned repository"):
        repository = _find(name, revision) if name else None
        wanted = _published(repository, out) if repository else _pinned(_local_listing(out), {}, None)
        patterns = [pattern for part in skip for pattern in PARTS.get(part, (part,))]
        chosen = [file for file in wanted if file.path in MANIFESTS or not matches(file.path, patterns)]
        for part in (part for part in skip if not any(matches(f.path, PARTS.get(part, (part,))) for f in wanted)):
            log.warning(f"--skip {part} matches no file; it takes {', '.join(PARTS)} or a glob")
        downloaded = _download_all(chosen, out, show)
    left_out = sorted({file.path for file in wanted} - {file.path for file in chosen})
    if repository:
        facts = {"repo": repository.name, "type": repository.type, "commit": repository.commit, "left_out": left_out}
        write_json(out / FETCHED, facts, exact=True)
    shutil.rmtree(out / STAGING, ignore_errors=True)
    return FetchSummary(repository.commit if repository else None, downloaded, len(chosen) - downloaded, len(left_out))


def _find(name: str, revision: str | None, kind: str | None = None) -> Repository:
    """Resolve the name. Without a `kind`, try it as a dataset repository, which releases are, and then as a model's."""
    if kind:
        return Repository.resolve(name, "model" if kind == "model" else "dataset", revision)
    try:
        return Repository.resolve(name, "dataset", revision)
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (401, 403, 404) or isinstance(
            error, errors.RevisionNotFoundError | errors.GatedRepoError
        ):
            raise
    return Repository.resolve(name, "model", revision)


def _has_digest(sha256: str | None, size: int | None, path: Path) -> bool:
    return path.is_file() and size in (None, path.stat().st_size) and (not sha256 or file_digest(path) == sha256)


def _local_listing(out: Path) -> Listing | ForeignListing:
    if not (out / LISTING).is_file():
        raise InputError(f"{out} has no {LISTING}, so it pins nothing; give the release's owner/name on the Hub")
    return read_listing(out / LISTING)


def _published(repository: Repository, out: Path) -> list[_RemoteFile]:
    """Return the files that our own manifests list, or all files of someone else's release, and the pinned ones."""
    remote = repository.files()

    def by_hub(file: RepoFile) -> _RemoteFile:
        if not stays_inside(file.path):
            raise ReelError(f"{repository.name} holds the path {file.path!r}, which leaves the folder; tell its author")
        return _RemoteFile(file.path, file.size, partial(is_same, file), lambda: repository, file.path)

    manifests = {name: _download(by_hub(remote[name]), out) for name in MANIFESTS if name in remote}
    listing = read_listing(manifests[LISTING], remote.__contains__) if LISTING in manifests else Listing(files=[])
    pinned = {file.path: file for file in _pinned(listing, remote, repository)}
    if SUMS not in manifests:
        log.warning(f"{repository.name} has no {SUMS}, so its files are checked against the Hub's own digests")
        return [*pinned.values(), *(by_hub(file) for file in remote.values() if file.path not in pinned)]
    sums = parse_sums(manifests[SUMS].read_bytes())
    foreign = listing.entries if isinstance(listing, ForeignListing) else {}
    for problem in (*sums.malformed, *(listing.malformed if isinstance(listing, ForeignListing) else ())):
        raise ReelError(f"{repository.name}: {problem}; ask its author to correct it")
    wanted = dict(pinned)
    for path, digest in ({path: entry.sha256 for path, entry in foreign.items()} | sums.digests).items():
        file = remote.get(path)
        if path in pinned or path == SUMS:
            continue
        if file is None or (digest and file.lfs and file.lfs.sha256 != digest):
            raise ReelError(
                f"{repository.name} at {repository.commit[:12]} lacks the {path} that its "
                f"{SUMS if path in sums.digests else LISTING} lists; if its author is publishing, wait, or give an "
                "earlier --revision"
            )
        if digest and path not in MANIFESTS:
            wanted[path] = _RemoteFile(
                path, file.size, partial(_has_digest, digest, file.size), lambda: repository, path
            )
    is_foreign = isinstance(listing, ForeignListing) or all(map(is_tar, sums.digests))
    rest = [path for path in remote if is_foreign or path.startswith(f"{SUMS}.") or path == "model.sig"]
    rest = [path for path in rest if path not in wanted and path not in MANIFESTS]
    return [*wanted.values(), *(by_hub(remote[path]) for path in (*rest, *manifests))]


def _pinned(
    listing: Listing | ForeignListing, remote: Mapping[str, RepoFile], own: Repository | None
) -> list[_RemoteFile]:
    """Return the files that come from another repository, or from an earlier revision of the release's own."""
    resolve, files = cache(_pinned_repository), []
    if isinstance(listing, Listing):
        for entry, pin in ((entry, entry.upstream) for entry in listing.files if entry.upstream):
            source, is_valid = (
                partial(resolve, pin.repo, pin.type, pin.revision),
                partial(_has_digest, entry.sha256, entry.size),
            )
            files.append(_RemoteFile(entry.path, entry.size, is_valid, source, pin.path))
        return files
    for path, other in listing.entries.items():
        file, name = remote.get(path), other.pin.get("repo") or (own and own.name)
        is_current = (
            file and other.size in (None, file.size) and not (file.lfs and other.sha256 not in (None, file.lfs.sha256))
        )
        if name and "revision" in other.pin and not is_current:
            source = partial(resolve, name, other.pin.get("type"), other.pin["revision"])
            is_valid = partial(_has_digest, other.sha256, other.size)
            files.append(_RemoteFile(path, other.size or 0, is_valid, source, other.pin.get("source_path", path)))
    return files


def _pinned_repository(name: str, kind: str | None, revision: str) -> Repository:
    """Resolve the pinned commit, or else `main`: mirrors may serve nothing else. The digests are checked anyway."""
    with hub_errors(name):
        try:
            return _find(name, revision, kind)
        except errors.HfHubHTTPError as error:
            if status_of(error) not in (400, 403, 404):
                raise
        log.warning(f"{name} is not served at {revision[:12]}; taking main, if its digests are the pinned ones")
        return _find(name, None, kind)


def _download_all(files: list[_RemoteFile], out: Path, show: ShowProgress) -> int:
    """Download the files that are missing or differ, the manifests last, and return how many there were."""
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            present = []
            for is_valid in pool.map(lambda file: file.is_valid(out / file.path), files):
                present.append(is_valid)
                show("checking", len(present), len(files))
            needed = [file for file, is_valid in zip(files, present, strict=True) if not is_valid]
            check_space(out, sum(file.size for file in needed))
            for file in needed:
                file.repository()  # resolved here, once, and not in each thread
            earlier = parse_sums((out / SUMS).read_bytes()).digests if (out / SUMS).is_file() else {}
            payload = [file for file in needed if file.path not in MANIFESTS]
            for done, _ in enumerate(pool.map(lambda file: _install(file, out, earlier.get(file.path)), payload), 1):
                show("fetching", done, len(payload))
        finally:
            pool.shutdown(cancel_futures=True)
    for file in (file for file in needed if file.path in MANIFESTS):
        _install(file, out)
    return len(needed)


def _download(file: _RemoteFile, out: Path) -> Path:
    """Download a file to the staging folder, retrying if it arrives truncated or corrupt."""
    repository, problem = file.repository(), ""
    folder = out / STAGING / repository.commit
    for attempt in range(ATTEMPTS):
        try:
            path = with_retries(partial(repository.download, file.remote_path, folder, again=attempt > 0))
        except OSError as error:  # a wrong size
            if isinstance(
                error, errors.HfHubHTTPError | errors.EntryNotFoundError | errors.OfflineModeIsEnabled
            ) or getattr(error, "errno", None):
                raise
            problem = "arrived incomplete"
            continue
        if file.is_valid(path):
            return path
        path.unlink()
        problem = "arrived with the wrong digest"
        log.warning(f"{file.path} {problem}")
    raise ReelError(
        f"{file.remote_path} of {repository.name} {problem} {ATTEMPTS} times; run this again, and tell its author "
        "if that does not help"
    )


def _install(file: _RemoteFile, out: Path, earlier: str | None = None) -> None:
    """Download a file and move it into place, backing up local edits. `earlier` is its digest at the last fetch."""
    arrived, target = _download(file, out), out / file.path
    target.parent.mkdir(parents=True, exist_ok=True)
    may_be_edited = target.is_file() and target.stat().st_size <= MAX_BACKUP_SIZE and file.path not in MANIFESTS
    if may_be_edited and (digest := file_digest(target)) != earlier:
        backup = out / REPLACED / digest[:8] / file.path
        backup.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(target, backup)
        log.info(f"{file.path} was not the release's version; it was backed up as {backup}")
    shutil.move(arrived, target.with_name(f".{target.name}.arriving"))  # a folder may link to another file system
    target.with_name(f".{target.name}.arriving").replace(target)


def pin(name: str, revision: str | None, patterns: Sequence[str], scratch: Path) -> Listing:
    """List a model's files at one commit with their digests. Small files are downloaded, as the Hub has no SHA-256."""
    with hub_errors(name):
        repository, entries = Repository.resolve(name, "model", revision), []
        for path, file in repository.files().items():
            if "/" not in path and matches(path, patterns):
                wanted = _RemoteFile(path, file.size, partial(is_same, file), lambda: repository, path)
                digest = file.lfs.sha256 if file.lfs else file_digest(_download(wanted, scratch))
                upstream = Upstream(repo=name, type="model", revision=repository.commit, path=path)
                place = f"checkpoints/{name.rpartition('/')[2]}/{path}"
                entries.append(ReleaseEntry(path=place, size=file.size, sha256=digest, upstream=upstream))
    if not entries:
        raise InputError(f"{name} has no model files; check the name")
    return Listing(files=entries)
