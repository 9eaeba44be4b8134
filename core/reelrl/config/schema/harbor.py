"""Define the `harbor` settings."""

from typing import Annotated

from pydantic import JsonValue, PositiveFloat

from reelrl.config.schema.base import OPERATIONAL, Section


class HarborSettings(Section):
    """These settings apply to [Harbor tasks](environments.md#harbor-tasks). `env.workers` trials run at once."""

    python: Annotated[str | None, OPERATIONAL] = None
    """The Python environment or interpreter in which Harbor is installed. By default it is that of `make harbor`."""
    agent: str = "terminus-2"
    """The agent: one of Harbor's by its name, or your own as `module:Class`."""
    agent_kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for the agent. The value `$OPENAI_BASE_URL` is replaced with the episode's address."""
    sandbox: Annotated[str | None, OPERATIONAL] = None
    """`bubblewrap` (the default), `docker`, `kubernetes`, another of Harbor's environments, or `module:Class`."""
    sandbox_kwargs: Annotated[dict[str, JsonValue], OPERATIONAL] = {}
    """Keyword arguments for the sandbox, such as bubblewrap's limits or Kubernetes' `registry`."""
    kubeconfig: Annotated[str | None, OPERATIONAL] = None
    """The kubeconfig file of the cluster. Setting it makes `kubernetes` the default sandbox."""
    namespace: Annotated[str | None, OPERATIONAL] = None
    """The namespace of the pods, or else `default`. Setting it makes `kubernetes` the default sandbox."""
    reward_name: str = "reward"
    """The entry of a verifier's `reward.json` to train on, if it has several. The others are logged as parts."""
    agent_timeout_s: Annotated[PositiveFloat | None, OPERATIONAL] = None
    """The agent's time limit, after which its work is verified. By default it is the task's own, or else an hour."""
    trial_timeout_s: Annotated[PositiveFloat | None, OPERATIONAL] = None
    """The time after which a trial is killed as an error. By default it is the sum of its phases' limits."""

    @property
    def chosen_sandbox(self) -> str:
        """Return `sandbox`, or the default that the other settings imply."""
        return self.sandbox or ("kubernetes" if self.kubeconfig or self.namespace else "bubblewrap")
