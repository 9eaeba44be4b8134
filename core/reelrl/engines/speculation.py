"""Guess a reply's next tokens from text that its group already has, so that one pass can check several.

A draft is what followed the last occurrence of the reply's ending, in the context or in any sample of the group. It
can't change a sample: each position's token is drawn as usual, and the draft is kept only while it equals those draws.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from reelrl.models.kernels import Kernels
from reelrl.models.tree_recurrence import RecurrentStates, split_heads
from reelrl.types import Span

KEY_LENGTHS = (5, 2)  # the endings that are indexed, the longest first
LONGEST_MATCH = 16  # longer matches count as this long
# A pass takes about as long to read the weights as to compute this many rows. A CPU measured 17, and gets fewer
# because drafts do not shorten the slowest reply. The GPU's figure is a guess.
FREE_ROWS = {"cpu": 12, "cuda": 128, "meta": 128}


class SuffixIndex:
    """A SuffixIndex finds where the ending of a text last occurred in a group's texts, which may still grow."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], tuple[Sequence[int], int]] = {}  # a text, and what follows the key in it
        self._spans: set[Span] = set()

    def add_context(self, context: Span) -> None:
        for span in context.path:
            if span not in self._spans:
                self._spans.add(span)
                self.add(span.tokens, 0)

    def add(self, text: Sequence[int], start: int) -> None:
        """Index the text's tokens from `start` on, each under the tokens before it."""
        for length in KEY_LENGTHS:
            for place in range(max(start, length), len(text)):
                self._places[tuple(text[place - length : place])] = text, place

    def find(self, text: Sequence[int], count: int) -> tuple[Sequence[int], int]:
        """Return up to `count` tokens that followed the text's ending, and how many of its last tokens matched."""
        for length in KEY_LENGTHS:
            if len(text) >= length and (found := self._places.get(tuple(text[-length:]))):
                source, place = found
                most = min(LONGEST_MATCH, place, len(text))
                matched = next((n for n in range(length, most) if source[place - 1 - n] != text[-1 - n]), most)
                return source[place : place + count], matched
        return (), 0


@dataclass
class DraftState:
    """A DraftState is what the drafter knows of one running reply."""

    index: SuffixIndex
    tokens: list[int]  # the reply, which the sampler extends
    indexed: int = 0  # how many of them are in the index
    guess: Sequence[int] = field(default_factory=tuple)  # for the tokens after those, whether or not it was checked
    matched: int = 0


class Drafter:
    """The Drafter learns how often a match of each length predicts the next token, and drafts only where that pays."""

    def __init__(self, most_tokens: int, device: torch.device, blocked: Container[int]) -> None:
        self._most_tokens, self._free_rows, self._blocked = most_tokens, FREE_ROWS[device.type], blocked
        self._hits, self._tries = [1] * (LONGEST_MATCH + 1), [4] * (LONGEST_MATCH + 1)
        self._indices: dict[Span, SuffixIndex] = {}

    def start(self, context: Span, tokens: list[int]) -> DraftState:
        """Begin to follow a reply to this context."""
        index = self._indices.setdefault(context.path[0], SuffixIndex())
        index.add_context(context)
        return DraftState(index, tokens)

    def keep_only(self, prompts: Container[Span]) -> None:
        """Forget the texts of all other prompts."""
        self._indices = {prompt: index for prompt, index in self._indices.items() if prompt in prompts}

    def draft(self, replies: Sequence[DraftState], rooms: Sequence[int]) -> list[list[int]]:
        """Return a draft for each reply in a batch, of at most its room."""
        for reply in replies:
            self._learn(reply)
        worth = len(replies) / (len(replies) + self._free_rows)  # one more row's cost, in tokens
        drafts = []
        for reply, room in zip(replies, rooms, strict=True):
            reply.guess, reply.matched = reply.index.find(reply.tokens, self._most_tokens)
            draft, chance = list[int](), 1.0
            for matched, token in enumerate(reply.guess[:room], reply.matched):
                matched = min(matched, LONGEST_MATCH)
                chance *= self._hits[matched] / self._tries[matched]
                if chance < worth or token in self._blocked:
                    break
                draft.append(token)
            drafts.append(draft)
        return drafts

    def _learn(self, reply: DraftState) -> None:
        """Compare the last guess with the tokens that came, and index those."""
        for offset, (guessed, token) in enumerate(zip(reply.guess, reply.tokens[reply.indexed :], strict=False)):
            matched = min(reply.matched + offset, LONGEST_MATCH)
            self._tries[matched] += 1
            if guessed != token:
                break
            self._hits[matched] += 1
        reply.index.add(reply.tokens, reply.indexed)
        reply.indexed = len(reply.tokens)


class DraftRecurrence:
    """DraftRecurrence runs Qwen3.5's recurrent layers over each row's token and its draft, a position at a time.

    It records the states after every position, so that each row can go on from the last one that is accepted.
    """

    split, kernels = None, Kernels()

    def __init__(self, past: RecurrentStates, lengths: Sequence[int], device: torch.device) -> None:
        """Take the rows' states, and how many of the pass's T positions each row has."""
        self._past, self.states = past, RecurrentStates()
        offsets = torch.cat([torch.arange(length) for length in lengths])
        self._places = [(offsets == n).nonzero()[:, 0].to(device, non_blocking=True) for n in range(max(lengths))]

    def run(
        self, layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Do what `TreeRecurrence.run` does, by the formula in `models.delta_rule`."""
        past = self._past[layer.layer_idx]
        windows, states = (each.new_empty(len(mixed), *each.shape[1:]) for each in past)
        self.states[layer.layer_idx] = windows, states
        outputs = mixed.new_empty(*beta.shape, layer.head_v_dim)
        for offset, places in enumerate(self._places):
            window, state = (windows[places - 1], states[places - 1]) if offset else (x[: len(places)] for x in past)
            windows[places] = window = torch.cat([window[..., 1:], mixed[places, :, None]], -1)
            convolved = ACT2FN[layer.activation]((window * weight).sum(-1) + (0 if bias is None else bias))
            query, key, value = (part.float() for part in split_heads(layer, convolved, beta.shape[1]))
            query, key = (_unit(x).repeat_interleave(beta.shape[1] // x.shape[1], 1)[..., None] for x in (query, key))
            state = state * decay[places].exp()[..., None, None]
            error = (value - (state * key).sum(-2)) * beta[places, :, None]
            states[places] = state = state + key * error[..., None, :]
            outputs[places] = ((state * query).sum(-2) * layer.head_k_dim**-0.5).to(outputs.dtype)
        return outputs


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
