"""Cache a frozen vision tower's outputs by the digest of its inputs."""

import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from reelrl.types import EncodedMedia

Features = Mapping[str, Any]  # by the kind of medium, as transformers takes them in `mm_encoder_outputs`
ENTRY_BYTES = 4096  # about what an entry takes beside its tensors
MIN_IN_USE_BYTES = 2 * 10**9  # room for one prompt of 60,000 visual tokens, at Qwen3-VL-8B's size


class FeatureCache:
    """The FeatureCache keeps features in host memory, for the engine, the trainer, the reference and the critic.

    The first that fit the budget stay for the whole run: an epoch is a scan, in which an LRU cache would evict each
    entry just before its next use. The others stay for as long as an episode holds their media, within a second
    budget of the same size. When that is full, the oldest are dropped, and computed again if they are needed.
    """

    def __init__(self, budget: int) -> None:
        self._room, self._in_use_budget = budget, max(budget, MIN_IN_USE_BYTES)
        self._for_the_run: dict[bytes, Features] = {}
        self._while_in_use = WeakKeyDictionary[EncodedMedia, tuple[Features, int]]()  # each with its size
        self._lock = threading.Lock()  # with `rollout.lag`, the engine and the trainer each have a thread

    def get(self, media: EncodedMedia, compute: Callable[[], Features]) -> Features:
        """Return the cached features, or compute and cache them."""
        if features := self._for_the_run.get(media.digest) or self._while_in_use.get(media, (None, 0))[0]:
            return features
        with torch.no_grad():  # always, or the rounding would depend on which pass met the medium first
            # From a GPU, this copies into pinned memory without waiting. Only the same stream reads the copy.
            features = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), compute())
        size = ENTRY_BYTES + sum(leaf.nbytes for leaf in tree_leaves(features) if isinstance(leaf, Tensor))
        with self._lock:
            self._add(media, features, size)
        return features

    def _add(self, media: EncodedMedia, features: Features, size: int) -> None:
        if size <= self._room:
            self._for_the_run[media.digest], self._room = features, self._room - size
            return
        excess = size + sum(held for _, held in self._while_in_use.values()) - self._in_use_budget
        for oldest in list(self._while_in_use):
            if excess > 0:
                excess -= self._while_in_use.pop(oldest)[1]
        self._while_in_use[media] = features, size
