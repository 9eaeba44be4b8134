"""`reelrl score` tries a reward on recorded replies."""

from collections import Counter
from statistics import fmean
from typing import Annotated

import typer

from reelrl.cli.display import echo, note
from reelrl.cli.options import Arguments, AsJson, print_json
from reelrl.errors import count

SHOWN_ROWS = 20


def score(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A Parquet, JSON or CSV file, a folder or a glob.")],
    reply: Annotated[str, typer.Option(metavar="COLUMN", help="The column that holds the replies.")],
    arguments: Arguments = None,
    stop_reason: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column that says `length` for a reply that was cut off.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column with each reply's token ids, or their number.")
    ] = None,
    thinking: Annotated[
        bool, typer.Option("--thinking", help="The prompts ended in <think>, so each reply starts inside its thinking.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score recorded replies as a run would, with no model.

    Example: reelrl score outputs.jsonl --reply response reward.function=mine.py:score
    """
    from reelrl.checks.recorded_replies import ReplyFormat, score_file
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    rows = list(score_file(path, ReplyFormat(reply, stop_reason, thinking, tokens), settings))
    rewards = [reward for _, reward in rows]
    errors = [f"{origin}: {reward.error}" for origin, reward in rows if reward.error]
    values = [reward.value for reward in rewards if reward.value is not None]
    if as_json:
        fields = {"scores": "value", "answers": "answer", "no_answer": "no_answer", "parts": "parts", "errors": "error"}
        print_json({key: [getattr(reward, name) for reward in rewards] for key, name in fields.items()})
    else:
        for origin, reward in (row for row in rows[:SHOWN_ROWS] if not row[1].error):
            found = f"no answer: {reward.no_answer}" if reward.no_answer else f"answer {reward.answer!r:.80}"
            echo(f"{origin}: {reward.value:.4g}" + (f", {found}" if reward.answer or reward.no_answer else ""))
        if len(rows) > SHOWN_ROWS:
            echo(f"and {count(len(rows) - SHOWN_ROWS, 'more row')}, which --json lists")
        mean = f"; the mean reward is {fmean(values):.4g}" if values else ""
        echo(f"{len(values):,} of {count(len(rows), 'row')} scored{mean}")
        for reason, number in Counter(filter(None, (reward.no_answer for reward in rewards))).most_common():
            echo(f"no answer in {count(number, 'row')}: {reason}")
    for error in errors[:SHOWN_ROWS]:
        note(f"not scored: {error}")
    raise typer.Exit(int(len(errors) > settings.reward.max_error_rate * len(rows)))
