"""When the anchor fires, and on what. Ticks count from 1."""

from dataclasses import dataclass, field

from reelrl.config.schema import AnchorSettings


@dataclass(frozen=True)
class Fire:
    batch: int  # the tick whose mini-batch is run
    snapshot: int  # the tick at which the weights were taken
    earlier: int | None = None  # with lookahead: the weights are snapshot + reach * (snapshot - earlier)
    reach: float = 0.0


@dataclass
class Schedule:
    settings: AnchorSettings
    kept: dict[int, int] = field(default_factory=dict)  # from each kept mini-batch's tick to its snapshot's
    used: list[int] = field(default_factory=list)  # the newest distinct snapshots that have fired, for lookahead

    def is_replayed(self, tick: int) -> bool:
        return (tick + self.settings.delay) % self.settings.cadence == 0

    def advance(self, tick: int, step_start: int) -> Fire | None:
        """`step_start` is the first tick of this one's step."""
        settings = self.settings
        if self.is_replayed(tick):
            self.kept[tick] = step_start
        if tick % settings.cadence:
            return None
        batch = tick - settings.delay if tick - settings.delay in self.kept else min(self.kept, default=tick)
        snapshot = self.kept.get(batch, step_start)
        self.kept.pop(tick - settings.delay, None)
        if settings.lookahead == "none":
            return Fire(batch, snapshot)
        self.used = sorted({*self.used, snapshot})[-2:]
        if len(self.used) < 2:
            return Fire(batch, snapshot)
        earlier, snapshot = self.used
        return Fire(tick, snapshot, earlier, settings.strength * (step_start - snapshot) / (snapshot - earlier))

    @property
    def snapshots(self) -> set[int]:
        """Those that a later fire needs. The older of two used ones is needed only if the newer may fire again."""
        waiting, newest = set(self.kept.values()), set(self.used[-1:])
        return waiting | (set(self.used) if newest & waiting else newest)
