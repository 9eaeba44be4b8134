"""The critic's model is a second copy of the policy's, whose output layer gives one number for each token."""

import torch
from torch import Tensor

from reelrl.batching.micro_batch import LogprobOptions
from reelrl.config import Settings
from reelrl.models.policy import Policy


class ValueModel(Policy):
    """A ValueModel trains the weights that the policy trains, and its output layer, which starts at 0."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        super().__init__(
            policy.source, policy.family, settings, feature_cache=policy.feature_cache, kernels=policy.kernels
        )
        layer = torch.nn.Linear(self.model.get_output_embeddings().in_features, 1, device=self.device, dtype=self.dtype)
        for weight in layer.parameters():
            torch.nn.init.zeros_(weight)
        self.model.set_output_embeddings(layer)
        del self.head  # which holds the language model's output layer

    def score(self, hidden: Tensor, labels: Tensor, options: LogprobOptions) -> Tensor:
        """Return the value [L, 1] of the state before each sampled token."""
        return self.model.get_output_embeddings()(hidden).float()
