"""Write fixes/README.md, and announce the fixes that a recipient has to apply at the top of the release's README."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from reelrl.files import read_json, write_text
from reelrl.markdown import code, escape
from reelrl.release.apply_fixes import Fix, FixPlan

NOTES = "fixes/README.md"
_START, _END = "<!-- fixes: written by reelrl -->", "<!-- fixes: end -->"
_WRITTEN = re.compile(rf"{_START}.*?{_END}\n*", re.S)
FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.S)


def write_notes(root: Path, series: Sequence[Fix]) -> None:
    """Describe each fix. Text that the author has added to the file stays, below that."""
    if not series:
        return
    parts = ["# Fixes", "```sh\npython3 tools/apply_fixes.py --test\n```"]
    parts.append("Run this after unpacking. It applies the required fixes, all or none. `--test` needs pytest.")
    for fix in series:
        evidence = read_json(root / "fixes" / fix.id / "fix.json").get("evidence", [])
        facts = {
            "Files": [code(change.path) for change in fix.changes],
            "Tests": [code(test) for test in fix.tests],
            "Evidence": [f"[{escape(path)}]({quote(f'{fix.id}/{path}')})" for path in map(str, evidence)],
            "Diff": [f"[fix.diff]({fix.id}/fix.diff)"],
        }
        kind = f"It is optional: add `--with {fix.id}`." if fix.optional else "It is required."
        parts += [f"## {escape(fix.id)}", f"{escape(fix.description)} {kind}".strip()]
        parts.append("\n".join(f"- {name}: {', '.join(items) or 'none'}" for name, items in facts.items()))
    own = without_notes((root / NOTES).read_text(encoding="utf-8")) if (root / NOTES).is_file() else ""
    write_text(root / NOTES, f"{_marked(parts)}{own}".rstrip() + "\n", exact=True)


def announce(readme: str, series: Sequence[Fix], plan: FixPlan) -> str:
    """Return the README with the fixes that the archived source lacks at its top, under the Hub's metadata."""
    readme = without_notes(readme)
    if not (needed := [fix for fix in series if plan.states[fix.id] == "pending"]):
        return readme
    parts = [f"## Required: apply {'these fixes' if len(needed) > 1 else 'this fix'} before you run anything"]
    parts.append(f"After unpacking, run `python3 tools/apply_fixes.py`. [{NOTES}]({NOTES}) has the details.")
    parts.append("\n".join(f"- {code(fix.id)} {escape(fix.description)}".rstrip() for fix in needed))
    header = found[0] + "\n" if (found := FRONT_MATTER.match(readme)) else ""
    return header + _marked(parts) + readme.removeprefix(header.removesuffix("\n")).lstrip("\n")


def without_notes(text: str) -> str:
    """Remove what this module has written into a document."""
    return _WRITTEN.sub("", text)


def _marked(parts: list[str]) -> str:
    return "\n\n".join([_START, *parts, _END]) + "\n\n"
