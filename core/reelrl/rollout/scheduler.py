"""Run each episode as a coroutine of its own, score it, and assemble the groups."""

import asyncio
from collections.abc import Callable, Sequence

from reelrl.envs.base import Env
from reelrl.errors import Unusable
from reelrl.event_loop import gather
from reelrl.rewards import Scorer
from reelrl.rollout.encoding import EncodedPrompt
from reelrl.rollout.equality import are_equal
from reelrl.rollout.session import GroupPrompts, SessionContext, TokenSession
from reelrl.types import Episode, Group, Question, Reward, Skip, StopReason

OnReward = Callable[[Question, Reward], None]


async def run_groups(
    env: Env,
    shared: SessionContext,
    questions: Sequence[Question],
    seeds: Sequence[Sequence[int]],
    on_reward: OnReward = lambda question, reward: None,
    prompts: Sequence[GroupPrompts] = (),
) -> list[Group | Skip]:
    """Return a group for each question, with an episode for each of its seeds. Episodes start in that order.

    `on_reward` is called as each episode gets its reward, and may raise to stop them all. `prompts` has one for each
    question, where another call is to reuse them.
    """
    sessions, prompts = [], prompts or [GroupPrompts(shared) for _ in questions]
    for question, own_seeds, cache in zip(questions, seeds, prompts, strict=True):
        sessions.append([TokenSession(shared, cache, question, seed, n) for n, seed in enumerate(own_seeds)])
    jobs = [(question, session) for question, own in zip(questions, sessions, strict=True) for session in own]
    waiting, episodes = iter(jobs), dict[TokenSession, Episode]()
    outcomes = {session: asyncio.Future[Reward | Scorer | Unusable]() for _, session in jobs}

    async def work() -> None:
        """Run episodes one after another. The engine counts these workers, so it also waits between two episodes."""
        try:
            for question, session in waiting:
                try:
                    outcomes[session].set_result(await env.run(question, session))
                except Unusable as error:  # its prompt could not be decoded, or does not fit
                    outcomes[session].set_result(error)
        finally:
            shared.engine.count_episodes(-1)

    def finish(question: Question, session: TokenSession, reward: Reward) -> None:
        on_reward(question, reward)
        episodes[session] = session.episode(reward)

    async def score_alone(question: Question, session: TokenSession) -> Scorer | None:
        """Finish the episode as soon as it ends, or return its Scorer if that needs the rest of the group."""
        match await asyncio.shield(outcomes[session]):  # which `work` may still set while the batch is cancelled
            case Unusable() as error:
                session.record(StopReason.ERROR)
                episodes[session] = session.episode(Reward(error=str(error).removeprefix(f"{question.origin}: ")))
            case Scorer(needs_group=True) as scorer:
                return scorer
            case Scorer() as scorer:
                finish(question, session, *await scorer.score_group(question, [session.response()]))
            case Reward() as reward:
                finish(question, session, reward)
        return None

    async def score(question: Question, own: list[TokenSession]) -> None:
        """Score a group's episodes. A batch is always one group in sample order, so it never depends on timing."""
        scorers = await gather(score_alone(question, session) for session in own)
        if scorer := next(filter(None, scorers), None):
            together = [session for session in own if session not in episodes]
            rewards = await scorer.score_group(question, [session.response() for session in together])
            for session, reward in zip(together, rewards, strict=True):
                finish(question, session, reward)

    workers = min(len(jobs), env.max_concurrency or len(jobs))
    shared.engine.count_episodes(+workers)
    await gather([*(work() for _ in range(workers)), *map(score, questions, sessions)])
    return [
        _assemble(question, [session.prompt for session in own], [episodes[session] for session in own])
        for question, own in zip(questions, sessions, strict=True)
    ]


def _assemble(question: Question, prompts: list[EncodedPrompt | None], episodes: list[Episode]) -> Group | Skip:
    """Return the episodes as a group, or a Skip if none of them got a prompt."""
    opened = {prompt.span: prompt for prompt in prompts if prompt}
    if not opened:
        return Skip(question, f"{question.origin}: {episodes[0].reward.error}")
    first, events = next(iter(opened.values())), tuple(event for prompt in opened.values() for event in prompt.events)
    from_env = first.from_agent or not are_equal(first.question, question)
    return Group(first.question, first.span, tuple(episodes), events, from_env=from_env)
