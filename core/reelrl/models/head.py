"""From hidden states to log-probs, a chunk of tokens at a time. The sampler and the trainer share this code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCKED = -1e9  # finite, so that p * log p stays 0 instead of NaN


class Head:
    def __init__(self, model: Any, blocked_ids: list[int], chunk: int) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._blocked = torch.tensor([token for token in blocked_ids if token < config.vocab_size], dtype=torch.long)
        self._chunk = chunk

    @contextmanager
    def unblocked(self) -> Iterator[None]:
        """To compare with a server whose log-probs are taken before the placeholders are blocked."""
        blocked, self._blocked = self._blocked, self._blocked[:0]
        try:
            yield
        finally:
            self._blocked = blocked

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] in float32, as the model's own forward pass gives them."""
        logits = self._layer(hidden).float()
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def distribution(self, logits: Tensor, temperature: float) -> Tensor:
        """Log-probs [N, V] at this temperature, with the placeholder tokens blocked."""
        return (logits / temperature).index_fill_(-1, self._blocked.to(logits.device), BLOCKED).log_softmax(-1)

    def score(self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
        """[N, H] and [N] -> [N, 2]: each target's log-prob, and the entropy there (0 unless asked for)."""
        if len(targets) <= self._chunk:
            return self._score(hidden, targets, temperature, with_entropy)
        chunks = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
        # Each chunk's logits are dropped at once, and computed again in the backward pass.
        return torch.cat([checkpoint(self._score, *c, temperature, with_entropy, use_reentrant=False) for c in chunks])

    def _score(self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
        logprobs = self.distribution(self.logits(hidden), temperature)
        chosen = logprobs.gather(-1, targets[:, None])[:, 0]
        return torch.stack([chosen, entropy(logprobs) if with_entropy else torch.zeros_like(chosen)], dim=-1)


def entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)
