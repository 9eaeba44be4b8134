"""The Trainer on one rank: its optimizer step, its offloading, and that its passes never wait for the device."""

from types import SimpleNamespace

import pytest
import torch

from formulas import objective
from oracle import encode, episode, examples, random_replies
from reelrl.algo.losses import cross_entropy
from reelrl.batching.micro_batch import LogprobOptions, flatten, with_values
from reelrl.config import load_settings
from reelrl.distributed.ranks import Ranks
from reelrl.errors import Diverged, InputError
from reelrl.trainer.trainer import Trainer, _check_that_all_blocks_run
from tiny import FAMILIES


def test_gradients_are_clipped_and_dropped_when_not_finite(monkeypatch):
    monkeypatch.setattr("reelrl.trainer.trainer.FlopCounter", lambda policy: None)
    weight = torch.nn.Parameter(torch.zeros(4))
    trainer = Trainer(SimpleNamespace(trainable_weights=lambda: {"w": weight}), Ranks(), load_settings())

    def step(value):
        (weight * value).sum().backward()
        return trainer.optimizer_step(0.1)

    step(torch.nan)
    assert not weight.any()
    assert [step(1.0), step(100.0)] == [2, 200]
    assert weight.tolist() == pytest.approx([-0.2] * 4, abs=1e-3)  # clipped to one size, both steps are Adam's full lr
    step(torch.inf), step(torch.inf)
    with pytest.raises(Diverged, match="3 gradients in a row"):
        step(torch.inf)


def test_a_model_that_skips_a_block_is_not_sharded(make_policy):
    policy, _ = make_policy("llama")
    _check_that_all_blocks_run(policy)
    assert len(policy.blocks) == 2
    policy.model.config.num_hidden_layers = 1  # which makes Llama run only its first block
    with pytest.raises(InputError, match="skips some of its blocks"):
        _check_that_all_blocks_run(policy)


def some_examples(policy, settings, questions):
    prompts = [encode(policy, settings, question) for question in questions.values()]
    return examples([episode(p, *random_replies(lengths)) for p in prompts for lengths in ([4, 3, 5], [4], [140])])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_passes_read_nothing_from_the_device(make_policy, questions, name):
    """Tensors on the meta device have no values, so any read raises. The frozen tower has run beforehand."""
    arguments = ["model.dtype=bfloat16", "model.activation_checkpointing=true", "train.micro_batch_tokens=100"]
    arguments += ["objective.loss=gspo", "objective.kl_coef=0.1", "objective.entropy_coef=0.1"]
    policy, settings = make_policy(name, *arguments, "objective.importance_cap=2")
    chosen = some_examples(policy, settings, questions)
    for media in {example.prompt.media for example in chosen} - {None}:
        policy.features(media)
    policy.device = torch.device("meta")
    policy.head = type(policy.head)(policy.to("meta").model, policy.family.placeholder_ids, 64, policy.device)
    trainer = Trainer(policy, Ranks(), settings)
    mini_batches = [trainer.pack(chosen, LogprobOptions(with_entropy=True))]
    (mini_batch,) = with_values(mini_batches, ref_logprobs=trainer.compute_logprobs(flatten(mini_batches)))
    trainer.forward_backward(mini_batch, objective(settings.objective))
    assert len(mini_batch.micro_batches) > 3
    with pytest.raises(RuntimeError, match="meta"):  # the one read of an optimizer step
        trainer.optimizer_step(0.1)


def test_an_offloaded_trainer_frees_its_tensors_and_goes_on_as_if_it_had_not(make_policy, questions):
    found = []
    for offload in (False, True):
        policy, settings = make_policy("qwen3_vl", "model.dtype=bfloat16")
        trainer = Trainer(policy, Ranks(), settings)
        for _ in range(2):
            trainer.forward_backward(
                trainer.pack(some_examples(policy, settings, questions), LogprobOptions()), cross_entropy
            )
            trainer.optimizer_step(1e-2)
            if offload:
                tensors = [*policy.parameters(), *trainer.backend.device_tensors()]
                with trainer.offloaded():
                    left = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
                assert left == 0
        found.append(policy.state_dict())
    torch.testing.assert_close(*found, atol=0, rtol=0)
