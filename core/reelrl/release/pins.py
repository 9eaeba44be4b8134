"""The models that reelrl itself pins by revision and digests: the demo's."""

from pathlib import Path

from reelrl.release.listing import Entry, Listing

# No pickled weights and no Python: a model's files are data.
MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.txt", "*.model")
PINS = Path(__file__).with_name("pinned.json")


def pinned_files(repo: str) -> list[Entry]:
    return [entry for entry in Listing.read(PINS).files if entry.upstream and entry.upstream.repo == repo]
