"""Run `reelrl serve MODEL_OR_RUN`: answer OpenAI's chat completions from a model, a checkpoint or a run."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from reelrl.config import Settings
from reelrl.config.load import load_layers
from reelrl.engines.base import SamplingParams
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.servers.http import read_api_key
from reelrl.envs.base import BadRequest, ChatRequest, ChatResult
from reelrl.envs.proxy.requests import ChatBody
from reelrl.envs.proxy.server import ChatServer
from reelrl.errors import InputError, brief
from reelrl.event_loop import EventLoop, gather
from reelrl.listening import http_address, is_loopback, listen
from reelrl.models.families import load_family
from reelrl.models.policy import Policy
from reelrl.models.source import find_model
from reelrl.rollout.encoding import Encoder
from reelrl.rollout.session import GroupPrompts, SessionContext, TokenSession
from reelrl.runs.checkpoint import STATE, Checkpoint, newest_checkpoint
from reelrl.trainer.checkpointing import load_trained_weights
from reelrl.types import Question, derive_seed

# A server seldom sees a medium twice, so it keeps the tower's output only while the KV cache holds that prompt.
_DEFAULTS = {"rollout": {"batch_rows": 32}, "model": {"feature_cache_mb": 0}}
_FIXED = {"rollout": {"repeatable": False, "lag": 0, "max_turns": 1}}
_FROM_THE_RUN = {
    "model": ("path", "revision", "chat_template", "freeze_vision", "trainable", "lora"),
    "data": ("image", "video", "chat_template_kwargs"),
    "rollout": ("max_new_tokens",),
    "eval": ("max_new_tokens",),
}
_NO_ROW = Question("", "", (), (), None)
log = logging.getLogger(__name__)


def serve_chat(
    target: str,
    arguments: Sequence[str],
    host: str,
    port: int,
    media_root: Path | None,
    announce: Callable[[str], None],
) -> None:
    """Serve until interrupted. `announce` gets the base URL once the model is loaded."""
    checkpoint = _find_checkpoint(Path(target).expanduser())
    settings = load_layers([_DEFAULTS, _model_settings(target, checkpoint), *arguments, _FIXED])
    if settings.rollout.engine != "embedded":
        raise InputError(
            f"chat is served by the embedded engine; remove rollout.engine, or to start {settings.rollout.engine} for "
            "a trainer, give the model as model.path=MODEL and the port as server.port=N"
        )
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "change --port or --host"))
        key, key_name = read_api_key(settings.server), settings.server.api_key_env
        if not key and not is_loopback(listener):
            raise InputError(f"anyone who reaches {host} could use the model; set ${key_name} to a key for the clients")
        loop = EventLoop(stack)
        model = ServedModel(target, _load_policy(settings, checkpoint), settings, loop)

        def admit(request: Request) -> ServedModel:
            given = request.headers.get("authorization", "")
            if key and not secrets.compare_digest(given.encode(), f"Bearer {key}".encode()):
                raise HTTPException(401, f"the API key must be the server's ${key_name}")
            return model

        server = ChatServer("", admit, media_root)
        announce(f"{http_address(host, listener.getsockname()[1])}/v1")
        loop.run(server.serve(listener.dup()))


class ServedModel:
    """A ServedModel answers each request on its own, with its sampling parameters, and keeps nothing of it."""

    def __init__(self, name: str, policy: Policy, settings: Settings, loop: EventLoop) -> None:
        self.model, self._loop = name, loop
        self._max_tokens = settings.eval.max_new_tokens or settings.rollout.max_new_tokens
        self._engine = EmbeddedEngine(policy, settings.rollout, loop)
        self._engine.count_episodes(settings.rollout.batch_rows)  # so that requests can join a running batch
        self._encoder = Encoder(policy.family, (), settings)

    async def complete(self, body: ChatBody, request: ChatRequest) -> list[ChatResult]:
        for name in body.unsupported:
            raise BadRequest(f"{name} is not supported; leave it out", name, "unsupported_parameter")
        params = SamplingParams(
            max_new_tokens=request.max_tokens or self._max_tokens,
            min_new_tokens=body.min_tokens or 0,
            temperature=1.0 if body.temperature is None else body.temperature,
            top_p=body.top_p or 1.0,
            top_k=max(0, body.top_k or 0),
        )
        shared = SessionContext(self._engine, self._encoder, self._loop, params, max_turns=1)
        prompts, seed = GroupPrompts(shared), secrets.randbits(64) if body.seed is None else body.seed
        sessions = [TokenSession(shared, prompts, _NO_ROW, derive_seed(seed, n), n) for n in range(body.n or 1)]
        try:
            return await gather(session.complete(_NO_ROW, request) for session in sessions)
        except BadRequest:
            raise
        except Exception as error:  # such as too little memory for this request; the next may do
            log.error(message := f"a request failed ({type(error).__name__}: {brief(error)})")
            raise HTTPException(500, message) from error


def _find_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint in a folder, or a run's newest, or None if this is neither."""
    if (path / STATE).is_file():
        return Checkpoint.read(path)
    if (path / "config.json").is_file():
        return None
    newest = newest_checkpoint(path / "checkpoints")
    if not newest and (path / "run.json").is_file():
        raise InputError(f"{path} has no checkpoint yet; wait for train.save_freq steps, or serve the model itself")
    return newest


def _model_settings(target: str, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return the settings that say which weights to load, and how the run showed them media."""
    if not checkpoint:
        return {"model": {"path": target}}
    saved = checkpoint.settings
    return {
        section: {key: saved[section][key] for key in keys if key in saved.get(section, {})}
        for section, keys in _FROM_THE_RUN.items()
    }


def _load_policy(settings: Settings, checkpoint: Checkpoint | None) -> Policy:
    source = find_model(settings.model)
    if checkpoint:
        checkpoint.check_model(source.digest, source.name)
    policy = Policy(source, load_family(source, settings.data.chat_template_kwargs), settings)
    if checkpoint:
        load_trained_weights(checkpoint, policy.trainable_weights())
        log.info(f"loaded {checkpoint.path}")
    return policy
