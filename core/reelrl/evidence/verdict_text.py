"""Format a verdict as tables and as Markdown."""

import json
from collections.abc import Callable

from reelrl.evidence.verdict import Verdict
from reelrl.markdown import escape, one_line, table

Table = list[list[str]]  # the first row is the header


def summary(verdict: Verdict) -> Table:
    """Return a table with one row for each arm."""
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
    """Return a table with one row for each arm and criterion."""
    rows = [[arm.name, f.criterion, f.outcome, f.message] for arm in verdict.arms for f in arm.findings]
    return [["arm", "criterion", "outcome", "finding"], *rows]


def differences(verdict: Verdict) -> Table:
    """Return a table of the settings in which the arms differ."""
    rows = [
        [key, *(v if isinstance(v, str) else json.dumps(v) for v in values)]
        for key, values in verdict.differences.items()
    ]
    return [["setting", *(arm.name for arm in verdict.arms)], *rows]


def overview(verdict: Verdict, quote: Callable[[str], str] = one_line) -> str:
    """Return the outcome, its reasons and the summary. `quote` makes text safe: by default, for a terminal."""
    parts = [
        f"# Verdict: {verdict.verdict}",
        "\n".join(f"- {quote(reason)}." for reason in verdict.reasons),
        _table(summary(verdict), quote),
        f"Brackets hold 95% intervals. An arm may lose up to {verdict.criteria.band:g}.",
    ]
    return "\n\n".join(filter(None, parts))


def markdown(verdict: Verdict) -> str:
    """Return the content of `verdict.md`."""
    parts = [overview(verdict, escape), "## Criteria", _table(findings(verdict))]
    parts += ["## Where the arms differ", _table(differences(verdict))] if verdict.differences else []
    if commands := [f"    # {one_line(arm.name)}\n    {one_line(c)}" for arm in verdict.arms for c in arm.commands]:
        parts += ["## Commands", *commands]
    return "\n\n".join(parts) + "\n"


def _table(rows: Table, quote: Callable[[str], str] = escape) -> str:
    return table([list(map(quote, row)) for row in rows])
