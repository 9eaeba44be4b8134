"""This module reads the revision and digests at which reelrl pins its starting model."""

from pathlib import Path

from reelrl.release.listing import Listing, ReleaseEntry

# No pickled weights and no Python: a model's files are data.
MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.txt", "*.model")
PINS = Path(__file__).with_name("pinned.json")


def pinned_files(repo: str) -> list[ReleaseEntry]:
    """Return the pinned files of a Hub repository, or an empty list if reelrl does not pin it."""
    return [entry for entry in Listing.read(PINS).files if entry.upstream and entry.upstream.repo == repo]
