"""Run one trial through Harbor's own `Trial`, with an unmodified agent that finds the model at the episode's URL."""

import asyncio
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import openai.resources.chat  # noqa: F401  # every trial would otherwise import it again
from harbor.agents.factory import AgentFactory
from harbor.agents.terminus_2 import Terminus2
from harbor.models.agent.name import AgentName
from harbor.models.task.config import TaskConfig
from harbor.models.trial.config import AgentConfig, TrialConfig
from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial

from reelrl.envs.harbor.messages import Outcome, Request
from reelrl.envs.harbor.worker import sandboxes
from reelrl.errors import suggest

MODEL = "openai/policy"
AGENT_TIMEOUT_S = 3600  # where a task sets none
OTHER_PHASES_S = 600  # Harbor allows 360 s for the agent's setup, and sets no limit for copying files
CHECK_TIMEOUT_S = 120
SUMMARY_ROOM = 8000  # terminus-2's default, which would make it summarise in every turn of a short context


def failure(error: BaseException) -> Outcome:
    return Outcome({}, type(error).__name__, _one_line(str(error)))


def _one_line(text: str) -> str:
    return " ".join(text.split())[:600]


def _task_config(task: str) -> TaskConfig:
    return TaskConfig.model_validate_toml(Path(task, "task.toml").read_text())


def _agent_timeout(request: Request, task: TaskConfig) -> float | None:
    """Return the limit that takes the place of the task's own, if there is one."""
    has_own = task.agent.timeout_sec or (task.steps and all(step.agent.timeout_sec for step in task.steps))
    return request.agent_timeout_s or (None if has_own else AGENT_TIMEOUT_S)


def time_limit(request: Request) -> float:
    """Return the seconds after which the request's process is killed."""
    if not request.task:
        return CHECK_TIMEOUT_S
    if request.trial_timeout_s:
        return request.trial_timeout_s
    task = _task_config(request.task)
    override = _agent_timeout(request, task)
    phases = sum(
        (override or step.agent.timeout_sec or task.agent.timeout_sec) + step.verifier.timeout_sec
        for step in task.steps or [task]
    )
    return float(task.environment.build_timeout_sec + phases + OTHER_PHASES_S)


def _agent(request: Request, timeout_s: float | None = None) -> AgentConfig:
    kwargs = {key: request.url if value == "$OPENAI_BASE_URL" else value for key, value in request.agent_kwargs.items()}
    config = AgentConfig(name=request.agent, model_name=MODEL, override_timeout_sec=timeout_s)
    if issubclass(AgentFactory.get_agent_class_from_config(config), Terminus2):
        defaults = _terminus_defaults(request)
        kwargs = defaults | kwargs | {"llm_kwargs": defaults["llm_kwargs"] | (kwargs.get("llm_kwargs") or {})}
    return config.model_copy(update={"kwargs": kwargs})


def _terminus_defaults(request: Request) -> dict[str, Any]:
    """Tell terminus-2 the run's limits."""
    options: dict[str, Any] = {
        "max_turns": request.max_turns,
        "suppress_max_turns_warning": True,
        "record_terminal_session": False,  # which would install asciinema in every sandbox
        "llm_kwargs": {"timeout": 86400},  # a call that is sent again would be a second turn
    }
    if request.context:
        limits = {"max_input_tokens": request.context, "max_output_tokens": request.max_new_tokens}
        options["model_info"] = limits | {"input_cost_per_token": 0, "output_cost_per_token": 0}
        options["proactive_summarization_threshold"] = min(SUMMARY_ROOM, request.context // 8)
    return options


class _ModelVariables:
    """These point OpenAI's clients at the episode, except while a verifier runs, which may need the user's own."""

    def __init__(self, url: str | None) -> None:
        self._ours = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "no-key-needed"} if url else {}
        self._users = {name: os.environ[name] for name in self._ours if name in os.environ}

    async def set(self, event: object = None) -> None:
        os.environ.update(self._ours)

    async def restore(self, event: object) -> None:
        for name in self._ours:
            os.environ.pop(name, None)
        os.environ.update(self._users)


async def run(request: Request) -> Outcome:
    """Run the trial. Harbor returns most failures in its result, and raises the others."""
    assert request.task
    task, folder, variables = _task_config(request.task), Path(request.folder), _ModelVariables(request.url)
    await variables.set()
    config = TrialConfig(
        task={"path": request.task},
        trial_name=folder.name,
        trials_dir=folder.parent,
        agent=_agent(request, _agent_timeout(request, task)),
        environment=sandboxes.environment(request, task, time_limit(request)),
    )
    trial = await Trial.create(config)

    async def discard_planted_rewards(event: object) -> None:
        """Harbor would take a reward.json that the agent wrote over the verifier's reward.txt."""
        await trial.agent_environment.empty_dirs([trial.agent_env_paths.verifier_dir], chmod=True)

    trial.add_hook(TrialEvent.AGENT_END, discard_planted_rewards)
    trial.add_hook(TrialEvent.AGENT_START, variables.set)
    trial.add_hook(TrialEvent.VERIFICATION_START, variables.restore)
    result = await trial.run()
    rewards = (result.verifier_result and result.verifier_result.rewards) or {}
    steps = result.step_results or []
    if any(not step.verifier_result for step in steps):  # Harbor's mean would count such a step as 0, or leave it out
        rewards = {}
    if not (error := next(filter(None, (each.exception_info for each in (result, *steps))), None)):
        return Outcome(rewards)
    return Outcome(rewards, error.exception_type, _one_line(error.exception_message))


async def check(request: Request) -> Outcome:
    """Check that the agent loads and takes its arguments, and that the sandbox can be used."""
    await _ModelVariables("http://127.0.0.1/v1").set()
    names = {"agent": (request.agent, AgentName.values()), "sandbox": (request.sandbox, sandboxes.NAMES)}
    for setting, (name, known) in names.items():
        if ":" not in name and name not in known:
            hint = suggest(name, known, "give one of Harbor's names, or your own class as module:Class")
            return Outcome({}, "UnknownName", f"harbor.{setting} = {name} can't be used; {hint}")
    try:
        AgentFactory.run_preflight(_agent(request), skip_credential_checks=True)
    except Exception as error:
        problem = f"harbor.agent = {request.agent} can't be used ({failure(error).message})"
        return Outcome({}, "AgentError", f"{problem}; correct it, or harbor.agent_kwargs")
    try:
        where = await asyncio.to_thread(sandboxes.check, request)
    except (Exception, SystemExit) as error:  # Harbor's own checks exit
        problem = f"harbor.sandbox = {request.sandbox} can't be used"
        return Outcome({}, "SandboxError", f"{problem}: {failure(error).message}")
    return Outcome(message=f"Harbor {metadata.version('harbor')} runs {request.agent} in {where}")
