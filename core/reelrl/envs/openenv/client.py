"""An OpenEnv server, and one episode's session with it."""

import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx2

from reelrl.config import Settings
from reelrl.envs.openenv.extra import require_openenv
from reelrl.envs.openenv.fields import Fields
from reelrl.envs.openenv.seeds import SeedOrder
from reelrl.envs.tools.tool import BadCall
from reelrl.envs.world import Result, Turn
from reelrl.errors import InputError, ReelError, Unusable, brief
from reelrl.files import joint_digest
from reelrl.media import load_media
from reelrl.types import Call, MediaRef, Medium, Message, Question, Reward, StopReason

RETRY_S = 0.25
log = logging.getLogger(__name__)


class Failed(Exception):
    """The episode ends with this reason, and is left out of the loss."""

    ending = StopReason.ERROR


class TimedOut(Failed):
    ending = StopReason.TIMEOUT


class Lost(Failed):
    """The connection broke, which says nothing of the episode."""


class Unreachable(Lost):
    """No session was opened."""


class NoRoom(Unreachable):
    pass


class _Invalid(Failed):
    pass


class Environment:
    def __init__(self, settings: Settings) -> None:
        require_openenv()
        self.settings, self.url = settings, settings.env.url
        try:
            schema = httpx2.get(f"{self.url}/schema", timeout=settings.env.timeout_s).raise_for_status().json()
            self.fields = Fields.choose(schema, settings.env)
        except (httpx2.HTTPError, ValueError, AttributeError) as error:
            raise InputError(
                f"env.url: {self.url} does not answer as an OpenEnv server ({brief(error)}); start it, or correct this"
            ) from error
        is_ours = (schema.get("observation") or {}).get("title") == "ReelrlView"
        if is_ours and settings.env.val_episodes and "split" not in settings.env.val_reset:
            log.warning("validation plays questions that training does too; set env.val_reset.split=val")
        self.digest = joint_digest([json.dumps([schema.get(key) for key in ("action", "observation")], sort_keys=True)])

    def describe(self) -> str:
        text, images = (", ".join(names) for names in (self.fields.text, self.fields.images))
        first = self.example.text
        return (
            f"the model reads {text or 'all fields'}{images and f' and sees {images}'}, and writes "
            f"{self.fields.action or 'JSON'}; a reset gave {first[:60] + '...' * (len(first) > 60)!r}"
        )

    @cached_property
    def example(self) -> Question:
        (question,) = SeedOrder(self.settings.env, self.settings.train.seed).take(1)
        for _ in self.patiently():
            with closing(Session(self, question)) as session:
                try:
                    return session.reset(str)
                except Unreachable:
                    continue
                except Failed as error:
                    raise InputError(f"{question.origin}: {error}; check the server's log, and env.reset") from error
        raise self.gone("it had no session to give")

    def patiently(self, times: Callable[[], int] = lambda: 1) -> Iterator[None]:
        """Yields at once, and then again and again until `env.wait_s` are over that many times."""
        started = time.monotonic()
        yield
        while time.monotonic() - started < self.settings.env.wait_s * times():
            time.sleep(RETRY_S)
            yield

    def gone(self, reason: str) -> ReelError:
        return ReelError(
            f"{self.url} gave no session for {self.settings.env.wait_s:g} s ({reason}); "
            "start it again, or raise env.wait_s, and run the same command"
        )


class Session:
    """The `World` of an episode in an environment."""

    def __init__(self, environment: Environment, question: Question) -> None:
        from openenv.core import GenericEnvClient

        self._environment, self._question, self._settings = environment, question, environment.settings.env
        seconds = self._settings.timeout_s
        self._client = GenericEnvClient(environment.url, seconds, seconds, websocket_ping_interval_s=None).sync()
        self._rewards: list[float] = []
        self._accuracy: float | None = None
        self.failure: Failed | None = None

    def close(self) -> None:
        with suppress(Exception):  # whatever is left of a broken connection
            self._client.close()

    @property
    def reward(self) -> Reward:
        if self.failure:
            return Reward(error=str(self.failure))
        value = float(sum(self._rewards if self._settings.reward == "sum" else self._rewards[-1:]))
        return Reward(value, value if self._accuracy is None else self._accuracy)

    def reset(self, clean: Callable[[str], str]) -> Question:
        """The question, with the first observation as its words and media."""
        found = self._ask("reset", lambda: self._client.reset(**self._question.extra))
        if found.done:
            raise Failed("the episode was over at its reset")
        question, system = self._as_question(found.observation, clean), self._settings.system
        return replace(question, messages=(*([Message("system", (system,))] if system else []), *question.messages))

    def respond(self, turn: Turn) -> Result:
        call = Call(turn.number, "step", None)
        try:
            try:
                call = replace(call, arguments=json.dumps(action := self._environment.fields.act(turn.text)))
                found = self._ask("step", lambda: self._client.step(action))
            except (BadCall, _Invalid) as error:
                self._rewards.append(self._settings.invalid_reward)
                message = str(error) if isinstance(error, BadCall) else "the action is not valid"
                return self._next(turn, replace(call, error=message), lambda: [f"Error: {message}"])
            self._note(found.reward, found.metadata)
            if found.done:
                return Result([call], ending=None if turn.is_cut else StopReason.END)
            return self._next(turn, call, lambda: self._parts(found.observation))
        except Failed as error:
            self.failure = error
            return Result([replace(call, error=str(error))], ending=error.ending)

    def show(self, media: Sequence[Medium]) -> None:
        pass

    @staticmethod
    def _next(turn: Turn, call: Call, parts: Callable[[], list[str | Medium]]) -> Result:
        return Result([call], ending=StopReason.TURNS) if turn.is_last else Result([call], parts(), goes_on=True)

    def _note(self, reward: Any, metadata: Any) -> None:
        if reward is not None:
            if not isinstance(reward, int | float) or not math.isfinite(reward):
                raise Failed(f"the step's reward was {reward!r:.60}")
            self._rewards.append(reward)
        if isinstance(metadata, dict) and isinstance(accuracy := metadata.get("accuracy"), int | float):
            self._accuracy = float(accuracy)

    def _as_question(self, observation: dict[str, Any], clean: Callable[[str], str]) -> Question:
        media, parts = list[MediaRef](), list[str | int]()
        for part in filter(None, self._environment.fields.read(observation)):
            parts.append(clean(part) if isinstance(part, str) else len(media))
            media += [MediaRef("image", part)] if isinstance(part, bytes) else []
        return replace(self._question, messages=(Message("user", tuple(parts)),), media=tuple(media))

    def _parts(self, observation: dict[str, Any]) -> list[str | Medium]:
        question = self._as_question(observation, str)
        try:
            media = load_media(question, self._environment.settings.data)
        except Unusable as error:
            raise Failed(str(error).removeprefix(f"{question.origin}: ").partition("; ")[0]) from error
        return [part if isinstance(part, str) else media[part] for part in question.messages[0].parts]

    def _ask(self, what: str, send: Callable[[], Any]) -> Any:
        from websockets.exceptions import ConnectionClosed

        try:
            found = send()
        except TimeoutError as error:
            raise TimedOut(f"the {what} took over env.timeout_s ({self._settings.timeout_s:g} s)") from error
        except (OSError, ConnectionClosed) as error:
            kind: type[Failed] = Unreachable if isinstance(error, OSError) else Lost
            raise kind(f"the connection was lost in a {what}: {brief(error)}") from error
        except (RuntimeError, ValueError, AttributeError) as error:  # the client has only the first for error replies
            code = re.search(r"\(code: (\w+)\)$", str(error))
            kind = {"CAPACITY_REACHED": NoRoom, "VALIDATION_ERROR": _Invalid}.get(code[1] if code else "", Failed)
            raise kind(f"the {what} failed: {brief(error).removeprefix('Server error: ')}") from error
        if not isinstance(found.observation, dict):
            raise Failed(f"the {what} gave no observation")
        return found
