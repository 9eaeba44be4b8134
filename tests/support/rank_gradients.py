"""Compare the gradients of several ranks with those of one process."""

import pytest
import torch

from cluster import joined, on_ranks
from oracle import encode, episode, examples, random_replies
from reelrl.batching.micro_batch import LogprobOptions
from reelrl.config import load_settings
from reelrl.distributed.ranks import Ranks
from reelrl.models.families import load_family
from reelrl.models.policy import Policy
from reelrl.models.source import find_model
from reelrl.trainer.trainer import Trainer
from samples import SMALL_MEDIA

# For each of two ranks, its questions and their episodes: a reply's length, or those of replies and observations in
# turn. A micro-batch holds 40 tokens.
CASES = {
    "alike": ([("image", [3, 5])], [("image", [4, 2])]),
    "only text": ([("both", [3, 5])], [("text", [4, 2])]),
    "only video": ([("image", [3, 5]), ("both", [2])], [("video", [4, 2])]),
    "fewer micro-batches": ([("image", [1]), ("text", [30, 29, 28])], [("video", [1, 1])]),
    "three levels": ([("video", [(4, 3, 5), (4, 3, 1), (4, 1, 2), 4, 6])], [("text", [(1, 1, 1)]), ("image", [9])]),
    "nothing": ([], [("video", [30, 29]), ("image", [3])]),
    "nothing at all": ([], []),
}
LAYOUT = ("parallel.", "model.mlp_chunk", "model.offload_activations")  # the one process runs without these


def gradients(ranks, arguments, questions):
    """This rank's rows of each case's gradient, as Adam got it: its first moment tells. The weights stay still."""
    settings = load_settings(arguments)
    source = find_model(settings.model)
    trainer, found = Trainer(Policy(source, load_family(source), settings), ranks, settings), {}
    for case, parts in CASES.items():
        own = [item for place, part in enumerate(parts) if place * (ranks.size - 1) == ranks.rank for item in part]
        episodes = [
            episode(prompt, *random_replies(lengths if isinstance(lengths, tuple) else [lengths]))
            for kind, shapes in own
            for prompt in [encode(trainer.policy, settings, questions[kind])]
            for lengths in shapes
        ]
        trainer.forward_backward(trainer.pack(examples(episodes), LogprobOptions()), lambda logprobs, _: (logprobs, {}))
        norm = trainer.optimizer_step(0.0)
        rows = {name: rows.clone() for name, rows in trainer.backend.state("exp_avg")}
        found[case] = norm, rows, trainer.end_step(1)["loss"]
    return ranks.replicas.index, found


def rank_gradients(rendezvous, arguments, questions):
    with joined(rendezvous, *arguments) as ranks:
        return gradients(ranks, arguments, questions)


def assert_as_one_process(count, model, questions, *settings, tolerance=1e-5):
    arguments = [f"model.path={model}", "model.device=cpu", *SMALL_MEDIA, "train.micro_batch_tokens=40"]
    arguments += ["model.freeze_vision=false", "train.betas=[0, 0.9]", "train.max_grad_norm=1e9", *settings]
    _, expected = gradients(Ranks(), [a for a in arguments if not a.startswith(LAYOUT)], questions)
    results = on_ranks(count, rank_gradients, arguments, questions, limit_s=240)
    for replica in {replica for replica, _ in results}:
        shards = [found for index, found in results if index == replica]
        for case, (norm, whole, loss) in expected.items():
            assert shards[0][case][0] == pytest.approx(norm, rel=tolerance), case
            assert shards[0][case][2] == pytest.approx(loss, rel=tolerance), case
            for name, gradient in whole.items():
                error = (torch.cat([shard[case][1][name] for shard in shards]) - gradient).norm()
                assert error <= tolerance * max(gradient.norm(), 0.01 * norm), (case, name)
