"""Measure how far the engine's log-probs are from the trainer's, and check that servers sample from its model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, MicroBatch
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import SamplingParams
from reelrl.engines.servers.engine import ServedReplies, ServerEngine
from reelrl.engines.servers.server import Server
from reelrl.errors import ReelError
from reelrl.event_loop import gather
from reelrl.jobs.metrics import GAP
from reelrl.rollout.guard import ContextGuard
from reelrl.runs.folder import Metrics
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Span

FLOAT32_GAP, HALF_GAP = 0.01, 0.25  # the defaults of `server.max_gap`
MAX_LOG_RATIO = 5.0  # so that one outlier does not decide the mean KL
CHECKED_SAMPLES, PROBE_TOKENS = 4, 8


@dataclass(frozen=True)
class LogprobGap:
    """A LogprobGap says how far the trainer's log-probs of some sampled tokens are from the engine's."""

    modality: str
    largest: float
    kl: float  # the k3 estimate, summed over the tokens
    tokens: int

    @classmethod
    def of(cls, modality: str, log_ratios: Tensor) -> "LogprobGap":
        """Sum up the trainer's log-probs less the engine's, which must be on the CPU."""
        bounded = log_ratios.double().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return cls(modality, float(log_ratios.abs().max()), float((bounded.expm1() - bounded).sum()), len(log_ratios))


def gap_metrics(gaps: Sequence[LogprobGap]) -> Metrics:
    """Return the largest gap for each modality, and the mean KL of a token."""
    modalities = sorted({gap.modality for gap in gaps})
    largest = {GAP + name: max(gap.largest for gap in gaps if gap.modality == name) for name in modalities}
    return largest | (
        {"rollout/kl": math.fsum(gap.kl for gap in gaps) / sum(gap.tokens for gap in gaps)} if gaps else {}
    )


@dataclass(frozen=True)
class _Probe:
    """A _Probe holds some of a server's completions of one context, packed for the trainer to score."""

    server: Server
    modality: str
    batches: Sequence[MicroBatch]
    max_gap: float


async def sample_probes(
    engine: ServerEngine, prompts: Sequence[Span], params: SamplingParams, guard: ContextGuard
) -> None:
    """Have the servers sample a few short replies to check, with a prompt for each modality and each server."""
    shortest = sorted(set(prompts), key=lambda prompt: (prompt.end, prompt.key))
    chosen = [*{_modality(prompt): prompt for prompt in reversed(shortest)}.values(), *shortest]
    count = max(len(engine.pool.servers), len(set(map(_modality, prompts))))
    await gather(
        engine.generate(
            prompt, replace(params, max_new_tokens=guard.budget(prompt.end, PROBE_TOKENS), min_new_tokens=0), n
        )
        for prompt in list(dict.fromkeys(chosen))[:count]
        for n in range(CHECKED_SAMPLES)
    )


def check_agreement(served: Sequence[ServedReplies], runner: ModelRunner, ranks: Ranks) -> list[LogprobGap]:
    """Return each probe's log-prob gap, from all ranks. A large mean gap stops the run.

    It is the mean that counts, since a single token can be an outlier in bfloat16.
    """
    probes = list(_choose_probes(served, runner))
    logprobs = iter(runner.compute_logprobs([batch for probe in probes for batch in probe.batches]))
    gaps = [torch.cat([next(logprobs) - b.rollout_logprobs for b in probe.batches]).cpu() for probe in probes]
    measured = [(probe, own) for probe, own in zip(probes, gaps, strict=True) if len(own)]
    return [gap for own in ranks.run_and_gather(lambda: _check_gaps(measured)) for gap in own]


def _choose_probes(served: Sequence[ServedReplies], runner: ModelRunner) -> Iterator[_Probe]:
    """Choose one context for each server, and for each modality one without and one with media from tools.

    Contexts with more samples come first, since their mean is steadier. The order of arrival plays no part.
    """
    seen: set[object] = set()
    for replies in sorted(served, key=lambda r: (-len(r.completions), min(each.span.key for each in r.completions))):
        ordered = sorted(replies.completions, key=lambda completion: completion.span.key)
        if not (completions := [each for each in ordered if each.span.tokens][:CHECKED_SAMPLES]):
            continue
        prompt, *later = completions[0].span.path
        keys = {server := replies.server, (modality := _modality(prompt), any(span.media for span in later))}
        if not keys <= seen:
            seen |= keys
            is_raw = server.info.raw_logprobs
            options = LogprobOptions(1.0 if is_raw else replies.temperature or 1.0, block_placeholders=not is_raw)
            examples = [Example(tuple(completion.span.path), (completion,)) for completion in completions]
            is_exact = runner.policy.dtype == torch.float32 and server.info.dtype == "float32"
            default = (FLOAT32_GAP if is_exact else HALF_GAP) / min(1.0, options.temperature)
            batches = runner.pack(examples, options).micro_batches
            yield _Probe(server, modality, batches, runner.settings.server.max_gap or default)


def _modality(prompt: Span) -> str:
    kinds = {medium["kind"] for medium in prompt.media.descriptions} if prompt.media else set()
    return "video" if "video" in kinds else "image" if kinds else "text"


def _check_gaps(measured: list[tuple[_Probe, Tensor]]) -> list[LogprobGap]:
    wrong = [(probe, float(gaps.abs().mean())) for probe, gaps in measured if not gaps.abs().mean() <= probe.max_gap]
    for probe, gap in wrong:
        server, only_media = probe.server, all(other.modality != "text" for other, _ in wrong)
        if only_media and any(other.modality == "text" and other.server is server for other, _ in measured):
            cause = f"Text agrees, so it keeps vision features from stale weights; {server.stale_features_hint}"
        else:
            cause = "It samples from stale weights, or another model's; let nothing else update it, and restart it"
            cause += f". If only media differ, {server.stale_features_hint}" * only_media
        raise ReelError(
            f"{server.url} disagrees with the trainer: its log-probs after {probe.modality} are {gap:.3g} off on "
            f"average, and server.max_gap allows {probe.max_gap:.3g}. {cause}"
        )
    return [LogprobGap.of(probe.modality, gaps) for probe, gaps in measured]
