"""Define the `train`, `parallel` and `sft` settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Beta, Fraction, Section


class TrainSettings(Section):
    """These settings size the batches, and configure the optimizer and the checkpoints."""

    steps: Annotated[PositiveInt, OPERATIONAL] = 100
    """The number of training steps. Each step samples one batch of rollouts and trains on it."""
    data_epochs: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Train for this many passes over `data.train` (verl's `total_epochs`), or for a given `train.steps` if fewer."""
    prompts_per_step: PositiveInt = 8
    """The number of prompts in a step (verl's `train_batch_size`)."""
    mini_batch_prompts: PositiveInt | None = None
    """The number of prompts in an optimizer step (verl's `ppo_mini_batch_size`). By default it is the whole step."""
    epochs_per_step: PositiveInt = 1
    """The number of passes over a step's mini-batches (verl's `ppo_epochs`)."""
    refill_rounds: NonNegativeInt = 0
    """How many times a step may sample new prompts to replace zero-variance groups, as DAPO's dynamic sampling does."""
    filter_part: str | None = None
    """Refills judge a group by this part of the reward, and not by its value (verl's `filter_groups.metric`)."""
    filter_low: float | None = None
    """Refills replace a group whose mean is this or less. With either bound set, zero variance is no reason to."""
    filter_high: float | None = None
    """Refills replace a group whose mean is this or more."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    warmup_ratio: Fraction = 0.0
    """The warm-up as a share of the run's steps, rounded down, in place of `train.warmup_steps`."""
    stop_step: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Stop after this step, and leave the learning rate's schedule that of `train.steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays between the warm-up and `train.steps`."""
    min_lr_ratio: Fraction = 0.0
    """The learning rate at the end of the decay, as a share of the peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm (verl's `grad_clip`)."""
    seed: int = 0
    """The seed of the data order, the sampling and LoRA's initialization."""
    deterministic: Annotated[bool, OPERATIONAL] = False
    """Allow only deterministic kernels, so that a run [repeats on a GPU](models.md#repeatable-runs). It is slower."""
    shared_prefix: Annotated[bool, OPERATIONAL] = True
    """Compute a prompt, with its media, once for its whole group. `false` runs each sample whole: the plain path."""
    reuse_mb: Annotated[NonNegativeInt, OPERATIONAL] = 1000
    """This has no effect. It is accepted so that older settings still load."""
    micro_batch_tokens: Annotated[PositiveInt, OPERATIONAL] = 8192
    """A micro-batch's token budget on each rank. One large group [may exceed it](models.md#the-shared-prefix-path)."""
    logprob_chunk: Annotated[PositiveInt, OPERATIONAL] = 256
    """Logits are computed in tiles of this many times 65,536 numbers. Lower it to save memory."""
    save_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """The number of steps between checkpoints. The last step is saved too. 0 saves only when the run is stopped."""
    keep_checkpoints: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many of the newest checkpoints are kept. 0 keeps all."""
    test_freq: Annotated[NonNegativeInt, OPERATIONAL] = 10
    """The number of steps between validations, which also run at the start and the end. 0 turns validation off."""

    @property
    def last_step(self) -> int:
        """Return the step after which this command stops."""
        return min(self.steps, self.stop_step or self.steps)

    @property
    def mini_batch(self) -> int:
        """Return the number of prompts in one optimizer step."""
        return min(self.mini_batch_prompts or self.prompts_per_step, self.prompts_per_step)

    @property
    def optimizer_steps(self) -> int:
        """Return the number of optimizer steps in the whole run."""
        return self.steps * self.epochs_per_step * self.prompts_per_step // self.mini_batch

    @property
    def filters_groups(self) -> bool:
        """Return whether refills judge a group by something other than the variance of its rewards."""
        return (self.filter_part, self.filter_low, self.filter_high) != (None, None, None)

    @model_validator(mode="after")
    def _mini_batches_are_whole(self) -> Self:
        if self.prompts_per_step % self.mini_batch:
            raise ValueError("train.mini_batch_prompts must divide train.prompts_per_step; change one of them")
        return self

    @model_validator(mode="after")
    def _parts_go_together(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("train.warmup_steps and train.warmup_ratio both give the warm-up; set one of them to 0")
        if self.filters_groups and not self.refill_rounds:
            raise ValueError("the train.filter_ settings choose the groups to replace; also set train.refill_rounds")
        if self.filter_low is not None and self.filter_high is not None and self.filter_low >= self.filter_high:
            raise ValueError("train.filter_low must be below train.filter_high, or no group is kept")
        return self


class ParallelSettings(Section):
    """These settings lay the model out over the ranks."""

    backend: Annotated[Literal["fsdp2", "zero1", "zero2", "zero3"], OPERATIONAL] = "fsdp2"
    """The sharding back end: PyTorch's FSDP2, or a stage of DeepSpeed's ZeRO."""
    replicas: Annotated[PositiveInt | None, OPERATIONAL] = None
    """The number of model replicas, each sharded over its ranks. By default, one per node (on CPU, one per rank)."""
    sequence: Annotated[PositiveInt, OPERATIONAL] = 1
    """The number of ranks that [split each micro-batch](models.md#sequence-parallelism) (verl's Ulysses size)."""
    rendezvous: Annotated[str, OPERATIONAL] = "env://"
    """The `init_method` of torch.distributed: `env://` under torchrun, or `file:///path` of a new, shared file."""
    silence_s: Annotated[PositiveFloat, OPERATIONAL] = 120
    """A rank whose heartbeat stops for this long is treated as dead."""


class SftSettings(Section):
    """These settings apply to `reelrl sft`."""

    reply: str = "{answer}"
    """The target of `reelrl sft` for a row that does not end in an assistant turn. `{answer}` is its ground truth."""
