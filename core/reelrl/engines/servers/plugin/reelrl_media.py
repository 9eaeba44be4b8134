"""Keep uploaded media in a server's memory, so that its requests can name them by digest.

This ASGI middleware runs inside vLLM or SGLang, in their own environments, so it imports nothing from reelrl.
"""

import hashlib
import json
import os
import re
from collections import OrderedDict
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

ROUTE, REFERENCE, MISS = "/reelrl/media", "reelrl-media:", "reelrl media cache miss"  # as in reelrl's media_cache.py
GENERATE_ROUTES = ("/generate", "/inference/v1/generate")
_REFERENCES = re.compile(REFERENCE.encode() + rb"([0-9a-f]{64})")


class MediaCache:
    """The MediaCache puts each medium in place of its reference before the engine reads the request."""

    def __init__(self, app: Any) -> None:
        self._app, self._capacity = app, float(os.environ.get("REELRL_MEDIA_CACHE_GB", "4")) * 2**30
        self._payloads: OrderedDict[bytes, bytes] = OrderedDict()  # by digest, the least recently used first
        self._size = 0

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("method") != "POST" or scope["path"] not in (ROUTE, *GENERATE_ROUTES):
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        if scope["path"] == ROUTE:
            for payload in (payloads := json.loads(body)["payloads"]):
                self._store(payload.encode())
            return await JSONResponse({"stored": len(payloads)})(scope, receive, send)
        try:
            body = _REFERENCES.sub(self._look_up, body)
        except KeyError:
            return await JSONResponse({"error": MISS}, 409)(scope, receive, send)
        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        headers.append((b"content-length", str(len(body)).encode()))
        unread = [{"type": "http.request", "body": body}]
        del body  # the request stays open for as long as it samples

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()  # the engine still has to see a client leave

        return await self._app(scope | {"headers": headers}, receive_again, send)

    def _store(self, payload: bytes) -> None:
        digest = hashlib.sha256(payload).hexdigest().encode()
        self._size += len(payload) - len(self._payloads.pop(digest, b""))
        self._payloads[digest] = payload
        while self._size > self._capacity:
            self._size -= len(self._payloads.popitem(last=False)[1])

    def _look_up(self, reference: re.Match[bytes]) -> bytes:
        self._payloads.move_to_end(reference[1])
        return self._payloads[reference[1]]
