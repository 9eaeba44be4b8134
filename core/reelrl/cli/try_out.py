"""`reelrl try` shows what a model replies to a few training questions, and what the reward pays."""

import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from reelrl.cli.display import echo, is_main_process, progress
from reelrl.cli.options import Arguments, AsJson, prepare_libraries, print_json
from reelrl.errors import count
from reelrl.types import Episode, Group

SHOWN_CHARACTERS, SHOWN_REPLIES = 300, 4


def try_out(
    arguments: Arguments = None,
    questions: Annotated[int, typer.Option("--questions", "-n", min=1, help="How many questions to sample.")] = 8,
    full: Annotated[bool, typer.Option("--full", help="Print every reply, and all of each.")] = False,
    as_json: AsJson = False,
) -> None:
    """Sample and score a few training questions, without training.

    With a run's folder, it samples from the run's newest checkpoint.

    Example: reelrl try commands/base.yaml --questions 4 rollout.temperature=0.7
    """
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    prepare_libraries()
    from reelrl.jobs import launch
    from reelrl.jobs.try_out import sample_questions
    from reelrl.monitor.findings import learns_from_ties

    folders = (Path(argument.removesuffix("config.yaml")) for argument in arguments or () if "=" not in argument)
    is_trained = settings.eval.checkpoint or any((folder / "run.json").is_file() for folder in folders)
    with progress():
        result = sample_questions(settings, questions, launch.checkpoint_to_score(settings) if is_trained else None)
    if not is_main_process():
        return
    groups, metrics = result.groups, result.metrics
    ties_teach = learns_from_ties(settings) and bool(metrics.get("reward/std"))
    teaching = len(groups) - (0 if ties_teach else metrics["groups/zero_variance"])
    if as_json:
        summary = {"questions": len(groups), "groups_with_signal": teaching, "signal_share": teaching / len(groups)}
        findings = list(map(asdict, result.findings))
        print_json(summary | {"findings": findings, "metrics": metrics, "groups": list(map(_as_json, groups))})
    else:
        for group in groups:
            _print_group(group, full, teaches=ties_teach or not group.has_zero_variance)
        means = {name: metrics.get(f"reward/{key}") for name, key in (("reward", "mean"), ("accuracy", "accuracy"))}
        echo(
            "".join(f"mean {name} {value:.3g}, " for name, value in means.items() if value is not None)
            + f"{metrics['response_length']:.1f} tokens in a reply, {metrics['response_cut']:.0%} cut off",
            f"{teaching} of {count(len(groups), 'group')} ({teaching / len(groups):.0%}) would teach something",
            *(f"finding {finding.id}: {finding.message}" for finding in result.findings),
        )
    episodes = sum(len(group.episodes) for group in groups)
    raise typer.Exit(int(metrics["reward/errors"] > settings.reward.max_error_rate * episodes))


def _as_json(group: Group) -> dict[str, Any]:
    question = group.question
    episodes = [
        {
            "text": episode.text,
            "tokens": episode.response_length,
            "stop_reason": episode.stop_reason,
            "reward": asdict(episode.reward),
            "calls": list(map(asdict, episode.calls)),
        }
        for episode in group.episodes
    ]
    fields = {name: getattr(question, name) for name in ("id", "source", "modality", "origin", "answer")}
    return fields | {"question": question.text, "tied": group.has_zero_variance, "episodes": episodes}


def _print_group(group: Group, full: bool, teaches: bool) -> None:
    """Print a question and its distinct replies, from the best paid to the worst."""
    question = group.question
    echo(f"{question.origin} ({question.source}, {question.modality}){': teaches nothing' * (not teaches)}")
    echo(f"  question: {_shown(question.text, full)}")
    if question.answer is not None:
        echo(f"  answer: {_shown(str(question.answer), full)}")
    ordered = sorted(group.episodes, key=lambda each: (each.reward.value is None, -(each.reward.value or 0)))
    replies = list(Counter((_outcome(each), each.text) for each in ordered).items())
    half = SHOWN_REPLIES // 2
    shown = replies if full or len(replies) <= SHOWN_REPLIES else replies[:half] + replies[-half:]
    for (outcome, text), times in shown:
        echo(f"  {times:>3} × {outcome}: {_shown(text, full)}")
    if hidden := len(group.episodes) - sum(times for _, times in shown):
        echo(f"  and {count(hidden, 'other sample')}, which --full prints")
    echo("")


def _outcome(episode: Episode) -> str:
    reward = episode.reward
    facts = [f"no reward ({reward.error})" if reward.value is None else f"reward {reward.value:.3g}"]
    facts += [f"no answer ({reward.no_answer})"] if reward.no_answer else []
    facts += [f"stopped by {episode.stop_reason}"] if episode.stop_reason != "end" else []
    return ", ".join(facts + [f"a call failed ({call.error:.100})" for call in episode.calls if call.error][:1])


def _shown(text: str, full: bool) -> str:
    if full:
        return (
            "\n".join(["", *(textwrap.indent(line, " " * 8) for line in text.splitlines())]) if "\n" in text else text
        )
    half = SHOWN_CHARACTERS // 2
    return repr(text) if len(text) <= SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
