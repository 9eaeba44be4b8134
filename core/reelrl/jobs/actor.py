"""The loaded model with its sampler: what training and evaluation have in common."""

import logging
import os
from itertools import islice

import torch

from reelrl.checks.inputs import Inputs
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import Engine, Sampling
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.pool import Pool
from reelrl.errors import count
from reelrl.jobs.metrics import ToolCounts, mean_accuracy, validation_metrics
from reelrl.jobs.skips import Incidents, check_skips
from reelrl.models.model import Policy
from reelrl.rollout.collector import Collector, check_error_rate
from reelrl.rollout.prompts import Prompter
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import skipped_trajectory, trajectory
from reelrl.types import Question, Reward, ShowProgress

VALIDATION_BATCH = 32  # questions whose media a rank holds at one time
log = logging.getLogger(__name__)


class Actor:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self.ranks = ranks
        self._inputs, settings = inputs, inputs.settings
        rollout, val = settings.rollout, settings.eval
        self.sampling = Sampling(
            rollout.max_new_tokens, rollout.min_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k
        )
        self._val_sampling = Sampling(val.max_new_tokens or rollout.max_new_tokens, 0, val.temperature, val.top_p)
        family, data = inputs.family, inputs.data
        self.prompter = Prompter(family, data.tools, settings)
        inputs.resources.callback(self.prompter.loader.close)
        if inputs.job != "train":  # whose preflight has tried each source, while a mistake still costs only seconds
            for dataset in data.sets.values():
                self.prompter.open(dataset.examples(), 0 if inputs.job == "sft" else self._val_sampling.max_new_tokens)
        _make_repeatable()
        pool = None
        if inputs.job != "sft" and rollout.engine != "embedded":  # first, while the GPUs are free
            pool = Pool(inputs.resources, inputs.model.folder, family, data.media, ranks, settings)
            self.prompter.guard.limit = pool.limit.within(rollout.context)
        self.policy = policy = Policy(inputs.model, family, settings)
        self.engine: Engine = (
            ServerEngine(policy, pool, ranks, settings) if pool else EmbeddedEngine(policy, rollout.batch_tokens)
        )
        self.collector = Collector(self.prompter, self.engine, data.scorer, ranks, settings, data.environment)
        trained = sum(weight.numel() for weight in policy.trainable_weights().values())
        log.info(
            f"{inputs.model.name}: {policy.model.num_parameters():,} weights, {trained:,} trainable; "
            f"{str(policy.model.dtype).removeprefix('torch.')} on {policy.device}; "
            f"{'shared-prefix' if policy.shared_prefix else 'plain'} path"
            + (
                f"; {count(ranks.replicas.size, 'replica')} × {count(ranks.shards.size, 'shard')}"
                if ranks.size > 1
                else ""
            )
        )

    def validate(self, show: ShowProgress) -> tuple[Metrics, list[str]]:
        """The metrics, and a trajectory for each question. Every validation draws the same random numbers."""
        dataset, settings = self._inputs.val, self._inputs.settings
        assert dataset is not None
        scores: list[tuple[Question, list[Reward]]] = []
        lines = []
        tools, incidents = ToolCounts(), Incidents()
        # SFT data need not have ground truths.
        questions = (q for q in dataset if self._inputs.job != "sft" or q.answer is not None)
        show("validation", 0, len(dataset))
        while batch := list(islice(questions, VALIDATION_BATCH * self.ranks.size)):
            made = self.collector.collect(batch, self._val_sampling, settings.eval.samples, "val")
            incidents.add(made)
            for group in made.groups:
                tools.add(group.episodes)
                rewards = [episode.reward for episode in group.episodes]
                scores.append((group.question.without_pixels(), rewards))
                lines.append(trajectory(group, accuracy=mean_accuracy(rewards)))
            show("validation", len(scores) + len(incidents.skips), len(dataset))
        show("validation", len(dataset), len(dataset))
        check_error_rate([(q, reward) for q, rewards in scores for reward in rewards], settings.reward.max_error_rate)
        check_skips(incidents.skips, len(scores) + len(incidents.skips), settings.data)
        metrics = validation_metrics(scores) | tools.metrics(settings, "val/") | incidents.report("val/")
        return metrics, [*lines, *map(skipped_trajectory, incidents.skips)]


def _make_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
