"""Download a release. Each file is moved into place only after its hash is checked, and the manifests come last."""

import logging
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from huggingface_hub import RepoFile, errors

from reelrl.errors import InputError, ReelError
from reelrl.files import check_space, file_digest, write_json
from reelrl.output_lock import writing_in
from reelrl.release.apply_fixes import stays_inside
from reelrl.release.hub import Repository, hub_errors, is_same, status_of
from reelrl.release.listing import LISTING, MANIFESTS, Listing, ReleaseEntry, RepoType, Upstream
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
        wanted, listing = _published(repository, out) if repository else ([], Listing.read(out / LISTING))
        upstream = cache(_pinned_repository)
        wanted = [_pinned(entry, upstream) for entry in listing.pinned] + wanted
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


def _find(name: str, revision: str | None) -> Repository:
    """Resolve the name as a dataset repository, which releases are, or else as a model repository."""
    try:
        return Repository.resolve(name, "dataset", revision)
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (401, 403, 404) or isinstance(error, errors.RevisionNotFoundError):
            raise
    return Repository.resolve(name, "model", revision)


def _has_digest(sha256: str, size: int, path: Path) -> bool:
    return path.is_file() and path.stat().st_size == size and file_digest(path) == sha256


def _published(repository: Repository, out: Path) -> tuple[list[_RemoteFile], Listing]:
    """Return the files that the repository's manifests list, or all of its files if it has no SHA256SUMS."""
    remote = repository.files()

    def by_hub(file: RepoFile) -> _RemoteFile:
        if not stays_inside(file.path):
            raise ReelError(f"{repository.name} holds the path {file.path!r}, which leaves the folder; tell its author")
        return _RemoteFile(file.path, file.size, partial(is_same, file), lambda: repository, file.path)

    manifests = {name: _download(by_hub(remote[name]), out) for name in MANIFESTS if name in remote}
    listing = Listing.read(manifests[LISTING]) if LISTING in manifests else Listing(files=[])
    if SUMS not in manifests:
        log.warning(f"{repository.name} has no {SUMS}, so its files are checked against the Hub's own digests")
        return [by_hub(file) for file in remote.values()], listing
    sums = parse_sums(manifests[SUMS].read_bytes())
    if sums.malformed:
        raise ReelError(f"{repository.name}: {sums.malformed[0]}; ask its author to correct it")
    wanted = []
    for path, digest in sums.digests.items():
        file = remote.get(path)
        if path != SUMS and (file is None or (file.lfs and file.lfs.sha256 != digest)):
            raise ReelError(
                f"{repository.name} at {repository.commit[:12]} lacks the {path} that its {SUMS} lists; if its author "
                "is publishing, wait, or give an earlier --revision"
            )
        if file and path not in MANIFESTS:
            wanted.append(
                _RemoteFile(path, file.size, partial(_has_digest, digest, file.size), lambda: repository, path)
            )
    signatures = [path for path in remote if path.startswith(f"{SUMS}.") or path == "model.sig"]
    return wanted + [by_hub(remote[path]) for path in (*signatures, *manifests)], listing


def _pinned(entry: ReleaseEntry, upstream: Callable[[str, RepoType, str], Repository]) -> _RemoteFile:
    assert entry.upstream is not None
    source = partial(upstream, entry.upstream.repo, entry.upstream.type, entry.upstream.revision)
    return _RemoteFile(
        entry.path, entry.size, partial(_has_digest, entry.sha256, entry.size), source, entry.upstream.path
    )


def _pinned_repository(name: str, kind: RepoType, revision: str) -> Repository:
    """Resolve the pinned commit, or else `main`: mirrors may serve nothing else. The digests are checked anyway."""
    with hub_errors(name):
        try:
            return Repository.resolve(name, kind, revision)
        except errors.HfHubHTTPError as error:
            if status_of(error) not in (400, 403, 404):
                raise
        log.warning(f"{name} is not served at {revision[:12]}; taking main, if its digests are the pinned ones")
        return Repository.resolve(name, kind, None)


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
            path = repository.download(file.remote_path, folder, again=attempt > 0)
        except (OSError, ValueError) as error:  # a wrong size, or a failure while the client's cache is bypassed
            if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError) or getattr(error, "errno", None):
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
