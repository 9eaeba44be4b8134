"""Index a run's episodes in a temporary SQLite database, so that a filter need not read the trajectories again.

Nothing is written in the run. SQLite keeps a few megabytes in memory, and the rest in a file that has no name, so it
is gone when the process is.
"""

import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from reelrl.errors import InputError
from reelrl.evidence.episodes import RecordedGroup, parse_group
from reelrl.masking import mask
from reelrl.monitor.watch.filters import EpisodeFilter, Place

PAGE_GROUPS, PREVIEW_CHARACTERS, MAX_LINES = 40, 240, 10**9 - 1
STORED_BYTES = 4000  # for each text of a group; a group with more is searched in its trajectory file
_SEPARATOR = b"\xff"  # which UTF-8 never has
_FILE_NAME = re.compile(r"(train|val)_(\d{6,9})\.jsonl")
_SCHEMA = """
PRAGMA page_size = 65536;
CREATE TABLE groups (id INTEGER PRIMARY KEY, file, line, start, source, question_id, modality, preview);
CREATE TABLE texts (group_id INTEGER PRIMARY KEY, searchable);
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY, group_id INTEGER, sample, reward, accuracy, stop_reason, tokens,
    no_answer, reward_error, tool_error
);
CREATE TABLE replies (id INTEGER PRIMARY KEY, preview);
CREATE INDEX groups_of_file ON groups (file, line);
CREATE INDEX episodes_of_group ON episodes (group_id);
"""


@dataclass(frozen=True, order=True)
class TrajectoryFile:
    """A TrajectoryFile is one version of a step's file. A step that is repeated after a resume gives another."""

    step: int
    split: str
    path: Path
    stamp: tuple[int, int]


@dataclass(frozen=True)
class SampleRow:
    """A SampleRow is what the list shows of one episode."""

    sample: int
    reward: float | None
    accuracy: float | None
    stop_reason: str
    tokens: int
    matches: bool


@dataclass(frozen=True)
class GroupRow:
    """A GroupRow is what the list shows of a group that has a match, with the start of its first matching reply."""

    step: int
    split: str
    line: int
    source: str
    question_id: str
    modality: str
    question: str
    reply: str
    samples: list[SampleRow]


@dataclass
class SearchResult:
    """A SearchResult is a page of matches. `next` is where the search stopped, unless it reached the run's start."""

    rows: list[GroupRow] = field(default_factory=list)
    next: Place | None = None
    is_out_of_time: bool = False
    notes: list[str] = field(default_factory=list)


class EpisodeIndex:
    """An EpisodeIndex follows one run's trajectories. Only one thread may use it at a time."""

    def __init__(self, run: Path) -> None:
        self._run, self._database = run, sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._numbers: dict[TrajectoryFile, int] = {}  # in the database
        self._damage: dict[TrajectoryFile, str] = {}
        self._next_id = 0
        # For each recent filter, the files without a match, so that a search that ran out of time gets further.
        self._without_match = lru_cache(maxsize=16)(lambda query: set[TrajectoryFile]())
        self.sources: set[str] = set()

    def files(self) -> list[TrajectoryFile]:
        """List the trajectory files, the newest first. A link that leads out of the run is not followed."""
        found, run = [], self._run.resolve()
        if not (folder := (run / "trajectories").resolve()).is_relative_to(run):
            return []
        for path in folder.glob("*.jsonl"):
            with suppress(OSError):  # a resume may just have deleted it
                is_inside = not path.is_symlink() or path.resolve().is_relative_to(run)
                if is_inside and (name := _FILE_NAME.fullmatch(path.name)) and path.is_file():
                    facts = path.stat()
                    found.append(TrajectoryFile(int(name[2]), name[1], path, (facts.st_size, facts.st_mtime_ns)))
        return sorted(found, reverse=True)

    def catch_up(self, seconds: float) -> bool:
        """Index new files for about this long, and return whether all are done."""
        deadline = time.monotonic() + seconds
        for file in self.files():
            if file not in self._numbers:
                if time.monotonic() > deadline:
                    return False
                self._number(file)
        return True

    def search(self, wanted: EpisodeFilter, seconds: float) -> SearchResult:
        """Return the newest groups that have a match: a page of them, or those that are found in about this time."""
        result, deadline = SearchResult(), time.monotonic() + seconds
        without_match, has_searched = self._without_match(wanted.query()), False
        for file in (each for each in self.files() if wanted.covers(each.step, each.split)):
            before = wanted.start[2] if wanted.start and wanted.start[:2] == (file.step, file.split) else MAX_LINES
            if has_searched and time.monotonic() > deadline:
                result.next, result.is_out_of_time = (file.step, file.split, before), True
                break
            room = PAGE_GROUPS - len(result.rows)
            matches = []
            if file not in without_match:
                matches, has_searched = list(islice(self._matches(file, before, wanted), room + 1)), True
            if not matches:
                without_match.add(file)
            result.notes += [self._damage[file]] if file in self._damage else []
            result.rows += [self._row(file, *match) for match in matches[:room]]
            if len(matches) > room:
                result.next = (last := result.rows[-1]).step, last.split, last.line
                break
        return result

    def _matches(self, file: TrajectoryFile, before: int, wanted: EpisodeFilter) -> Iterator[tuple[int, list[int]]]:
        """Yield the id and the matching samples of each of a file's groups that has some, from the last line up."""
        (condition, values), needle = wanted.sql(), (wanted.text or "").casefold().encode()
        values |= {"file": self._number(file), "before": before}
        is_match = f"group_id = groups.id AND {condition}"
        stored_text = "(SELECT searchable FROM texts WHERE group_id = id)" if needle else "NULL"
        groups = f"""SELECT id, start, {stored_text} FROM groups WHERE file = :file AND line < :before
                     AND EXISTS (SELECT sample FROM episodes WHERE {is_match}) ORDER BY line DESC"""
        samples = f"SELECT sample FROM groups, episodes WHERE groups.id = :id AND {is_match}"
        for group, start, stored in self._database.execute(groups, values):
            text = (stored or _searchable(_read_group(file, start))) if needle else b""
            if needle not in text:
                continue
            found = sorted(sample for (sample,) in self._database.execute(samples, values | {"id": group}))
            question, *replies = text.split(_SEPARATOR)
            if found := found if needle in question else [sample for sample in found if needle in replies[sample]]:
                yield group, found

    def group(self, step: int, split: str, line: int) -> tuple[TrajectoryFile, RecordedGroup]:
        """Return one group whole, with its file. Raise an InputError if there is none."""
        for file in self.files():
            if (file.step, file.split) == (step, split):
                query = "SELECT start FROM groups WHERE file = ? AND line = ?"
                for (start,) in self._database.execute(query, (self._number(file), min(line, MAX_LINES))):
                    return file, _read_group(file, start)
        raise InputError(f"{self._run} has no group {line} in {split} step {step}")

    def _row(self, file: TrajectoryFile, group: int, matches: list[int]) -> GroupRow:
        execute = self._database.execute
        (line, source, question_id, modality, question) = execute(
            "SELECT line, source, question_id, modality, preview FROM groups WHERE id = ?", (group,)
        ).fetchone()
        episodes = execute(
            "SELECT id, sample, reward, accuracy, stop_reason, tokens FROM episodes WHERE group_id = ? ORDER BY id",
            (group,),
        ).fetchall()
        (reply,) = execute("SELECT preview FROM replies WHERE id = ?", (episodes[matches[0]][0],)).fetchone()
        samples = [SampleRow(*row[1:], matches=row[1] in matches) for row in episodes]  # type: ignore[misc]
        return GroupRow(file.step, file.split, line, source, question_id, modality, question, reply, samples)

    def _number(self, file: TrajectoryFile) -> int:
        """Return a file's number in the database, after indexing it if it is new."""
        if file not in self._numbers:
            self._numbers[file] = len(self._numbers)
            try:
                self._add(file)
            except OSError as error:
                self._damage[file] = f"{file.path.name} can't be read: {error.strerror}."
            except sqlite3.Error as error:
                self._damage[file] = f"{file.path.name} can't be indexed ({error}); set TMPDIR to a folder with room."
        return self._numbers[file]

    def _add(self, file: TrajectoryFile) -> None:
        rows, start = defaultdict[str, list[tuple[object, ...]]](list), 0
        with file.path.open("rb", buffering=1 << 20) as stream:
            for line, content in enumerate(stream, 1):
                start, own_start = start + len(content), start
                try:
                    group = parse_group(content)
                except ValidationError:
                    self._damage.setdefault(file, f"{file.path.name} line {line} is damaged, and is left out.")
                    continue
                self.sources.add(group.source)
                group_id = self._next_id = self._next_id + 1
                facts = group_id, self._numbers[file], line, own_start, group.source, group.id, group.modality
                rows["groups"].append((*facts, _preview(group.question)))
                if len(text := _searchable(group)) <= STORED_BYTES * (1 + len(group.episodes)):
                    rows["texts"].append((group_id, text))
                for sample, episode in enumerate(group.episodes):
                    self._next_id += 1
                    reward, has_failed_call = episode.reward, any(call.error for call in episode.calls)
                    scores = reward.value, reward.accuracy, episode.stop_reason, episode.tokens
                    problems = bool(reward.no_answer), bool(reward.error), has_failed_call
                    rows["episodes"].append((self._next_id, group_id, sample, *scores, *problems))
                    rows["replies"].append((self._next_id, _preview(episode.text)))
        with self._database:
            for table, own in rows.items():
                self._database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(own[0]))})", own)


def _read_group(file: TrajectoryFile, start: int) -> RecordedGroup:
    try:
        with file.path.open("rb", buffering=1 << 20) as stream:
            stream.seek(start)
            return parse_group(stream.readline())
    except (OSError, ValidationError) as error:
        raise InputError(f"{file.path} has just changed; load the page again") from error


def _searchable(group: RecordedGroup) -> bytes:
    """Return the question and each reply without their case, in one string, which is much faster to search."""
    return _SEPARATOR.join(text.casefold().encode() for text in (group.question, *(e.text for e in group.episodes)))


def _preview(text: str) -> str:
    """Return the start of a text. A secret is masked first, as the cut could leave a part that is not recognised."""
    return text if len(text) <= PREVIEW_CHARACTERS else f"{mask(text[: 2 * PREVIEW_CHARACTERS])[:PREVIEW_CHARACTERS]}…"
