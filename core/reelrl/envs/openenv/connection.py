"""Talk to an OpenEnv server: its schema, and one episode's connection to it."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import httpx2
from anyio.from_thread import start_blocking_portal

from reelrl.config import Settings
from reelrl.envs.openenv.extra import require_openenv
from reelrl.envs.openenv.fields import FieldMapping
from reelrl.envs.openenv.seeds import SeedOrder
from reelrl.errors import InputError, ReelError, brief
from reelrl.files import joint_digest
from reelrl.types import MediaRef, Message, Question, StopReason

RETRY_S = 0.25
log = logging.getLogger(__name__)


class EpisodeFailed(Exception):
    """The episode ends with this reason, and is left out of the loss."""

    stop_reason = StopReason.ERROR


class TimedOut(EpisodeFailed):
    """A reset or a step took longer than `env.timeout_s`."""

    stop_reason = StopReason.TIMEOUT


class ConnectionLost(EpisodeFailed):
    """The connection broke through no fault of the episode, which may be replayed."""


class Unreachable(ConnectionLost):
    """The server did not open a session."""


class ServerFull(Unreachable):
    """The server has no room for another session."""


class InvalidAction(EpisodeFailed):
    """The server did not accept the action."""


class OpenEnvServer:
    """An OpenEnvServer is the server at `env.url`, whose schema has been read and matched to the settings."""

    def __init__(self, settings: Settings) -> None:
        require_openenv()
        self.settings, self.url = settings, settings.env.url
        try:
            schema = httpx2.get(f"{self.url}/schema", timeout=settings.env.timeout_s).raise_for_status().json()
            self.fields = FieldMapping.from_schema(schema, settings.env)
        except (httpx2.HTTPError, ValueError, AttributeError) as error:
            raise InputError(
                f"env.url: {self.url} does not answer as an OpenEnv server ({brief(error)}); start it, or correct this"
            ) from error
        is_ours = (schema.get("observation") or {}).get("title") == "ReelrlView"
        if is_ours and settings.env.val_episodes and "split" not in settings.env.val_reset:
            log.warning("validation uses questions that training also draws; set env.val_reset.split=val")
        self.digest = joint_digest([json.dumps([schema.get(key) for key in ("action", "observation")], sort_keys=True)])

    def describe(self) -> str:
        """Say what the model will read and write, for preflight."""
        text, images = (", ".join(names) for names in (self.fields.text, self.fields.images))
        first = self.example.text
        return (
            f"the model reads {text or 'all fields'}{images and f' and sees {images}'}, and writes "
            f"{self.fields.action or 'JSON'}; a reset gave {first[:60] + '...' * (len(first) > 60)!r}"
        )

    @cached_property
    def example(self) -> Question:
        """Return the first training question, as the server states it after a reset."""
        (question,) = SeedOrder(self.settings.env, self.settings.train.seed).take(1)

        async def reset() -> Question:
            deadline = time.monotonic() + self.settings.env.wait_s
            while time.monotonic() < deadline:
                with suppress(Unreachable):
                    async with aclosing(Connection(self, question)) as connection:
                        return await connection.reset(str)
                await asyncio.sleep(RETRY_S)
            raise self.unavailable("it had no session to give")

        try:
            with start_blocking_portal() as portal:  # in a notebook, this thread already runs an event loop
                return portal.call(reset)
        except EpisodeFailed as error:
            raise InputError(f"{question.origin}: {error}; check the server's log, and env.reset") from error

    def unavailable(self, reason: str) -> ReelError:
        """Return the error that stops a run whose server has given no session for `env.wait_s`."""
        return ReelError(
            f"{self.url} gave no session for {self.settings.env.wait_s:g} s ({reason}); "
            "start it again, or raise env.wait_s, and run the same command"
        )


@cache
def _client_class() -> Any:
    from openenv.core import GenericEnvClient

    class _Client(GenericEnvClient):
        """OpenEnv's client reconnects silently, and would send the next step to a session that was never reset."""

        async def _ensure_connected(self) -> None:
            """Keep the socket that `connect` opened, so that a request on a closed one raises ConnectionClosed."""

    return _Client


class Connection:
    """A Connection is one episode's WebSocket session. Whatever goes wrong on it is raised as EpisodeFailed."""

    def __init__(self, server: OpenEnvServer, question: Question) -> None:
        self._server, self._question, self._settings = server, question, server.settings.env
        seconds = self._settings.timeout_s
        self._client = _client_class()(server.url, seconds, seconds, websocket_ping_interval_s=None)

    async def aclose(self) -> None:
        """Close the connection, and ignore the errors of one that is already broken."""
        with suppress(Exception):
            await self._client.close()

    async def reset(self, escape: Callable[[str], str]) -> Question:
        """Return the question, with the first observation as its prompt."""

        async def connect_and_reset() -> Any:
            await self._client.connect()
            return await self._client.reset(**self._question.extra)

        result = await self._send("reset", connect_and_reset())
        if result.done:
            raise EpisodeFailed("the episode was over at its reset")
        question, system = await self.as_question(result.observation, escape), self._settings.system
        return replace(question, messages=(*([Message("system", (system,))] if system else []), *question.messages))

    async def step(self, action: dict[str, Any]) -> Any:
        """Send an action, and return OpenEnv's StepResult."""
        return await self._send("step", self._client.step(action))

    async def as_question(self, observation: dict[str, Any], escape: Callable[[str], str]) -> Question:
        """Return the question with this observation as its only message."""
        media, parts = list[MediaRef](), list[str | int]()
        for part in filter(None, await asyncio.to_thread(self._server.fields.parse_observation, observation)):
            parts.append(escape(part) if isinstance(part, str) else len(media))
            media += [MediaRef("image", part)] if isinstance(part, bytes) else []
        return replace(self._question, messages=(Message("user", tuple(parts)),), media=tuple(media))

    async def _send(self, what: str, request: Awaitable[Any]) -> Any:
        """Await a request, and translate the client's errors to EpisodeFailed."""
        from websockets.exceptions import ConnectionClosed

        try:
            result = await request
        except TimeoutError as error:
            raise TimedOut(f"the {what} took over env.timeout_s ({self._settings.timeout_s:g} s)") from error
        except (OSError, ConnectionClosed) as error:
            kind: type[EpisodeFailed] = Unreachable if isinstance(error, OSError) else ConnectionLost
            raise kind(f"the connection was lost in a {what}: {brief(error)}") from error
        except (RuntimeError, ValueError, AttributeError) as error:  # the server's errors arrive as RuntimeError
            code = re.search(r"\(code: (\w+)\)$", str(error))
            known = {"CAPACITY_REACHED": ServerFull, "VALIDATION_ERROR": InvalidAction}
            kind = known.get(code[1] if code else "", EpisodeFailed)
            raise kind(f"the {what} failed: {brief(error).removeprefix('Server error: ')}") from error
        if not isinstance(result.observation, dict):
            raise EpisodeFailed(f"the {what} gave no observation")
        return result
