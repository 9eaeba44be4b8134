"""Two steps with the real model, on all the ranks, that test what the docs claim. Nothing of them is kept."""

import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from reelrl.checks.inputs import Inputs
from reelrl.checks.preflight.runner import Check
from reelrl.config import Settings
from reelrl.engines.base import GAP
from reelrl.errors import ReelError
from reelrl.jobs.actor import Actor
from reelrl.jobs.meeting import meet
from reelrl.jobs.optimizer import Optimizer
from reelrl.jobs.rl import Reinforcement
from reelrl.jobs.stop import StopSignal
from reelrl.models import scoring
from reelrl.models.attention import PREFIX_SDPA
from reelrl.models.model import Policy
from reelrl.rollout.prompts import Opening
from reelrl.runs.folder import Metrics
from reelrl.types import Episode, Group, Question, Reward, StopReason

# For float32, and for less: the gradients' relative error, and the largest gap in a log-prob.
GRADIENT_ERROR, LOGPROB_GAP = (1e-3, 0.2), (1e-3, 1.0)
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs home."


def smoke(settings: Settings) -> Iterator[Check]:
    """Its folder stays only after an error, for the servers' logs."""
    folder = settings.run.folder.with_name(f".{settings.run.folder.name}.smoke")
    stop = StopSignal()
    settings = settings.model_copy(update={"run": settings.run.model_copy(update={"dir": str(folder)})})
    settings = settings.model_copy(update={"critic": settings.critic.model_copy(update={"warmup_steps": 0})})
    with meet(settings, "train") as (inputs, ranks), ranks.explaining(), stop.watching(), stop.interruptible():
        actor = Actor(inputs, ranks)
        yield Check.of("smoke: gradients", lambda: ranks.first(partial(_gradients, actor, inputs)))
        method = Reinforcement(inputs, actor, Optimizer(actor.policy, ranks, settings))
        stream = inputs.data.order(settings)
        first, _ = method.update(groups := method.collect(stream, 1).groups, 1)
        # Between the two, since its rewards differ, so that the second step is sure to see other weights.
        yield Check("smoke: memory", _longest_update(actor, method, groups, settings))
        second, _ = method.update(method.collect(stream, 2).groups, 2)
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
    limit = GRADIENT_ERROR[policy.model.dtype != torch.float32]
    if not errors:
        raise ReelError("no row that was tried reaches a trained weight; check the media and model.trainable")
    if not all(error <= limit for error in errors.values()):
        raise ReelError(f"the fast path's relative error is over {limit:g} ({found}); set train.shared_prefix=false")
    return f"the fast path's relative error against the plain one: {found}"


def _gradient(actor: Actor, question: Question) -> dict[str, torch.Tensor]:
    (opening,), policy = actor.prompter.open([question], 1), actor.policy
    if isinstance(opening, Opening):
        episodes = [_episode(policy, length, 0) for length in (3, 8)]
        scoring.backward(policy, opening.prompt, episodes, lambda scores: scores.logprobs.sum(), 1.0)
    found = {name: w.grad.cpu() for name, w in policy.trainable_weights().items() if w.grad is not None}
    policy.model.zero_grad()
    return found


@contextmanager
def _plain_path(policy: Policy) -> Iterator[None]:
    decoder = policy.model.get_decoder()
    attention, policy.shared_prefix = decoder.config._attn_implementation, False
    decoder.set_attn_implementation("sdpa" if attention == PREFIX_SDPA else attention)
    try:
        yield
    finally:
        decoder.set_attn_implementation(attention)
        policy.shared_prefix = True


def _episode(policy: Policy, length: int, reward: float) -> Episode:
    words = policy.family.tokenizer.encode(TEXT, add_special_tokens=False)
    ids = [words[(length + round(reward) + i) % len(words)] for i in range(length)]
    return Episode(ids, [True] * length, [0.0] * length, 0.0, StopReason.LENGTH, reward=Reward(reward))


def _longest_update(actor: Actor, method: Reinforcement, groups: list[Group], settings: Settings) -> str:
    """Each rank's longest prompt gets replies of the full length, and one of them fills `rollout.context`."""
    policy, rollout, limit = actor.policy, settings.rollout, actor.prompter.guard.limit

    def lengthened(group: Group) -> Group:
        room = limit.room(len(group.prompt))
        lengths = [min(room, rollout.max_new_tokens * rollout.max_turns)] * rollout.samples
        lengths[0] = room if rollout.context else lengths[0]
        return replace(group, episodes=[_episode(policy, n, float(not i)) for i, n in enumerate(lengths)])

    longest = [lengthened(g) for g in {g.holder: g for g in sorted(groups, key=lambda g: len(g.prompt))}.values()]
    tokens = max(len(group.prompt) + len(group.episodes[0].ids) for group in longest)
    try:
        method.update(longest, 1)
    except torch.OutOfMemoryError as error:
        raise ReelError(
            f"an update on {tokens:,} tokens ran out of memory; set model.activation_checkpointing=true, "
            "or lower train.micro_batch_tokens or rollout.context"
        ) from error
    on_gpu = policy.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"a rank's peak is {max(actor.ranks.world.gather(peak)) / 1e9:,.1f} GB, with episodes of {tokens:,} tokens"


def _logprobs(policy: Policy, settings: Settings, *steps: Metrics) -> str:
    gaps = dict(
        sorted((key.removeprefix(GAP), gap) for step in steps for key, gap in step.items() if key.startswith(GAP))
    )
    found = ", ".join(f"{modality} {gap:.1e}" for modality, gap in gaps.items())
    limit = LOGPROB_GAP[policy.model.dtype != torch.float32]
    if not gaps:
        raise ReelError(
            "all groups were tied, so nothing was compared; raise train.prompts_per_step, or mend the reward"
        )
    if settings.compress.activations.method != "none":
        return f"the largest gap to the sampler, which does not use the activation codec: {found}"
    if not max(gaps.values()) <= limit:
        raise ReelError(
            f"the sampler and the trainer differ by over {limit:g} ({found}); "
            "give both the same dtype, or set objective.importance_cap"
        )
    return f"the largest gap between the sampler and the trainer, before and after an update: {found}"
