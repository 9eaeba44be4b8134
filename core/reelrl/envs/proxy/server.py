"""Serve OpenAI's chat completions over HTTP. The proxy and `reelrl serve` differ only in the ChatBackend behind it."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from reelrl.envs.base import BadRequest, ChatRequest, ChatResult
from reelrl.envs.proxy.requests import ChatBody, read_request
from reelrl.envs.proxy.responses import completion_response, error_response, json_response

MAX_BODY_MB = 512
KEEP_ALIVE_S = 3600  # longer than any client keeps a connection, so that none is closed under a request


class ChatBackend(Protocol):
    """A ChatBackend answers chat requests."""

    model: str

    async def complete(self, body: ChatBody, request: ChatRequest) -> Sequence[ChatResult]:
        """Return a result for each choice, or raise BadRequest or HTTPException. A client that hangs up cancels it."""


class ChatServer:
    """A ChatServer answers under `prefix`/v1. `find_backend` may refuse a request, before its body is read."""

    def __init__(
        self, prefix: str, find_backend: Callable[[Request], ChatBackend], media_root: Path | None = None
    ) -> None:
        """A request may name files under `media_root`, and no others."""
        self._find_backend, self._media_root, self._created = find_backend, media_root, int(time.time())
        routes = [
            Route(f"{prefix}/v1/chat/completions", self._chat, methods=["POST"]),
            Route(f"{prefix}/v1/models", self._models),
            Route(f"{prefix}/v1/models/{{name:path}}", self._models),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, BadRequest: _refuse})
        # An access log would hold the secrets in the URLs.
        config = uvicorn.Config(
            app, log_config=None, log_level="error", access_log=False, lifespan="off", timeout_keep_alive=KEEP_ALIVE_S
        )
        self._server = uvicorn.Server(config)

    async def serve(self, listener: socket.socket) -> None:
        """Answer requests until `stop`, or until this is cancelled, and then close the listener."""
        try:
            await self._server.serve([listener])
        finally:
            for server in self._server.servers if self._server.started else ():
                server.close()
            listener.close()

    def stop(self) -> None:
        """Make `serve` return soon. Any thread may call this."""
        self._server.should_exit = self._server.force_exit = True

    async def _models(self, request: Request) -> Response:
        name = request.path_params.get("name")
        own = self._find_backend(request).model
        model = {"id": name or own, "object": "model", "created": self._created, "owned_by": "reelrl"}
        return json_response(model if name else {"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        try:
            return await self._answer(request)
        except asyncio.CancelledError:  # the event loop is closing, and uvicorn would log a traceback for each request
            return error_response(503, "the server is stopping")

    async def _answer(self, request: Request) -> Response:
        backend = self._find_backend(request)
        body, chat = await asyncio.to_thread(read_request, await _read_body(request), self._media_root)
        # Once the body is read, all that can still come from the client is its hanging up.
        work, hang_up = asyncio.create_task(backend.complete(body, chat)), asyncio.create_task(request.receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            is_abandoned = work.cancel() or work.cancelled()
        if is_abandoned:
            raise HTTPException(404, "the episode or the connection ended before the reply did")
        return completion_response(body, backend.model, work.result())


async def _read_body(request: Request) -> bytes:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_MB * 10**6:
                raise HTTPException(413, f"the request has over {MAX_BODY_MB} MB; send fewer or smaller media")
    except ClientDisconnect as error:
        raise BadRequest("the connection ended before the body did") from error
    return bytes(content)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, BadRequest):
        return error_response(400, str(error), error.param, error.code)
    assert isinstance(error, HTTPException)
    return error_response(error.status_code, error.detail, code="invalid_api_key" if error.status_code == 401 else None)
