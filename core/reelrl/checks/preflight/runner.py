"""Run the preflight checks in order. Each returns what it found, or raises an error that names the remedy."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reelrl.checks.inputs import Inputs
from reelrl.checks.preflight import contents, disk, engines, kernels, machine, memory, release, services
from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning, Target
from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.errors import InputError, ReelError

# Each check's function, and the earlier checks that it depends on.
CHECKS: dict[str, tuple[Callable[[PlannedRun], str], tuple[str, ...]]] = {
    "settings": (contents.settings, ()),
    "release": (release.integrity, ()),
    "versions": (release.versions, ()),
    "data": (contents.data, ()),
    "model": (contents.model, ()),
    "media": (contents.media, ("data",)),
    "batch": (machine.batch, ()),
    "sequence": (machine.sequence, ("model", "batch")),
    "devices": (machine.devices, ()),
    "kernels": (kernels.kernels, ("model", "devices")),
    "ports": (machine.ports, ("devices",)),
    "tensor_parallel": (engines.tensor_parallel, ("model",)),
    "engine": (engines.engine, ("model", "devices")),
    "prompts": (contents.prompts, ("model", "data", "media")),
    "memory": (memory.memory, ("model", "devices", "batch", "sequence")),
    "disk": (disk.disk, ("model", "devices", "batch")),
    "harbor": (services.harbor, ("data",)),
    "trackers": (services.trackers, ()),
    "mirror": (services.mirror, ()),
}
LAYOUT_CHECKS = ("batch", "sequence", "devices")  # these and `memory` need only config.json of the model
RANK_ZERO_ONLY = ("release", "disk", "trackers", "mirror")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    """A Check is the result of one check."""

    name: str
    message: str
    error: ReelError | None = None
    details: dict[str, Any] | None = None

    @classmethod
    def of(cls, name: str, function: Callable[[], str]) -> "Check":
        """Run a check's function, and record its message or its error."""
        try:
            return cls(name, function())
        except ReelError as error:
            return cls(name, str(error), error)

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def is_fatal(self) -> bool:
        """Return whether `reelrl train` would stop for this result."""
        return not self.ok and not isinstance(self.error, PreflightWarning)

    @property
    def status(self) -> str:
        """Return `ok`, `WARN`, `FAIL`, or `-` for a check that could not run."""
        return "ok" if self.ok else "-" if isinstance(self.error, _Blocked) else "FAIL" if self.is_fatal else "WARN"


class _Blocked(ReelError):
    """A check could not run, because one that it depends on has failed."""


def preflight(
    settings: Settings, launch: Launch, target: Target | None = None, only: Sequence[str] = ()
) -> Iterator[Check]:
    """Yield the result of every check for a run that has not started, as its first node would see it.

    With `only`, just those checks run, with those of the layout that they depend on.
    """
    if unknown := [name for name in only if name not in CHECKS]:
        raise InputError(f"--only {unknown[0]}: there is no such check; choose from {', '.join(CHECKS)}")
    wanted = {*only, *(other for name in only for other in CHECKS[name][1] if other in LAYOUT_CHECKS)}
    if "memory" in only and not (target and target.prompt_tokens):
        wanted.add("prompts")
    with ExitStack() as stack:
        run = PlannedRun(settings, launch, stack, target=target)
        yield from _run(run, [name for name in CHECKS if name in wanted or not only])


def require(inputs: Inputs, ranks: Ranks) -> None:
    """Check a run that is starting, on each node's first rank. Raise the first error, and log the warnings."""
    launch = Launch.from_environment()

    def check() -> list[str]:
        names = [name for name in CHECKS if not ranks.rank or name not in RANK_ZERO_ONLY]
        with ExitStack() as stack:
            found = [] if launch.local_rank else list(_run(PlannedRun(inputs.settings, launch, stack, inputs), names))
        if errors := [check.error for check in found if check.error and check.is_fatal]:
            raise errors[0]
        return [check.message for check in found if not check.ok]

    for message in dict.fromkeys(message for warnings in ranks.run_and_gather(check) for message in warnings):
        log.warning(message)


def _is_spared(run: PlannedRun, name: str, failed: str) -> bool:
    """Return whether a check of a described cluster can go on although the model's weights are not here."""
    return bool(run.target.gpu_memory) and failed == "model" and name in (*LAYOUT_CHECKS, "memory")


def _run(run: PlannedRun, names: list[str]) -> Iterator[Check]:
    failed: set[str] = set()
    for name in names:
        function, needs = CHECKS[name]
        if name in run.settings.run.skip_checks:
            check = Check(name, "left out by run.skip_checks")
        elif blocking := [other for other in needs if other in failed and not _is_spared(run, name, other)]:
            message = f"not checked; fix `{blocking[0]}` first"
            check = Check(name, message, _Blocked(message))
        else:
            check = replace(Check.of(name, partial(function, run)), details=run.details.get(name))
        failed |= {name} if check.is_fatal else set()
        yield check
