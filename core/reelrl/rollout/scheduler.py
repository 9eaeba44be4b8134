"""Run each episode as a coroutine of its own, and assemble the groups."""

from collections.abc import Callable, Sequence

from reelrl.envs.base import Env
from reelrl.errors import Unusable
from reelrl.event_loop import gather
from reelrl.rollout.encoding import EncodedPrompt
from reelrl.rollout.session import GroupPrompts, SessionContext, TokenSession
from reelrl.types import Episode, Group, Question, Reward, Skip, StopReason

OnReward = Callable[[Question, Reward], None]


async def run_groups(
    env: Env,
    shared: SessionContext,
    questions: Sequence[Question],
    seeds: Sequence[Sequence[int]],
    on_reward: OnReward = lambda question, reward: None,
) -> list[Group | Skip]:
    """Return a group for each question, with an episode for each of its seeds. Episodes start in that order.

    `on_reward` is called as each episode ends, and may raise to stop them all.
    """
    sessions = []
    for question, own in zip(questions, seeds, strict=True):
        prompts = GroupPrompts(shared)
        sessions.append([TokenSession(shared, prompts, question, seed) for seed in own])
    jobs = [(question, session) for question, own in zip(questions, sessions, strict=True) for session in own]
    waiting, episodes = iter(jobs), dict[TokenSession, Episode]()

    async def work() -> None:
        """Run episodes one after another. The engine counts these workers, so it also waits between two episodes."""
        try:
            for question, session in waiting:
                episodes[session] = await _run_episode(env, question, session, on_reward)
        finally:
            shared.engine.count_episodes(-1)

    workers = min(len(jobs), env.max_concurrency or len(jobs))
    shared.engine.count_episodes(+workers)
    await gather(work() for _ in range(workers))
    return [
        _assemble(question, [session.prompt for session in own], [episodes[session] for session in own])
        for question, own in zip(questions, sessions, strict=True)
    ]


async def _run_episode(env: Env, question: Question, session: TokenSession, on_reward: OnReward) -> Episode:
    try:
        reward = await env.run(question, session)
    except Unusable as error:  # its prompt could not be decoded, or does not fit
        session.record(StopReason.ERROR)
        reward = Reward(error=str(error).removeprefix(f"{question.origin}: "))
    else:
        on_reward(question, reward)
    return session.episode(reward)


def _assemble(question: Question, prompts: list[EncodedPrompt | None], episodes: list[Episode]) -> Group | Skip:
    """Return the episodes as a group, or a Skip if none of them got a prompt."""
    opened = {prompt.span: prompt for prompt in prompts if prompt}
    if not opened:
        return Skip(question, f"{question.origin}: {episodes[0].reward.error}")
    first, events = next(iter(opened.values())), tuple(event for prompt in opened.values() for event in prompt.events)
    return Group(first.question, first.span, tuple(episodes), events, from_env=not question.messages)
