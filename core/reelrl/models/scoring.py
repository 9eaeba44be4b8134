"""Log-probs and gradients for the replies to one prompt, in micro-batches, on either path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reelrl.models import history
from reelrl.models.cache import Prefix, prefix_cache
from reelrl.models.model import Policy
from reelrl.models.tokens import Tokens
from reelrl.parallel.masters import Sums
from reelrl.types import Episode, Observation, Prompt, derive_seed

# A row on the shared path holds only a copy of the prompt's keys and values: about this share of a token's memory.
CACHED_TOKEN_COST = 1 / 8


@dataclass(frozen=True)
class Scores:
    """One micro-batch, padded on the right with zeros."""

    rows: list[int]  # which of the episodes
    logprobs: Tensor  # [B, T]
    entropy: Tensor  # [B, T]
    mask: Tensor  # [B, T], true where a token carries loss

    def padded(self, by_episode: Mapping[int, Tensor]) -> Tensor:
        return pad_sequence([by_episode[row] for row in self.rows], batch_first=True)

    def each(self, by_episode: Sequence[float]) -> Tensor:
        return self.logprobs.new_tensor([by_episode[row] for row in self.rows])


@dataclass(frozen=True)
class Lockstep:
    """Run the blocks exactly this often after the prompt, whatever the episodes, and go backward by this function."""

    passes: int
    backward: Callable[[Tensor], None]


@torch.no_grad()
def logprobs(policy: Policy, prompt: Prompt, episodes: Sequence[Episode], temperature: float) -> list[Tensor]:
    """For each episode, its tokens' log-probs [T]; 0 where a token carries no loss."""
    prefix = policy.prefill(prompt) if policy.shared_prefix else None
    found: dict[int, Tensor] = {}
    for scores in _micro_batches(policy, prompt, prefix, episodes, temperature, with_entropy=False):
        found |= {
            row: values[: len(episodes[row].ids)] for row, values in zip(scores.rows, scores.logprobs, strict=True)
        }
    return [found[row] for row in range(len(episodes))]


def backward(
    policy: Policy,
    prompt: Prompt,
    episodes: Sequence[Episode],
    loss: Callable[[Scores], Tensor],
    temperature: float,
    with_entropy: bool = False,
    lockstep: Lockstep | None = None,
) -> None:
    """Add the gradient of `loss`, summed over the micro-batches, to the weights.

    On the shared path this has two phases. The replies run against detached copies of the prompt's outputs, whose
    gradients add up. Then that sum goes back through the prompt and the tower, once.
    """
    outputs: dict[str, Tensor] = {}
    leaves: dict[str, Tensor] = {}

    def cut(output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        name = str(len(outputs))
        outputs[name], leaves[name] = output, output.detach().requires_grad_()
        return leaves[name]

    prefix = None
    if policy.shared_prefix:
        prefix = (policy.kept.take(prompt) or policy.prefill(prompt)).with_each(cut)
    sums = Sums(leaves)
    go_back, passes = lockstep.backward if lockstep else Tensor.backward, 0
    for scores in _micro_batches(policy, prompt, prefix, episodes, temperature, with_entropy, bool(lockstep)):
        passes += 1
        if (value := loss(scores)).requires_grad:  # it does not for a text row when only the tower trains
            go_back(value)
    for _ in range(passes, lockstep.passes if lockstep else 0):
        ids = torch.tensor([policy.stop_ids[:1] * 2], device=policy.device)
        go_back(_hidden(policy, prompt, prefix, _Replies(ids, [0], [0], False, [[]]), True).float().sum() * 0)
    if reached := [(output, sums.take(name)) for name, output in outputs.items() if name in sums]:
        # One root, so that the blocks are entered strictly from the last to the first, as sharding needs.
        go_back(torch.stack([(output * gradient).sum().float() for output, gradient in reached]).sum())


def count_passes(policy: Policy, prompt: Prompt, episodes: Sequence[Episode]) -> int:
    return len(_split(policy, prompt, episodes))


def _split(policy: Policy, prompt: Prompt, episodes: Sequence[Episode]) -> list[list[list[int]]]:
    """Micro-batches, each a list of the rows that run, each a list of the episodes that are alike."""
    alike: dict[object, list[int]] = {}
    for row, episode in enumerate(episodes):
        # A codec between the blocks tells samples apart, and the plain path is the measure of this one.
        may_merge = policy.shared_prefix and not policy.tracks_tokens and not episode.observations
        alike.setdefault((*episode.ids, *episode.mask) if may_merge else row, []).append(row)
    merged, overhead = list(alike.values()), len(prompt) * (CACHED_TOKEN_COST if policy.shared_prefix else 1)
    if not policy.shared_prefix and any(episode.shown for episode in episodes):
        overhead = policy.micro_batch_tokens  # each runs alone: processors' outputs don't stack in any one way
    batches = split_by_tokens([len(episodes[rows[0]].ids) for rows in merged], overhead, policy.micro_batch_tokens)
    return [[merged[index] for index in batch] for batch in batches]


def split_by_tokens(lengths: Sequence[int], overhead: float, budget: int) -> list[list[int]]:
    """Indices in batches of similar length, each within the budget once padded and with `overhead` for each row."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batches and (len(batches[-1]) + 1) * (lengths[batches[-1][0]] + overhead) <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _micro_batches(
    policy: Policy,
    prompt: Prompt,
    prefix: Prefix | None,
    episodes: Sequence[Episode],
    temperature: float,
    with_entropy: bool,
    always_run: bool = False,
) -> Iterator[Scores]:
    for number, merged in enumerate(_split(policy, prompt, episodes)):
        rows = [alike[0] for alike in merged]
        batch = [episodes[row] for row in rows]
        ids, mask = history.padded(policy, batch)
        replies = _Replies(ids, rows, [len(e.ids) for e in batch], not number, [e.shown for e in batch])
        hidden = _hidden(policy, prompt, prefix, replies, always_run)
        scored = policy.head.score(hidden[mask], ids[mask], temperature, with_entropy)
        each = [place for place, alike in enumerate(merged) for _ in alike]
        padded = scored.new_zeros(*ids.shape, 2).index_put((mask,), scored)[each]
        yield Scores([row for alike in merged for row in alike], padded[..., 0], padded[..., 1], mask[each])


@dataclass(frozen=True)
class _Replies:
    ids: Tensor  # [B, T]
    rows: list[int]
    lengths: list[int]
    are_first: bool  # of their prompt's
    shown: list[list[Observation]]

    def tokens(self, policy: Policy, prompt: Prompt, fed: Tensor) -> Tokens:
        keys = [derive_seed(prompt.key or 0, row) for row in self.rows]
        return Tokens.of_replies(keys, self.lengths, len(prompt), fed, policy.is_placeholder(fed))


def _hidden(policy: Policy, prompt: Prompt, prefix: Prefix | None, replies: _Replies, always_run: bool) -> Tensor:
    """The hidden states [B, T, H] that predict the replies. Right padding needs no mask in a causal model."""
    (rows, length), ids = replies.ids.shape, replies.ids
    if not prefix:

        def whole() -> Tokens:
            return policy.prompt_tokens(prompt, rows, replies.are_first) + replies.tokens(policy, prompt, ids[:, :-1])

        return policy.hidden(whole, **history.whole_inputs(policy, prompt, ids[:, :-1], replies.shown[0]))[
            :, len(prompt) - 1 :
        ]
    first = prefix.last_hidden.expand(rows, 1, -1)
    if length == 1 and not always_run:
        return first
    # Never one token alone: linear attention would take its decoding kernel, which has no backward pass on GPUs.
    fed = ids[:, : max(2, length - 1)] if length > 1 else ids.repeat(1, 2)
    cache = prefix_cache(policy.model.config, prefix.state, rows, prefix.length)
    hidden = policy.hidden(
        partial(replies.tokens, policy, prompt, fed),
        **history.after_prefix(policy, prefix, fed, replies.shown),
        cache=cache,
    )
    return torch.cat([first, hidden[:, : length - 1]], dim=1)
