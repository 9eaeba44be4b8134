"""Print the results of the data commands as text."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelrl.cli.display import echo
from reelrl.errors import count

if TYPE_CHECKING:
    from reelrl.checks.inspection import Findings
    from reelrl.data.conversion import ConversionReport

EXAMPLES = 3
_DUPLICATE_KINDS = {
    "duplicates": "the same question as an earlier row of the split",
    "overlap": "in both validation and training",
    "shared_media": "for validation, with a training row's media",
    "repeated_ids": "with another question's id",
}


def _top_counts(counts: Counter[str]) -> str:
    shown = ", ".join(f"{name} {number:,}" for name, number in counts.most_common(12))
    return shown + (f", and {len(counts) - 12} more" if len(counts) > 12 else "")


def print_findings(found: "Findings") -> None:
    """Print the problems, warnings and statistics of `data check`."""
    for problem in found.problems:
        echo(problem["message"])
    for warning, rows in found.notes.items():
        examples = ", ".join(map(str, rows[:5])) + ", ..." * (len(rows) > 5)
        echo(f"note: {count(len(rows), 'row')} ({examples}) with {warning}")
    echo(
        f"{count(found.rows, 'row')}, {len(found.problems):,} with a problem; {count(found.questions, 'good question')}"
    )
    for columns, rows_read in found.columns.most_common():
        echo(f"{columns}: {count(rows_read, 'row')}")
    if found.questions:
        echo(f"media: {_top_counts(found.modalities)}\nsources: {_top_counts(found.sources)}")
    if tokens := found.tokens:
        echo("prompt tokens: " + ", ".join(f"{key} {tokens[key]:,}" for key in ("p50", "p90", "p99", "max")))
        if tokens["context"]:
            echo(
                f"{tokens['over_context']:,} exceed the context of {tokens['context']:,}, "
                f"with {tokens['max_new_tokens']:,} tokens for the reply"
            )


def print_question(shown: dict[str, Any]) -> None:
    """Print the row of `data show`: its messages, its media and the encoded prompt."""
    pairs = f"; one of {shown['pairs']} questions, which --pair chooses from" if shown["pairs"] > 1 else ""
    echo(f"{shown['origin']}: id {shown['id']}, source {shown['source']}{pairs}")
    if shown["tools"]:
        echo(f"tools: {', '.join(tool['function']['name'] for tool in shown['tools'])}")
    for message in filter(None, [*shown["messages"], shown["reply"]]):
        _print_message(message)
    echo(f"answer: {shown['answer']}")
    for medium in shown["media"]:
        times = ", ".join(f"{round(time, 2):g}" for time in medium["timestamps"])
        frames = f", {count(len(medium['timestamps']), 'frame')} at {times} s" if times else ""
        saved = f"; saved as {medium['files'][0]}{' and on' * (len(medium['files']) > 1)}" if medium["files"] else ""
        source = f", from {medium['from'][0]}" if medium["from"] else ""
        echo(f"{medium['kind']}: {medium['width']}x{medium['height']}{frames}{source}{saved}")
    for warning in shown["notes"]:
        echo(f"note: it has {warning}")
    if "prompt" in shown:
        prompt = re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", shown["prompt"])
        echo(f"the prompt, {shown['tokens']:,} tokens:\n{prompt}")
        for turn in shown["taught"]:
            echo(f"SFT teaches{', after a prompt with thinking on' * bool(turn['enable_thinking'])}:\n{turn['text']}")


def _print_message(message: dict[str, Any]) -> None:
    echo(f"[{message['role']}{', not learnt' * ('loss' in message)}] {message['content']}")
    if "reasoning_content" in message:
        echo(f"  reasoning: {message['reasoning_content']}")
    for call in message.get("tool_calls", ()):
        echo(f"  calls {call['function']['name']} with {call['function']['arguments']}")


def print_import(report: dict[str, Any], out: Path) -> None:
    """Print the counts of `data import`, with examples of duplicate and skipped rows."""
    rows = report["rows"]
    echo(
        f"{out / 'manifest.json'}: {rows['train']:,} training and {rows['val']:,} validation questions, "
        f"{count(report['shards'], 'shard')}, {count(report['videos'], 'video')}"
    )
    lines = {
        text: [f"{like['row']}, as {like['first']}" for like in report[key]] for key, text in _DUPLICATE_KINDS.items()
    }
    lines["unreadable, and left out"] = report["skipped"]
    for text, found in lines.items():
        if found:
            echo(f"{count(len(found), 'row')} {text}:", *found[:EXAMPLES], sep="\n  ")
    echo(f"{out / 'import_report.json'} lists them all." if any(lines.values()) else "No duplicates, and no overlap.")


def print_conversion(report: "ConversionReport") -> None:
    """Print the missing, damaged and unused videos of `data video-metadata`, and its counts."""
    for name, user in report.missing.items():
        echo(f"missing: {name}, named by {user}; download it, or unpack the archive that holds it")
    for label, lines in (("damaged", report.damaged.values()), ("bad row", report.bad_rows), ("unused", report.unused)):
        for line in lines:
            echo(f"{label}: {line}")
    echo(
        f"{count(report.videos, 'video')}, {report.probed:,} probed now; {len(report.missing):,} missing, "
        f"{len(report.damaged):,} damaged, {len(report.unused):,} unused"
    )
    left_out = f"; {report.left_out:,} left out for their videos" if report.left_out else ""
    echo(f"{report.folder}: {count(report.rows, 'row')} in {count(len(report.shards), 'shard')}{left_out}")
