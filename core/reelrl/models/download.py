"""Download the files of a model or an adapter from the Hugging Face Hub, into its client's cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from reelrl.errors import InputError, brief


def download(key: str, name: str, revision: str | None, wanted: Sequence[str], ignored: Sequence[str] = ()) -> Path:
    """Return the folder of a repository's files that match the `wanted` patterns. `key` names the setting in errors."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{key}: {name} does not exist; check the path")
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=list(wanted), ignore_patterns=list(ignored))
        )
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise InputError(
            f"{key}: {name} is no folder here, and the Hub did not give it ({brief(error)}); "
            "check the name, the network and HF_TOKEN"
        ) from error
