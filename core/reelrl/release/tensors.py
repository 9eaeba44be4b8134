"""Check safetensors files and their index from the headers alone, without torch."""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from reelrl.errors import InputError, brief

INDEX = ".safetensors.index.json"
MAX_HEADER = 100_000_000
_NUMBERED = re.compile(r".*-\d+-of-(\d+)\.safetensors")
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def index_problems(root: Path, paths: Collection[str], skip: Collection[str]) -> Iterator[str]:
    """Yield each mismatch between a safetensors index and its shards. Files in `skip` are damaged or missing."""
    for index in sorted(path for path in paths if path.endswith(INDEX) and path not in skip):
        try:
            weights = {
                str(name): str(shard) for name, shard in json.loads((root / index).read_bytes())["weight_map"].items()
            }
        except _UNREADABLE as error:
            yield f"{index}: it has no readable weight_map ({brief(error)})"
            continue
        folder, stem = PurePosixPath(index).parent, PurePosixPath(index).name.removesuffix(INDEX)
        beside = {
            PurePosixPath(path).name
            for path in paths
            if path.endswith(".safetensors") and PurePosixPath(path).parent == folder
        }
        shards = set(weights.values())
        for name in sorted(shards - beside):
            yield f"{index}: it names the shard {name}, which is not in the release"
        for name in sorted(name for name in beside - shards if name.startswith((f"{stem}-", f"{stem}."))):
            yield f"{index}: {name} lies beside it, and it does not name that shard"
        counts = [int(match[1]) for name in shards if (match := _NUMBERED.fullmatch(name))]
        if set(counts) - {len(counts)}:
            yield f"{index}: it names {len(counts)} numbered shards, and their names count {max(counts)}"
        for name in sorted(shards & beside):
            if (path := str(folder / name)) not in skip:
                yield from _shard_problems(root, path, {tensor for tensor, shard in weights.items() if shard == name})


def _shard_problems(root: Path, path: str, indexed: set[str]) -> Iterator[str]:
    try:
        held = tensor_names(root / path)
    except InputError as error:
        yield f"{path}: {error}"
        return
    if absent := sorted(indexed - held):
        yield f"{path}: it lacks {len(absent)} of the tensors that the index puts in it, such as {absent[0]}"
    if unlisted := sorted(held - indexed):
        yield f"{path}: the index does not put {len(unlisted)} of its tensors in it, such as {unlisted[0]}"


def tensor_names(path: Path) -> set[str]:
    """Return the names in a safetensors file, and raise InputError if its header does not fit its size."""
    try:
        return _read_names(path)
    except _UNREADABLE as error:
        raise InputError(f"it is not a valid safetensors file ({brief(error)})") from error


def _read_names(path: Path) -> set[str]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(MAX_HEADER, path.stat().st_size - 8):
            raise ValueError("its header is longer than it can be")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    position = 0
    for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = tensor["data_offsets"]
        bits = int(width[0]) if (width := re.search(r"\d+", tensor["dtype"])) else 8  # BOOL has no number
        if start != position or 8 * (end - start) != math.prod(tensor["shape"]) * bits:
            raise ValueError(f"the bytes of {name} do not fit its shape and place")
        position = end
    if 8 + length + position != path.stat().st_size:
        raise ValueError("its tensors do not end where the file does")
    return set(header)
