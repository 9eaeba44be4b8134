"""Write a policy as a plain transformers folder, and prove that the folder behaves as the policy did."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.models.families import Family, load_family
from reelrl.models.policy import Policy, end_tokens
from reelrl.models.source import ModelSource
from reelrl.types import Medium, Message, Question

INDEX = "model.safetensors.index.json"
TOLERANCE = 1e-3  # in log-probs, between float32 passes that should differ only in their order of operations


def write_export(policy: Policy, settings: Settings, folder: Path, dtype: torch.dtype, shard_bytes: int) -> float:
    """Export a float32 policy, which is unusable afterwards. Return how far `dtype` has moved its log-probs."""
    trained = _outputs(policy)
    if policy.adapters:
        policy.adapters.merge()
    _require_same(trained, _outputs(policy), "merging the adapters")
    for weight in policy.model.parameters():
        weight.data = weight.data.to(dtype).float()
    rounded = _outputs(policy)
    _save_model(policy, folder, dtype, shard_bytes)
    policy.family.processor.save_pretrained(folder)
    _complete_index(folder)
    saved = policy.model.state_dict()

    source = ModelSource(str(folder), folder)
    loaded = Policy(source, load_family(source), settings, trainable=False)
    for name, weight in loaded.model.named_parameters():
        if not torch.equal(weight, saved[name].float()):
            raise ReelError(f"the export's {name} does not load as it was written; check the disk, and export again")
    found = _outputs(loaded)
    _require_same(rounded, found, "saving and loading")
    return _gap(trained, found)


def _save_model(policy: Policy, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
    """Save the model with every token that ends a reply here, in both files in which engines look for those."""

    def with_stop_ids(config: Any) -> int | list[int]:
        ids = list(dict.fromkeys([*end_tokens(config), *policy.stop_ids]))
        return ids if len(ids) > 1 else ids[0]

    model = policy.model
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
def _outputs(policy: Policy) -> list[tuple[list[int], Tensor]]:
    """Return each probe's ids and the next token's log-probs, from the model's own forward pass."""
    outputs = []
    for question, media in _probes(policy.family):
        prompt = policy.family.encode(question, media)
        policy.model.base_model.rope_deltas = None  # Qwen would reuse the last prompt's
        inputs = policy.family.normalise(prompt.media.inputs if prompt.media else {})
        inputs["input_ids"] = torch.tensor([prompt.tokens])
        outputs.append((prompt.all_tokens, policy.model(**inputs, use_cache=False).logits[0, -1].log_softmax(-1)))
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
