"""Define the `model` settings."""

from typing import Annotated, Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
)

from reelrl.config.schema.base import OPERATIONAL, Pattern, Section


class LoraSettings(Section):
    """These settings turn on LoRA."""

    rank: NonNegativeInt = 0
    """The rank of the LoRA adapters. With 0, the full weights are trained."""
    alpha: PositiveFloat = 32
    """The adapters' output is scaled by alpha / rank."""
    targets: Pattern | None = None
    """A regular expression for the linear layers that get adapters. By default all but the output layer do."""
    adapter: Annotated[str | None, OPERATIONAL] = None
    """A PEFT adapter to go on training, as a folder or a Hub name. It brings its own rank, alpha and targets."""
    revision: Annotated[str | None, OPERATIONAL] = None
    """The branch, tag or commit of an adapter on the Hub."""

    @property
    def enabled(self) -> bool:
        """Return whether adapters are trained in place of the model's own weights."""
        return bool(self.rank or self.adapter)


class ModelSettings(Section):
    """These settings say which model is loaded, how it runs, and which of its weights train."""

    path: Annotated[str | None, OPERATIONAL] = None
    """A local transformers folder, or a model's name on the Hugging Face Hub. It is required."""
    revision: Annotated[str | None, OPERATIONAL] = None
    """A branch, tag or commit on the Hub. If it is unset, the demo's model is checked against pinned hashes."""
    chat_template: Annotated[str | None, OPERATIONAL] = None
    """A Jinja file that replaces the model's chat template, also in an export."""
    freeze_vision: bool = True
    """Freeze the vision tower and its projector."""
    trainable: Pattern | None = None
    """A regular expression. Only the weights whose names contain a match are trained."""
    lora: LoraSettings = LoraSettings()
    device: Annotated[Literal["auto", "cpu", "cuda"], OPERATIONAL] = "auto"
    """The device to run on. `auto` uses CUDA if it is available."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], OPERATIONAL] = "auto"
    """The compute precision. `auto` is bfloat16 on CUDA and float32 on CPU. The optimizer always uses float32."""
    attention: Annotated[str, OPERATIONAL] = "sdpa"
    """transformers' `attn_implementation`, for the tower and the plain path. `eager` also disables FlexAttention."""
    activation_checkpointing: Annotated[bool, OPERATIONAL] = False
    """Recompute each layer in the backward pass to save memory (verl's `enable_gradient_checkpointing`)."""
    offload_activations: Annotated[bool, OPERATIONAL] = False
    """Checkpoint each layer, and keep its input in host memory until the backward pass."""
    mlp_chunk: Annotated[NonNegativeInt, OPERATIONAL] = 8192
    """The most tokens that go through a block's MLP at a time. With 0, all do."""
    feature_cache_mb: Annotated[NonNegativeInt, OPERATIONAL] = 2000
    """The size of each rank's cache of a frozen vision tower's outputs, in host memory."""
    offload_reference: Annotated[bool, OPERATIONAL] = False
    """Offload the reference model to host memory between its uses."""
    offload_optimizer: Annotated[bool, OPERATIONAL] = False
    """Keep the float32 master weights and Adam's moments in host memory, and run the optimizer on the CPU."""

    @property
    def sources(self) -> dict[str, str]:
        """Return the paths and Hub names that make up the starting model, by their settings' keys."""
        given = {"path": self.path, "lora.adapter": self.lora.adapter, "chat_template": self.chat_template}
        return {f"model.{key}": name for key, name in given.items() if name}
