"""Give each episode a URL of its own, at which an agent chats with the model that is being trained."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from functools import cache
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from reelrl.config import Settings
from reelrl.envs.base import BadRequest, ChatRequest, ChatResult, Session
from reelrl.envs.proxy.requests import ChatBody
from reelrl.envs.proxy.server import ChatServer
from reelrl.listening import http_address, listen
from reelrl.types import Question

MODEL_NAME = "policy"  # what /v1/models lists; a request may name any model
Guard = Callable[[], AbstractContextManager[None]]
log = logging.getLogger(__name__)


class ChatProxy:
    """The ChatProxy serves OpenAI's chat completions for all of a rank's episodes, on their event loop."""

    def __init__(self, stack: ExitStack, settings: Settings) -> None:
        """Open the port. The stack closes it."""
        own = settings.env.proxy
        port = own.port and own.port + int(os.environ.get("LOCAL_RANK", 0))
        self._listener = stack.enter_context(listen(own.host, port, "change env.proxy.host or env.proxy.port"))
        self._address = http_address(own.advertise or own.host, self._listener.getsockname()[1])
        self._episodes: dict[str, _Episode] = {}  # by their secrets
        self._server, self._warn_once = ChatServer("/{secret}", self._find), cache(log.warning)
        self._serving: asyncio.Task[None] | None = None
        stack.callback(self._server.stop)

    @asynccontextmanager
    async def episode(self, question: Question, session: Session, guard: Guard = nullcontext) -> AsyncIterator[str]:
        """Yield the base URL of the session's episode, which ends in /v1. Each call of the session runs in `guard`.

        When the block ends, the URL is dead and unfinished requests are dropped. If the engine or the question's media
        failed meanwhile, that error is raised, in place of whatever the agent made of its 500.
        """
        if not self._serving or self._serving.done():
            self._serving = asyncio.create_task(self._server.serve(self._listener.dup()))
        secret = secrets.token_hex(24)
        episode = self._episodes[secret] = _Episode(question, session, guard, self._warn_once)
        try:
            yield f"{self._address}/{secret}/v1"
        finally:
            del self._episodes[secret]
            await episode.close()
            if episode.failure:
                raise episode.failure

    def _find(self, request: Request) -> "_Episode":
        if not (episode := self._episodes.get(request.path_params["secret"])):
            raise HTTPException(404, "no running episode has this URL")
        return episode


class _Episode:
    """This answers one episode's requests in turn, because the engine counts on one request from each episode."""

    model = MODEL_NAME

    def __init__(self, question: Question, session: Session, guard: Guard, warn_once: Callable[[str], None]) -> None:
        self._question, self._session, self._guard, self._warn_once = question, session, guard, warn_once
        self._turn, self._is_open = asyncio.Lock(), True
        self._requests: set[asyncio.Task[Any]] = set()
        self.failure: Exception | None = None

    async def complete(self, body: ChatBody, request: ChatRequest) -> list[ChatResult]:
        if not self._is_open:  # it ended while the body was on its way
            raise HTTPException(404, "no running episode has this URL")
        if (body.n or 1) > 1:
            raise BadRequest("n must be 1, since an episode goes on from one reply; send a request for each", "n")
        for name in body.unsupported:
            self._warn_once(f"the agent asks for {name}, which the proxy ignores")
        task = asyncio.current_task()
        assert task
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        async with self._turn:
            if not self.failure:
                try:
                    result = await self._chat(request)
                except Exception as error:
                    self.failure = error
        if self.failure:
            raise HTTPException(500, "the model can't be reached; the run's log says why")
        if isinstance(result, BadRequest):
            raise result
        return [result]

    async def _chat(self, request: ChatRequest) -> ChatResult | BadRequest:
        """Return a refusal as a value, since it is the agent's to handle, and no failure of the session."""
        with self._guard():
            try:
                return await self._session.complete(self._question, request)
            except BadRequest as refusal:
                return refusal

    async def close(self) -> None:
        self._is_open = False
        if unfinished := [task for task in self._requests if task.cancel()]:
            await asyncio.wait(unfinished)
