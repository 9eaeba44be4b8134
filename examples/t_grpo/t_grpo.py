"""Video-R1's T-GRPO (arXiv 2503.21776) pays more for a right answer when the order of the frames helped."""

from dataclasses import replace
from statistics import fmean

import reelrl

RIGHT = 0.1  # an accuracy above this counts as a right answer


async def env(question: reelrl.Question, session: reelrl.EnvSession) -> None:
    """Show every third sample the video's frames in one random order. The configured reward scores them all."""
    is_shuffled = question.modality == "video" and session.sample % 3 == 2 and not session.is_validation
    session.add_parts(shuffled=is_shuffled)
    await session.start(question.edit_media(reelrl.shuffle_frames, session.group_seed) if is_shuffled else question)


def advantage(
    group: reelrl.Group,
    temporal_bonus: float = 0.3,
    ratio: float = 0.8,
    length_bonus: float = 0.2,
    min_length: int = 320,
    max_length: int = 512,
) -> tuple[list[float | None], dict[str, float]]:
    """Add both bonuses to the ordered episodes, and compare those by GRPO. The shuffled ones carry no loss."""
    ordered = [episode for episode in group.episodes if not episode.reward.parts["shuffled"]]
    shuffled = [episode for episode in group.episodes if episode.reward.parts["shuffled"]]
    if not ordered:  # all their rewards have failed
        return [None] * len(shuffled), {}
    order_helped = bool(shuffled) and fmean(map(accuracy, ordered)) >= ratio * fmean(map(accuracy, shuffled))
    several_are_right = sum(accuracy(episode) > RIGHT for episode in ordered) > 1

    def with_bonuses(episode: reelrl.Episode) -> reelrl.Episode:
        has_good_length = several_are_right and min_length <= episode.response_length <= max_length
        bonus = temporal_bonus * order_helped + length_bonus * has_good_length
        value = episode.reward.value + bonus * (accuracy(episode) > RIGHT)
        return replace(episode, reward=replace(episode.reward, value=value))

    advantages = iter(reelrl.advantages.grpo(replace(group, episodes=tuple(map(with_bonuses, ordered)))))
    metrics = {"order_helped": float(order_helped)} if shuffled else {}
    return [None if episode.reward.parts["shuffled"] else next(advantages) for episode in group.episodes], metrics


def accuracy(episode: reelrl.Episode) -> float:
    return episode.reward.accuracy or 0.0
