"""reelrl trains vision-language models with reinforcement learning on mixed image and video data.

The names in `__all__` are the Python API, which docs/methods.md describes. Each is imported when it is first used,
because every worker process imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelrl import advantages, losses
    from reelrl.algo.losses import LossInputs
    from reelrl.api import EvalResult, RunResult, evaluate, sft, train
    from reelrl.envs.base import Reply
    from reelrl.envs.session import EnvSession, dataset_env
    from reelrl.errors import InputError, ReelError
    from reelrl.media.edits import shuffle_frames
    from reelrl.rewards import Sample, Turn
    from reelrl.rewards.grounding import box_iou, multi_box_iou, multi_span_iou, point_accuracy, track_iou
    from reelrl.rewards.rule_score import rule_score
    from reelrl.types import Episode, Group, Medium, Message, Question, Reward, StopReason, ToolCall

__all__ = [
    "EnvSession",
    "Episode",
    "EvalResult",
    "Group",
    "InputError",
    "LossInputs",
    "Medium",
    "Message",
    "Question",
    "ReelError",
    "Reply",
    "Reward",
    "RunResult",
    "Sample",
    "StopReason",
    "ToolCall",
    "Turn",
    "advantages",
    "box_iou",
    "dataset_env",
    "evaluate",
    "losses",
    "multi_box_iou",
    "multi_span_iou",
    "point_accuracy",
    "rule_score",
    "sft",
    "shuffle_frames",
    "track_iou",
    "train",
]
_MODULES = {
    "algo.losses": ("LossInputs",),
    "api": ("EvalResult", "RunResult", "evaluate", "sft", "train"),
    "envs.base": ("Reply",),
    "envs.session": ("EnvSession", "dataset_env"),
    "errors": ("InputError", "ReelError"),
    "media.edits": ("shuffle_frames",),
    "rewards": ("Sample", "Turn"),
    "rewards.grounding": ("box_iou", "multi_box_iou", "multi_span_iou", "point_accuracy", "track_iou"),
    "rewards.rule_score": ("rule_score",),
    "types": ("Episode", "Group", "Medium", "Message", "Question", "Reward", "StopReason", "ToolCall"),
}

if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("advantages", "losses"):
            return importlib.import_module(f"reelrl.{name}")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"reelrl.{module}"), name)
        raise AttributeError(f"module 'reelrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
