"""Lay out examples as one flat sequence that holds a forest of token trees, depth first.

    prompt ─┬─ reply 1 ── observation ── reply 2        flat:  prompt | reply 1 | observation | reply 2 | reply 3
            └─ reply 3

In that order a token's descendants directly follow it, so query q sees key k exactly when k <= q < subtree_end[k].
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reelrl.batching.examples import Example
from reelrl.types import Span


@dataclass(frozen=True)
class TreeOptions:
    """These options say what may be shared in a tree, and which tokens stand for media."""

    pad_id: int
    placeholder_ids: frozenset[int] = frozenset()
    share_prompts: bool = True  # false gives each example a padded row of its own, for the model's own forward pass
    share_replies: bool = True  # false keeps equal replies apart, for a codec that treats each sample differently
    blocked_ids: frozenset[int] = frozenset()  # carry no loss, even if a server has sampled them

    def node_key(self, example: Example, number: int, depth: int) -> Hashable:
        """Return what two spans with the same parent must have in common to become one node."""
        span = example.spans[depth]
        if self.share_prompts and self.share_replies:
            return span
        return (span, example.index[0]) if self.share_prompts and not depth else number


@dataclass(frozen=True)
class Node:
    """A Node is a span's place in the flat sequence. A leaf's last token predicts nothing, and is left out."""

    span: Span
    parent: int | None  # an index into the tree's nodes
    start: int
    end: int
    example: Example  # the first that runs through it


class TokenTree:
    """A TokenTree holds the flat tokens of a micro-batch, and how they descend from each other. It stays on the CPU."""

    def __init__(self, examples: Sequence[Example], options: TreeOptions, repeated: frozenset[Hashable]) -> None:
        """Lay out the examples. `repeated` has the (group, prompt) pairs that an earlier micro-batch holds too."""
        self.examples, self._repeated = tuple(examples), repeated
        self.rows = 1 if options.share_prompts else len(examples)
        row_length = 0 if options.share_prompts else max(example.spans[-1].end for example in examples) - 1
        roots, paths = _build_trie(examples, options)
        self.nodes = _flatten(roots, row_length)
        self.paths = [[self.nodes[vertex.number] for vertex in path] for path in paths]  # each example's nodes
        self.length = self.nodes[-1].end if options.share_prompts else self.rows * row_length

        self.tokens = torch.full((self.length,), options.pad_id)
        self.offsets = torch.zeros(self.length, dtype=torch.long)  # each token's place in its own sequence
        self.subtree_end = torch.zeros(self.length, dtype=torch.long)
        for node, end in zip(self.nodes, _subtree_ends(self.nodes), strict=True):
            self.tokens[node.start : node.end] = _fed_tokens(node, options)
            self.offsets[node.start : node.end] = torch.arange(node.end - node.start) + node.span.start
            self.subtree_end[node.start : node.end] = end

    @cached_property
    def positions(self) -> Tensor:
        """Return the position ids [axes, T]. Each branch counts on from its parent's largest."""
        return join_positions([span_positions(node.span)[:, : node.end - node.start] for node in self.nodes])

    def __getstate__(self) -> dict[str, Any]:
        """Put the positions into a pickle, since the media that they come from lose their tensors there."""
        return vars(self) | {"positions": self.positions}

    @property
    def counted_nodes(self) -> list[Node]:
        """Return the nodes without the further copies of a prompt, for statistics that must not depend on packing."""
        seen, nodes = set(self._repeated), []
        for node in self.nodes:
            if node.parent is not None:
                nodes.append(node)
            elif (prompt := (node.example.index[0], node.span)) not in seen:
                nodes.append(node)
                seen.add(prompt)
        return nodes


def span_positions(span: Span) -> Tensor:
    """Return the position ids [axes, tokens] of one span."""
    if span.media and span.media.positions is not None:
        return span.media.positions + span.first_position
    return torch.arange(span.first_position, span.next_position)[None]


def join_positions(parts: Sequence[Tensor]) -> Tensor:
    """Join position ids [axes, tokens]. Text has the same position on every axis."""
    axes = max(len(part) for part in parts)
    return torch.cat([part.expand(axes, -1) for part in parts], dim=1)


@dataclass
class _Vertex:
    span: Span
    example: Example
    children: dict[Hashable, "_Vertex"] = field(default_factory=dict)
    number: int = 0  # the index of its node, once the trie is flattened


def _build_trie(examples: Sequence[Example], options: TreeOptions) -> tuple[list[_Vertex], list[list[_Vertex]]]:
    """Return the roots, and each example's path from its root."""
    roots: dict[Hashable, _Vertex] = {}
    paths: list[list[_Vertex]] = []
    for number, example in enumerate(examples):
        siblings = roots
        paths.append([])
        for depth, span in enumerate(example.spans):
            vertex = siblings.setdefault(options.node_key(example, number, depth), _Vertex(span, example))
            paths[-1].append(vertex)
            siblings = vertex.children
    return list(roots.values()), paths


def _flatten(roots: list[_Vertex], row_length: int) -> list[Node]:
    """Place the vertices depth first. With a `row_length`, each root starts a new row."""
    nodes: list[Node] = []
    end = 0
    for row, root in enumerate(roots):
        if row_length:
            end = row * row_length
        stack: list[tuple[_Vertex, int | None]] = [(root, None)]
        while stack:
            vertex, parent = stack.pop()
            start, end = end, end + len(vertex.span.tokens) - (not vertex.children)
            vertex.number = len(nodes)
            nodes.append(Node(vertex.span, parent, start, end, vertex.example))
            stack += [(child, vertex.number) for child in reversed(vertex.children.values())]
    return nodes


def _subtree_ends(nodes: list[Node]) -> list[int]:
    ends = [node.end for node in nodes]
    for number, node in reversed(list(enumerate(nodes))):
        if node.parent is not None:
            ends[node.parent] = max(ends[node.parent], ends[number])
    return ends


def _fed_tokens(node: Node, options: TreeOptions) -> Tensor:
    """Return the ids that the model reads. A placeholder that a server sampled has no medium, and becomes padding."""
    tokens = torch.tensor(node.span.tokens[: node.end - node.start], dtype=torch.long)
    if node.span.media or options.placeholder_ids.isdisjoint(node.span.tokens):
        return tokens
    return tokens.masked_fill(torch.isin(tokens, torch.tensor(list(options.placeholder_ids))), options.pad_id)
