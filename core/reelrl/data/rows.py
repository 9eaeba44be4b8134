"""Convert a row of any layout to Questions. Training and all the data commands share this reader."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reelrl.config.schema import DataSettings
from reelrl.data.columns import Columns
from reelrl.data.entries import Locate, read_entry
from reelrl.data.layouts import RowFields, read_fields, source_of
from reelrl.data.messages import place_media
from reelrl.errors import InputError
from reelrl.types import Question

NO_SOURCE = "default"


@dataclass(frozen=True)
class RowReader:
    """A RowReader converts the rows of one file to Questions."""

    columns: Columns
    locate: Locate
    split_pairs: bool = True
    rewrite: Callable[[Question], Question] | None = None
    default_source: str = NO_SOURCE
    limit_chars: int = DataSettings().limit_chars

    def questions(
        self, values: dict[str, Any], fallback_id: str, origin: str, warnings: tuple[str, ...] = ()
    ) -> list[Question]:
        """Return the questions in a row. `origin` names the row in error messages, and `warnings` are its file's."""
        try:
            found = read_fields(values, self.columns, self.split_pairs)
            source = source_of(values, self.columns) or self.default_source
            row_id = found[0].id or fallback_id
            ids = [f"{row_id}#{i}" for i in range(len(found))] if len(found) > 1 else [row_id]
            return [
                replace(
                    self._within_limit(self._question(fields, name, source, origin)),
                    unused_columns=fields.unused_columns,
                    is_plain_prompt=fields.is_plain_prompt,
                    warnings=(*warnings, *fields.warnings),
                )
                for fields, name in zip(found, ids, strict=True)
            ]
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error

    def _question(self, fields: RowFields, row_id: str, source: str, origin: str) -> Question:
        read = partial(read_entry, locate=self.locate, defaults=fields.media_defaults)
        messages, media = place_media(fields.turns, fields.media, read)
        turn = fields.reply_turn.with_parts((fields.reply,) if fields.reply else ())
        reply = None if turn.is_empty and turn.loss else turn
        question = Question(
            row_id, source, messages, media, fields.answer, fields.extra, origin, reply, fields.thinking, fields.tools
        )
        return self.rewrite(question) if self.rewrite else question

    def _within_limit(self, question: Question) -> Question:
        """Return the question unless its text is too long. A tokenizer takes hundreds of bytes for each character."""
        texts = [text for turn in question.turns for text in turn.texts]
        texts += [question.answer] if isinstance(question.answer, str) and not question.reply else []
        size = sum(map(len, [*texts, *map(str, question.tools)]))
        if size > self.limit_chars:
            raise InputError(
                f"its text has {size:,} characters, and the limit is {self.limit_chars:,}; "
                "shorten it, or raise data.limit_chars"
            )
        return question

    def survey(self, values: dict[str, Any], may_have_pairs: bool) -> tuple[str, int]:
        """Return a row's data source and number of questions. Errors are left for `questions` to report."""
        source, count = None, 1
        with suppress(InputError):
            source = source_of(values, self.columns)
            count = len(read_fields(values, self.columns, self.split_pairs)) if may_have_pairs else 1
        return source or self.default_source, count
