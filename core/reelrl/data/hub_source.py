"""Download a data set from the Hugging Face Hub, to import it or to train on it."""

import logging
import posixpath
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from reelrl.data.locate import KnownFiles, Locator
from reelrl.data.manifest import MANIFEST, Manifest, Split, is_manifest
from reelrl.data.shards import Shard
from reelrl.data.sources import of_split, split_named, walk_files
from reelrl.data.tables.opening import is_table
from reelrl.errors import InputError, ReelError
from reelrl.files import joint_digest, scratch_folder, writer_lock
from reelrl.output_lock import LOCK, lock_file
from reelrl.release.apply_fixes import stays_inside
from reelrl.release.extraction import Extractor, default_limit, is_tar
from reelrl.release.hub import Repository, hub_errors, is_same, with_retries
from reelrl.threads import in_threads
from reelrl.types import MediaKind, RemoteFile, ShowProgress, no_progress

_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "RELEASE_FILES.json", "import_report.json")
_SPLIT_ARCHIVE = re.compile(r"\.(tar(\.gz)?|tgz|zip)[._-](part)?[._-]?(\d+|[a-z]{2})$|\.z\d\d$")
log = logging.getLogger(__name__)


class HubSource:
    """A HubSource downloads the tables of a Hub data set up front, and each media file when a row needs it.

    At the first medium that is not a file of the repository, it downloads and extracts all its zip and tar archives.
    """

    def __init__(self, name: str, revision: str | None, folder: Path, include: str, allow_urls: bool) -> None:
        """Resolve the repository. As in EasyR1, `name@split` selects the files that are named for that split."""
        self.name, _, self._split = name.partition("@")
        with hub_errors(f"data set {self.name}, and no file here has that name"):
            self._repository = Repository.resolve(self.name, "dataset", revision)
            self._files = self._repository.files()
        self.folder = folder / self._repository.commit
        self._tables = [
            path
            for path in sorted(self._files)
            if is_table(Path(path)) and Path(path).name not in _NOT_ROWS and fnmatchcase(path, include)
        ]
        self._known, self._fetched = KnownFiles(self._files), set[str]()
        self._fallback_locator = Locator(self.folder, (), allow_urls)
        self._members: tuple[KnownFiles, dict[str, Path]] | None = None
        self._extracting = threading.Lock()
        self._show: ShowProgress = no_progress

    def download(self, split: Split, take_all: bool, show: ShowProgress) -> list[str]:
        """Download a split's tables, and return their local paths.

        With `take_all`, the repository was given for this split, so files that name no split belong to it.
        """
        self._show = show
        for path in (path for path in (MANIFEST, f"data/{MANIFEST}") if path in self._tables):
            if is_manifest(manifest := self._fetch(path)):
                shards = [entry.path for entry in Manifest.read(manifest).shards if entry.split == split]
                prefix = path.removesuffix(MANIFEST)
                fetched = list(in_threads(self._fetch, [prefix + s for s in shards], task="downloading", show=show))
                return [str(manifest)] if fetched else []
        if self._split:
            paths = _named_for(self._split, self._tables) if take_all or split == "train" else []
        else:
            unnamed = take_all and not any(map(split_named, self._tables))
            paths = self._tables if unnamed else of_split(self._tables, split)
        if not paths and (take_all or split == "train"):
            found = ", ".join(self._tables[:5]) or "no Parquet, JSON or CSV file"
            raise InputError(f"{self.name} has no {self._split or split} files ({found}); give {self.name}@SPLIT")
        return list(map(str, in_threads(self._fetch, paths, task="downloading", show=show)))

    def rename(self, shards: list[Shard]) -> None:
        """Name the shards by their place on the Hub, so that messages and ids do not depend on the local folder."""
        for shard in shards:
            shard.name = f"{self.name}/{shard.path.relative_to(self.folder)}"

    def locate(self, kind: MediaKind, written: str) -> Path | RemoteFile:
        """Return the local path of a media file, downloading it first if the repository has it."""
        if "://" in written.removeprefix("file://"):
            return self._fallback_locator(kind, written)
        names = [written, *[f"{written}.mp4"] * (kind == "video" and not Path(written).suffix)]
        if path := next(filter(None, map(self._known.match, names)), None):
            return self._fetch(path)
        with self._extracting:
            known, members = self._members = self._members or self._extract_all()
        member = next(filter(None, map(known.match, names)), None)
        return members[member] if member else self._fallback_locator(kind, written)

    def _extract_all(self) -> tuple[KnownFiles, dict[str, Path]]:
        """Name each member as if its archive were extracted where it lies, or if names clash, in a folder there."""
        if parts := [path for path in sorted(self._files) if _SPLIT_ARCHIVE.search(path) and not is_tar(path)]:
            log.warning(f"{parts[0]} is a part of a split archive, and is not read; join and unpack those yourself")
        archives = [path for path in sorted(self._files) if is_tar(path) or path.lower().endswith(".zip")]
        found = []
        for archive, folder in zip(
            archives, in_threads(self._extract, archives, task="archives", show=self._show), strict=True
        ):
            parent, stem = posixpath.dirname(archive), posixpath.basename(archive).partition(".")[0]
            names = (name for name in walk_files(folder) if not name.startswith("__MACOSX/"))
            found += [(posixpath.join(parent, n), posixpath.join(parent, stem, n), folder / n) for n in names]
        counts = Counter(name for name, _, _ in found)
        members = {name if counts[name] == 1 else longer: local for name, longer, local in found}
        return KnownFiles(members), members

    def _extract(self, archive: str) -> Path:
        folder = self.folder / ".archives" / joint_digest([archive])[:16]
        with _alone(folder):
            if not folder.exists():
                log.info(f"unpacking {archive} of {self.name}")
                local = self._fetch(archive)
                with scratch_folder(folder) as scratch:
                    remedy = f"download and unpack {archive} yourself, and give that folder"
                    extractor = Extractor(scratch, default_limit(local.stat().st_size), remedy)
                    extractor.extract(local)
                    extractor.finish()
                    scratch.rename(folder)
                local.unlink()
        return folder

    def _fetch(self, path: str) -> Path:
        if path in self._fetched:
            return self.folder / path
        if not stays_inside(path):
            raise ReelError(f"{self.name} holds the path {path!r}, which leaves the folder; tell its author")
        with _alone(local := self.folder / path), hub_errors(f"{path} of {self.name}"):
            if not is_same(self._files.get(path), local):
                with_retries(lambda: self._repository.download(path, self.folder, again=True))
                if not is_same(self._files.get(path), local):
                    raise ReelError(
                        f"{path} of {self.name} arrived with other bytes than the Hub lists; run this again"
                    )
        self._fetched.add(path)
        return local


def _named_for(split: str, paths: list[str]) -> list[str]:
    """Return the files or folders with just this name, but for a shard's number, or else with it as a whole word."""
    name = re.escape(split)
    for pattern in (rf"(^|/){name}(/|\.|[-_]\d)", rf"(?<![A-Za-z0-9]){name}(?![A-Za-z])"):
        if found := [path for path in paths if re.search(pattern, path)]:
            return found
    return []


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Wait until no other thread or rank is writing this path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writer_lock(path), ExitStack() as stack:
        while True:
            try:
                stack.enter_context(lock_file(path.with_name(f".{path.name:.200}{LOCK}")))
                break
            except BlockingIOError:
                time.sleep(0.1)
        yield
