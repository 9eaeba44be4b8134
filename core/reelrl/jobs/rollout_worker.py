"""Build the policy with its engine and environment. Training and evaluation both sample through this."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice

import torch
from torch.nn.attention import sdpa_kernel

from reelrl.checks.inputs import Inputs
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import Engine, SamplingParams
from reelrl.engines.embedded import WITHOUT_CUDNN, EmbeddedEngine
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.pool import ServerPool
from reelrl.envs.base import Env
from reelrl.envs.function import FunctionEnv
from reelrl.envs.harbor.env import HarborEnv
from reelrl.envs.openenv.env import OpenEnv
from reelrl.errors import count
from reelrl.event_loop import EventLoop
from reelrl.jobs.agreement import LogprobGap, check_agreement, sample_probes
from reelrl.jobs.algorithm import StepRecord
from reelrl.jobs.incidents import Incidents, check_error_rate, check_skips, stop_early
from reelrl.jobs.metrics import ToolCounts, mean_accuracy, validation_metrics
from reelrl.models.policy import Policy
from reelrl.models.sequence_parallel import check_sequence_size
from reelrl.rollout.encoding import Encoder
from reelrl.rollout.manager import RolloutManager
from reelrl.rollout.scheduler import OnReward
from reelrl.runs.folder import Metrics
from reelrl.runs.trajectories import episode_record, skipped_trajectory, trajectory
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Group, Question, Reward, RolloutBatch, ShowProgress

VALIDATION_BATCH = 32  # questions whose media a rank holds at one time
log = logging.getLogger(__name__)


class RolloutWorker:
    """The RolloutWorker holds the policy, and samples rollouts from its current weights."""

    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self.ranks, self._inputs, settings, family = ranks, inputs, inputs.settings, inputs.family
        if inputs.job != "eval":
            check_sequence_size(family, settings, ranks.size)
        rollout, val = settings.rollout, settings.eval
        self.params = SamplingParams(
            rollout.max_new_tokens, rollout.min_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k
        )
        self._val_params = SamplingParams(val.max_new_tokens or rollout.max_new_tokens, 0, val.temperature, val.top_p)
        self.encoder = Encoder(family, inputs.data.tools, settings)
        self.encoder.keeps_media = inputs.data.scorer.needs_media
        inputs.data.scorer.set_run(settings)  # `train.data_epochs` has been turned into steps by now
        inputs.resources.callback(self.encoder.loader.close)
        if inputs.job != "train":  # whose preflight has tried each source, while a mistake still costs only seconds
            if inputs.data.harbor:
                inputs.data.harbor.check()
            for dataset in inputs.data.sets.values():
                self.encoder.encode_prompts(dataset.examples(), self._val_params.max_new_tokens * (inputs.job != "sft"))
        _make_repeatable(settings.train.deterministic)
        pool = None
        if inputs.job != "sft" and rollout.engine != "embedded":  # first, while the GPUs are free
            pool = ServerPool(inputs.resources, inputs.model.folder, family, inputs.data.media, ranks, settings)
            self.encoder.guard.limit = pool.limit.within(rollout.context)
        self.loop = pool.loop if pool else EventLoop(inputs.resources)
        self.policy, self.engine = self._load_policy(pool, self.loop)
        self.rollouts = RolloutManager(self.engine, self._make_env(), self.encoder, self.loop, ranks, settings)
        self.use_weights_of(ModelRunner(self.policy, settings))
        self._gaps: list[LogprobGap] = []
        log.info(_describe(self.policy, ranks))
        if self.policy.adapters:
            log.info(self.policy.adapters.describe())

    def use_weights_of(self, runner: ModelRunner, others: Sequence[ModelRunner] = ()) -> None:
        """Sample from this runner's weights. It and the `others` are offloaded while a server uses their GPU."""
        self.runner, self._other_runners = runner, others

    def _load_policy(self, pool: ServerPool | None, loop: EventLoop) -> tuple[Policy, Engine]:
        inputs, settings = self._inputs, self._inputs.settings
        policy = Policy(inputs.model, inputs.family, settings)
        if pool:
            return policy, ServerEngine(pool, self.ranks, settings, policy.stop_ids, self._offloaded)
        if runs_ahead := inputs.job == "train" and settings.rollout.lag > 0:
            # The engine's choice of kernels holds for the whole process, so the update must always have the same one.
            inputs.resources.enter_context(sdpa_kernel(WITHOUT_CUDNN))
        if (self.ranks.shards.size == 1 or inputs.job == "eval") and not runs_ahead:
            return policy, EmbeddedEngine(policy, settings.rollout, loop)
        # The engine needs its own weights beside an update, and beside shards, as ranks decode for different lengths.
        engine = EmbeddedEngine(policy, settings.rollout, loop, owns_weights=True)
        return Policy(inputs.model, inputs.family, settings, feature_cache=policy.feature_cache), engine

    def _make_env(self) -> Env:
        data, family = self._inputs.data, self._inputs.family
        if data.environment:
            return OpenEnv(data.environment, family.escape_special_tokens, self.ranks.size)
        resources, settings = self._inputs.resources, self._inputs.settings
        env = FunctionEnv(resources, settings, self.encoder.toolbox, data.scorer, family.view_size)
        if not data.harbor:
            return env
        context = self.encoder.guard.limit.context
        return HarborEnv(resources, settings, data.harbor, env, self.ranks.size, context, episode_record)

    @contextmanager
    def _offloaded(self) -> Iterator[None]:
        with ExitStack() as stack:
            for runner in (self.runner, *self._other_runners):
                stack.enter_context(runner.offloaded())
            yield

    def sample(
        self,
        questions: Sequence[Question],
        params: SamplingParams,
        samples: int,
        key: int | str,
        on_reward: OnReward,
        greedy: bool = False,
        background: Ranks | None = None,
    ) -> RolloutBatch:
        """Return scored groups from the current weights. Some of a server's replies are checked against the policy.

        A thread that samples beside the update gives its own ranks as `background`. It never touches the trainer, and
        samples from the weights that the engine has.
        """
        ranks, weights = (background, None) if background else (self.ranks, self.runner.weights())
        rollouts = self.rollouts.collect(ranks, weights, questions, params, samples, key, on_reward, greedy)
        if isinstance(self.engine, ServerEngine) and not background:
            self._gaps += check_agreement(self.engine.served, self.runner, self.ranks)
        return rollouts

    def publish(self, groups: Sequence[Group]) -> None:
        """Give the engine the trainer's weights, for sampling in the background.

        The trainer will have moved on before those replies are in, so servers are checked now, on these prompts.
        """
        self.engine.load_weights(self.runner.weights())
        if isinstance(engine := self.engine, ServerEngine):
            prompts = [group.prompt for group in groups if group.owner == self.ranks.rank]
            probes = sample_probes(engine, prompts, self.params, self.encoder.guard)
            self.ranks.run_and_gather(lambda: self.loop.run(probes), may_stop=True)
            engine.sleep()
            self._gaps += check_agreement(engine.served, self.runner, self.ranks)

    def engine_metrics(self, ranks: Ranks) -> Metrics:
        """Return the engine's metrics since the last call, over all ranks."""
        if isinstance(engine := self.engine, ServerEngine):
            counts = ranks.world.all_gather_object((engine.weight_sync.bytes_sent, engine.restarts))
            sent, restarts = sum(own for own, _ in counts), sum(own for _, own in counts)
            metrics = {
                "comm/weight_bytes": sent,
                "time/weight_sync_s": engine.sync_seconds,
                "engine/restarts": restarts,
            }
            engine.weight_sync.bytes_sent, engine.sync_seconds, engine.restarts = 0, 0.0, 0
            return metrics
        if isinstance(engine, EmbeddedEngine) and self._inputs.settings.rollout.speculate:
            drafts = ranks.world.all_gather_object(engine.draft_counts.copy())
            engine.draft_counts.clear()
            return {f"engine/{kind}_tokens": sum(own[kind] for own in drafts) for kind in ("drafted", "accepted")}
        return {}

    def take_gaps(self, trained_gaps: list[LogprobGap]) -> list[LogprobGap]:
        """Return the log-prob gaps between the engine and the trainer since the last call.

        `trained_gaps` come from the update. They mean nothing where a server gives raw log-probs.
        """
        has_raw_logprobs = isinstance(self.engine, ServerEngine) and self.engine.pool.raw_logprobs
        gaps, self._gaps = self._gaps + ([] if has_raw_logprobs else trained_gaps), []
        return gaps

    def validate(self, show: ShowProgress) -> StepRecord:
        """Sample and score each question in `data.val`. Every validation draws the same random numbers."""
        dataset, settings = self._inputs.val, self._inputs.settings
        assert dataset is not None
        scores: list[tuple[Question, list[Reward]]] = []
        lines = []
        tools, incidents = ToolCounts(), Incidents()
        # SFT data need not have ground truths.
        questions = (q for q in self._inputs.draw_val() if self._inputs.job != "sft" or q.answer is not None)
        on_reward = stop_early(settings.reward.max_error_rate, len(dataset) * settings.eval.samples)
        show("validation", 0, len(dataset))
        while batch := self.ranks.run_on_each(lambda: list(islice(questions, VALIDATION_BATCH * self.ranks.size))):
            rollouts = self.sample(batch, self._val_params, settings.eval.samples, "val", on_reward)
            incidents.add(rollouts)
            for group in rollouts.groups:
                tools.add(group.episodes)
                rewards = [episode.reward for episode in group.episodes]
                scores.append((group.question.without_pixels(), rewards))
                lines.append(trajectory(group, accuracy=mean_accuracy(rewards)))
            show("validation", len(scores) + len(incidents.skips), len(dataset))
        show("validation", len(dataset), len(dataset))
        if isinstance(self.engine, EmbeddedEngine):  # the next step's metrics count only its own drafts
            self.engine.draft_counts.clear()
        check_error_rate([(q, reward) for q, rewards in scores for reward in rewards], settings.reward.max_error_rate)
        check_skips(incidents.skips, len(scores) + len(incidents.skips), settings.data)
        metrics = validation_metrics(scores) | tools.metrics(settings, "val/") | incidents.report("val/")
        return StepRecord(metrics, [*lines, *map(skipped_trajectory, incidents.skips)])


def _describe(policy: Policy, ranks: Ranks) -> str:
    trained = sum(weight.numel() for weight in policy.trainable_weights().values())
    mesh = f"; {count(ranks.replicas.size, 'replica')} × {count(ranks.shards.size, 'shard')}"
    mesh += f", with each sequence split over {ranks.sequence.size} ranks" if ranks.sequence.size > 1 else ""
    return (
        f"{policy.source.name}: {policy.model.num_parameters():,} weights, {trained:,} trainable; "
        f"{str(policy.dtype).removeprefix('torch.')} on {policy.device}; "
        f"{'shared-prefix' if policy.shared_prefix else 'plain'} path{mesh if ranks.size > 1 else ''}"
    )


def _make_repeatable(strictly: bool) -> None:
    """Ask for deterministic kernels. Unless that is strict, SDPA keeps its faster backward pass on a GPU."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=not strictly)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
