"""Balance work over the ranks greedily. Every rank computes the same answer."""

from collections.abc import Sequence


def assign(costs: Sequence[float], ranks: int) -> list[int]:
    """Return a rank for each item. The largest items go first, each to the rank with the least work."""
    owners, loads = [0] * len(costs), [0.0] * ranks
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        owners[item] = min(range(ranks), key=loads.__getitem__)
        loads[owners[item]] += costs[item]
    return owners


def rebalance(costs: Sequence[float], moving: Sequence[float], owners: Sequence[int], ranks: int) -> list[int]:
    """Move items from the busiest rank to the idlest while that ends sooner, though each move costs `moving` more."""
    placed, loads = list(owners), [0.0] * ranks
    for cost, owner in zip(costs, owners, strict=True):
        loads[owner] += cost
    while True:
        busiest, idlest = max(range(ranks), key=loads.__getitem__), min(range(ranks), key=loads.__getitem__)
        ends = {
            item: max(loads[busiest] - costs[item], loads[idlest] + costs[item] + moving[item])
            for item, owner in enumerate(owners)
            if owner == placed[item] == busiest
        }
        if not ends or min(ends.values()) >= loads[busiest]:
            return placed
        item = min(ends, key=ends.__getitem__)
        placed[item] = idlest
        loads[busiest] -= costs[item]
        loads[idlest] += costs[item] + moving[item]
