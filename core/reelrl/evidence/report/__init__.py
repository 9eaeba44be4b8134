"""Render runs as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from reelrl.evidence import verdict_text
from reelrl.evidence.recorded import Arm
from reelrl.evidence.report.cards import cards
from reelrl.evidence.report.charts import charts
from reelrl.evidence.report.incidents import incidents
from reelrl.evidence.verdict import Verdict


def templates(*folders: Path) -> Environment:
    """Return the report's templates, and those in further folders. They escape every value that they are given."""
    loader = FileSystemLoader([*folders, Path(__file__).with_name("templates")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def report(arms: Sequence[Arm], verdict: Verdict, questions: int) -> str:
    """Return the page, with up to `questions` example questions. It has no script, and escapes all data and replies."""
    template = templates().get_template("report.html")
    page = template.render(
        verdict=verdict,
        summary=verdict_text.summary(verdict),
        findings=verdict_text.findings(verdict),
        differences=verdict_text.differences(verdict),
        charts=charts(arms),
        incidents=incidents(arms),
        browser=cards(arms, questions),
    )
    return page.encode(errors="replace").decode()  # a model can write half a character
