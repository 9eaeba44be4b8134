"""Say from a run's metrics why it may not be learning. docs/runs.md lists the rules and their thresholds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

from reelrl.config import Settings
from reelrl.config.schema.objective import PER_TOKEN
from reelrl.evidence.criteria import Criteria, runaway_length
from reelrl.monitor.history import WINDOW, MetricHistory, Trend
from reelrl.runs.folder import ACCURACY, VALIDATED, Metrics
from reelrl.types import Modality

TIED, NO_ANSWER, CUT, FAILED_CALLS, FAILED_REWARDS = 0.95, 0.3, 0.3, 0.3, 0.1  # shares that raise a finding
SOLVED = 0.8  # from this accuracy on, low entropy and a flat curve are what success looks like
COLLAPSED = 0.15  # of the first steps' entropy
CLEAR_GAIN, NO_GAIN = 0.15, 0.03
MAX_KL, MAX_CORRECTED_KL, MAX_GAP = 0.02, 0.2, 1.0
MIN_CALLS, MIN_QUESTIONS = 10, 30
MODALITIES = get_args(Modality)


@dataclass(frozen=True)
class HealthFinding:
    """A HealthFinding is a sign that a run is not learning. Its message gives the evidence and what to change."""

    id: str
    message: str


def diagnose(settings: Settings, metrics: Sequence[Metrics]) -> list[HealthFinding]:
    """Return the findings that hold at the last of these steps. An SFT run has no rewards, and so has none."""
    history = MetricHistory(settings, metrics)
    if not any("reward/mean" in line for line in history.recent):
        return []
    return [HealthFinding(name, message) for name, rule in RULES.items() if (message := rule(history))]


def learns_from_ties(settings: Settings) -> bool:
    """Return whether the advantage has a baseline from outside the group, so that equal rewards still teach."""
    return settings.rollout.samples == 1 or settings.objective.advantage in PER_TOKEN


def _is_too_common(history: MetricHistory, share: float, limit: float) -> bool:
    """Judge a share of badly formed replies. Training soon removes some, so the first steps may have twice as many."""
    return history.has_enough_groups and share >= (limit if len(history.steps) >= WINDOW else 2 * limit)


def _no_reward_signal(history: MetricHistory) -> str | None:
    settings, objective = history.settings, history.settings.objective
    if not history.has_enough_groups or _failed_share(history) >= 0.5:  # a group without rewards counts as tied
        return None
    if learns_from_ties(settings):
        if not history.values("reward/std") or any(history.values("reward/std")):
            return None
        evidence = f"every episode in {history.span} got the same reward as the rest of its step"
    else:
        sampled = history.total("groups/sampled")
        # A run from before `groups/zero_variance` skipped exactly its tied groups, unless it had a KL loss.
        tied = history.total("groups/zero_variance" if history.values("groups/zero_variance") else "groups/skipped")
        trained = min(sampled, settings.train.prompts_per_step * len(history.recent))  # the others were refills
        if sampled - tied > (1 - TIED) * trained:
            return None
        evidence = f"in {tied:,.0f} of {sampled:,.0f} groups in {history.span}, all samples got the same reward"
    if (reward := history.mean("reward/mean")) is not None:
        evidence += f", {reward:.2f} on average"
    if objective.uses_reference:
        evidence += "; what gradient there is comes from the KL term, which only pulls back to the starting model"
    if (history.accuracy or 0) >= SOLVED:
        return (
            f"{evidence}. Check that the reward (reward.function, reward.routes) refuses a wrong reply. If it does, "
            "the model solves these questions, so give data.train harder ones"
        )
    return (
        f"{evidence}. Check that the reward (reward.function, reward.routes) pays a right reply. If the model never "
        "gives one, start from SFT or easier questions, or raise rollout.samples or rollout.temperature"
    )


def _answers_not_extracted(history: MetricHistory) -> str | None:
    if not _is_too_common(history, share := history.mean("reward/no_answer") or 0, NO_ANSWER):
        return None
    evidence = f"the reward found no answer in {share:.0%} of the replies in {history.span}"
    if (cut := history.mean("response_cut") or 0) >= share / 2:
        return f"{evidence}, and {cut:.0%} were cut off. Raise rollout.max_new_tokens, or ask for shorter replies"
    return (
        f"{evidence}. Ask for <answer></answer> or \\boxed{{}} in data.format_prompt, or choose a reward for this kind "
        "of answer in reward.routes. Each episode has the reason"
    )


def _replies_cut(history: MetricHistory) -> str | None:
    rollout, share = history.settings.rollout, history.mean("response_cut") or 0
    is_fixed_length = rollout.min_new_tokens >= rollout.max_new_tokens
    cut_replies_score = (history.accuracy or 0) >= 1 - share / 2  # then at least half of them are right
    if not _is_too_common(history, share, CUT) or is_fixed_length or cut_replies_score:
        return None
    evidence = f"{share:.0%} of the replies in {history.span} were cut off"
    if history.total("guard/stopped") > share / 2 * history.total("groups/sampled") * rollout.samples:
        return f"{evidence}, most of them by the context's end. Raise rollout.context, or lower data.video.max_frames"
    return (
        f"{evidence}, at rollout.max_new_tokens={rollout.max_new_tokens}. Raise that, or teach shorter replies with "
        "reward.overlong_buffer.len"
    )


def _entropy_collapse(history: MetricHistory) -> str | None:
    entropy = history.trend("entropy", before=history.early[:3], after=history.late[-3:])
    if len(history.steps) < WINDOW or not entropy or entropy.after >= COLLAPSED * entropy.before:
        return None
    size = len(history.late)
    reward = history.trend("reward/mean", before=history.steps[-2 * size : -size])
    tied, sampled = (sum(history.values(f"groups/{key}")[-WINDOW // 2 :]) for key in ("zero_variance", "sampled"))
    is_stuck = reward and (reward.after - reward.before < NO_GAIN or tied > TIED * sampled)
    if not (reward and is_stuck) or (history.accuracy or 0) >= SOLVED:
        return None
    return (
        f"the entropy fell from {entropy.before:.3g} to {entropy.after:.2g}, and the reward has stopped rising at "
        f"{reward.after:.2f}, so the model no longer explores. Lower train.lr, or raise objective.clip_high or "
        "objective.entropy_coef"
    )


def _runaway_length(history: MetricHistory) -> str | None:
    criteria, lengths = Criteria(), list(history.curve("response_length").values())
    if not lengths or lengths[-1] <= criteria.collapse_ratio * min(lengths[: criteria.early_steps]):
        return None  # it never grew, or has come back
    accuracy_rose = bool(history.validations) and history.validations[-1][ACCURACY] > history.validations[0][ACCURACY]
    kept = {*history.steps[: criteria.early_steps], *history.steps[-WINDOW:]}

    def without_the_middle(key: str) -> dict[int, float]:
        return {step: value for step, value in history.curve(key).items() if step in kept}

    evidence = runaway_length(without_the_middle, criteria, lambda: accuracy_rose)  # the harm is still there
    if not evidence or not runaway_length(history.curve, criteria, lambda: accuracy_rose):
        return None
    return f"the replies grew {evidence}. Set reward.overlong_buffer.len or objective.kl_coef, or lower train.lr"


def _reward_without_accuracy(history: MetricHistory) -> str | None:
    reward, accuracy = history.trend("reward/mean"), history.trend("reward/accuracy")
    if len(history.steps) < WINDOW or not reward or reward.change < CLEAR_GAIN / 2:
        return None
    if accuracy and accuracy.after - accuracy.before < NO_GAIN and accuracy.after < SOLVED:
        names = (key for key in history.recent[-1] if key.startswith("reward/part/"))
        parts = {key.removeprefix("reward/part/"): trend.change for key in names if (trend := history.trend(key))}
        risen = max(parts, key=parts.__getitem__) if len(parts) > 1 else None
        return (
            f"the reward rose {reward}{f', most of all its part {risen}' if risen else ''}, while the accuracy went "
            f"{accuracy}. The reward pays for something other than a right answer; lower that part's weight in "
            "reward.routes or reward.functions"
        )
    if len(history.validations) < 2:
        return None
    first, last = history.validations[0], history.validations[-1]
    before_last = [step for step in history.steps if step <= last["step"]][-len(history.late) :]
    trained = history.trend("reward/accuracy" if accuracy else "reward/mean", after=before_last or history.early)
    gain, noise = last[ACCURACY] - first[ACCURACY], _validation_noise(last)
    if not trained or trained.change < max(CLEAR_GAIN, gain + 2 * noise) or gain >= NO_GAIN or last[ACCURACY] >= SOLVED:
        return None
    return (
        f"the reward rose {reward}, while the held-out accuracy went from {first[ACCURACY]:.2f} to "
        f"{last[ACCURACY]:.2f} at step {last['step']}. The model may be exploiting the reward or memorising; read the "
        "best-paid replies, add rows to data.train, or raise objective.kl_coef"
    )


def _accuracy_fell(history: MetricHistory) -> str | None:
    remedy = (
        "Check that the reward pays a right reply most. If it does, go back to an earlier checkpoint with "
        "run.branch_from, and lower train.lr or raise objective.kl_coef"
    )
    if history.validations:
        best, last = max(history.validations, key=lambda line: line[ACCURACY]), history.validations[-1]
        if best[ACCURACY] - last[ACCURACY] >= max(CLEAR_GAIN, 2 * _validation_noise(last)):
            before, after = (f"{line[ACCURACY]:.2f} at step {line['step']}" for line in (best, last))
            return f"the held-out accuracy fell from {before} to {after}. {remedy}"
    if len(history.steps) < WINDOW:
        return None
    size, earlier = len(history.late), history.steps[: -len(history.late)]
    windows = [earlier[start : start + size] for start in range(0, len(earlier) - size + 1, size)]
    trends = filter(None, (history.trend("reward/accuracy", before=window) for window in windows))
    # The best of many windows is partly luck, so the fall must be twice that which counts elsewhere.
    if (worst := min(trends, key=lambda trend: trend.change, default=None)) and worst.change <= -2 * CLEAR_GAIN:
        return f"the accuracy in training fell {worst}. {remedy}"
    return None


def _validation_noise(line: Metrics) -> float:
    """Return a bound on the standard error of the difference between two validations of this size."""
    return math.sqrt(0.5 / (line.get(VALIDATED) or 1))


def _falls_behind(history: MetricHistory) -> str | None:
    if len(history.steps) < 2 * WINDOW:  # the parts of a mix seldom begin to learn at the same step
        return None
    recorded = {key for line in history.recent for key in line if key.startswith("reward/mean/")}
    rewards = {key: history.trend(key) for key in sorted(recorded)}
    comparisons = [("reward", "reward/mean/", rewards)]
    if len(history.validations) > 1:
        first, last = history.validations[0], history.validations[-1]
        keys = [k for k in last if k.startswith(f"{ACCURACY}/") and None not in (first.get(k), last[k])]
        if (last.get(VALIDATED) or 0) >= MIN_QUESTIONS * max(1, sum("/source/" in key for key in keys)):
            changes: dict[str, Trend | None] = {
                key: Trend(first[key], last[key], last[key] - first[key]) for key in keys
            }
            comparisons.append(("held-out accuracy", f"{ACCURACY}/", changes))
    for measure, prefix, trends in comparisons:
        named = {key.removeprefix(prefix): trend for key, trend in trends.items() if trend}
        sources = {name.replace("/", " ", 1): trend for name, trend in named.items() if name.startswith("source/")}
        for parts in (sources, {name: named[name] for name in MODALITIES if name in named}):
            if evidence := _lagging_part(parts):
                return (
                    f"the {measure} {evidence}. Give it more of each step in data.weights, and check its reward, and "
                    "what the model sees of it with `reelrl data show`"
                )
    return None


def _lagging_part(parts: dict[str, Trend]) -> str | None:
    """Describe the lowest part that has not gained, if another has clearly gained and is now well above it."""
    for name, own in sorted(parts.items(), key=lambda part: part[1].after):
        for other, best in sorted(parts.items(), key=lambda part: -part[1].change):
            is_stuck = own.after - own.before < NO_GAIN and own.after < best.after - CLEAR_GAIN
            if is_stuck and (best.change >= CLEAR_GAIN or own.change <= -CLEAR_GAIN):
                return f"of {name} went {own}, while that of {other} went {best}"
    return None


def _sampler_drift(history: MetricHistory) -> str | None:
    settings = history.settings
    is_corrected = bool(settings.objective.importance_cap or settings.rollout.lag)
    key = next((key for key in ("rollout/kl", "correction/kl") if history.values(key)), None)
    if key and (kl := history.mean(key) or 0) > (MAX_CORRECTED_KL if is_corrected else MAX_KL):
        evidence = f"the KL from the sampler to the trainer was {kl:.2g} for each token in {history.span}"
    elif not key and (gap := max(history.mean(f"logprob_gap/{name}") or 0 for name in MODALITIES)) > MAX_GAP:
        evidence = f"a token's log-prob differed by up to {gap:.2g} between sampler and trainer in {history.span}"
    else:
        return None
    if settings.compress.activations.method != "none":
        return f"{evidence}. The sampler does not use the activation codec; make compress.activations less lossy"
    if settings.rollout.lag:
        return f"{evidence}. The rollouts are too stale; lower rollout.lag or train.lr"
    correction = "set objective.rejection" if is_corrected else "set objective.importance_cap=2"
    return f"{evidence}. Give the engine the trainer's model.dtype, or {correction}"


def _tools_failing(history: MetricHistory) -> str | None:
    calls, failed = history.total("tools/calls"), history.total("tools/errors")
    if calls < MIN_CALLS or not _is_too_common(history, failed / calls, FAILED_CALLS):
        return None
    is_remote = history.settings.env.url
    keys = "env.action and env.system" if is_remote else "tools.use, tools.format, tools.unit and tools.timeout_s"
    return f"{failed:,.0f} of {calls:,.0f} tool calls in {history.span} failed. Read their errors, and check {keys}"


def _failed_share(history: MetricHistory) -> float:
    """Return the share of the recent episodes that got no reward."""
    samples = history.settings.rollout.samples + bool(history.values("reward/greedy"))
    return min(1, history.total("reward/errors") / max(1, history.total("groups/sampled") * samples))


def _rewards_failing(history: MetricHistory) -> str | None:
    if not history.has_enough_groups or (share := _failed_share(history)) < FAILED_REWARDS:
        return None
    return (
        f"{share:.0%} of the episodes in {history.span} got no reward, and so teach nothing. Read their errors, and "
        "correct reward.function or the environment; for timeouts, raise reward.timeout_s or env.timeout_s"
    )


RULES: dict[str, Callable[[MetricHistory], str | None]] = {
    "no_reward_signal": _no_reward_signal,
    "answers_not_extracted": _answers_not_extracted,
    "replies_cut": _replies_cut,
    "entropy_collapse": _entropy_collapse,
    "runaway_length": _runaway_length,
    "reward_without_accuracy": _reward_without_accuracy,
    "accuracy_fell": _accuracy_fell,
    "falls_behind": _falls_behind,
    "sampler_drift": _sampler_drift,
    "tools_failing": _tools_failing,
    "rewards_failing": _rewards_failing,
}
