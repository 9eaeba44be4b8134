"""Write a trained model as a plain transformers folder, and prove that the folder behaves as that model did.

Weights are read, changed and compared one at a time, so the memory that this takes is set by the largest of them.
"""

import json
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.models.families import Family, load_family
from reelrl.models.loading import make_trainable
from reelrl.models.policy import end_tokens
from reelrl.models.source import ModelSource
from reelrl.models.streaming import StoredModel, StreamedWeights, Weights
from reelrl.types import Medium, Message, Question, derive_seed

INDEX = "model.safetensors.index.json"
ALIGNMENT = 64  # bytes
TOLERANCE = 1e-3  # in log-probs, between float32 passes that should differ only in their order of operations
OpenTrained = Callable[[Mapping[str, Tensor]], AbstractContextManager[Weights]]  # takes the weights that train


def write_export(
    start: StoredModel,
    settings: Settings,
    open_trained: OpenTrained,
    folder: Path,
    dtype: torch.dtype,
    shard_bytes: int,
) -> float:
    """Export the starting model with its trained weights, and return how far `dtype` has moved its log-probs."""
    family, model, plain = start.family, start.without_weights(), start.without_weights()
    adapters = make_trainable(model, settings.model, derive_seed(settings.train.seed, "lora"))
    with open_trained({name: weight for name, weight in model.named_parameters() if weight.requires_grad}) as changed:
        own = {name: start.weights.get(name.replace(".base_layer.", ".")) for name, _ in model.named_parameters()}
        # An adapter that `model.trainable` leaves out keeps the values that it started with.
        weights: Weights = {
            name: changed.get(name) or read or model.get_parameter(name).detach().detach for name, read in own.items()
        }
        trained = _outputs(family, model, weights)
        if adapters:
            weights = adapters.merged(weights)
            _require_same(trained, _outputs(family, plain, weights), "merging the adapters")
        saved = _spill_to_disk(weights, dtype, folder.parent)
    rounded = _outputs(family, plain, {name: tensor.detach for name, tensor in saved.items()})
    for name, weight in start.model.named_parameters():
        weight.data = saved[name]
    _save_model(start.model, family, folder, dtype, shard_bytes)
    family.processor.save_pretrained(folder)
    _complete_index(folder)

    source = ModelSource(str(folder), folder)
    loaded = StoredModel(source, load_family(source, family.template_kwargs))
    for name, read in loaded.weights.items():
        if not torch.equal(read(), saved[name]):
            raise ReelError(f"the export's {name} does not load as it was written; check the disk, and export again")
    found = _outputs(loaded.family, loaded.without_weights(), loaded.weights)
    _require_same(rounded, found, "saving and loading")
    return _gap(trained, found)


def _spill_to_disk(weights: Weights, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    """Return the weights in `dtype`, as tensors that map a temporary file. `save_pretrained` takes them all at once."""
    places = {}
    with TemporaryFile(dir=folder) as file:
        for name, read in weights.items():
            weight = read().to(dtype).contiguous()
            places[name] = file.tell(), weight.shape
            file.write(weight.view(-1).view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.flush()
        mapped = partial(torch.frombuffer, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)
    return {name: mapped(offset=offset, count=shape.numel()).view(shape) for name, (offset, shape) in places.items()}


def _save_model(model: Any, family: Family, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
    """Save the model with every token that ends a reply here, in both files in which engines look for those."""
    stop_ids = family.stop_ids(end_tokens(model.generation_config))

    def with_stop_ids(config: Any) -> int | list[int]:
        ids = list(dict.fromkeys([*end_tokens(config), *stop_ids]))
        return ids if len(ids) > 1 else ids[0]

    for part in filter(None, (getattr(model.config, key) for key in model.config.sub_configs)):
        part.dtype = dtype
    for config in (model.config, model.config.get_text_config()):
        with suppress(StrictDataclassError):  # a few configurations take only one id
            config.eos_token_id = with_stop_ids(config)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_bytes)
    # transformers refuses to save a changed generation config that has flaws, and many published ones do.
    path = folder / "generation_config.json"
    changed = json.loads(path.read_bytes()) | {"eos_token_id": with_stop_ids(model.generation_config)}
    path.write_text(json.dumps(changed, indent=2) + "\n")


def _probes(family: Family) -> list[tuple[Question, list[Medium]]]:
    """Return a text question, and for a vision model also an image question and a video question."""
    frames = tuple(Image.radial_gradient("L").rotate(30 * i, translate=(20 * i, 0)).convert("RGB") for i in range(2))
    media = [Medium("image", frames[:1], (), 56**2, 256**2), Medium("video", frames, (0.0, 1.0), 56**2, 128**2)]
    probes = []
    for shown in [[], *([medium] for medium in media if family.sees_media)]:
        message = Message("user", (*range(len(shown)), "What is it? 这是什么？"))
        probes.append((Question("probe", "probe", (message,), (), None, origin="the export's probe"), shown))
    return probes


@torch.no_grad()
def _outputs(family: Family, model: Any, weights: Weights) -> list[tuple[list[int], Tensor]]:
    """Return each probe's ids and the next token's log-probs, from the model's own forward pass."""
    outputs = []
    for question, media in _probes(family):
        prompt = family.encode(question, media)
        model.base_model.rope_deltas = None  # Qwen would reuse the last prompt's
        inputs = family.normalise(prompt.media.inputs if prompt.media else {})
        with StreamedWeights(model, weights):
            logits = model(input_ids=torch.tensor([prompt.tokens]), **inputs, use_cache=False).logits
        outputs.append((prompt.all_tokens, logits[0, -1].log_softmax(-1)))
    return outputs


def _gap(first: Sequence[tuple[Any, Tensor]], second: Sequence[tuple[Any, Tensor]]) -> float:
    return float(torch.stack([(a - b).abs().max() for (_, a), (_, b) in zip(first, second, strict=True)]).max())


def _require_same(first: Sequence[tuple[Any, Tensor]], second: Sequence[tuple[Any, Tensor]], action: str) -> None:
    same_ids = [ids for ids, _ in first] == [ids for ids, _ in second]
    if not same_ids or not _gap(first, second) <= TOLERANCE:
        what = f"its log-probs by {_gap(first, second):.2g}" if same_ids else "its prompts' tokens"
        raise ReelError(f"{action} changed {what}, so nothing was exported; check that the model's weights are finite")


def _complete_index(folder: Path) -> None:
    """Write the index that transformers leaves out for a single shard, so that `release verify` can check it."""
    if not (folder / INDEX).exists():
        with safe_open(folder / "model.safetensors", "pt") as file:
            names = dict.fromkeys(sorted(file.keys()), "model.safetensors")
            size = sum(file.get_tensor(name).nbytes for name in names)
        (folder / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": names}, indent=2) + "\n"
        )
