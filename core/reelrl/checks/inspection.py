"""`data check` and `data show` read, decode and encode rows as training would, without loading any weights."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reelrl.checks.ground_truth import problem_with_truth
from reelrl.config import Settings
from reelrl.data.columns import by_plain_name
from reelrl.data.data_warnings import data_warnings
from reelrl.data.dataset import Dataset, check_files
from reelrl.data.manifest import Split, changed
from reelrl.data.shards import Shard
from reelrl.data.tables.table import Record
from reelrl.data.tasks import TaskShard, task_folder
from reelrl.data.video_facts import Probe
from reelrl.envs.tools import open_tools
from reelrl.errors import InputError
from reelrl.files import atomic, writer_lock
from reelrl.media import load_media
from reelrl.media.recovery import Recovery
from reelrl.models.source import find_model
from reelrl.rewards import Scorer
from reelrl.rewards.pixels import within_budget
from reelrl.threads import in_threads
from reelrl.types import Medium, Question, ShowProgress, no_progress

if TYPE_CHECKING:
    from reelrl.rollout.encoding import Encoder

PERCENTILES = (50, 90, 99, 100)


@dataclass
class Findings:
    """Findings is the report of `data check`. Its fields are the keys of `--json`."""

    rows: int = 0
    questions: int = 0  # in the rows without a problem
    problems: list[dict[str, Any]] = field(default_factory=list)
    sources: Counter[str] = field(default_factory=Counter)
    modalities: Counter[str] = field(default_factory=Counter)
    columns: Counter[str] = field(default_factory=Counter)  # good rows, by the columns that they were read from
    notes: dict[str, list[int]] = field(default_factory=dict)  # the rows that each warning applies to
    tokens: dict[str, Any] | None = None

    def note(self, warning: str, row: int) -> None:
        """Record a warning, worded to follow "rows with". A row with several questions is listed once."""
        if (rows := self.notes.setdefault(warning, []))[-1:] != [row]:
            rows.append(row)


@dataclass(frozen=True)
class _Row:
    index: int  # over all the files
    shard: Shard
    number: int  # within its shard
    record: Record


class Inspection:
    """An Inspection checks or shows the rows at one path. It encodes them only if `model.path` is set."""

    def __init__(self, path: str, settings: Settings, split: Split | None = None) -> None:
        self._path, self._settings, self._dataset = path, settings, Dataset(settings.data, split, [path])
        self._video_problems: dict[Path, str | None] = {}
        self._selected = None if (selected := self._dataset.selected_rows) is None else set(selected.tolist())
        self._row_count = sum(shard.rows for shard in self._dataset.shards)

    @cached_property
    def _encoder(self) -> "Encoder | None":
        with open_tools(self._settings) as tools:  # they are checked and described, and not called
            if not self._settings.model.path:
                return None
            source = find_model(self._settings.model, weights=False)
            from reelrl.models.families import load_family
            from reelrl.rollout.encoding import Encoder

            return Encoder(load_family(source, self._settings.data.chat_template_kwargs), tools, self._settings)

    def _rows(self, only: int | None = None) -> Iterator[_Row]:
        """Yield the split's rows in order, or only the one with this index."""
        for shard in self._dataset.shards:
            for group in shard.table.groups:
                rows: Collection[int] = group.rows
                if only is not None:
                    rows = [n for n in [only - shard.first_row] if n in rows]
                if self._selected is not None:
                    rows = {n for n in rows if shard.first_row + n in self._selected}
                if rows:
                    records = shard.records(group, rows)
                    yield from (_Row(shard.first_row + number, shard, number, record) for number, record in records)

    def check(self, workers: int | None = None, show: ShowProgress = no_progress) -> Findings:
        """Check every row, and report all problems together."""
        found, encoder = Findings(rows=len(self._selected or range(self._row_count))), self._encoder
        lengths: list[int] = []
        with closing(Scorer(self._settings.reward)) as scorer:
            scorer.set_run(self._settings)
            scorer.routes.check_sources(self._dataset.rows_by_source)
            loaded = in_threads(lambda r: (r, self._load(r, scorer)), self._rows(), workers, "rows", show, found.rows)
            for row, outcome in loaded:
                try:
                    if isinstance(outcome, InputError):
                        raise outcome
                    for question, media, truth_note in outcome:
                        if encoder:
                            self._measure(encoder, question, media, lengths)
                            for refusal in encoder.preview_sft(question, media)[1]:
                                found.note(refusal, row.index)
                        _count(found, question, row.index)
                        if truth_note:
                            found.note(truth_note, row.index)
                    found.columns[_columns_used(row)] += 1
                except InputError as error:
                    found.problems.append({"row": row.index, "message": str(error)})
            scorer.check_columns()
        if encoder and lengths:
            context, room = encoder.guard.limit.context, self._settings.rollout.max_new_tokens
            percentiles = np.percentile(lengths, PERCENTILES, method="inverted_cdf").tolist()
            over = sum(length + room > context for length in lengths) if context else 0
            found.tokens = dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True))
            found.tokens |= {"context": context, "max_new_tokens": room, "over_context": over}
        return found

    def _measure(self, encoder: "Encoder", question: Question, media: list[Medium], lengths: list[int]) -> None:
        """Append the prompt's length to `lengths`, and raise an error if it is too long to be used as it is."""
        lengths.append(encoder.encode_unguarded(question, media).end)
        if not encoder.guard.fits_prompt(lengths[-1], room := self._settings.rollout.max_new_tokens):
            raise InputError(encoder.guard.too_long(question, lengths[-1], room))

    def _load(self, row: _Row, scorer: Scorer) -> list[tuple[Question, list[Medium], str | None]] | InputError:
        """Return the row's questions with their media and any note on their ground truth, or else the row's problem.

        This runs on a worker thread.
        """
        try:
            if not row.number or self._selected:  # a split may lack the shard's first row
                row.shard.verify()
            loaded = []
            for question in row.shard.questions(row.number, row.record):
                check_files(question)
                if question.answer is not None or not (question.reply or task_folder(question)):  # these need no truth
                    scorer.check(question)
                for ref in question.media:
                    if (
                        ref.kind == "video"
                        and isinstance(ref.source, Path)
                        and (problem := self._video_problem(ref.source))
                    ):
                        raise InputError(f"{question.origin}: {problem}")
                loaded.append((question, load_media(question, self._settings.data)))
        except InputError as error:
            return InputError(str(error))  # without the frames of its traceback, which hold pixels
        # An error from here on is the reward function's, and not the row's.
        return [(q, media if self._encoder else [], _truth_note(q, media, scorer)) for q, media in loaded]

    def _video_problem(self, path: Path) -> str | None:
        """Decode a whole video once, since sampling a few frames might miss damage, and return its problem."""
        with writer_lock(path):
            if path not in self._video_problems:
                probe = self._dataset.known_probe(path) or Probe.take(path, self._settings.data.video)
                differs = (entry := self._dataset.videos.get(path)) and entry.sha256 != probe.sha256
                self._video_problems[path] = probe.problem or (str(changed(path)) if differs else None)
        return self._video_problems[path]

    def show(self, index: int, pair: int = 0, save: Path | None = None) -> dict[str, Any]:
        """Describe one question as the model would get it, and write its frames into `save` if that is given."""
        if not (row := next(self._rows(index), None)):
            if self._selected and index < self._row_count:
                raise InputError(
                    f"row {index} is not in this split; leave out --split, or try --row {min(self._selected)}"
                )
            raise InputError(f"{self._path} has no row {index}; give a --row from 0 to {self._row_count - 1}")
        questions = row.shard.questions(row.number, row.record)
        if pair >= len(questions):
            raise InputError(f"{questions[0].origin} has no pair {pair}; give a --pair from 0 to {len(questions) - 1}")
        check_files(question := questions[pair])
        media = load_media(question, self._settings.data, Recovery(self._settings.data.bad_media == "recover"))
        notes = [*data_warnings(question), *(f"a video that is recovered {m.recovered}" for m in media if m.recovered)]
        if encoder := self._encoder:
            reserve = encoder.guard.reserve(self._settings.rollout.max_new_tokens)
            prompt, fitted = encoder.guard.fit_prompt(
                question, partial(encoder.encode_unguarded, question), media, reserve
            )
            what = "media that are" if media else "text that is"
            media, notes = fitted.media, notes + [f"{what} {n.action} {n.reason}" for n in fitted.events]
        shown = {
            "id": question.id,
            "messages": question.conversation,
            "reply": question.reply and question.reply.as_dict(question.reply.text),
            "tools": list(question.tools),
            "answer": question.answer,
            "media": [
                _describe(medium, save and save / f"row{index}-{medium.kind}{i}") | {"from": list(map(str, ref.files))}
                for i, (medium, ref) in enumerate(zip(media, question.media, strict=True))
            ],
            "notes": notes,
            "source": question.source,
            "origin": question.origin,
            "pairs": len(questions),
        }
        if encoder:
            ids = prompt.all_tokens
            shown |= {"tokens": len(ids), "prompt": encoder.family.tokenizer.decode(ids)}
            turns, refusals = encoder.preview_sft(question, media)
            shown["taught"] = [{"text": turn.text.rstrip(), "enable_thinking": turn.context.thinking} for turn in turns]
            shown["notes"] += refusals
        return shown


def _truth_note(question: Question, media: list[Medium], scorer: Scorer) -> str | None:
    if question.answer in (None, question.reply and question.reply.text):
        return None
    return problem_with_truth(scorer, question, within_budget(media) if scorer.needs_media else tuple(media))


def _count(found: Findings, question: Question, row: int) -> None:
    """Add a good question to the statistics."""
    found.questions += 1
    found.sources[question.source] += 1
    found.modalities[question.modality] += 1
    for warning in data_warnings(question):
        found.note(warning, row)


def _columns_used(row: _Row) -> str:
    """Say which columns gave the row's question and its ground truth."""
    if isinstance(row.shard, TaskShard):
        return "question from a Harbor task's instruction, reward from its verifier"
    values, columns = by_plain_name(row.record.values), row.shard.reader.columns
    has_reward_model = values.get("reward_model") and "answer" not in columns.mapped
    truths = (
        ["reward_model"] if has_reward_model else [*columns.filled("answer", values), *columns.filled("reply", values)]
    )
    return f"question from {next(iter(columns.filled('prompt', values)))}, truth from {next(iter(truths), 'the turns')}"


def _describe(medium: Medium, stem: Path | None) -> dict[str, Any]:
    """Describe a medium, and save its frames as PNG files whose names start with `stem`."""
    files = [stem.with_name(f"{stem.name}-{i:03d}.png") for i in range(len(medium.frames))] if stem else []
    for path, frame in zip(files, medium.frames, strict=False):
        with atomic(path) as scratch:
            frame.save(scratch, "PNG")
    return medium.describe() | {"files": list(map(str, files))}
