"""Decode questions' media, on threads, and some ahead of their use."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from reelrl.config.schema import DataSettings
from reelrl.errors import Unusable
from reelrl.media import load_media
from reelrl.media.recovery import Recovery
from reelrl.threads import in_threads
from reelrl.types import Medium, Question, Skip

DECODE_THREADS = 8
MOST_AHEAD = 16  # questions whose frames are held during an update


class Loader:
    def __init__(self, settings: DataSettings, recovery: Recovery) -> None:
        self._settings, self._recovery, self._ahead = settings, recovery, ThreadPoolExecutor(DECODE_THREADS)
        self._expected: dict[int, tuple[Question, Future[list[Medium] | Skip]]] = {}  # by the question's identity

    def load(self, questions: Sequence[Question]) -> Iterator[list[Medium] | Skip]:
        def load(question: Question) -> list[Medium] | Skip:
            expected = self._expected.pop(id(question), None)
            return expected[1].result() if expected else self._decode(question)

        return in_threads(load, questions, DECODE_THREADS)

    def expect(self, questions: Sequence[Question]) -> None:
        first = [question for question in questions if question.media][:MOST_AHEAD]
        self._expected = {id(question): (question, self._ahead.submit(self._decode, question)) for question in first}

    def close(self) -> None:
        self._ahead.shutdown(wait=False, cancel_futures=True)

    def _decode(self, question: Question) -> list[Medium] | Skip:
        try:
            return load_media(question, self._settings, self._recovery)
        except Unusable as error:
            return Skip(question, str(error))
