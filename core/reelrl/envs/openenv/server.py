"""Put a ServedDataset behind OpenEnv's routes. Call `require_openenv` before this is imported."""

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
from pydantic import ConfigDict, Field

from reelrl.config import Settings
from reelrl.envs.openenv.served_dataset import ServedDataset, ServedEpisode
from reelrl.errors import InputError, ReelError

NAME = "reelrl"


# A run records the digest of these two schemas, and resumes only if it is the same. So their titles and descriptions
# have to stay as they are, and the classes have no docstrings, which pydantic would add as descriptions.
class TextAction(Action):
    model_config = ConfigDict(title="Reply")

    text: str = Field(description="The model's whole turn: a tool call, or its answer.")


class TextImageObservation(Observation):
    model_config = ConfigDict(title="ReelrlView")

    text: str = Field("", description="The question, or the tools' results. Each <image> stands for one of the images.")
    images: list[str] = Field([], description="PNG files in base64.")


class OpenEnvAdapter(Environment):
    """An OpenEnvAdapter is one client's session. A reset starts an episode on the question that its seed picks."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, dataset: ServedDataset) -> None:
        super().__init__()
        self._dataset, self._state = dataset, State()
        self._episode: ServedEpisode | None = None

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, split: str | None = None
    ) -> TextImageObservation:
        if not isinstance(seed, int | None) or not isinstance(split, str | None):
            raise InputError("seed has to be a whole number, and split a name")
        self._episode = None
        self._state = State(episode_id=episode_id or str(uuid.uuid4()))
        question = self._dataset.question(split, random.getrandbits(62) if seed is None else seed)
        self._episode = ServedEpisode(self._dataset, question)
        first = self._episode.first_observation
        return TextImageObservation(text=first.text, images=first.images)

    def step(self, action: TextAction, timeout_s: float | None = None) -> TextImageObservation:
        episode, self._episode = self._episode, None
        if not episode:
            raise InputError("no episode is open; reset first, in the same session on /ws")
        self._state.step_count += 1
        if reward := (output := episode.step(action.text)).reward:
            return TextImageObservation(done=True, reward=reward.value, metadata={"accuracy": reward.accuracy})
        self._episode = episode
        return TextImageObservation(text=output.text, images=output.images)

    @property
    def state(self) -> State:
        return self._state

    def get_metadata(self) -> EnvironmentMetadata:
        sizes = ", ".join(f"{len(rows):,} in {split}" for split, rows in self._dataset.splits.items())
        description = f"Questions on images and videos: {sizes}. A reset's seed picks one, and its split which set."
        return EnvironmentMetadata(name=NAME, description=description, version=version("reelrl"))


def manifest(settings: Settings, port: int) -> str:
    """Return the text of `openenv.yaml`. The rewards' range is `reward.clamp`, or else 0 to 1."""
    rewards = {"range": list(settings.reward.clamp or (0.0, 1.0)), "oracle_tolerance": 0.0, "floor_margin": 0.1}
    seconds = (settings.data.video.timeout_s + settings.tools.timeout_s) * settings.rollout.max_turns
    resources = {"cpu": 1.0, "memory_mb": settings.data.video.memory_mb, "disk_mb": 512, "episode_timeout_s": seconds}
    validation = {
        "reward": rewards,
        "resources": resources,
        "capabilities": {"verifier": {"kind": "reward_channel"}},
        "types": {"tags": ["vision"]},
    }
    header = {"spec_version": 1, "name": NAME, "version": version("reelrl"), "type": "space", "runtime": "fastapi"}
    return yaml.safe_dump(header | {"app": "app:app", "port": port, "validation": validation}, sort_keys=False)


def create_app(dataset: ServedDataset, port: int) -> FastAPI:
    """Build the ASGI application, with room for `env.workers` sessions."""
    app = create_fastapi_app(
        partial(OpenEnvAdapter, dataset), TextAction, TextImageObservation, dataset.settings.env.workers, env_name=NAME
    )
    app.get("/openenv.yaml", response_class=PlainTextResponse)(lambda: manifest(dataset.settings, port))

    def error_response(request: Any, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    app.add_exception_handler(ReelError, error_response)
    return app
