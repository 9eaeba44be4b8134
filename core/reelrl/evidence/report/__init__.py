"""Render runs as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from reelrl.evidence import verdict_text
from reelrl.evidence.recorded import Arm
from reelrl.evidence.report.cards import cards
from reelrl.evidence.report.charts import charts
from reelrl.evidence.report.incidents import incidents
from reelrl.evidence.verdict import Verdict

TEMPLATE = Path(__file__).with_name("page.html")


def report(arms: Sequence[Arm], verdict: Verdict, questions: int) -> str:
    """Return the page, with up to `questions` example questions. It has no script, and escapes all data and replies."""
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = template.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        verdict=verdict,
        summary=verdict_text.summary(verdict),
        findings=verdict_text.findings(verdict),
        differences=verdict_text.differences(verdict),
        charts=charts(arms),
        incidents=incidents(arms),
        browser=cards(arms, questions),
    )
    return page.encode(errors="replace").decode()  # a model can write half a character
