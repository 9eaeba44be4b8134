"""A verdict as tables, and those as Markdown."""

import json
import re
from collections.abc import Sequence

from reelrl.evidence.verdict import Verdict

Table = list[list[str]]  # the first row is its head


def summary(verdict: Verdict) -> Table:
    rows = [["arm", "verdict", "accuracy", "against the control", "at step", "at the start", "seeds", "notes"]]
    for number, arm in enumerate(verdict.arms):
        change = next((f.interval for f in arm.findings if f.criterion == "headline"), None)
        against = f"{change}{'' if change.paired else ', unpaired'}" if change else "" if number else "the control"
        start, accuracy = ("-" if value is None else f"{value:.3f}" for value in (arm.start, arm.accuracy))
        rows.append(
            [
                arm.name,
                arm.verdict,
                accuracy,
                against,
                str(arm.step or "-"),
                start,
                str(len(arm.seeds)),
                "; ".join(arm.labels),
            ]
        )
    return rows


def findings(verdict: Verdict) -> Table:
    rows = [[arm.name, f.criterion, f.outcome, f.message] for arm in verdict.arms for f in arm.findings]
    return [["arm", "criterion", "outcome", "finding"], *rows]


def differences(verdict: Verdict) -> Table:
    rows = [
        [key, *(v if isinstance(v, str) else json.dumps(v) for v in values)]
        for key, values in verdict.differences.items()
    ]
    return [["setting", *(arm.name for arm in verdict.arms)], *rows]


def markdown(verdict: Verdict) -> str:
    parts = [f"# Verdict: {verdict.verdict}", "\n".join(f"- {_plain(reason)}." for reason in verdict.reasons)]
    parts += [
        _table(summary(verdict)),
        f"Brackets hold 95% intervals. An arm may lose up to {verdict.criteria.band:g}.",
    ]
    parts += ["## Criteria", _table(findings(verdict))]
    parts += ["## Where the arms differ", _table(differences(verdict))] if verdict.differences else []
    if commands := [f"    # {arm.name}\n    {' '.join(c.splitlines())}" for arm in verdict.arms for c in arm.commands]:
        parts += ["## Commands", *commands]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(map(_plain, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _plain(text: str) -> str:
    return re.sub(r"([|<*\\])", r"\\\1", " ".join(text.splitlines()))
