"""Open the local or Hub inputs of `reelrl data import` as training and validation splits."""

from pathlib import Path

from reelrl.config.schema import DataSettings
from reelrl.data.dataset import Dataset
from reelrl.data.importing import WORK, check_target
from reelrl.data.manifest import Manifest, Split, is_manifest
from reelrl.data.sources import find_files, is_hub_name, of_split
from reelrl.errors import InputError
from reelrl.types import ShowProgress


def open_sources(
    source: str,
    val: str | None,
    settings: DataSettings,
    out: Path,
    include: str,
    revision: str | None,
    show: ShowProgress,
) -> dict[Split, Dataset]:
    """Return a Dataset for each split. Without `val`, the validation split of `source` is used if it has one."""
    check_target(out)
    if val and settings.val_fraction:
        raise InputError("--val and data.val_fraction both give the validation rows; leave out one of them")
    datasets: dict[Split, Dataset] = {}
    names: dict[Split, str] = {"train": source, "val": val or source}
    for split, name in names.items():
        file_split: Split = "train" if settings.val_fraction else split
        is_required = file_split == "train" or val is not None
        if is_hub_name(name):
            from reelrl.data.hub_source import HubSource

            hub = HubSource(name, revision, out / WORK / "hub", include, settings.allow_urls)
            if files := hub.download(file_split, file_split == "val" and is_required, show):
                datasets[split] = Dataset(settings, split, files, hub.locate)
                hub.rename(datasets[split].shards)
        elif is_required or _has_val(name):
            datasets[split] = Dataset(settings, split, [name])
            if datasets[split].has_tasks:
                raise InputError(f"{name} holds Harbor tasks, which need no import; give it as data.train")
    return datasets


def _has_val(name: str) -> bool:
    """Return whether a manifest or folder has a validation split. A single file or a glob is all training data."""
    files, folder = find_files(name, None), Path(name).expanduser()
    if is_manifest(files[0]):
        return any(shard.split == "val" for shard in Manifest.read(files[0]).shards)
    return folder.is_dir() and bool(of_split([str(file.relative_to(folder)) for file in files], "val"))
