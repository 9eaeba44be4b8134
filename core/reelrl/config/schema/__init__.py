"""Define every setting, with its default and its meaning. docs/settings.md is generated from this package."""

from reelrl.config.schema.base import OPERATIONAL, Section
from reelrl.config.schema.compress import (
    ActivationSettings,
    AnchorSettings,
    CompressSettings,
    GradientSettings,
    MergerSettings,
)
from reelrl.config.schema.data import ColumnSettings, DataSettings, ImageSettings, VideoSettings
from reelrl.config.schema.env import EnvSettings
from reelrl.config.schema.evaluation import EvalSettings
from reelrl.config.schema.harbor import HarborSettings
from reelrl.config.schema.model import LoraSettings, ModelSettings
from reelrl.config.schema.objective import Aggregation, CriticSettings, ObjectiveSettings
from reelrl.config.schema.reward import GroundingSettings, JudgeSettings, RewardSettings
from reelrl.config.schema.rollout import RolloutSettings, ServerSettings
from reelrl.config.schema.run import MirrorSettings, RunSettings, SkippableCheck
from reelrl.config.schema.settings import Settings
from reelrl.config.schema.tools import ToolSettings
from reelrl.config.schema.train import ParallelSettings, SftSettings, TrainSettings

__all__ = [
    "OPERATIONAL",
    "ActivationSettings",
    "Aggregation",
    "AnchorSettings",
    "ColumnSettings",
    "CompressSettings",
    "CriticSettings",
    "DataSettings",
    "EnvSettings",
    "EvalSettings",
    "GradientSettings",
    "GroundingSettings",
    "HarborSettings",
    "ImageSettings",
    "JudgeSettings",
    "LoraSettings",
    "MergerSettings",
    "MirrorSettings",
    "ModelSettings",
    "ObjectiveSettings",
    "ParallelSettings",
    "RewardSettings",
    "RolloutSettings",
    "RunSettings",
    "Section",
    "ServerSettings",
    "Settings",
    "SftSettings",
    "SkippableCheck",
    "ToolSettings",
    "TrainSettings",
    "VideoSettings",
]
