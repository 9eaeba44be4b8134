"""Decode and encode questions' media on worker threads, some of them ahead of their use."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from reelrl.config.schema import DataSettings
from reelrl.errors import Unusable
from reelrl.media import load_media
from reelrl.media.download import DOWNLOAD_THREADS, download_media
from reelrl.media.recovery import Recovery
from reelrl.rollout.equality import are_equal
from reelrl.threads import in_threads
from reelrl.types import Medium, Question, Skip

DECODE_THREADS = 8  # also the most questions whose decoded frames exist at one time
_T = TypeVar("_T")


class MediaLoader:
    """The MediaLoader decodes a question's media, or makes a Skip if they can't be read, and hands that to `encode`.

    It keeps only what `encode` returns, so the decoded frames are freed at once.
    """

    def __init__(self, settings: DataSettings, recovery: Recovery) -> None:
        self._settings, self._recovery, self._threads = settings, recovery, ThreadPoolExecutor(DECODE_THREADS)
        self._downloads = ThreadPoolExecutor(DOWNLOAD_THREADS)
        self._prefetched: dict[str, tuple[tuple[Any, ...], Future[Any]]] = {}  # the call and its result, by question id
        self.encoding = threading.Lock()  # a tokenizer changes its own settings in a call, so calls take turns

    def submit(self, question: Question, encode: Callable[..., _T], *arguments: Any) -> Future[_T]:
        """Return the future of `encode(question, media, *arguments)`, which `prefetch` may have computed already."""
        call, ahead = self._prefetched.pop(question.id, ((), None))

        def work() -> _T:
            found = ahead.result() if ahead and are_equal(call, (question, encode, arguments)) else None
            return self._encode(question, encode, arguments) if found is None else found

        return self._threads.submit(work)

    def prefetch(
        self, questions: Sequence[Question], size_of: Callable[[_T], int], encode: Callable[..., _T], *arguments: Any
    ) -> None:
        """Start on the questions that will be submitted next. Once the results fill `data.prefetch_mb`, only download.

        `size_of` gives a result's bytes. The questions that are under way when the budget fills are still finished.
        """
        sizes: list[int] = []

        def work(question: Question) -> _T | None:
            if sum(sizes) >= self._settings.prefetch_mb * 10**6:
                self._downloads.submit(download_media, question)  # a failure is reported when it is decoded
                return None
            sizes.append(size_of(encoded := self._encode(question, encode, arguments)))
            return encoded

        with_media = {question.id: question for question in questions if question.media}
        self._prefetched = {
            key: ((question, encode, arguments), self._threads.submit(work, question))
            for key, question in with_media.items()
        }

    def load(self, questions: Sequence[Question]) -> Iterator[list[Medium] | Skip]:
        """Yield each question's decoded media in order, with only a few decoded ahead."""
        return in_threads(self._decode, questions, DECODE_THREADS)

    def close(self) -> None:
        """Cancel the decoding and the downloads that have not started."""
        for pool in (self._threads, self._downloads):
            pool.shutdown(wait=False, cancel_futures=True)

    def _encode(self, question: Question, encode: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
        media = self._decode(question)
        with self.encoding:
            return encode(question, media, *arguments)

    def _decode(self, question: Question) -> list[Medium] | Skip:
        try:
            return load_media(question, self._settings, self._recovery)
        except Unusable as error:
            return Skip(question, str(error))
