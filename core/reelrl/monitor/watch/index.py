"""Index a run's episodes in a temporary SQLite database, so that a filter need not read the trajectories again.

Nothing is written in the run. SQLite keeps a few megabytes in memory, and the rest in a file that has no name, so it
is gone when the process is.
"""

import re
import sqlite3
import time
from collections import defaultdict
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

PAGE_GROUPS, PREVIEW_CHARACTERS, STORED_CHARACTERS = 40, 240, 4000
_FILE_NAME = re.compile(r"(train|val)_(\d{6,9})\.jsonl")
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE groups (id INTEGER PRIMARY KEY, file, line, start, source, question_id, modality, preview, folded);
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY, group_id INTEGER, sample, reward, accuracy, stop_reason, tokens,
    no_answer, reward_error, tool_error
);
CREATE TABLE replies (id INTEGER PRIMARY KEY, preview, folded);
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
        self._database.create_function("read_text", 3, self._read_text)
        self._files: list[TrajectoryFile] = []  # a file's place here is its number in the database
        self._numbers: dict[TrajectoryFile, int] = {}
        self._damage: dict[TrajectoryFile, str] = {}
        self._next_id = 0
        self._group_at = lru_cache(maxsize=1)(self._read_group_at)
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
        result, deadline, (condition, values) = SearchResult(), time.monotonic() + seconds, wanted.sql()
        query = f"""SELECT groups.id, sample FROM groups JOIN episodes ON group_id = groups.id
                    WHERE file = :file AND line < :line AND {condition} ORDER BY line DESC, episodes.id"""
        for position, file in enumerate(each for each in self.files() if wanted.covers(each.step, each.split)):
            line = wanted.start[2] if wanted.start and wanted.start[:2] == (file.step, file.split) else 10**9 - 1
            if position and time.monotonic() > deadline:
                result.next, result.is_out_of_time = (file.step, file.split, line), True
                break
            matches = defaultdict[int, list[int]](list)
            for group, sample in self._database.execute(query, values | {"file": self._number(file), "line": line}):
                matches[group].append(sample)
            result.notes += [self._damage[file]] if file in self._damage else []
            room = PAGE_GROUPS - len(result.rows)
            result.rows += [self._row(file, *match) for match in islice(matches.items(), room)]
            if len(matches) > room:
                result.next = (last := result.rows[-1]).step, last.split, last.line
                break
        return result

    def group(self, step: int, split: str, line: int) -> tuple[TrajectoryFile, RecordedGroup]:
        """Return one group whole, with its file. Raise an InputError if there is none."""
        for file in self.files():
            if (file.step, file.split) == (step, split):
                query, number = "SELECT start FROM groups WHERE file = ? AND line = ?", self._number(file)
                for (start,) in self._database.execute(query, (number, min(line, 10**9))):
                    return file, self._group_at(number, start)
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
            self._numbers[file] = len(self._files)
            self._files.append(file)
            try:
                self._add(file)
            except OSError as error:
                self._damage[file] = f"{file.path.name} can't be read: {error.strerror}."
        return self._numbers[file]

    def _add(self, file: TrajectoryFile) -> None:
        groups, episodes, replies, start = [], [], [], 0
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
                groups.append((*facts, *_stored(group.question)))
                for sample, episode in enumerate(group.episodes):
                    self._next_id += 1
                    reward, has_failed_call = episode.reward, any(call.error for call in episode.calls)
                    scores = reward.value, reward.accuracy, episode.stop_reason, episode.tokens
                    problems = bool(reward.no_answer), bool(reward.error), has_failed_call
                    episodes.append((self._next_id, group_id, sample, *scores, *problems))
                    replies.append((self._next_id, *_stored(episode.text)))
        with self._database:
            self._database.executemany("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", groups)
            self._database.executemany("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", episodes)
            self._database.executemany("INSERT INTO replies VALUES (?, ?, ?)", replies)

    def _read_group_at(self, number: int, start: int) -> RecordedGroup:
        try:
            with (path := self._files[number].path).open("rb", buffering=1 << 20) as stream:
                stream.seek(start)
                return parse_group(stream.readline())
        except (OSError, ValidationError) as error:
            raise InputError(f"{path} has just changed; load the page again") from error

    def _read_text(self, number: int, start: int, sample: int) -> bytes:
        """Return a reply, or for a sample of -1 the question, in the form in which it is searched."""
        with suppress(InputError, IndexError):  # the file has changed, so the page is about to load again
            group = self._group_at(number, start)
            return (group.question if sample < 0 else group.episodes[sample].text).casefold().encode()
        return b""


def _stored(text: str) -> tuple[str, bytes | None]:
    """Return the start of a text, and all of it in the form in which it is searched, unless it is long."""
    preview = (
        text if len(text) <= PREVIEW_CHARACTERS else f"{mask(text[: 2 * PREVIEW_CHARACTERS])[:PREVIEW_CHARACTERS]}…"
    )
    return preview, text.casefold().encode() if len(text) <= STORED_CHARACTERS else None
