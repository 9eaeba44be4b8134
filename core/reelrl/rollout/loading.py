"""Decode questions' media on threads, some of them ahead of their use."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from reelrl.config.schema import DataSettings
from reelrl.errors import Unusable
from reelrl.media import load_media
from reelrl.media.download import DOWNLOAD_THREADS, download_media
from reelrl.media.recovery import Recovery
from reelrl.threads import in_threads
from reelrl.types import Medium, Question, Skip

DECODE_THREADS = 8
MAX_PREFETCHED = 16  # questions whose frames are held during an update


class MediaLoader:
    """The MediaLoader gives a question's decoded media, or a Skip if they can't be read."""

    def __init__(self, settings: DataSettings, recovery: Recovery) -> None:
        self._settings, self._recovery, self._threads = settings, recovery, ThreadPoolExecutor(DECODE_THREADS)
        self._downloads = ThreadPoolExecutor(DOWNLOAD_THREADS)
        self._prefetched: dict[str, tuple[Question, Future[list[Medium] | Skip]]] = {}  # by the question's id

    def submit(self, question: Question) -> Future[list[Medium] | Skip]:
        """Start to decode the question's media, unless `prefetch` has done so."""
        prefetched, future = self._prefetched.pop(question.id, (None, None))
        return future if future and prefetched == question else self._threads.submit(self._decode, question)

    def load(self, questions: Sequence[Question]) -> Iterator[list[Medium] | Skip]:
        """Yield each question's media in order, with only a few decoded ahead."""
        return in_threads(self._decode, questions, DECODE_THREADS)

    def prefetch(self, questions: Sequence[Question]) -> None:
        """Start to decode the first of the questions that will be submitted next, and to download the rest."""
        with_media = list({question.id: question for question in questions if question.media}.values())
        first = with_media[:MAX_PREFETCHED]
        self._prefetched = {question.id: (question, self._threads.submit(self._decode, question)) for question in first}
        self.download_ahead(with_media[MAX_PREFETCHED:])

    def download_ahead(self, questions: Sequence[Question]) -> None:
        """Start to download the questions' media. A URL that fails is tried again, and reported, when it is decoded."""
        for question in questions:
            self._downloads.submit(download_media, question)

    def close(self) -> None:
        """Cancel the decoding and the downloads that have not started."""
        for pool in (self._threads, self._downloads):
            pool.shutdown(wait=False, cancel_futures=True)

    def _decode(self, question: Question) -> list[Medium] | Skip:
        try:
            return load_media(question, self._settings, self._recovery)
        except Unusable as error:
            return Skip(question, str(error))
