"""Download a release. A file takes its name only once it has been hashed, and the manifests come last."""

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
from reelrl.release.apply_fixes import stays_inside
from reelrl.release.hub import Repository, hub_errors, is_same, status_of
from reelrl.release.listing import LISTING, MANIFESTS, Entry, Listing, RepoType, Upstream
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
KEPT_SIZE = 16 << 20  # a file up to this size may be a user's edit, so it is set aside and not overwritten
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Wanted:
    path: str
    size: int
    is_right: Callable[[Path], bool]
    repository: Callable[[], Repository]
    remote_path: str


@dataclass(frozen=True)
class Fetched:
    commit: str | None
    downloaded: int
    kept: int
    left_out: int


def fetch(
    name: str | None, out: Path, revision: str | None = None, skip: Sequence[str] = (), show: ShowProgress = no_progress
) -> Fetched:
    """Fetch the repository `name` and the files that it pins. Without a name, those that the release in `out` pins."""
    with hub_errors(name or "the pinned repository"):
        repository = _find(name, revision) if name else None
        wanted, listing = _published(repository, out) if repository else ([], Listing.read(out / LISTING))
        upstream = cache(_pinned_repository)
        wanted = [_pinned(entry, upstream) for entry in listing.pinned] + wanted
        patterns = [pattern for part in skip for pattern in PARTS.get(part, (part,))]
        chosen = [file for file in wanted if file.path in MANIFESTS or not matches(file.path, patterns)]
        for part in (part for part in skip if not any(matches(f.path, PARTS.get(part, (part,))) for f in wanted)):
            log.warning(f"--skip {part} matches no file; it takes {', '.join(PARTS)} or a glob")
        downloaded = _bring_all(chosen, out, show)
    left_out = sorted({file.path for file in wanted} - {file.path for file in chosen})
    if repository:
        facts = {"repo": repository.name, "type": repository.type, "commit": repository.commit, "left_out": left_out}
        write_json(out / FETCHED, facts)
    shutil.rmtree(out / STAGING, ignore_errors=True)
    return Fetched(repository.commit if repository else None, downloaded, len(chosen) - downloaded, len(left_out))


def _find(name: str, revision: str | None) -> Repository:
    """A release is a data set on the Hub. A model's repository works too."""
    try:
        return Repository.resolve(name, "dataset", revision)
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (401, 403, 404) or isinstance(error, errors.RevisionNotFoundError):
            raise
    return Repository.resolve(name, "model", revision)


def _has_digest(sha256: str, size: int, path: Path) -> bool:
    return path.is_file() and path.stat().st_size == size and file_digest(path) == sha256


def _published(repository: Repository, out: Path) -> tuple[list[_Wanted], Listing]:
    """What the manifests list, or without them, what the Hub lists."""
    remote = repository.files()

    def by_hub(file: RepoFile) -> _Wanted:
        if not stays_inside(file.path):
            raise ReelError(f"{repository.name} holds the path {file.path!r}, which leaves the folder; tell its author")
        return _Wanted(file.path, file.size, partial(is_same, file), lambda: repository, file.path)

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
            wanted.append(_Wanted(path, file.size, partial(_has_digest, digest, file.size), lambda: repository, path))
    signatures = [path for path in remote if path.startswith(f"{SUMS}.") or path == "model.sig"]
    return wanted + [by_hub(remote[path]) for path in (*signatures, *manifests)], listing


def _pinned(entry: Entry, upstream: Callable[[str, RepoType, str], Repository]) -> _Wanted:
    assert entry.upstream is not None
    source = partial(upstream, entry.upstream.repo, entry.upstream.type, entry.upstream.revision)
    return _Wanted(entry.path, entry.size, partial(_has_digest, entry.sha256, entry.size), source, entry.upstream.path)


def _pinned_repository(name: str, kind: RepoType, revision: str) -> Repository:
    """A mirror may serve only `main`, and history can be squashed. The digests decide in either case."""
    with hub_errors(name):
        try:
            return Repository.resolve(name, kind, revision)
        except errors.HfHubHTTPError as error:
            if status_of(error) not in (400, 403, 404):
                raise
        log.warning(f"{name} is not served at {revision[:12]}; taking main, if its digests are the pinned ones")
        return Repository.resolve(name, kind, None)


def _bring_all(files: list[_Wanted], out: Path, show: ShowProgress) -> int:
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            present = []
            for is_right in pool.map(lambda file: file.is_right(out / file.path), files):
                present.append(is_right)
                show("checking", len(present), len(files))
            needed = [file for file, is_right in zip(files, present, strict=True) if not is_right]
            check_space(out, sum(file.size for file in needed))
            for file in needed:
                file.repository()  # resolved here, once, and not in each thread
            earlier = parse_sums((out / SUMS).read_bytes()).digests if (out / SUMS).is_file() else {}
            payload = [file for file in needed if file.path not in MANIFESTS]
            for done, _ in enumerate(pool.map(lambda file: _place(file, out, earlier.get(file.path)), payload), 1):
                show("fetching", done, len(payload))
        finally:
            pool.shutdown(cancel_futures=True)
    for file in (file for file in needed if file.path in MANIFESTS):
        _place(file, out)
    return len(needed)


def _download(file: _Wanted, out: Path) -> Path:
    repository, problem = file.repository(), ""
    folder = out / STAGING / repository.commit
    for attempt in range(ATTEMPTS):
        try:
            path = repository.download(file.remote_path, folder, again=attempt > 0)
        except (OSError, ValueError) as error:  # a wrong size, or a failure while the client's cache is bypassed
            if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError) or getattr(error, "errno", None):
                raise
            problem = "did not arrive whole"
            continue
        if file.is_right(path):
            return path
        path.unlink()
        problem = "arrived with the wrong digest"
        log.warning(f"{file.path} {problem}")
    raise ReelError(
        f"{file.remote_path} of {repository.name} {problem} {ATTEMPTS} times; run this again, and tell its author "
        "if that does not help"
    )


def _place(file: _Wanted, out: Path, earlier: str | None = None) -> None:
    """`earlier` is the file's digest in the release as it was last fetched."""
    arrived, target = _download(file, out), out / file.path
    target.parent.mkdir(parents=True, exist_ok=True)
    may_be_edited = target.is_file() and target.stat().st_size <= KEPT_SIZE and file.path not in MANIFESTS
    if may_be_edited and (digest := file_digest(target)) != earlier:
        kept = out / REPLACED / digest[:8] / file.path
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(target, kept)
        log.info(f"{file.path} was not the release's version; the one that was here is now {kept}")
    shutil.move(arrived, target.with_name(f".{target.name}.arriving"))  # a folder may link to another file system
    target.with_name(f".{target.name}.arriving").replace(target)


def pin(name: str, revision: str | None, patterns: Sequence[str], scratch: Path) -> Listing:
    """A model's files at one commit. The Hub gives the large ones' digests; the small ones are downloaded."""
    with hub_errors(name):
        repository, entries = Repository.resolve(name, "model", revision), []
        for path, file in repository.files().items():
            if "/" not in path and matches(path, patterns):
                wanted = _Wanted(path, file.size, partial(is_same, file), lambda: repository, path)
                digest = file.lfs.sha256 if file.lfs else file_digest(_download(wanted, scratch))
                upstream = Upstream(repo=name, type="model", revision=repository.commit, path=path)
                place = f"checkpoints/{name.rpartition('/')[2]}/{path}"
                entries.append(Entry(path=place, size=file.size, sha256=digest, upstream=upstream))
    if not entries:
        raise InputError(f"{name} has no model files; check the name")
    return Listing(files=entries)
