"""A run's ranks form a mesh of replicas and shards. One process alone is a mesh of one, and imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

from reelrl.errors import ReelError

if TYPE_CHECKING:
    from reelrl.distributed.group import RankGroup

_T = TypeVar("_T")


class Ranks:
    """Ranks holds this process's groups, and makes a failure on one rank a failure on all."""

    def __init__(self, groups: "Sequence[RankGroup]" = ()) -> None:
        """Take this rank's groups: `world`, `shards`, `replicas` and `sequence`."""
        self._given = groups
        self.rank, self.size = (groups[0].index, groups[0].size) if groups else (0, 1)
        self.interruptible: Callable[[], AbstractContextManager[None]] = nullcontext
        self.on_abort: list[Callable[[str], None]] = []  # called, with the reason, before another rank's death ends us
        self.explain: Callable[[BaseException], BaseException] = lambda error: error
        self.background: Ranks | None = None  # the same ranks over a second connection, if a thread has asked for one

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Pass an error on to the other ranks, and raise theirs in place of the broken connection that it caused."""
        try:
            yield
        except BaseException as error:
            if (explained := self.explain(error)) is not error:
                raise explained from error
            raise

    @cached_property
    def _groups(self) -> "Sequence[RankGroup]":
        from reelrl.distributed.group import RankGroup

        return self._given or [RankGroup() for _ in range(4)]

    @property
    def world(self) -> "RankGroup":
        return self._groups[0]

    @property
    def shards(self) -> "RankGroup":
        """Return the ranks that hold one replica together."""
        return self._groups[1]

    @property
    def replicas(self) -> "RankGroup":
        """Return the ranks that hold the same shard, one in each replica."""
        return self._groups[2]

    @property
    def sequence(self) -> "RankGroup":
        """Return the ranks that split each micro-batch's tokens among them."""
        return self._groups[3]

    def bytes_between_replicas(self) -> int:
        """Return how much this rank has handed to collectives that span replicas, as tensors and as objects."""
        if self.replicas.size == 1:
            return 0
        groups = [self.world, self.replicas, *([self.background.world] if self.background else [])]
        return sum(group.bytes_summed + group.bytes_pickled for group in groups)

    def run_and_gather(self, work: Callable[[], _T], *, may_stop: bool = False) -> list[_T]:
        """Run work that makes no collective call on every rank, and return each rank's result.

        If it fails on one rank, all raise that error, and so can still save a checkpoint together. With `may_stop`,
        a signal counts as such a failure.
        """
        outcome: _T | ReelError
        try:
            with self.interruptible() if may_stop else nullcontext():
                outcome = work()
        except ReelError as error:
            outcome = error
        results = []
        for found in self.world.all_gather_object(outcome) if self.size > 1 else [outcome]:
            if isinstance(found, ReelError):
                raise found
            results.append(found)
        return results

    def run_on_each(self, work: Callable[[], _T]) -> _T:
        """Run work that may fail on one node alone, such as reading, and return this rank's result. All raise alike."""
        own: list[_T] = []
        self.run_and_gather(lambda: own.append(work()))
        return own[0]

    def run_on_rank0(self, work: Callable[[], _T]) -> _T:
        """Run work on rank 0 alone, such as writing, and return its result on all ranks."""
        result = self.run_on_each(lambda: None if self.rank else work())
        # A gather would pad every rank's slot to the size of this result.
        return cast(_T, self.world.broadcast_object(result, 0) if self.size > 1 else result)
