"""Ranks that split each micro-batch's tokens give one rank's loss and gradients, and resume bit for bit."""

from signal import SIGKILL
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from arms import ARMS, SMALL
from cluster import launch, on_ranks, signalled_rank, train_rank
from full_size import write_config
from marks import slow, zero
from rank_gradients import assert_as_one_process
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.models.sequence_parallel import check_sequence_size, sequence_sizes
from runs import assert_same_metrics, outcome, train

TILED = "model.mlp_chunk=7 model.offload_activations=true"
SHARDED = "parallel.replicas=1"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("qwen3_5", 2, "parallel.sequence=2"),
        slow("qwen3_vl", 2, f"parallel.sequence=2 {SHARDED}"),
        slow("qwen3_vl", 4, "parallel.sequence=4 parallel.replicas=2"),  # more ranks than key heads
        slow("qwen3_5", 4, f"parallel.sequence=4 {SHARDED} {TILED}"),
        exhaustive("qwen3_5", 4, f"parallel.sequence=2 {SHARDED} model.freeze_vision=true"),
        exhaustive("qwen3_vl", 2, f"parallel.sequence=2 {SHARDED} model.trainable=visual"),
        exhaustive("qwen3_vl", 2, f"parallel.sequence=2 {SHARDED} {TILED} model.lora.rank=2"),
        exhaustive("smolvlm", 2, f"parallel.sequence=2 {SHARDED}"),
        exhaustive("qwen2_5_vl", 2, "parallel.sequence=2"),
    ],
)
def test_loss_and_gradients(model_folder, questions, name, ranks, settings):
    assert_as_one_process(ranks, model_folder(name), questions, *settings.split(), tolerance=1e-4)


@pytest.mark.parametrize("backend", [zero(1), zero(2), zero(3)])
def test_with_zero(model_folder, questions, backend):
    settings = ["parallel.sequence=2", backend, *TILED.split()]
    assert_as_one_process(2, model_folder("qwen3_5"), questions, *settings, tolerance=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        slow([*SMALL, *ARMS["4_signed_ema_b50_lookahead"], "compress.gradients.method=none", "objective.kl_coef=0.1"]),
        exhaustive(["compress.activations.method=mask", "compress.activations.drop=0.5", "objective.loss=gspo"]),
        exhaustive(["objective.advantage=ppo", "objective.entropy_coef=0.01", "train.mini_batch_prompts=2"]),
    ],
)
def test_a_whole_run_has_one_processs_metrics(run_arguments, settings):
    settings = [*settings, "train.lr=1e-5"]
    found = on_ranks(2, train_rank, run_arguments("two", *settings, "parallel.sequence=2", SHARDED))[0]
    assert_same_metrics(found, train(run_arguments("one", *settings)))


@pytest.mark.parametrize(
    ("name", "ranks", "sequence"),
    [slow("qwen3_5", 4, 2), exhaustive("qwen3_vl", 4, 4), exhaustive("qwen3_vl", 2, 2), exhaustive("qwen3_5", 2, 2)],
)
def test_killed_and_resumed_bit_for_bit_with_compressed_sync(run_arguments, tmp_path, name, ranks, sequence):
    settings = [*SMALL, *ARMS["2_powersgd"], f"parallel.sequence={sequence}", "parallel.replicas=2"]
    settings += ["train.steps=3", "train.save_freq=1"]
    last = on_ranks(ranks, train_rank, run_arguments("unbroken", *settings, model=name))[0][-1]
    codes, _ = launch(
        ranks, signalled_rank, arguments := run_arguments("run", *settings, model=name), 1, SIGKILL, "adam", 4
    )
    assert codes[1] == -SIGKILL and list(tmp_path.glob("run/checkpoints/global_step_*"))
    on_ranks(ranks, train_rank, arguments)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert last["grad_norm"] > 0 and last["comm/bytes_sent"] < last["comm/bytes_dense"] / 3


def test_the_sizes_that_work_are_named(tmp_path):
    family = SimpleNamespace(shares_prefix=True, config=AutoConfig.from_pretrained(write_config("qwen3_5", tmp_path)))
    assert sequence_sizes(family, load_settings(), 32) == [1, 2, 4, 8, 16]
    family.config.text_config.update({"num_attention_heads": 24, "linear_num_value_heads": 48})
    assert sequence_sizes(family, load_settings(), 24) == [1, 2, 4, 8]  # 4 key heads go neither into 3 nor into 6
    with pytest.raises(InputError, match=r"24 attention heads with 4 key .* 48 .* set it to one of 1, 2, 4, 8$"):
        check_sequence_size(family, load_settings(["parallel.sequence=6"]), 24)
