"""Download a data set from the Hugging Face Hub for `reelrl data import`."""

from fnmatch import fnmatchcase
from pathlib import Path

from reelrl.data.locate import KnownFiles, Locator
from reelrl.data.manifest import MANIFEST, Manifest, Split, is_manifest
from reelrl.data.sources import of_split, split_named
from reelrl.data.tables.opening import is_table
from reelrl.errors import InputError, ReelError
from reelrl.files import writer_lock
from reelrl.release.hub import Repository, hub_errors, is_same, with_retries
from reelrl.threads import in_threads
from reelrl.types import MediaKind, RemoteFile, ShowProgress

_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "RELEASE_FILES.json", "import_report.json")


class HubSource:
    """A HubSource downloads the tables of a Hub data set up front, and each media file when a row needs it."""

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

    def download(self, split: Split, take_all: bool, show: ShowProgress) -> list[str]:
        """Download a split's tables, and return their local paths.

        With `take_all`, the repository was given for this split, so files that name no split belong to it.
        """
        for path in (path for path in (MANIFEST, f"data/{MANIFEST}") if path in self._tables):
            if is_manifest(manifest := self._fetch(path)):
                shards = [entry.path for entry in Manifest.read(manifest).shards if entry.split == split]
                prefix = path.removesuffix(MANIFEST)
                fetched = list(in_threads(self._fetch, [prefix + s for s in shards], task="downloading", show=show))
                return [str(manifest)] if fetched else []
        if self._split:
            paths = [path for path in self._tables if self._split in path and (take_all or split == "train")]
        else:
            unnamed = take_all and not any(map(split_named, self._tables))
            paths = self._tables if unnamed else of_split(self._tables, split)
        if not paths and (take_all or split == "train"):
            found = ", ".join(self._tables[:5]) or "no Parquet, JSON or CSV file"
            raise InputError(f"{self.name} has no {self._split or split} files ({found}); give {self.name}@SPLIT")
        return list(map(str, in_threads(self._fetch, paths, task="downloading", show=show)))

    def locate(self, kind: MediaKind, written: str) -> Path | RemoteFile:
        """Return the local path of a media file, downloading it first if the repository has it."""
        path = None if "://" in written.removeprefix("file://") else self._known.match(written)
        return self._fetch(path) if path else self._fallback_locator(kind, written)

    def _fetch(self, path: str) -> Path:
        local = self.folder / path
        with writer_lock(local), hub_errors(f"{path} of {self.name}"):
            if path not in self._fetched and not is_same(self._files.get(path), local):
                with_retries(lambda: self._repository.download(path, self.folder, again=True))
                if not is_same(self._files.get(path), local):
                    raise ReelError(
                        f"{path} of {self.name} arrived with other bytes than the Hub lists; run this again"
                    )
            self._fetched.add(path)
        return local
