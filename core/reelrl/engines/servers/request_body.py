"""Send a JSON body in chunks, so that the requests of a group's samples share one copy of their media."""

import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

CHUNK_BYTES = 1 << 18
_MARKER = uuid.uuid4().hex


class Base64(str):
    """A Base64 is a long ASCII string that JSON has nothing to escape in. A JsonBody never copies it whole."""


class JsonBody:
    """A JsonBody is a request's content for httpx. It can be read again, for a retry."""

    def __init__(self, body: Any) -> None:
        payloads: list[str] = []

        def take_payloads(value: Any) -> Any:
            if isinstance(value, Base64):
                payloads.append(value)
                return _MARKER
            if isinstance(value, dict):
                return {key: take_payloads(item) for key, item in value.items()}
            is_nested = isinstance(value, list) and value and not isinstance(value[0], int)
            return list(map(take_payloads, value)) if is_nested else value

        texts = json.dumps(take_payloads(body), separators=(",", ":"), allow_nan=False).split(_MARKER)
        self._parts = [part for pair in zip(texts, [*payloads, ""], strict=True) for part in pair]
        self.headers = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, self._parts)))}

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self._parts:
            for start in range(0, len(part), CHUNK_BYTES):
                yield part[start : start + CHUNK_BYTES].encode("ascii")
