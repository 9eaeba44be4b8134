"""The one reader: from a row of any layout to its Questions."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from reelrl.data.columns import Columns
from reelrl.data.entries import Locate, read_entry
from reelrl.data.layouts import Fields, read_fields, source_of
from reelrl.data.messages import place_media
from reelrl.errors import InputError
from reelrl.types import Question

NO_SOURCE = "default"


@dataclass(frozen=True)
class RowReader:
    columns: Columns
    locate: Locate
    split_pairs: bool = True
    rewrite: Callable[[Question], Question] | None = None
    default_source: str = NO_SOURCE

    def questions(self, values: dict[str, Any], fallback_id: str, origin: str) -> list[Question]:
        try:
            found = read_fields(values, self.columns, self.split_pairs)
            source = source_of(values, self.columns) or self.default_source
            identity = found[0].id or fallback_id
            ids = [f"{identity}#{i}" for i in range(len(found))] if len(found) > 1 else [identity]
            return [self._question(fields, name, source, origin) for fields, name in zip(found, ids, strict=True)]
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error

    def _question(self, fields: Fields, identity: str, source: str, origin: str) -> Question:
        read = partial(read_entry, locate=self.locate, defaults=fields.media_defaults)
        messages, media = place_media(fields.turns, fields.media, read)
        question = Question(
            identity, source, messages, media, fields.answer, fields.extra, origin, fields.reply, fields.thinking
        )
        return self.rewrite(question) if self.rewrite else question

    def survey(self, values: dict[str, Any], may_have_pairs: bool) -> tuple[str, int]:
        """A row's source and its number of questions. What is wrong with it is said when it is read."""
        source, count = None, 1
        with suppress(InputError):
            source = source_of(values, self.columns)
            count = len(read_fields(values, self.columns, self.split_pairs)) if may_have_pairs else 1
        return source or self.default_source, count
