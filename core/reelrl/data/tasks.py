"""Read Harbor tasks as questions, from a folder of tasks or from an index that has a column of task folders."""

import glob
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from reelrl.config.schema import DataSettings
from reelrl.data.columns import TASK_COLUMNS, Columns, by_plain_name, normalize_name
from reelrl.data.entries import kind_by_name
from reelrl.data.layouts import source_of
from reelrl.data.locate import Locator
from reelrl.data.manifest import Split
from reelrl.data.rows import NO_SOURCE
from reelrl.data.shards import Shard
from reelrl.data.sources import find_manifest, of_split, split_named
from reelrl.data.tables.spooled import SpooledTable
from reelrl.data.tables.table import Record, RowGroup, Table
from reelrl.errors import InputError, brief, suggest
from reelrl.files import file_digest, joint_digest
from reelrl.threads import in_threads
from reelrl.types import MediaRef, Message, Question

CONFIG, INSTRUCTION = "task.toml", "instruction.md"
FOLDER_KEY = "harbor_task"  # the key of a question's `extra` that holds its task's folder
_OTHER_COLUMNS = ("instance_path", "task", "path", "dir", "folder", "prompt")  # these often mean something else
_NOT_CONTENT = {".git", ".DS_Store", "__pycache__", ".pytest_cache"}
_LINK = re.compile(r"""!\[[^\]]*\]\(\s*(?:<([^>]+)>|([^\s)]+))|<img\s[^>]*?src=["']([^"']+)""")


def task_folder(question: Question) -> Path | None:
    """Return the folder of the Harbor task that a question stands for, or None for any other question."""
    folder = question.extra.get(FOLDER_KEY)
    return folder if isinstance(folder, Path) else None


def find_tasks(name: str, split: Split | None) -> list[Path]:
    """Return the split's task folders at or under a path or glob. There are none if it holds other data."""
    path = Path(name).expanduser()
    path = path.parent if path.name == CONFIG else path
    roots = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
    tasks = [task for root in roots if root.is_dir() and not find_manifest(root) for task in _walk_tasks(root)]
    if not any(map(_is_task, tasks)):
        return []
    # Only the folders above a task name a split, since a task's own name may well hold `test`.
    parents = {task: str(task.relative_to(path).parent) if path.exists() else "" for task in tasks}
    if not any(map(split_named, parents.values())):
        return tasks
    if not (chosen := set(of_split(list(parents.values()), split))):
        raise InputError(f"the tasks in {name} are in folders named for other splits than {split}; name one of those")
    return [task for task in tasks if parents[task] in chosen]


def _is_task(folder: Path) -> bool:
    return _has(folder, CONFIG) and any(_has(folder, name) for name in (INSTRUCTION, "tests", "steps"))


def _walk_tasks(root: Path) -> Iterator[Path]:
    """Yield the folders that are meant as tasks, so that one which lacks a file is reported and not passed over."""
    for parent, folders, _ in os.walk(root):
        if _is_meant_as_task(Path(parent)):
            yield Path(parent)
            folders.clear()
        folders[:] = sorted(name for name in folders if name[0] != ".")
        links = (Path(parent, name) for name in folders if Path(parent, name).is_symlink())
        yield from filter(_is_meant_as_task, links)  # other links may lead to large folders of media


def _is_meant_as_task(folder: Path) -> bool:
    return _has(folder, CONFIG) or (_has(folder, INSTRUCTION) and _has(folder, "tests"))


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)  # noqa: PTH110  # pathlib raises for a folder that may not be read


def read_task(folder: Path, source: str = NO_SOURCE) -> Question:
    """Return a task as a question, with the images that its instruction links to."""
    try:
        config = tomllib.loads(_read_text(folder / CONFIG))
        first_step = next(iter(config.get("steps", ())), None)
        text = _read_text((folder / "steps" / first_step["name"] if first_step else folder) / INSTRUCTION)
    except (tomllib.TOMLDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / CONFIG} is not valid ({brief(error)}); correct it") from error
    if not text.strip():
        raise InputError(f"{folder / INSTRUCTION} is empty; write what the agent is to do")
    # A step, or a verifier with an environment of its own, may keep its tests elsewhere.
    has_own_place = first_step or "environment" in str(config.get("verifier")) or _has(folder, "tests/Dockerfile")
    if not has_own_place and not any(folder.glob("tests/test.*")):
        raise InputError(f"{folder} has no tests/test.sh; add a verifier that writes /logs/verifier/reward.txt")
    images = {link: _linked_image(folder, link) for link in map("".join, _LINK.findall(text))}
    media = tuple(MediaRef("image", path) for path in dict.fromkeys(images.values()) if path)
    unseen = f"a link in {INSTRUCTION} to an image that is not a file of the task, which the model does not see"
    return Question(
        folder.name,
        source,
        (Message("user", (*range(len(media)), text)),),
        media,
        None,
        {FOLDER_KEY: folder},
        str(folder),
        warnings=() if all(images.values()) else (unseen,),
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; a task needs its {path.name}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _linked_image(folder: Path, link: str) -> Path | None:
    """Find a link's file inside the task. A path in the sandbox, such as /app/a.png, is looked up in environment/."""
    if "://" in link or kind_by_name(link) != "image":
        return None
    parts = Path(unquote(link).lstrip("/")).parts
    for path in (folder.joinpath(*parts), *(folder.joinpath("environment", *parts[n:]) for n in range(len(parts)))):
        if os.path.isfile(path) and path.resolve().is_relative_to(folder.resolve()):  # noqa: PTH113
            return path
    return None


def _task_digest(folder: Path | None) -> str:
    if not folder:
        return ""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = sorted(path.as_posix() for path in paths if _NOT_CONTENT.isdisjoint(path.parts))
    return joint_digest([folder.name, *(part for name in files for part in (name, file_digest(folder / name)))])


class TaskShard(Shard):
    """A TaskShard is a table in which each row names a Harbor task."""

    def __init__(self, path: Path, settings: DataSettings, table: Table, column: str) -> None:
        self._root = Path(settings.media_root).expanduser() if settings.media_root else path.parent
        super().__init__(path, settings, Locator(self._root))
        self.table, self.column = table, column
        self._roles = Columns(settings.columns.model_copy(update={"task": column}), table.columns)

    @classmethod
    def of_folders(cls, name: str, folders: list[Path], settings: DataSettings) -> "TaskShard":
        """Return the tasks that were found under a path or glob."""
        table = SpooledTable(Record({FOLDER_KEY: str(folder.absolute())}) for folder in folders)
        return cls(Path(name).expanduser(), settings, table, FOLDER_KEY)

    @classmethod
    def of_index(cls, shard: Shard, settings: DataSettings) -> "TaskShard | None":
        """Return the file as an index of tasks, or None if it holds other rows."""
        table, named = shard.raw_table, settings.columns.task
        usual = [prefix + name for name in (*TASK_COLUMNS, *_OTHER_COLUMNS) for prefix in ("", "extra_info.")]
        present = {normalize_name(column): column for column in table.columns}
        candidates = [name for name in ([normalize_name(named)] if named else usual) if name.split(".")[0] in present]
        if named and not candidates and not shard.has_prompt_column:
            raise InputError(
                f"data.columns.task names {named}, which {shard.path} lacks; {suggest(named, table.columns)}"
            )
        if not candidates or not table.groups:
            return None
        indexes = [cls(shard.path, settings, table, name) for name in candidates]
        if named:
            return indexes[0]
        group = table.groups[0]
        first = [
            record for _, record in table.read(group, group.rows[:8], {present[c.split(".")[0]] for c in candidates})
        ]
        found = (index for index in indexes if any(map(index._names_task, first)))
        has_prompt = any(indexes[0]._roles.role_of(column) == "prompt" for column in table.columns)
        return next(found, None) or (indexes[0] if indexes[0].column in TASK_COLUMNS and not has_prompt else None)

    def _names_task(self, record: Record) -> bool:
        return bool((folder := self._folder_or_none(record)) and _is_task(folder))

    def _folder_or_none(self, record: Record) -> Path | None:
        try:
            return self._folder(record)
        except InputError:
            return None

    def _folder(self, record: Record) -> Path:
        """Return the folder that a row names. It may be relative to the index, or a path on its author's machine."""
        if record.problem:
            raise InputError(record.problem)
        written = next(iter(self._roles.filled("task", by_plain_name(record.values)).values()), None)
        if not isinstance(written, str) or not written.strip() or "://" in written.removeprefix("file://"):
            raise InputError(f"its {self.column} is {written!r:.60}; give the path of a task's folder")
        path = self._locate("image", re.sub(r"[/\\]task\.toml$", "", written.strip()))
        if not isinstance(path, Path) or not os.path.isdir(path):  # noqa: PTH112
            remedy = "correct it, or set data.media_root to where it starts"
            raise InputError(f"{written:.300} is not a folder in {self._root.absolute()}; {remedy}")
        return Path(os.path.abspath(path))  # noqa: PTH100  # which keeps a link's own name

    @cached_property
    def _actual_digest(self) -> str:
        """Return a hash of the tasks' names, sources and files, wherever they are stored."""
        records = [record for group in self.groups for _, record in self.records(group, group.rows)]
        sources = [self.reader.survey(record.values, False)[0] for record in records]
        return joint_digest([*in_threads(_task_digest, list(map(self._folder_or_none, records))), *sources])

    @property
    def size(self) -> int:
        return 0  # the tasks' files are small, and are read whatever the index's size

    def may_have_videos(self) -> bool:
        return False

    def records(self, group: RowGroup, wanted: Collection[int]) -> Iterator[tuple[int, Record]]:
        needed = {c for c in self.table.columns for role in ("task", "source") if self._roles.needed_for(role, c)}
        return self.table.read(group, wanted, needed)

    def placeholders(self, number: int, record: Record, error: InputError) -> list[Question]:
        """Return the row as a question with its problem, under its task's name if the folder exists."""
        (question,), folder = super().placeholders(number, record, error), self._folder_or_none(record)
        return [replace(question, id=folder.name if folder else f"row {number}")]

    def questions(self, number: int, record: Record) -> list[Question]:
        try:
            return [read_task(self._folder(record), source_of(record.values, self._roles) or NO_SOURCE)]
        except InputError as error:
            raise InputError(f"{self._origin(number, record)}: {error}") from error
