"""Sample and score a few training questions as a step would, without training and without writing in the run."""

import logging
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from reelrl.config import Settings
from reelrl.jobs.incidents import Incidents, draw_usable
from reelrl.jobs.launch import load_worker, with_trained_model
from reelrl.jobs.metrics import ToolCounts, rollout_metrics
from reelrl.jobs.rank_setup import start_ranks
from reelrl.monitor.findings import HealthFinding, diagnose
from reelrl.runs.checkpoint import Checkpoint
from reelrl.runs.folder import Metrics
from reelrl.types import Group, Question, RolloutBatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TryResult:
    """A TryResult holds the sampled groups, their metrics under a step's names, and the findings on those."""

    groups: tuple[Group, ...]
    metrics: Metrics
    findings: list[HealthFinding]


def sample_questions(settings: Settings, questions: int, checkpoint: Checkpoint | None) -> TryResult:
    """Draw the first questions of a run, and sample them with the seeds of its first step."""
    with TemporaryDirectory(prefix="reelrl-try-", ignore_cleanup_errors=True) as scratch:
        changes = {
            "run": {"dir": scratch},  # for the logs of servers, decoders and trials
            "rollout": {"lag": 0},
            "train": {"test_freq": 0, "data_epochs": None, "stop_step": 1},
        }
        settings = with_trained_model(settings, checkpoint)
        sections = {name: getattr(settings, name).model_copy(update=values) for name, values in changes.items()}
        with start_ranks(settings.model_copy(update=sections), "train") as (inputs, ranks):
            rows = inputs.data.sets.get("train")
            questions = min(questions, len(rows)) if rows else questions
            settings = inputs.settings.model_copy(
                update={"train": inputs.settings.train.model_copy(update={"prompts_per_step": questions})}
            )
            if inputs.data.harbor:
                inputs.data.harbor.check()
            worker = load_worker(inputs, ranks, checkpoint)
            log.info(f"sampling from {checkpoint.path if checkpoint else 'the starting model'}")

            def sample(drawn: list[Question]) -> RolloutBatch:
                return worker.sample(drawn, worker.params, settings.rollout.samples, 1, lambda question, reward: None)

            rollouts = draw_usable(RolloutBatch(), inputs.data.order(settings), ranks, questions, sample, settings.data)
    tools = ToolCounts().add(episode for group in rollouts.groups for episode in group.episodes)
    metrics = rollout_metrics(rollouts.groups) | tools.metrics(settings) | Incidents().add(rollouts).report()
    return TryResult(rollouts.groups, metrics, diagnose(settings, [{"step": 1} | metrics]))
