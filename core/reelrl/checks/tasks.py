"""Check Harbor tasks with no model: the oracle must score, and an agent that does nothing must not."""

import asyncio
import re
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from reelrl.config import Settings
from reelrl.data.dataset import Dataset
from reelrl.data.tasks import CONFIG, find_tasks, task_folder
from reelrl.envs.harbor.rewards import reward_of
from reelrl.envs.harbor.runner import TrialRunner, trial_name
from reelrl.envs.sandbox import dockerfile_notes
from reelrl.errors import InputError
from reelrl.event_loop import gather
from reelrl.media import load_media
from reelrl.types import Question, Reward, ShowProgress

_LACKS_PACKAGE = re.compile(r"command not found|: not found|No module named")


@dataclass
class TaskFindings:
    """TaskFindings is the report of `tasks check`. Its fields are the keys of `--json`."""

    tasks: int
    problems: list[dict[str, str]] = field(default_factory=list)
    notes: list[dict[str, str]] = field(default_factory=list)


def check_tasks(path: str, settings: Settings, trials: Path, show: ShowProgress) -> TaskFindings:
    """Run both agents on every task at the path, and keep their trials in the folder `trials`."""
    task = next((folder for folder in Path(path).absolute().parents[:2] if (folder / CONFIG).is_file()), None)
    if task and Path(path).exists() and not find_tasks(path, None):
        raise InputError(f"{path} is a part of the task {task}; give that folder")
    dataset = Dataset(settings.data, None, [path])
    if not dataset.has_tasks:
        raise InputError(
            f"{path} holds no Harbor tasks; give a folder of them, or name its column in data.columns.task"
        )
    with closing(TrialRunner(settings.harbor)) as runner:
        runner.check(agent="nop", agent_kwargs={})
        return asyncio.run(_TaskCheck(settings, runner, trials, show).run(list(dataset.draw_all())))


class _TaskCheck:
    def __init__(self, settings: Settings, runner: TrialRunner, trials: Path, show: ShowProgress) -> None:
        self._settings, self._runner, self._trials, self._show = settings, runner, trials.absolute(), show
        self._slots, self._done = asyncio.Semaphore(settings.env.workers), 0

    async def run(self, questions: list[Question]) -> TaskFindings:
        found = TaskFindings(len(questions))
        results = await gather(self._check(question, len(questions)) for question in questions)
        for question, (problems, notes) in zip(questions, results, strict=True):
            found.problems += [{"task": question.id, "message": message} for message in problems]
            found.notes += [{"task": question.id, "message": message} for message in notes]
        return found

    async def _check(self, question: Question, total: int) -> tuple[list[str], list[str]]:
        """Return a task's problems and its notes."""
        notes = [f"it has {warning}" for warning in question.warnings]
        try:
            if question.problem or not (folder := task_folder(question)):
                raise InputError(question.problem or "it is not a Harbor task")
            load_media(question, self._settings.data)
            notes += dockerfile_notes(folder) if self._settings.harbor.chosen_sandbox == "bubblewrap" else []
        except InputError as error:
            problems = [str(error)]
        else:
            problems = await self._try_agents(folder)
        self._done += 1
        self._show("tasks", self._done, total)
        return problems, notes

    async def _try_agents(self, folder: Path) -> list[str]:
        if not any(folder.glob("**/solution/solve.*")):
            return ["it has no solution/solve.sh, so nothing shows that it can be solved; add one"]
        trials = {agent: self._trials / trial_name(folder, agent) for agent in ("oracle", "nop")}
        oracle, nop = await gather(self._trial(folder, agent, trial) for agent, trial in trials.items())
        if oracle.error and nop.error:
            return [f"the oracle got no reward: {oracle.error}"]
        problems = []
        if oracle.error:
            problems.append(f"the oracle got no reward: {oracle.error}")
        elif (oracle.value or 0) <= 0:
            problems.append(f"the oracle scored {oracle.value:g}{self._explain_failure(trials['oracle'])}")
        if nop.error:
            problems.append(f"an agent that does nothing got no reward, where it should get 0: {nop.error}")
        elif (nop.value or 0) > 0:
            problems.append(f"an agent that does nothing scored {nop.value:g}; make tests/test.sh check the work")
        return problems

    def _explain_failure(self, trial: Path) -> str:
        """Quote what the solution or the verifier lacked, or else their last output, and add the remedy."""
        logs = (path for name in ("agent/oracle.txt", "verifier/test-stdout.txt") for path in trial.glob(f"**/{name}"))
        lines = [
            line.strip() for path in logs for line in path.read_text(errors="replace").splitlines() if line.strip()
        ]
        remedy = "correct solution/solve.sh or tests/test.sh"
        lacking = [line for line in lines if _LACKS_PACKAGE.search(line)]
        if lacking and self._settings.harbor.chosen_sandbox == "bubblewrap":
            lines = lacking
            remedy = "bubblewrap installs nothing, so install that under /usr, or set harbor.sandbox to use the image"
        return f", after the output {lines[-1]!r:.200}; {remedy}" if lines else f"; {remedy}"

    async def _trial(self, task: Path, agent: str, folder: Path) -> Reward:
        async with self._slots:
            outcome = await self._runner.run(task=str(task), folder=str(folder), agent=agent, agent_kwargs={})
        reward = reward_of(outcome, self._settings.harbor.reward_name)
        has_timed_out = outcome.exception == "AgentTimeoutError" and not reward.value
        return Reward(error=outcome.problem) if has_timed_out else reward
