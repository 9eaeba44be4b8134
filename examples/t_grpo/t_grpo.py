"""Video-R1's T-GRPO (arXiv 2503.21776) pays more for a right answer when the order of the frames helped."""

from dataclasses import replace
from statistics import fmean

import reelrl

RIGHT = 0.1  # an accuracy above this counts as a right answer


async def env(question: reelrl.Question, session: reelrl.EnvSession, ordered: int = 8) -> reelrl.Reward:
    """Show a video as it is to the first `ordered` samples, and in one random order to the others."""
    is_shuffled = question.modality == "video" and session.sample >= ordered and not session.is_validation
    if is_shuffled:
        question = question.edit_media(reelrl.shuffle_frames, session.group_seed)
    await session.start(question)
    reward = await session.score()
    return replace(reward, parts=reward.parts | {"shuffled": float(is_shuffled)})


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
    order_helped = bool(shuffled) and mean_accuracy(ordered) >= ratio * mean_accuracy(shuffled)
    several_are_right = sum(episode.reward.accuracy > RIGHT for episode in ordered) > 1

    def with_bonuses(episode: reelrl.Episode) -> reelrl.Episode:
        has_good_length = several_are_right and min_length <= episode.response_length <= max_length
        bonus = temporal_bonus * order_helped + length_bonus * has_good_length
        value = episode.reward.value + bonus * (episode.reward.accuracy > RIGHT)
        return replace(episode, reward=replace(episode.reward, value=value))

    advantages = reelrl.advantages.grpo(replace(group, episodes=tuple(map(with_bonuses, ordered))))
    metrics = {"order_helped": float(order_helped)} if shuffled else {}
    return [*advantages, *[None] * len(shuffled)], metrics


def mean_accuracy(episodes: list[reelrl.Episode]) -> float:
    return fmean(episode.reward.accuracy for episode in episodes)
