"""Ranks that split each micro-batch's tokens give one rank's loss and gradients."""

import pytest

from rank_gradients import assert_as_one_process

TILED = ["model.mlp_chunk=7", "model.offload_activations=true"]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, ["parallel.sequence=2"]),
        (4, ["parallel.sequence=4", "parallel.replicas=1", *TILED]),
    ],
)
def test_gradients(model_folder, questions, name, ranks, settings):
    assert_as_one_process(ranks, model_folder(name), questions, *settings, tolerance=1e-4)
