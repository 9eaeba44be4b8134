"""The smoke test trains the real model briefly on all ranks, and checks its gradients, memory and log-probs."""

import math
import random
import resource
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from rich.filesize import decimal

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions
from reelrl.checks.inputs import Inputs
from reelrl.checks.preflight.runner import Check
from reelrl.config import Settings
from reelrl.errors import ReelError
from reelrl.jobs.loop import train_step
from reelrl.jobs.metrics import GAP
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.jobs.stop import StopSignal
from reelrl.models.attention import SHARED_PREFIX_ATTENTION
from reelrl.models.policy import Policy
from reelrl.rollout.encoding import EncodedPrompt
from reelrl.runs.folder import Metrics
from reelrl.types import Completion, Episode, Group, Question, Reward, RolloutBatch, Span, StopReason, derive_seed

# Each limit is a pair: for float32, and for bfloat16.
MAX_GRADIENT_ERROR = 1e-3, 0.2  # relative
MAX_LOGPROB_GAP = 1e-3, 1.0
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs home."


def smoke(settings: Settings) -> Iterator[Check]:
    """Yield the checks of `preflight --smoke`. Nothing is kept, except the servers' logs after an error."""
    folder = settings.run.folder.with_name(f".{settings.run.folder.name}.smoke")
    stop = StopSignal()
    settings = settings.model_copy(update={"run": settings.run.model_copy(update={"dir": str(folder)})})
    settings = settings.model_copy(update={"critic": settings.critic.model_copy(update={"warmup_steps": 0})})
    length = {"steps": max(2, settings.train.steps), "data_epochs": None}  # the schedule has to reach step 2
    settings = settings.model_copy(update={"train": settings.train.model_copy(update=length)})
    with (
        start_ranks(settings, "train") as (inputs, ranks),
        ranks.explaining(),
        stop.watching(),
        stop.interruptible(),
        _reporting_out_of_memory("the smoke test"),
    ):
        worker = RolloutWorker(inputs, ranks)
        yield Check.of("smoke: gradients", lambda: ranks.run_on_rank0(partial(_check_gradients, worker, inputs)))
        algorithm, data = RLAlgorithm(inputs, worker), inputs.data.order(settings)
        first = train_step(algorithm, rollouts := algorithm.collect(data, 1), 1).metrics
        # This comes between the two steps. Its rewards always differ, so the second step samples from changed weights.
        yield Check("smoke: memory", _measure_memory(worker, algorithm, rollouts.groups, settings))
        second = train_step(algorithm, algorithm.collect(data, 2), 2).metrics
        yield Check.of("smoke: log-probs", partial(_check_logprobs, worker.policy, settings, first, second))
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _reporting_out_of_memory(what: str) -> Iterator[None]:
    """Turn running out of GPU memory into an error that names the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ReelError(
            f"{what} ran out of memory; set model.activation_checkpointing=true, "
            "or lower train.micro_batch_tokens, rollout.batch_tokens or rollout.context"
        ) from error


def _check_gradients(worker: RolloutWorker, inputs: Inputs) -> str:
    """Compare the shared-prefix path's gradient with the plain path's, on one question of each modality."""
    policy, errors = worker.policy, {}
    if not policy.shared_prefix:
        return "this run takes the plain path, so there is nothing to compare"
    for modality, question in {q.modality: q for q in inputs.data.examples("train")}.items():
        shared = _gradient(worker, question)
        with _plain_path(policy):
            plain = _gradient(worker, question)
        if plain:
            squares = [
                (float((shared.get(n, 0) - g.float()).square().sum()), float(g.float().square().sum()))
                for n, g in plain.items()
            ]
            errors[modality] = (sum(error for error, _ in squares) / (sum(size for _, size in squares) or 1)) ** 0.5
    found = ", ".join(f"{modality} {error:.1e}" for modality, error in errors.items())
    limit = MAX_GRADIENT_ERROR[policy.dtype != torch.float32]
    if not errors:
        raise ReelError("no row that was tried reaches a trained weight; check the media and model.trainable")
    if not all(error <= limit for error in errors.values()):
        raise ReelError(
            f"the shared-prefix path's relative error is over {limit:g} ({found}); set train.shared_prefix=false"
        )
    return f"the shared-prefix path's relative error against the plain path: {found}"


def _gradient(worker: RolloutWorker, question: Question) -> dict[str, torch.Tensor]:
    """Return the gradient of two short replies' log-probs. It is empty for a question that would be skipped."""
    (prompt,), policy = worker.encoder.encode_prompts([question], 1), worker.policy
    if isinstance(prompt, EncodedPrompt):
        examples = [Example.of(_episode(policy, prompt.span, length)) for length in (3, 8)]
        for batch in worker.runner.pack(examples, LogprobOptions()).micro_batches:
            if (loss := policy(batch)[0].sum()).requires_grad:
                loss.backward()
    found = {name: w.grad.cpu() for name, w in policy.trainable_weights().items() if w.grad is not None}
    policy.model.zero_grad()
    return found


@contextmanager
def _plain_path(policy: Policy) -> Iterator[None]:
    """Run each sample whole, through transformers' own attention, for the passes inside."""
    decoder = policy.model.get_decoder()
    policy.shared_prefix = False
    decoder.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        decoder.set_attn_implementation(SHARED_PREFIX_ATTENTION)
        policy.shared_prefix = True


def _episode(policy: Policy, prompt: Span, length: int, sample: int = 0) -> Episode:
    """Make up an episode of one reply. Each sample gets other tokens, since equal replies are computed only once."""
    words = policy.family.tokenizer.encode(TEXT, add_special_tokens=False)
    ids = tuple(random.Random(derive_seed(length, sample)).choices(words, k=length))
    return Episode((Completion(Span(prompt, ids), (0.0,) * length),), stop_reason=StopReason.LENGTH)


def _measure_memory(worker: RolloutWorker, algorithm: RLAlgorithm, groups: Sequence[Group], settings: Settings) -> str:
    """Train on the largest micro-batches that the run can have, and report the ranks' highest peak of memory."""
    largest = _largest_groups(worker, groups, settings)
    tokens = max(episode.spans[-1].end for group in largest for episode in group.episodes)
    with _reporting_out_of_memory(f"training on episodes of {tokens:,} tokens"):
        train_step(algorithm, RolloutBatch(tuple(largest)), 1)
    on_gpu = worker.policy.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = max(worker.ranks.world.all_gather_object(peak))
    return f"a rank's peak is {decimal(peak)}, with episodes of {tokens:,} tokens"


def _largest_groups(worker: RolloutWorker, groups: Sequence[Group], settings: Settings) -> list[Group]:
    """Give each rank's longest prompts replies of the full length, until they fill a micro-batch or a mini-batch.

    With `rollout.context` set, one reply in each group fills the context.
    """
    rollout, train = settings.rollout, settings.train
    largest = []
    for rank in range(worker.ranks.size):
        own = sorted((group for group in groups if group.owner == rank), key=lambda group: -group.prompt.end)
        tokens = 0
        for group in own[: math.ceil(train.mini_batch / worker.ranks.size)]:
            room = worker.encoder.guard.limit.room(group.prompt.end)
            lengths = [min(room, rollout.max_sampled_tokens)] * rollout.samples
            lengths[0] = room if rollout.context else lengths[0]
            parts = {name for each in group.episodes for name in (*each.reward.parts, *each.reward.not_applicable)}
            scores = [float(not sample) for sample in range(len(lengths))]
            rewards = [Reward(score, score, dict.fromkeys(parts, score)) for score in scores]
            episodes = [
                replace(_episode(worker.policy, group.prompt, n, i), reward=rewards[i]) for i, n in enumerate(lengths)
            ]
            largest.append(replace(group, episodes=tuple(episodes)))
            if (tokens := tokens + group.prompt.end + sum(lengths)) >= train.micro_batch_tokens:
                break
    return largest


def _check_logprobs(policy: Policy, settings: Settings, *steps: Metrics) -> str:
    """Check the steps' largest gap between a log-prob as it was sampled and as the trainer computed it."""
    gaps = dict(
        sorted((key.removeprefix(GAP), gap) for step in steps for key, gap in step.items() if key.startswith(GAP))
    )
    found = ", ".join(f"{modality} {gap:.1e}" for modality, gap in gaps.items())
    limit = MAX_LOGPROB_GAP[policy.dtype != torch.float32]
    if not gaps:
        raise ReelError(
            "all groups had zero variance, so nothing was compared; raise train.prompts_per_step, or fix the reward"
        )
    if settings.compress.activations.method != "none":
        return f"the largest gap to the sampler, which does not use the activation codec: {found}"
    if not max(gaps.values()) <= limit:
        raise ReelError(
            f"the sampler and the trainer differ by over {limit:g} ({found}); "
            "give both the same dtype, or set objective.importance_cap"
        )
    return f"the largest gap between the sampler and the trainer, before and after training: {found}"
