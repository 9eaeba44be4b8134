"""Run two steps with the real model, on all the ranks, to test what the docs claim. Nothing of them is kept."""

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
from reelrl.jobs.actor import Actor
from reelrl.jobs.loop import train_step
from reelrl.jobs.metrics import GAP
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import Reinforcement
from reelrl.jobs.stop import StopSignal
from reelrl.models.attention import SHARED_PREFIX_ATTENTION
from reelrl.models.policy import Policy
from reelrl.rollout.encoding import EncodedPrompt
from reelrl.runs.folder import Metrics
from reelrl.types import Completion, Episode, Group, Question, Reward, RolloutBatch, Span, StopReason

# For float32, and for less: the gradients' relative error, and the largest gap in a log-prob.
GRADIENT_ERROR, LOGPROB_GAP = (1e-3, 0.2), (1e-3, 1.0)
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs home."


def smoke(settings: Settings) -> Iterator[Check]:
    """Yield the checks of `preflight --smoke`. Its folder stays only after an error, for the servers' logs."""
    folder = settings.run.folder.with_name(f".{settings.run.folder.name}.smoke")
    stop = StopSignal()
    settings = settings.model_copy(update={"run": settings.run.model_copy(update={"dir": str(folder)})})
    settings = settings.model_copy(update={"critic": settings.critic.model_copy(update={"warmup_steps": 0})})
    with start_ranks(settings, "train") as (inputs, ranks), ranks.explaining(), stop.watching(), stop.interruptible():
        actor = Actor(inputs, ranks)
        yield Check.of("smoke: gradients", lambda: ranks.first(partial(_gradients, actor, inputs)))
        algorithm, data = Reinforcement(inputs, actor), inputs.data.order(settings)
        first = train_step(algorithm, rollouts := algorithm.collect(data, 1), 1).metrics
        # Between the two, since its rewards differ, so that the second step is sure to see other weights.
        yield Check("smoke: memory", _longest_update(actor, algorithm, rollouts.groups, settings))
        second = train_step(algorithm, algorithm.collect(data, 2), 2).metrics
        yield Check.of("smoke: log-probs", partial(_logprobs, actor.policy, settings, first, second))
    shutil.rmtree(folder, ignore_errors=True)


def _gradients(actor: Actor, inputs: Inputs) -> str:
    policy, errors = actor.policy, {}
    if not policy.shared_prefix:
        return "this run takes the plain path, so there is nothing to compare"
    for modality, question in {q.modality: q for q in inputs.data.examples("train")}.items():
        fast = _gradient(actor, question)
        with _plain_path(policy):
            plain = _gradient(actor, question)
        if plain:
            squares = [
                (float((fast.get(n, 0) - g.float()).square().sum()), float(g.float().square().sum()))
                for n, g in plain.items()
            ]
            errors[modality] = (sum(error for error, _ in squares) / (sum(size for _, size in squares) or 1)) ** 0.5
    found = ", ".join(f"{modality} {error:.1e}" for modality, error in errors.items())
    limit = GRADIENT_ERROR[policy.dtype != torch.float32]
    if not errors:
        raise ReelError("no row that was tried reaches a trained weight; check the media and model.trainable")
    if not all(error <= limit for error in errors.values()):
        raise ReelError(f"the fast path's relative error is over {limit:g} ({found}); set train.shared_prefix=false")
    return f"the fast path's relative error against the plain one: {found}"


def _gradient(actor: Actor, question: Question) -> dict[str, torch.Tensor]:
    (prompt,), policy = actor.encoder.encode_prompts([question], 1), actor.policy
    if isinstance(prompt, EncodedPrompt):
        examples = [Example.of(_episode(policy, prompt.span, length, 0)) for length in (3, 8)]
        for batch in actor.runners[0].pack(examples, LogprobOptions()).micro_batches:
            if (loss := policy(batch)[0].sum()).requires_grad:
                loss.backward()
    found = {name: w.grad.cpu() for name, w in policy.trainable_weights().items() if w.grad is not None}
    policy.model.zero_grad()
    return found


@contextmanager
def _plain_path(policy: Policy) -> Iterator[None]:
    decoder = policy.model.get_decoder()
    policy.shared_prefix = False
    decoder.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        decoder.set_attn_implementation(SHARED_PREFIX_ATTENTION)
        policy.shared_prefix = True


def _episode(policy: Policy, prompt: Span, length: int, reward: float, shift: int = 0) -> Episode:
    words = policy.family.tokenizer.encode(TEXT, add_special_tokens=False)
    ids = tuple(words[(length + shift + i) % len(words)] for i in range(length))
    return Episode((Completion(Span(prompt, ids), (0.0,) * length),), Reward(reward), StopReason.LENGTH)


def _longest_update(actor: Actor, algorithm: Reinforcement, groups: Sequence[Group], settings: Settings) -> str:
    """Measure an update in which each rank's longest prompt gets full replies, one of which fills the context."""
    policy, rollout, limit = actor.policy, settings.rollout, actor.encoder.guard.limit

    def lengthened(group: Group) -> Group:
        room = limit.room(group.prompt.end)
        lengths = [min(room, rollout.max_new_tokens * rollout.max_turns)] * rollout.samples
        lengths[0] = room if rollout.context else lengths[0]
        # Each starts on another token, since equal replies would be computed only once.
        episodes = [_episode(policy, group.prompt, n, float(not i), shift=i) for i, n in enumerate(lengths)]
        return replace(group, episodes=tuple(episodes))

    longest = [lengthened(g) for g in {g.owner: g for g in sorted(groups, key=lambda g: g.prompt.end)}.values()]
    tokens = max(group.prompt.end + group.episodes[0].response_length for group in longest)
    try:
        train_step(algorithm, RolloutBatch(tuple(longest)), 1)
    except torch.OutOfMemoryError as error:
        raise ReelError(
            f"an update on {tokens:,} tokens ran out of memory; set model.activation_checkpointing=true, "
            "or lower train.micro_batch_tokens or rollout.context"
        ) from error
    on_gpu = policy.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"a rank's peak is {decimal(max(actor.ranks.world.gather(peak)))}, with episodes of {tokens:,} tokens"


def _logprobs(policy: Policy, settings: Settings, *steps: Metrics) -> str:
    gaps = dict(
        sorted((key.removeprefix(GAP), gap) for step in steps for key, gap in step.items() if key.startswith(GAP))
    )
    found = ", ".join(f"{modality} {gap:.1e}" for modality, gap in gaps.items())
    limit = LOGPROB_GAP[policy.dtype != torch.float32]
    if not gaps:
        raise ReelError(
            "all groups were tied, so nothing was compared; raise train.prompts_per_step, or fix the reward"
        )
    if settings.compress.activations.method != "none":
        return f"the largest gap to the sampler, which does not use the activation codec: {found}"
    if not max(gaps.values()) <= limit:
        raise ReelError(
            f"the sampler and the trainer differ by over {limit:g} ({found}); "
            "give both the same dtype, or set objective.importance_cap"
        )
    return f"the largest gap between the sampler and the trainer, before and after an update: {found}"
