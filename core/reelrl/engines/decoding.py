"""Feed one token to each row of a batch at a time, without waiting for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from reelrl.engines.cached_attention import FixedShapeAttention, StepAttention, can_use_flash, sliding_windows
from reelrl.engines.kv_cache import Extent, KVCache
from reelrl.engines.speculation import DraftRecurrence
from reelrl.models.policy import Policy
from reelrl.models.tree_recurrence import RecurrentStates

# The decoding step of these models reads nothing on the host, so a CUDA graph can hold it.
CAPTURABLE = ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text")
FEWEST_ROWS = FEWEST_EXTENTS = 8  # in a fixed shape; the larger ones are powers of two


@dataclass(frozen=True)
class RowInput:
    """A RowInput says where a row stands. The slots after its last extent are its own for the steps to come."""

    token: int
    position: int
    last_position: int  # where it stays if it is fed beyond its end, since the model may know no later one
    extents: list[Extent]  # the last slot is for `token`
    is_draft: bool = False  # whether it is a guess at the token after that of the row before


class Decoder:
    """The Decoder runs decoding steps for up to `rows` rows, and holds their recurrent states."""

    def __init__(self, policy: Policy, kv_cache: KVCache, rows: int, use_graphs: bool) -> None:
        self._policy, self._cache, self.rows, self._windows = policy, kv_cache, rows, sliding_windows(policy)
        self._has_fixed_shapes = can_use_flash(policy) and not any(self._windows)
        self._graph_memory = torch.cuda.graph_pool_handle() if use_graphs and can_capture(policy) else None
        self._fixed_steps: dict[tuple[int, int], _FixedStep] = {}
        self.states: RecurrentStates = {}
        self._saved_states: RecurrentStates = {}
        self._drafted: DraftRecurrence | None = None

    def set_states(self, row: int, states: RecurrentStates) -> None:
        """Copy one sequence's recurrent states into a row."""
        for layer, (first, second) in states.items():
            if layer not in self.states:
                self.states[layer] = self._for_each_row(first), self._for_each_row(second)
            for buffer, state in zip(self.states[layer], (first, second), strict=True):
                buffer[row : row + 1] = state

    def _for_each_row(self, state: Tensor) -> Tensor:
        return state.new_zeros(self.rows, *state.shape[1:])

    def get_states(self, row: int, saved: bool = False) -> RecurrentStates:
        """Return a copy of a row's recurrent states: as they are, or as `save_states` found them."""
        states = self._saved_states if saved else self.states
        return {layer: (a[row : row + 1].clone(), b[row : row + 1].clone()) for layer, (a, b) in states.items()}

    def save_states(self, rows: int) -> None:
        """Copy the recurrent states of the first rows, since no step can be undone."""
        self._saved_states = {}  # free them first
        self._saved_states = {layer: (a[:rows].clone(), b[:rows].clone()) for layer, (a, b) in self.states.items()}

    def accept(self, last_rows: Sequence[int]) -> None:
        """After a step with drafts, let each reply go on from the recurrent states of its last accepted row."""
        if self._drafted:
            index = self._policy.to_device(torch.tensor(last_rows))
            for layer, buffers in self.states.items():
                for buffer, states in zip(buffers, self._drafted.states[layer], strict=True):
                    buffer[: len(index)] = states[index]
        self._drafted = None

    @torch.inference_mode()
    def decode(self, rows: Sequence[RowInput], steps: int, sample: Callable[[Tensor], Tensor]) -> None:
        """Run these steps. After each, `sample` maps the logits [len(rows), V] to the tokens for the next."""
        policy, contexts = self._policy, [row.extents for row in rows]
        inputs = torch.tensor([(row.token, row.position, row.last_position) for row in rows])
        tokens, positions, last_positions = policy.to_device(inputs).unbind(1)
        if self.states and any(row.is_draft for row in rows):
            firsts = [index for index, row in enumerate(rows) if not row.is_draft]
            lengths = [end - start for start, end in pairwise([*firsts, len(rows)])]
            self._drafted = DraftRecurrence(self.states, lengths, policy.device)
        fixed = self._load_fixed_step(contexts) if self._has_fixed_shapes and not self._drafted else None
        for step in range(steps):
            if step:
                positions = torch.minimum(positions + 1, last_positions)
            if fixed:
                hidden = fixed.run(tokens, positions, self._forward)
            else:
                grown = [[*past, Extent(last.start, last.length + step)] for *past, last in contexts]
                hidden = self._forward(tokens, positions, StepAttention(policy, self._cache, grown, self._windows))
            tokens = sample(policy.head.logits(hidden))

    def _load_fixed_step(self, contexts: list[list[Extent]]) -> "_FixedStep":
        contexts = [FixedShapeAttention.split(extents) for extents in contexts]
        rows, width = _bucket(len(contexts), FEWEST_ROWS), _bucket(max(map(len, contexts)), FEWEST_EXTENTS)
        shape = rows if len(contexts) > self.rows else min(rows, self.rows), width  # only drafts add further rows
        if shape not in self._fixed_steps:
            attention = FixedShapeAttention(self._cache, *shape, self._policy.device)
            inputs = torch.zeros(2, shape[0], dtype=torch.long, device=self._policy.device)
            self._fixed_steps[shape] = _FixedStep(attention, inputs, self._graph_memory)
        self._fixed_steps[shape].attention.load(contexts)
        return self._fixed_steps[shape]

    def _forward(self, tokens: Tensor, positions: Tensor, attention: Any) -> Tensor:
        """Return the model's output [B, H] for one new token in each row."""
        policy, options = self._policy, {"custom_attention": attention}
        if self._drafted:
            options["tree_recurrence"] = self._drafted
        elif self.states:
            own = {index: _InPlaceLayer(a[: len(tokens)], b[: len(tokens)]) for index, (a, b) in self.states.items()}
            options["cache"] = Cache([own.get(index) or _EmptyLayer() for index in range(len(policy.blocks))])
        return policy.run_decoder({"input_ids": tokens[:, None]}, positions[None, :, None], **options)[:, -1]


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def can_capture(policy: Policy) -> bool:
    """Return whether a CUDA graph can hold this policy's decoding step."""
    config = policy.model.get_decoder().config
    if policy.device.type != "cuda" or config.model_type not in CAPTURABLE:
        return False
    return config.rope_parameters["rope_type"] not in ("dynamic", "longrope")  # these read the positions on the host


class _EmptyLayer(DynamicLayer):
    """This cache layer keeps nothing, and stands for an attention layer between recurrent ones."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class _InPlaceLayer(LinearAttentionLayer):
    """This cache layer lets transformers update the given recurrent states in place."""

    def __init__(self, convolution: Tensor, recurrent: Tensor) -> None:
        super().__init__()
        self.conv_states[0], self.recurrent_states[0] = convolution, recurrent
        self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = self.has_previous_state[0] = True


@dataclass
class _FixedStep:
    """A _FixedStep is a decoding step whose tensors keep their shapes and addresses. Its spare rows are padding."""

    attention: FixedShapeAttention
    inputs: Tensor  # the tokens and their positions [2, rows]
    graph_memory: Any  # the pool that all graphs share, or None to run without one
    replay: Callable[[], Tensor] | None = None

    def run(self, tokens: Tensor, positions: Tensor, forward: Callable[[Tensor, Tensor, Any], Tensor]) -> Tensor:
        """Return the model's output [len(tokens), H], which the next step may overwrite."""
        self.inputs[:, : len(tokens)] = torch.stack([tokens, positions])
        step = partial(forward, self.inputs[0], self.inputs[1], self.attention)
        if self.graph_memory is not None and not self.replay:
            hidden, self.replay = run_and_capture(step, self.graph_memory)
        else:
            hidden = (self.replay or step)()
        self.attention.advance()
        return hidden[: len(tokens)]


def run_and_capture(step: Callable[[], Tensor], memory: Any) -> tuple[Tensor, Callable[[], Tensor]]:
    """Run the step once, which also warms its kernels up. Return its output, and a function that replays it."""
    graph, stream, mode = torch.cuda.CUDAGraph(), _capture_stream(), torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)  # else each write to the cache would sort its slots, which are distinct
    try:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = step()
        # Capturing waits for the device, and runs nothing. NCCL's threads may call CUDA meanwhile.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            output = step()
    finally:
        torch.set_deterministic_debug_mode(mode)

    def replay() -> Tensor:
        graph.replay()
        return output

    return first, replay


@cache
def _capture_stream() -> torch.cuda.Stream:
    """Return one stream for all captures, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
