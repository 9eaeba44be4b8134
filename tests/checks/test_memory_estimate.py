"""Preflight's memory estimate agrees with the tensors that a run holds, and with how it packs micro-batches."""

import gc
from contextlib import ExitStack

import pytest
import torch

import tiny
from cluster import on_ranks
from marks import slow, zero
from oracle import episode, micro_batches, random_replies
from reelrl.checks.preflight.memory_estimate import estimate_memory, micro_batch_tokens
from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.sizes import ModelSizes
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.jobs.loop import train_step
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.trainer import zero as zero_backend
from reelrl.types import Span
from samples import row, write_rows


@pytest.mark.parametrize(
    ("prompt", "reply", "budget", "shared", "expected"),
    [
        (10, 5, 1000, True, 3 * (10 + 4 * 5)),  # the whole mini-batch
        (10, 5, 60, True, 60),  # two whole trees
        (10, 20, 40, True, 10 + 40),  # a part of a tree, with the budget's worth of replies
        (60, 20, 40, True, 60 + 60),  # a part with as many reply tokens as the prompt has
        (10, 90, 40, True, 10 + 90),  # a single episode, which is never cut
        (10, 5, 1000, False, 4 * (10 + 5)),
        (10, 20, 60, False, 60),
        (60, 20, 40, False, 60 + 20),
    ],
)
def test_the_largest_micro_batch_is_the_one_that_packing_makes(make_policy, prompt, reply, budget, shared, expected):
    arguments = [
        f"rollout.max_new_tokens={reply}",
        f"train.micro_batch_tokens={budget}",
        f"train.shared_prefix={shared}",
    ]
    policy, settings = make_policy("llama", *arguments, "rollout.samples=4", "train.prompts_per_step=3")
    prompts = [Span(None, tuple(ids)) for ids in random_replies([prompt] * 3)]
    episodes = [episode(span, ids) for span in prompts for ids in random_replies([reply] * 4)]
    # The estimate also counts each episode's last token, which is not run.
    packed = max(batch.tree.length + len(batch.tree.examples) for batch in micro_batches(policy, settings, episodes))
    run = PlannedRun(settings, Launch(), ExitStack())
    run.longest_prompt = prompt
    assert micro_batch_tokens(run) == packed == expected


def live_bytes():
    """Add up the storages of all tensors in this process, apart from the gradients that a CPU keeps for reuse."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors = [getattr(each, "_local_tensor", each) for each in tensors if not each.is_meta]
    gradients = {each.grad.data_ptr() for each in tensors if each.is_leaf and each.grad is not None}
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    return sum(size for address, size in storages.items() if address not in gradients)


def estimated_and_held(rendezvous, arguments):
    """Take one step, and count the tensors as the next rollout would find them."""
    zero_backend.BUCKET_ELEMENTS = 1000  # the estimate leaves out this buffer, which is small beside a real model
    settings = load_settings([*arguments, rendezvous])
    with start_ranks(settings, "train") as (inputs, ranks):
        run = PlannedRun(settings, Launch.from_environment(), inputs.resources, inputs)
        estimate, before = estimate_memory(run, ModelSizes(run)), live_bytes()
        algorithm = RLAlgorithm(inputs, worker := RolloutWorker(inputs, ranks))
        train_step(algorithm, algorithm.collect(inputs.data.order(settings), 1), 1)
        worker.engine.load_weights(algorithm.trainer.weights())
        return estimate.required, live_bytes() - before


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = tiny.build("llama", folder / "model", hidden_size=128, intermediate_size=256)
    rows = write_rows(folder / "rows.parquet", [row("?" * length, id=f"q{length}") for length in range(1, 5)])
    settings = ["model.device=cpu", "reward.function=toy_rewards:letters", "reward.workers=1", "rollout.samples=4"]
    settings += ["rollout.max_new_tokens=4", "train.prompts_per_step=4", "train.steps=1"]
    return [f"model.path={model}", f"data.train={rows}", f"run.dir={folder / 'run'}", *settings]


HALF = "model.dtype=bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings", "backend"),
    [
        (1, [HALF, "objective.kl_coef=0.1"], "parallel.backend=fsdp2"),
        slow(1, ["compress.gradients.method=powersgd"], "parallel.backend=fsdp2"),
        slow(1, [HALF, "objective.advantage=ppo", "model.trainable=layers"], "parallel.backend=fsdp2"),
        slow(1, ["rollout.lag=1", "model.trainable=mlp"], "parallel.backend=fsdp2"),
        slow(2, [HALF], "parallel.replicas=2"),
        slow(2, [HALF, "model.trainable=mlp"], "parallel.replicas=1"),
        slow(2, ["objective.kl_coef=0.1", "model.offload_optimizer=true"], "parallel.replicas=1"),
        *(zero(stage, 2, [HALF]) for stage in (1, 2, 3)),
    ],
)
def test_the_weights_and_optimizer_state_are_counted_right(wide_run, ranks, settings, backend):
    for estimated, held in on_ranks(ranks, estimated_and_held, [*wide_run, *settings, backend]):
        assert estimated == pytest.approx(held, rel=0.03)
