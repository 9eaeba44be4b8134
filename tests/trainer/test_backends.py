"""On every back end, several ranks give one process's gradients, whatever each rank has to do."""

import pytest

from marks import slow, zero
from rank_gradients import assert_as_one_process

MODELS = (("qwen3_vl", "train.seed=0"), ("qwen3_5", "model.activation_checkpointing=true"))


@pytest.mark.parametrize(
    ("name", "setting", "backend"),
    [
        (*MODELS[0], "parallel.replicas=2"),
        slow(*MODELS[1], "parallel.replicas=1"),
        *(zero(stage, *MODELS[1], mark=pytest.mark.slow) for stage in (1, 2, 3)),
        *(zero(stage, *MODELS[0]) for stage in (1, 2, 3)),
    ],
)
def test_two_ranks(model_folder, questions, name, setting, backend):
    assert_as_one_process(2, model_folder(name), questions, backend, setting)


@pytest.mark.slow
def test_two_replicas_of_two_shards(model_folder, questions):
    assert_as_one_process(4, model_folder("qwen3_vl"), questions, "parallel.replicas=2")


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["parallel.replicas=1", zero(1), zero(2), zero(3)])
@pytest.mark.parametrize(
    ("name", "setting", "tolerance"),
    [
        ("smolvlm", "model.freeze_vision=true", 1e-5),
        ("qwen2_5_vl", "model.trainable=visual", 1e-5),
        ("qwen3_vl", "model.lora.rank=2", 1e-5),
        ("qwen3_vl", "model.dtype=bfloat16", 0.03),
        ("gemma3", "train.shared_prefix=false", 1e-5),
    ],
)
def test_other_ways_to_train_under_sharding(model_folder, questions, backend, name, setting, tolerance):
    assert_as_one_process(2, model_folder(name), questions, backend, setting, tolerance=tolerance)
