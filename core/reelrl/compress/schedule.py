"""Decide when the anchor runs, and on which mini-batch and weights. All times are optimizer steps, from 1."""

from dataclasses import dataclass, field

from reelrl.config.schema import AnchorSettings


@dataclass(frozen=True)
class Replay:
    """A Replay is one dense pass of the anchor."""

    batch: int  # the optimizer step whose mini-batch is run
    snapshot: int  # the optimizer step before which the weights were copied
    earlier: int | None = None  # with lookahead, the weights are snapshot + extrapolation * (snapshot - earlier)
    extrapolation: float = 0.0


@dataclass
class AnchorSchedule:
    """The AnchorSchedule tracks which mini-batches and snapshots later replays will need."""

    settings: AnchorSettings
    pending: dict[int, int] = field(default_factory=dict)  # for each stored mini-batch, the snapshot that sampled it
    used: list[int] = field(default_factory=list)  # the newest distinct snapshots that were replayed, for lookahead

    def is_replayed(self, now: int) -> bool:
        """Return whether this optimizer step's mini-batch will be replayed."""
        return (now + self.settings.delay) % self.settings.cadence == 0

    def advance(self, now: int, step_start: int) -> Replay | None:
        """Return the replay that is due, if any. `step_start` is the first optimizer step on the current rollouts."""
        settings = self.settings
        if self.is_replayed(now):
            self.pending[now] = step_start
        if now % settings.cadence:
            return None
        batch = now - settings.delay if now - settings.delay in self.pending else min(self.pending, default=now)
        snapshot = self.pending.get(batch, step_start)
        self.pending.pop(now - settings.delay, None)
        if settings.lookahead == "none":
            return Replay(batch, snapshot)
        self.used = sorted({*self.used, snapshot})[-2:]
        if len(self.used) < 2:
            return Replay(batch, snapshot)
        earlier, snapshot = self.used
        return Replay(now, snapshot, earlier, settings.strength * (step_start - snapshot) / (snapshot - earlier))

    @property
    def snapshots(self) -> set[int]:
        """Return the snapshots that later replays need.

        Of the two in `used`, the older is needed only while a stored mini-batch still refers to the newer.
        """
        waiting, newest = set(self.pending.values()), set(self.used[-1:])
        return waiting | (set(self.used) if newest & waiting else newest)
