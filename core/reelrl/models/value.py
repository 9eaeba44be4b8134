"""The critic's model: a second copy of the policy's, whose output layer gives one number for each token."""

import torch
from torch import Tensor

from reelrl.config import Settings
from reelrl.models.families import Family
from reelrl.models.head import Head
from reelrl.models.model import Policy
from reelrl.models.source import ModelSource


class _ValueHead(Head):
    def score(self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
        """The value of the state before each target stands where a policy gives its log-prob."""
        return torch.nn.functional.pad(self._layer(hidden).float(), (0, 1))


def value_model(source: ModelSource, family: Family, settings: Settings) -> Policy:
    """It trains the weights that the policy does, and its output layer, which starts at 0."""
    critic = Policy(source, family, settings)
    width = critic.model.get_output_embeddings().in_features
    layer = torch.nn.Linear(width, 1, device=critic.device, dtype=critic.model.dtype)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    critic.model.set_output_embeddings(layer)
    critic.head = _ValueHead(critic.model, [], 1)
    return critic
