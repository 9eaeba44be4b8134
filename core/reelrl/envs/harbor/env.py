"""Run an episode as a Harbor trial, whose agent calls the model through the episode's proxy."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from reelrl.config import Settings
from reelrl.data.tasks import task_folder
from reelrl.envs.base import Env, Session
from reelrl.envs.harbor.rewards import TIMEOUTS, reward_of
from reelrl.envs.harbor.runner import TrialRunner, trial_name
from reelrl.envs.proxy import ChatProxy
from reelrl.files import write_json
from reelrl.rewards import Scorer
from reelrl.types import Episode, Question, Reward, StopReason

TRAJECTORY = "proxy_trajectory.json"


class HarborEnv:
    """A HarborEnv runs each episode of a task as a trial. It passes any other row on to the usual environment."""

    def __init__(
        self,
        stack: ExitStack,
        settings: Settings,
        runner: TrialRunner,
        other_rows: Env,
        ranks: int,
        context: int | None,
        record: Callable[[Episode], dict[str, Any]],
    ) -> None:
        self._settings, self._runner, self._other_rows = settings, runner, other_rows
        self._context, self._record, self._proxy = context, record, ChatProxy(stack, settings)
        self.max_concurrency: int | None = max(1, settings.env.workers // ranks)

    async def run(self, question: Question, session: Session) -> Reward | Scorer:
        if not (task := task_folder(question)):
            return await self._other_rows.run(question, session)
        settings, is_val = self._settings, session.step is None
        max_new_tokens = (is_val and settings.eval.max_new_tokens) or settings.rollout.max_new_tokens
        step = "val" if is_val else f"step_{session.step:06d}"
        folder = settings.run.folder.absolute() / "trials" / step / trial_name(task, session.sample)
        async with self._proxy.episode(question, session) as url:
            outcome = await self._runner.run(
                task=str(task),
                folder=str(folder),
                url=url,
                max_turns=session.max_turns,
                context=self._context,
                max_new_tokens=max_new_tokens,
            )
        episode = session.episode_so_far()
        was_refused = episode.stop_reason in (StopReason.TURNS, StopReason.CONTEXT)
        reward = reward_of(outcome, settings.harbor.reward_name, was_refused)
        if not episode.completions:
            await session.encode_prompt()
            cause = outcome.problem if outcome.exception else "check that it uses OPENAI_BASE_URL, and can reach it"
            reward = reward if reward.error else Reward(error=f"the agent got no reply from the model; {cause}")
        if outcome.exception in TIMEOUTS:
            session.record(StopReason.TIMEOUT)
        elif reward.error:
            session.record(StopReason.ERROR)
        elif len(episode.completions) >= session.max_turns:
            session.record(StopReason.TURNS)
        if reward.error:
            reward = Reward(error=f"trials/{step}/{folder.name}: {reward.error}")
        record = {"task": question.id, "step": session.step, "sample": session.sample}
        record |= self._record(replace(session.episode_so_far(), reward=reward))
        await asyncio.to_thread(write_json, folder / TRAJECTORY, record)
        return reward
