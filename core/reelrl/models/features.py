"""Cache a frozen vision tower's outputs by the digest of its inputs."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from reelrl.types import EncodedMedia

Features = Mapping[str, Any]  # by the kind of medium, as transformers takes them in `mm_encoder_outputs`
ENTRY_BYTES = 4096  # about what an entry takes beside its tensors


class FeatureCache:
    """The FeatureCache keeps features in host memory, for the engine, the trainer, the reference and the critic.

    The first that fit the budget stay for the whole run: an epoch is a scan, in which an LRU cache would evict each
    entry just before its next use. The others stay for as long as an episode holds their media.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._for_the_run: dict[bytes, Features] = {}
        self._while_in_use = WeakKeyDictionary[EncodedMedia, Features]()

    def get(self, media: EncodedMedia, compute: Callable[[], Features]) -> Features:
        """Return the cached features, or compute and cache them."""
        if features := self._for_the_run.get(media.digest) or self._while_in_use.get(media):
            return features
        with torch.no_grad():  # always, or the rounding would depend on which pass met the medium first
            features = tree_map_only(Tensor, Tensor.cpu, compute())
        size = ENTRY_BYTES + sum(leaf.nbytes for leaf in tree_leaves(features) if isinstance(leaf, Tensor))
        if size <= self._room:
            self._for_the_run[media.digest], self._room = features, self._room - size
        else:
            self._while_in_use[media] = features
        return features
