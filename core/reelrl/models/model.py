"""The Policy: a model, its family, and the passes that sampling and training are built from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reelrl.config import Settings
from reelrl.errors import InputError
from reelrl.models.cache import Prefix, prefix_cache, recorded_state
from reelrl.models.families import Family
from reelrl.models.features import FeatureCache
from reelrl.models.head import Head
from reelrl.models.reuse import KeptPasses, token_bytes
from reelrl.models.source import ModelSource
from reelrl.models.tokens import Tokens
from reelrl.models.weights import choose_device, load_weights, make_trainable, tower_names
from reelrl.types import Prompt, derive_seed


class Policy:
    def __init__(self, source: ModelSource, family: Family, settings: Settings, *, trainable: bool = True) -> None:
        """An untrainable policy stays on the CPU until it is moved."""
        self.family = family
        self.device = choose_device(settings.model)
        self.shared_prefix = settings.train.shared_prefix and family.shares_prefix
        self.micro_batch_tokens = settings.train.micro_batch_tokens
        self.model = load_weights(source, family, settings.model, self.shared_prefix)
        self.head = Head(self.model, family.placeholder_ids, settings.train.logprob_chunk)
        self.stop_ids = _stop_ids(self.model, family.tokenizer, source)
        self._adapted, self.keeps_features = None, False
        self._features = FeatureCache(settings.model.feature_cache_mb * 10**6)
        self.tokens: Tokens | None = None  # of the pass that is running, inside `tracking_tokens`
        self.tracks_tokens = False
        self.revision = 0  # goes up whenever the weights change
        self.kept = KeptPasses(
            self.model,
            token_bytes(
                family.config.get_text_config(), self.model.dtype.itemsize, settings.model.activation_checkpointing
            ),
        )
        if trainable:
            self._adapted = make_trainable(self.model, settings.model, derive_seed(settings.train.seed, "lora"))
            self.keeps_features = not tower_names(self.model) & self.trainable_weights().keys()
            self.model.to(self.device)
            self._check_head(source)

    def weights_changed(self) -> None:
        self.revision += 1
        self.kept.clear()

    def trainable_weights(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    @cached_property
    def blocks(self) -> torch.nn.ModuleList:
        """The language model's, and never the tower's."""
        count = self.model.config.get_text_config().num_hidden_layers
        for module in self.model.get_decoder().modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == count:
                return module
        raise InputError("the model's blocks are not in one list; train it without sharding and activation compression")

    @contextmanager
    def tracking_tokens(self) -> Iterator[None]:
        self.tracks_tokens = True
        try:
            yield
        finally:
            self.tracks_tokens, self.tokens = False, None

    def is_placeholder(self, ids: Tensor) -> Tensor:
        return torch.isin(ids, ids.new_tensor(self.family.placeholder_ids))

    def without_pixels(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.on_device({key: value for key, value in inputs.items() if key not in self.family.pixel_keys})

    def prompt_tokens(self, prompt: Prompt, rows: int = 1, counted: bool = True) -> Tokens:
        visual = self.is_placeholder(prompt.inputs["input_ids"].to(self.device))
        return Tokens.of_prompt(visual, prompt.key or 0, rows, counted and prompt.key is not None)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        assert self._adapted is not None
        trained = self.trainable_weights()
        with self._adapted.disable_adapter():
            yield
        for name, parameter in self.model.named_parameters():  # peft turns every adapter's gradients back on
            parameter.requires_grad_(name in trained)

    def merge_adapters(self) -> None:
        if self._adapted is not None:
            self.model, self._adapted = self._adapted.merge_and_unload(), None
            vars(self.model).pop("peft_config", None)

    def on_device(self, tensors: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tensors)

    def prefill(self, prompt: Prompt) -> Prefix:
        """Run the tower and the prompt, once, for all the replies that will follow."""
        features = self.features(prompt)
        inputs = self.without_pixels(prompt.inputs)
        positions = self.family.positions(self.model, inputs)
        cache = prefix_cache(self.model.config)
        media = {"mm_encoder_outputs": features} if features else {}
        tokens = partial(self.prompt_tokens, prompt)
        hidden = self.hidden(tokens, input_ids=inputs["input_ids"], position_ids=positions, cache=cache, **media)
        next_position = (positions.max() + 1).expand_as(positions[..., :1])
        return Prefix(recorded_state(cache), hidden[:, -1].clone(), next_position, len(prompt))

    def hidden(self, describe: Callable[[], Tokens] | None = None, **inputs: Any) -> Tensor:
        """The last layer's output, [B, T, H]."""
        self.tokens = describe() if describe and self.tracks_tokens else None
        return self.model.base_model(**inputs, use_cache="cache" in inputs).last_hidden_state

    def features(self, prompt: Prompt) -> dict[str, Any]:
        """The tower's output. A frozen one's is kept in place of the pixels."""
        if prompt.features is None:
            pixels = {key: value for key, value in prompt.inputs.items() if not key.endswith("_ids")}

            def compute() -> dict[str, Any]:
                return self.family.features(self.model, self.on_device(pixels))

            if not self.keeps_features:
                return compute()
            with torch.no_grad():  # always, or its rounding would depend on which pass met the medium first
                prompt.features = self._features.get(pixels, lambda: tree_map_only(Tensor, Tensor.cpu, compute()))
            prompt.inputs = {key: value for key, value in prompt.inputs.items() if key not in self.family.pixel_keys}
        return self.on_device(prompt.features)

    @torch.no_grad()
    def _check_head(self, source: ModelSource) -> None:
        """Logits are computed here, outside the model, so make sure that it does nothing else to them."""
        ids = torch.tensor([self.family.tokenizer.encode("a b", add_special_tokens=False)], device=self.device)
        expected = self.model(input_ids=ids, use_cache=False).logits[0].float()
        found = self.head.logits(self.hidden(input_ids=ids)[0]) if self.model.base_model is not self.model else None
        tolerance = (1e-4 if self.model.dtype == torch.float32 else 5e-2) * float(expected.abs().max())
        if found is None or found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
            raise InputError(
                f"model.path: {source.name} computes its logits in a way that reelrl can't repeat in chunks, "
                "or they are not finite; check its weights, or use another model"
            )


def _stop_ids(model: Any, tokenizer: Any, source: ModelSource) -> list[int]:
    configured = model.generation_config.eos_token_id
    ids = {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}
    if not ids:
        raise InputError(f"model.path: {source.name} names no end token; set eos_token_id in generation_config.json")
    return sorted(ids)
