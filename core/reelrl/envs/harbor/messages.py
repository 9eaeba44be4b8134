"""Define what the trainer and Harbor's worker send each other, as one line of JSON in each direction."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class _Line:
    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        return cls(**json.loads(line))


@dataclass(frozen=True)
class Request(_Line):
    """A Request asks for one trial. Without a task, it asks for a check that the agent and the sandbox can be used."""

    agent: str
    agent_kwargs: dict[str, Any]
    sandbox: str
    sandbox_kwargs: dict[str, Any]
    kubeconfig: str | None
    namespace: str | None
    agent_timeout_s: float | None
    trial_timeout_s: float | None
    task: str | None = None
    folder: str = ""  # the trial's; its name is unique, and can be part of a pod's
    url: str | None = None  # the model's, with the limits below
    max_turns: int | None = None
    context: int | None = None
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class Outcome(_Line):
    """An Outcome is what came of a request. A trial may have rewards although an exception ended its agent."""

    rewards: dict[str, float] = field(default_factory=dict)
    exception: str | None = None  # the name of its type
    message: str = ""  # the exception's, or what a check found

    @property
    def problem(self) -> str:
        return f"{self.exception}: {self.message}"
