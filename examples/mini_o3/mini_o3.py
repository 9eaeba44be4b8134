"""Mini-o3 (arXiv 2509.07969) does not punish an episode for running out of turns or context."""

import reelrl

UNFINISHED = (reelrl.StopReason.TURNS, reelrl.StopReason.CONTEXT)


def advantage(group: reelrl.Group) -> tuple[list[float | None], dict[str, float]]:
    """Return GRPO's advantages, with None for an unfinished episode. Its reward still counts in the group's mean."""
    masked = [episode.stop_reason in UNFINISHED for episode in group.episodes]
    values = reelrl.advantages.grpo(group)
    advantages = [None if is_masked else value for value, is_masked in zip(values, masked, strict=True)]
    return advantages, {"masked": sum(masked) / len(masked)}
