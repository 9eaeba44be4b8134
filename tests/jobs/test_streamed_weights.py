"""Checkpoints and exports pass through memory one tensor at a time."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from host_memory import needs_proc, peak_growth
from reelrl.config import load_settings
from reelrl.distributed import checkpoint_shards
from reelrl.distributed.checkpoint_shards import ShardReader, write_shards
from reelrl.errors import ReelError
from reelrl.models.export import write_export
from reelrl.models.families import load_family
from reelrl.models.source import find_model
from reelrl.models.streaming import StoredModel


@pytest.mark.parametrize("start", [0, 3])
def test_the_file_is_the_one_that_safetensors_writes(tmp_path, monkeypatch, start):
    monkeypatch.setattr(checkpoint_shards, "CHUNK_BYTES", 16)
    tensors = {f"{9 - i}/w": (9 * torch.rand(5, 3)).to(dtype) for i, dtype in enumerate(checkpoint_shards._DTYPES)}
    tensors |= {
        "empty": torch.zeros(0, 4),
        "turned": torch.rand(3, 4).T,
        "strided": torch.rand(9)[::2],
        "one": torch.ones(()),
    }
    shards = [(name, tensor, start * (name == "turned")) for name, tensor in tensors.items()]
    write_shards(tmp_path / "ours", shards, reversed(shards))
    metadata = {"starts": json.dumps({"turned": start})} if start else None
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "theirs", metadata)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_shard_that_is_missing_or_unlike_its_layout_is_never_saved_silently(tmp_path):
    layout = [("w", torch.zeros(2, device="meta"), 0)]
    for shards in ([], [("w", torch.zeros(3), 0)]):
        with pytest.raises(RuntimeError, match="layout"):
            write_shards(tmp_path / "file", layout, shards)
    with pytest.raises(ReelError, match="can't write file"):
        write_shards(tmp_path / "missing/file", layout, [])


@needs_proc
def test_saving_and_reading_hold_one_tensor_at_a_time(scratch):
    layout = [(f"w{i}", torch.empty(1000, 1000, device="meta"), 0) for i in range(50)]  # 200 MB
    shards = ((name, torch.full(like.shape, float(i)), 0) for i, (name, like, _) in enumerate(layout))
    assert peak_growth(lambda: write_shards(scratch / "file", layout, shards)) < 50e6
    with ShardReader([scratch / "file"]) as reader:
        means = []
        assert peak_growth(lambda: means.extend(float(reader.read(name).mean()) for name, *_ in layout)) < 50e6
    assert means == list(range(50))


def export(folder, out, dtype, open_trained, *arguments):
    settings = load_settings([f"model.path={folder}", *arguments])
    source = find_model(settings.model)
    return write_export(StoredModel(source, load_family(source)), settings, open_trained, out, dtype, 10**9)


def store_in_bfloat16(folder, but=""):
    weights = {n: w if but and but in n else w.bfloat16() for n, w in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return weights


@needs_proc
@pytest.mark.slow
def test_an_export_holds_a_small_part_of_the_model(scratch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    size = 2 * sum(w.nbytes for w in store_in_bfloat16(tiny.build("llama", scratch / "base", **sizes)).values())

    def trained(weights):
        return nullcontext({name: lambda w=w: torch.full(w.shape, 0.01) for name, w in weights.items()})

    assert peak_growth(lambda: export(scratch / "base", scratch / "out", torch.float32, trained)) < size / 3
    assert all((weight == 0.01).all() for weight in load_file(scratch / "out/model.safetensors").values())
    assert size > 250e6 and sorted(path.name for path in scratch.iterdir()) == ["base", "out"]


def test_a_frozen_weight_in_a_wider_dtype_than_the_rest_is_exported_unrounded(model_folder, tmp_path):
    stored = store_in_bfloat16(shutil.copytree(model_folder("llama"), tmp_path / "base"), but="norm")
    assert export(tmp_path / "base", tmp_path / "out", torch.float32, lambda weights: nullcontext({})) == 0
    found = load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == stored.keys() and all(torch.equal(found[name], own.float()) for name, own in stored.items())
