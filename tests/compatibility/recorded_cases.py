"""The jobs that `record.py` runs with commit f2df7a5 and that the tests repeat. Paths are relative to the archive.

This module imports nothing from reelrl, so that both versions can use it. After changing a case, record again.
"""

import json
import zlib
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).parent / "format1/recorded.tar.xz"

_COMMON = [
    "model.device=cpu",
    "data.train=data/mixed.parquet",
    "data.image.max_pixels=16384",
    "data.video.max_pixels=4096",
    "reward.function=rewards.py:checksum",
    "reward.workers=1",
    "rollout.samples=4",
    "rollout.max_new_tokens=6",
    "train.prompts_per_step=4",
    "train.lr=1e-3",
]
_TOOLS = ["data.train=data/visual.parquet", "rollout.max_turns=3", "tools.describe=false", "tools.unit=thousandths"]
_TOOLS += ["tools.clip_frames=2", "tools.min_pixels=4096"]

# With beta1 = 0 and no clipping, Adam's first moment in the checkpoint is the last gradient.
_ONE_STEP = [*_COMMON, "train.steps=1", "train.betas=[0,0.9]", "train.max_grad_norm=1e9", "model.freeze_vision=false"]
_QWEN = [*_ONE_STEP, "model.path=models/qwen3_vl"]
# On the first optimizer step every ratio is 1, the KL is 0, and LoRA's A and the critic's body have no gradient.
_FOUR_UPDATES = [*_QWEN, "train.mini_batch_prompts=2", "train.epochs_per_step=2"]
_CODEC = [*_QWEN, "compress.activations.pp_size=2"]

VISION_MODELS = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava"]
TEXT_MODELS = ["llama", "mistral"]
REFERENCE_CASES = {
    **{name: [*_ONE_STEP, f"model.path=models/{name}"] for name in VISION_MODELS},
    **{name: [*_ONE_STEP, f"model.path=models/{name}", "data.train=data/text.parquet"] for name in TEXT_MODELS},
    "multi_turn": [*_ONE_STEP, "model.path=models/narrow", *_TOOLS],
    "frozen_tower": [*_QWEN, "model.freeze_vision=true", "rollout.temperature=0.7"],
    "dr_grpo": [*_QWEN, "objective.advantage=dr_grpo"],
    "rloo": [*_QWEN, "objective.advantage=rloo"],
    **{
        name: [*_QWEN, f"objective.aggregation={name}"]
        for name in ("seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
    },
    "entropy": [*_QWEN, "objective.entropy_coef=0.1"],
    "importance_cap": [*_QWEN, "objective.importance_cap=1.2"],
    "clipping": _FOUR_UPDATES,
    "gspo": [*_FOUR_UPDATES, "objective.loss=gspo", "objective.aggregation=seq-mean-token-mean"],
    "kl": [*_FOUR_UPDATES, "objective.kl_coef=0.5"],
    "ppo": [*_FOUR_UPDATES, "objective.advantage=ppo", "critic.lr=1e-3", "critic.lam=0.9", "train.steps=2"],
    "lora": [*_FOUR_UPDATES, "model.lora.rank=2"],
    "mask_codec": [*_CODEC, "compress.activations.method=mask", "compress.activations.drop=0.5"],
    "projector_codec": [*_CODEC, "compress.activations.method=powersgd", "compress.activations.rank=16"],
    "sft": _QWEN,
}

_NARROW = [*_COMMON, "model.path=models/narrow"]
_BLOCKS = [*_NARROW, r"model.trainable=\.layers\."]
_POWERSGD = ["train.mini_batch_prompts=2", "compress.gradients.method=powersgd", "compress.gradients.rank=2"]
_ANCHOR = [  # launch command 4, scaled down
    *_BLOCKS,
    *_TOOLS,
    *_POWERSGD,
    "compress.activations.method=powersgd",
    "compress.activations.pp_size=2",
    "compress.activations.rank=8",
    "compress.anchor.enabled=true",
    "compress.anchor.cadence=2",
    "compress.anchor.delay=3",
    "compress.anchor.beta=0.5",
    "compress.anchor.lookahead=fixed_linear",
    "compress.merger.method=signed_ema",
    "compress.merger.cadence=2",
]
RESUMED_STEPS = 2
# Each run's settings, and the step of its checkpoint. After step 1 the anchor has yet to replay a saved mini-batch;
# after step 3 it extrapolates from its saved weights instead.
OLD_RUNS = {
    "dense": ([*_NARROW, "data.val=data/mixed.parquet"], 2),
    "context_limit": ([*_BLOCKS, *_TOOLS, "rollout.context=84", "rollout.min_room=2"], 1),
    "lora": ([*_NARROW, "model.lora.rank=2"], 2),
    "ppo": ([*_BLOCKS, "objective.advantage=ppo", "critic.lr=1e-3"], 2),
    "anchor_frozen_tower": (_ANCHOR, 1),
    "anchor_trained_tower": ([*_ANCHOR, "model.freeze_vision=false", r"model.trainable=\.(layers|blocks)\."], 1),
    "anchor_lookahead": (_ANCHOR, 3),
    "two_shards": ([*_BLOCKS, "parallel.replicas=1"], 2),
    "two_replicas": ([*_BLOCKS, *_POWERSGD, "parallel.replicas=2"], 2),
}


def job_of(case):
    return "sft" if case == "sft" else "train"


def ranks_of(run):
    return 2 if run.startswith("two_") else 1


def results(folder, first_step, saved):
    """Return a run's metrics and trajectories from `first_step` on, and a summary of its last gradients.

    `saved(folder, kind)` reads the newest checkpoint's tensors of one kind.
    """

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    files = [path for path in sorted(folder.glob("trajectories/*")) if int(path.stem[-6:]) >= first_step]
    return {
        "metrics": [line for line in lines(folder / "metrics.jsonl") if line["step"] >= first_step],
        "trajectories": {path.name: lines(path) for path in files},
        "tensors": {
            kind: {name: _fingerprint(name, tensor) for name, tensor in saved(folder, kind).items() if wanted(name)}
            for kind, wanted in {
                "optimizer": lambda name: name.endswith("/exp_avg"),
                "critic_optimizer": lambda name: name.endswith("/exp_avg"),
                "compression": lambda name: "memory/" in name,  # the moving average of the anchor's gradients
            }.items()
        },
    }


def _fingerprint(name, tensor):
    """Return the norm and four random projections. An error of norm e moves each projection by about e."""
    values = tensor.double().flatten().numpy()
    # NumPy promises never to change the stream of its legacy generator.
    signs = np.random.RandomState(zlib.crc32(name.encode())).choice([-1.0, 1.0], (4, len(values)))
    return [float(np.linalg.norm(values)), *(signs @ values).tolist()]
