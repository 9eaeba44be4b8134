"""A Quiz behind OpenEnv's routes. Call `require_openenv` before this is imported."""

import random
import uuid
from functools import partial
from importlib.metadata import version
from typing import Any

import yaml
from fastapi import FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field

from reelrl.config import Settings
from reelrl.envs.openenv.quiz import Attempt, Quiz
from reelrl.errors import InputError, ReelError

NAME = "reelrl"


class Reply(Action):
    text: str = Field(description="The model's whole turn: a tool call, or its answer.")


class ReelrlView(Observation):
    text: str = Field("", description="The question, or the tools' results. Each <image> stands for one of the images.")
    images: list[str] = Field([], description="PNG files in base64.")


class Questions(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, quiz: Quiz) -> None:
        super().__init__()
        self._quiz, self._state = quiz, State()
        self._attempt: Attempt | None = None

    def reset(self, seed: int | None = None, episode_id: str | None = None, split: str | None = None) -> ReelrlView:
        if not isinstance(seed, int | None) or not isinstance(split, str | None):
            raise InputError("seed has to be a whole number, and split a name")
        self._attempt = None
        self._state = State(episode_id=episode_id or str(uuid.uuid4()))
        self._attempt = Attempt(
            self._quiz, self._quiz.question(split, random.getrandbits(62) if seed is None else seed)
        )
        return ReelrlView(text=self._attempt.first.text, images=self._attempt.first.images)

    def step(self, action: Reply, timeout_s: float | None = None) -> ReelrlView:
        attempt, self._attempt = self._attempt, None
        if not attempt:
            raise InputError("no episode is open; reset first, in the same session on /ws")
        self._state.step_count += 1
        if reward := (shown := attempt.reply(action.text)).reward:
            return ReelrlView(done=True, reward=reward.value, metadata={"accuracy": reward.accuracy})
        self._attempt = attempt
        return ReelrlView(text=shown.text, images=shown.images)

    @property
    def state(self) -> State:
        return self._state

    def get_metadata(self) -> EnvironmentMetadata:
        sizes = ", ".join(f"{len(dataset):,} in {split}" for split, dataset in self._quiz.sets.items())
        description = f"Questions on images and videos: {sizes}. A reset's seed picks one, and its split which set."
        return EnvironmentMetadata(name=NAME, description=description, version=version("reelrl"))


def manifest(settings: Settings, port: int) -> str:
    """`openenv.yaml`. The rewards' range is `reward.clamp`, or else that of the built-in rewards."""
    rewards = {"range": list(settings.reward.clamp or (0.0, 1.0)), "oracle_tolerance": 0.0, "floor_margin": 0.1}
    seconds = (settings.data.video.timeout_s + settings.tools.timeout_s) * settings.rollout.max_turns
    resources = {"cpu": 1.0, "memory_mb": settings.data.video.memory_mb, "disk_mb": 512, "episode_timeout_s": seconds}
    validation = {
        "reward": rewards,
        "resources": resources,
        "capabilities": {"verifier": {"kind": "reward_channel"}},
        "types": {"tags": ["vision"]},
    }
    facts = {"spec_version": 1, "name": NAME, "version": version("reelrl"), "type": "space", "runtime": "fastapi"}
    return yaml.safe_dump(facts | {"app": "app:app", "port": port, "validation": validation}, sort_keys=False)


def application(quiz: Quiz, port: int) -> FastAPI:
    app = create_fastapi_app(partial(Questions, quiz), Reply, ReelrlView, quiz.settings.env.workers, env_name=NAME)
    app.get("/openenv.yaml", response_class=PlainTextResponse)(lambda: manifest(quiz.settings, port))

    def refuse(request: Any, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    app.add_exception_handler(ReelError, refuse)
    return app
