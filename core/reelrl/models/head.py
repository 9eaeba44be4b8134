"""Turn hidden states into log-probs, a chunk of tokens at a time. The sampler and the trainer share this code."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reelrl.batching.micro_batch import LogprobOptions

BLOCKED = -1e9  # finite, so that p * log p stays 0 instead of NaN


class Head:
    """The Head applies a model's output layer, outside of the model's own forward pass."""

    def __init__(self, model: Any, blocked_ids: list[int], chunk: int, device: torch.device) -> None:
        config = model.config.get_text_config()
        self._layer, self._chunk = model.get_output_embeddings(), chunk
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._blocked = torch.tensor([i for i in blocked_ids if i < config.vocab_size], dtype=torch.long, device=device)

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [L, H] to float32 logits [L, V], as the model's own forward pass gives them."""
        logits = self._layer(hidden).float()
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def distribution(self, logits: Tensor, temperature: float, block_placeholders: bool = True) -> Tensor:
        """Return log-probs [L, V] at this temperature."""
        logits = logits / temperature
        return (logits.index_fill_(-1, self._blocked, BLOCKED) if block_placeholders else logits).log_softmax(-1)

    def score(self, hidden: Tensor, targets: Tensor, options: LogprobOptions) -> tuple[Tensor, Tensor | None]:
        """Return each target's log-prob [L], and the entropy there if the loss needs it."""
        with_entropy = options.with_entropy and torch.is_grad_enabled()

        def run(hidden: Tensor, targets: Tensor) -> Tensor:
            logprobs = self.distribution(self.logits(hidden), options.temperature, options.block_placeholders)
            chosen = logprobs.gather(-1, targets[:, None])
            return torch.cat([chosen, entropy(logprobs)[:, None]], dim=1) if with_entropy else chosen

        if len(targets) <= self._chunk:
            scores = run(hidden, targets)
        else:  # each chunk's logits are dropped at once, and computed again in the backward pass
            chunks = zip(hidden.split(self._chunk), targets.split(self._chunk), strict=True)
            scores = torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])
        # Copies, since FSDP2 hooks the outputs, and an in-place change to a view would drop its hook.
        return scores[:, 0].clone(), scores[:, 1].clone() if with_entropy else None


def entropy(logprobs: Tensor) -> Tensor:
    """Return the entropy of each row of log-probs [L, V]."""
    return -(logprobs.exp() * logprobs).sum(-1)
