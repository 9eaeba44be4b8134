"""Run every check, and say of each what it found or what to do."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from reelrl.checks.inputs import Inputs
from reelrl.checks.preflight import contents, engines, machine, release, services, sizes
from reelrl.checks.preflight.subject import Doubt, Subject
from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.errors import ReelError

# Each check, and the earlier ones whose work it needs.
CHECKS: dict[str, tuple[Callable[[Subject], str], tuple[str, ...]]] = {
    "settings": (contents.settings, ()),
    "release": (release.integrity, ()),
    "versions": (release.versions, ()),
    "data": (contents.data, ()),
    "model": (contents.model, ()),
    "media": (contents.media, ("data",)),
    "batch": (machine.batch, ()),
    "devices": (machine.devices, ()),
    "ports": (machine.ports, ("devices",)),
    "tensor_parallel": (engines.tensor_parallel, ("model",)),
    "engine": (engines.engine, ("model", "devices")),
    "prompts": (contents.prompts, ("model", "data", "media")),
    "memory": (sizes.memory, ("model", "devices", "batch")),
    "disk": (sizes.disk, ("model", "devices", "batch")),
    "trackers": (services.trackers, ()),
    "mirror": (services.mirror, ()),
}
ONCE_A_RUN = ("release", "disk", "trackers", "mirror")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    name: str
    message: str
    error: ReelError | None = None

    @classmethod
    def of(cls, name: str, work: Callable[[], str]) -> "Check":
        try:
            return cls(name, work())
        except ReelError as error:
            return cls(name, str(error), error)

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def stops_a_run(self) -> bool:
        return not self.ok and not isinstance(self.error, Doubt)

    @property
    def mark(self) -> str:
        return "ok" if self.ok else "-" if isinstance(self.error, _Blocked) else "FAIL" if self.stops_a_run else "WARN"


class _Blocked(ReelError):
    """A check needs the work of one that failed."""


def preflight(settings: Settings, launch: Launch) -> Iterator[Check]:
    """For a run that has not started, as its first node would see it."""
    with ExitStack() as stack:
        yield from _run(Subject(settings, launch, stack), list(CHECKS))


def require(inputs: Inputs, ranks: Ranks) -> None:
    """For a run that is starting. Each node's first rank checks its node."""
    launch = Launch.from_environment()

    def check() -> list[str]:
        names = [name for name in CHECKS if not ranks.rank or name not in ONCE_A_RUN]
        with ExitStack() as stack:
            found = [] if launch.local_rank else list(_run(Subject(inputs.settings, launch, stack, inputs), names))
        if errors := [check.error for check in found if check.error and check.stops_a_run]:
            raise errors[0]
        return [check.message for check in found if not check.ok]

    for message in dict.fromkeys(message for doubts in ranks.together(check) for message in doubts):
        log.warning(message)


def _run(subject: Subject, names: list[str]) -> Iterator[Check]:
    failed: set[str] = set()
    for name in names:
        work, needs = CHECKS[name]
        if name in subject.settings.run.skip_checks:
            check = Check(name, "left out by run.skip_checks")
        elif blocking := [other for other in needs if other in failed]:
            message = f"not checked; mend `{blocking[0]}` first"
            check = Check(name, message, _Blocked(message))
        else:
            check = Check.of(name, partial(work, subject))
        failed |= {name} if check.stops_a_run else set()
        yield check
