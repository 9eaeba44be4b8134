"""Plant secrets in settings, and search files for them."""

import json
import uuid
from contextlib import contextmanager
from unittest.mock import patch

from reelrl import masking
from reelrl.config import load_settings
from reelrl.config.load import FIELDS
from reelrl.errors import InputError

MARK = "Zq7x-w"  # every planted secret contains it; alone, it is too short to be remembered


def new_secret():
    return MARK + uuid.uuid4().hex


def _values(key):
    """Return ways to put secrets in one value, for settings of each type."""
    url = f"https://ann:{MARK}@host.invalid/a?sig={new_secret()}"
    if key.endswith("_env"):
        return [new_secret()]
    if key.endswith(".function"):  # a run would import it, and `reward.function` excludes `reward.functions`
        return []
    if key == "reward.functions":
        return [json.dumps([{"function": url, "kwargs": {"url": url, "api_key": MARK}}])]
    if isinstance(FIELDS[key].default, dict):
        return [json.dumps({"url": url, "login": {"password": MARK, "keys": [f"--token {MARK}"]}})]
    if isinstance(FIELDS[key].default, list):
        return [json.dumps([url, f"--hf-token={MARK}", "--api-key", MARK, new_secret()])]
    return [url, f"{{result}} {url}"]


def planted(prefixes=("",)):
    """Return an override with secrets for each setting in the schema that accepts one."""
    found = []
    for key in (key for key in FIELDS if key.startswith(tuple(prefixes))):
        for value in _values(key):
            try:
                load_settings([f"{key}={value}"])
            except InputError:
                continue
            found.append(f"{key}={value}")
            break
    masking._known.clear()
    return found


@contextmanager
def unmasked():
    """Write files as the versions did that masked nothing."""
    with (
        patch.object(masking, "_mask_value", lambda value, *rest: value),
        patch.object(masking, "_mask_urls", lambda text, *rest: text),
        patch.object(masking, "_known", []),
    ):
        yield


def assert_clean(*paths):
    """Check that no file holds a planted secret. A release's archives are not compressed, so they are searched too."""
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files and [file for file in files if MARK.encode() in file.read_bytes()] == []
