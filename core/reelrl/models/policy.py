"""The Policy wraps a transformers model, and maps a micro-batch to the log-probs of its sampled tokens."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from reelrl.batching.micro_batch import LogprobOptions, MicroBatch
from reelrl.batching.tree import TokenTree, TreeOptions
from reelrl.config import Settings
from reelrl.distributed.sequence import SequenceSplit
from reelrl.errors import InputError
from reelrl.models.activation_memory import limit_activation_memory
from reelrl.models.attention import LINEAR, SHARED_PREFIX_ATTENTION, SLIDING, layer_types
from reelrl.models.families import Family
from reelrl.models.features import FeatureCache, Features
from reelrl.models.head import Head
from reelrl.models.kernels import Kernels, choose_kernels
from reelrl.models.loading import choose_device, load_model, make_trainable, tower_names
from reelrl.models.sequence_parallel import SplitAttention, score_split
from reelrl.models.source import ModelSource
from reelrl.models.tree_attention import TreeAttention
from reelrl.models.tree_recurrence import TreeRecurrence, enable_tree_recurrence
from reelrl.models.unshared import unshared_inputs
from reelrl.types import EncodedMedia, Span, derive_seed


class Policy(nn.Module):
    """The Policy is the module that the trainer shards and calls. An embedded engine samples from one too."""

    def __init__(
        self,
        source: ModelSource,
        family: Family,
        settings: Settings,
        *,
        trainable: bool = True,
        feature_cache: FeatureCache | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        """Load the model on its device. `kernels` replaces those that would be chosen for it."""
        super().__init__()
        self.source, self.family, self.device = source, family, choose_device(settings.model)
        self.model = load_model(source, family, settings.model)
        self.dtype: torch.dtype = self.model.dtype  # of the passes; sharded weights are stored in float32
        self.head = Head(self.model, family.blocked_ids, settings.train.logprob_chunk, self.device)
        self.stop_ids = _stop_ids(self.model, family, source)
        self.shared_prefix = settings.train.shared_prefix and _can_share_prefix(self.model, family, settings)
        self.kernels = kernels or choose_kernels(self.device, self.dtype, self.model.config, settings)
        if self.shared_prefix:
            self.model.get_decoder().set_attn_implementation(SHARED_PREFIX_ATTENTION)
            enable_tree_recurrence(self.model)
            family.prepare_decoder(self.model.get_decoder())
        limit_activation_memory(self.model, settings.model)
        self.adapters, self.feature_cache = None, feature_cache
        if trainable:
            self.adapters = make_trainable(self.model, settings.model, derive_seed(settings.train.seed, "lora"))
            if not feature_cache and tower_names(self.model).isdisjoint(self.trainable_weights()):
                self.feature_cache = FeatureCache(settings.model.feature_cache_mb * 10**6)
            if self.device.type != "meta":
                self._check_head()

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Return the log-prob [L] of each sampled token, and the entropy there if the batch asks for it."""
        states = self._run_tree(batch.tree, batch.split) if self.shared_prefix else self._run_rows(batch.tree)
        hidden = states.flatten(0, 1)
        score = partial(self.score, options=batch.options)
        if batch.split:
            scores = score_split(hidden, batch, score)
        else:
            scores = score(hidden.index_select(0, batch.logit_indices), batch.labels)
        # Copies, since FSDP2 hooks the outputs, and an in-place change to a view would drop its hook.
        return scores[:, 0].clone(), scores[:, 1].clone() if scores.shape[1] > 1 else None

    def score(self, hidden: Tensor, labels: Tensor, options: LogprobOptions) -> Tensor:
        """Apply the output layer to the states [L, H] that predict the labels."""
        return self.head.score(hidden, labels, options)

    def _run_tree(self, tree: TokenTree, split: SequenceSplit | None) -> Tensor:
        """Run the language model once on the whole tree, or on this rank's slice of it."""
        config, kinds = self.model.config.get_text_config(), layer_types(self.model.config)
        windows = [config.sliding_window if kind == SLIDING else None for kind in kinds]
        attention = TreeAttention(tree, windows, self.device, self.kernels)
        layout: dict[str, Any] = {"custom_attention": SplitAttention(attention, split) if split else attention}
        if LINEAR in kinds:
            layout["tree_recurrence"] = TreeRecurrence(
                tree, config.linear_conv_kernel_dim, self.device, self.kernels, split
            )
        ids, positions = (split.own_tokens(each) if split else each for each in (tree.tokens, tree.positions))
        ids, positions = self.to_device((ids[None], positions[:, None]))
        placed = [(node.start, node.span) for node in tree.nodes if node.span.media]
        inputs = self.embed_media(ids, placed, split) if placed else {"input_ids": ids}
        return self.run_decoder(inputs, positions, **layout)

    def _run_rows(self, tree: TokenTree) -> Tensor:
        """Run the model's own forward pass. The rows are padded on the right, which needs no mask."""
        inputs = unshared_inputs(self, tree.examples[0].spans, self.to_device(tree.tokens.view(tree.rows, -1)))
        return self.model.base_model(**inputs, use_cache=False).last_hidden_state

    def run_decoder(self, inputs: dict[str, Any], positions: Tensor, **options: Any) -> Tensor:
        """Run the language model at positions [axes, B, T], and return its output [B, T, H].

        The `options` reach its layers, and `custom_attention` among them decides what each token sees.
        """
        # transformers passes a mask of four dimensions on as it is, and so builds none of its own.
        options["attention_mask"] = positions.new_empty(1, 1, 1, 1, dtype=torch.bool)
        options["position_ids"] = self.family.position_ids(positions)
        return self.model.get_decoder()(**inputs, use_cache="cache" in options, **options).last_hidden_state

    def embed_media(
        self, ids: Tensor, placed: list[tuple[int, Span]], split: SequenceSplit | None = None
    ) -> dict[str, Any]:
        """Return the language model's inputs for ids [1, T], in which these spans with media start at these places.

        Of several ranks, the owner runs the tower and sends out its features.
        """
        placeholders = torch.tensor(self.family.placeholder_ids)
        places = torch.cat([torch.isin(torch.tensor(s.tokens), placeholders).nonzero()[:, 0] + at for at, s in placed])
        embeddings = self.model.get_input_embeddings()(ids)
        if split and not split.is_owner:
            rows = embeddings.new_empty(0, self.family.feature_levels, embeddings.shape[-1])
        else:
            features = {media: self.features(media) for media in dict.fromkeys(s.media for _, s in placed) if media}
            rows = self.family.visual_rows([(s, features[s.media]) for _, s in placed if s.media]).to(embeddings.dtype)
        if split:
            if not (self.feature_cache or rows.requires_grad):  # the tower trains, so all ranks send gradients back
                rows.requires_grad_()
            rows, places = split.scatter(rows, places), split.own_indices(places)
        return self.family.embed_media(embeddings, self.to_device(places), rows)

    def features(self, media: EncodedMedia) -> Features:
        """Return the vision tower's output on the device. A frozen tower runs once for each medium."""

        def run_tower() -> Features:
            return media.features or self.family.features(self.model, media.inputs, self.device)

        return self.to_device(self.feature_cache.get(media, run_tower) if self.feature_cache else run_tower())

    def to_device(self, tensors: Any) -> Any:
        """Copy nested tensors to the model's device, without waiting for it."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), tensors)

    def tree_options(self, share_replies: bool = True) -> TreeOptions:
        """Return how micro-batches have to be laid out for this model."""
        placeholders, blocked = frozenset(self.family.placeholder_ids), frozenset(self.family.blocked_ids)
        return TreeOptions(self.stop_ids[0], placeholders, self.shared_prefix, share_replies, blocked)

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that train, under transformers' names."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @cached_property
    def blocks(self) -> nn.ModuleList:
        """Return the language model's transformer blocks."""
        count = self.model.config.get_text_config().num_hidden_layers
        for module in self.model.get_decoder().modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
        raise InputError("the model's blocks are not in one list; train it without sharding and activation compression")

    @torch.no_grad()
    def _check_head(self) -> None:
        """Make sure that the model does nothing to its logits that `Head` does not."""
        ids = torch.tensor([self.family.tokenizer.encode("a b", add_special_tokens=False)], device=self.device)
        expected, base = self.model(input_ids=ids, use_cache=False).logits[0].float(), self.model.base_model
        found = None if base is self.model else self.head.logits(base(input_ids=ids, use_cache=False)[0][0])
        tolerance = (1e-4 if self.dtype == torch.float32 else 5e-2) * float(expected.abs().max())
        if found is None or found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
            raise InputError(
                f"model.path: {self.source.name} computes its logits in a way that reelrl can't repeat in chunks, "
                "or they are not finite; check its weights, or use another model"
            )


def _can_share_prefix(model: Any, family: Family, settings: Settings) -> bool:
    """Return whether the language model lets us replace its attention, and SDPA computes what the user asked for."""
    decoder = model.get_decoder()
    is_capped = settings.model.attention != "sdpa" and getattr(decoder.config, "attn_logit_softcapping", None)
    # Qwen3.5 hands its keywords on to the attention function, and does not declare it.
    passes_keywords = decoder._supports_attention_backend or decoder.config.model_type.startswith("qwen3_5")
    is_replaceable = decoder._supports_sdpa and passes_keywords
    return bool(family.shares_prefix and is_replaceable and decoder._can_set_attn_implementation() and not is_capped)


def _stop_ids(model: Any, family: Family, source: ModelSource) -> list[int]:
    if not (ids := family.stop_ids(end_tokens(model.generation_config))):
        raise InputError(f"model.path: {source.name} names no end token; set eos_token_id in generation_config.json")
    return ids


def end_tokens(config: Any) -> list[int]:
    """Return a configuration's `eos_token_id`, which may be one id, several or none."""
    ids = getattr(config, "eos_token_id", None)
    return list(ids) if isinstance(ids, list | tuple) else [] if ids is None else [ids]
