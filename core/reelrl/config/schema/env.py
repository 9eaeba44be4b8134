"""Define the `env` settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reelrl.config.schema.base import OPERATIONAL, Names, Section, server_address


def _is_environment(url: str) -> str:
    return server_address(re.sub(r"^ws(s?)://", r"http\1://", url), "/ws", "http://127.0.0.1:8000")


def _is_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}", host):
        raise ValueError("not a host; give a name or an IP address, without a scheme or a port")
    return host


Host = Annotated[str, AfterValidator(_is_host)]


class ProxySettings(Section):
    """These settings say where [agents](environments.md#agents) reach the model."""

    host: Annotated[Host, OPERATIONAL] = "127.0.0.1"
    """The address that the proxy listens on. An agent on another machine needs `0.0.0.0`."""
    port: Annotated[int, Field(ge=0, le=65535), OPERATIONAL] = 0
    """The port of a node's first rank; each further rank takes the next. With 0, each picks a free one."""
    advertise: Annotated[Host | None, OPERATIONAL] = None
    """The host in the URLs that agents get. By default it is `env.proxy.host`, or the node's name for `0.0.0.0`."""


class EnvSettings(Section):
    """These settings choose the environment: your own function, or an OpenEnv server."""

    function: str | None = None
    """[Your own environment](environments.md#your-own-environment), as `file.py:name` or `module:name`."""
    kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for `env.function`."""
    url: Annotated[Annotated[str, AfterValidator(_is_environment)] | None, OPERATIONAL] = None
    """An [OpenEnv server](environments.md#openenv) to train against, in place of `data`, `reward` and `tools`."""
    workers: Annotated[PositiveInt, OPERATIONAL] = 16
    """The number of environment sessions that are open at once, over all ranks."""
    system: str | None = None
    """A system message, such as the rules of the game."""
    text: Names = []
    """The observation's fields that the model reads. By default this is `text`, or else all fields but the images."""
    images: Names = []
    """The observation's fields that hold images. By default this is `images`, if there is such a field."""
    action: str | None = None
    """The action's field that receives the reply. If it is unset and there are several, the reply must hold JSON."""
    reset: dict[str, JsonValue] = {}
    """Keyword arguments for each `reset`, besides its `seed`."""
    val_reset: dict[str, JsonValue] = {}
    """Further keyword arguments for each `reset` in validation."""
    val_episodes: NonNegativeInt = 32
    """The number of validation episodes. They use the seeds from 0 on, which training never does."""
    reward: Literal["sum", "last"] = "sum"
    """Whether an episode's reward is the sum of its steps' rewards, or the last step's."""
    invalid_reward: float = 0.0
    """The reward of a step whose action is not valid."""
    timeout_s: Annotated[PositiveFloat, OPERATIONAL] = 60
    """The time limit for one `reset` or `step`, or for what `env.function` awaits between its session's calls."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 300
    """The time limit for the server to come back, or to accept another session."""
    replays: Annotated[NonNegativeInt, OPERATIONAL] = 2
    """How many times an episode is restarted after its connection is lost."""
    proxy: ProxySettings = ProxySettings()

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        if self.function and self.url:
            raise ValueError("env.function and env.url are two environments; unset one of them")
        if self.kwargs and not self.function:
            raise ValueError("env.kwargs are for your own environment; set env.function, or env.reset for OpenEnv")
        return self
