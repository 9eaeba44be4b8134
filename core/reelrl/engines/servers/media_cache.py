"""Upload each medium to a server once, and name it by its digest in the requests of all samples and turns."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelrl.engines.servers.http import Client, RequestRefused
from reelrl.engines.servers.request_body import Base64
from reelrl.errors import InputError

PLUGIN = Path(__file__).with_name("plugin")  # for the PYTHONPATH of a server
ROUTE, REFERENCE, MISS = "/reelrl/media", "reelrl-media:", "reelrl media cache miss"  # as in plugin/reelrl_media.py


@dataclass(frozen=True)
class Payload:
    """A Payload is a media item in the form in which a server takes it, with the SHA-256 of that text."""

    data: Base64
    digest: str

    @classmethod
    def of(cls, text: str) -> "Payload":
        return cls(Base64(text), hashlib.sha256(text.encode()).hexdigest())


class MediaUploader:
    """A MediaUploader is the client of the media cache that reelrl's plugin adds to a server."""

    def __init__(self, client: Client) -> None:
        self._client, self._has_cache = client, False
        self._uploads: dict[str, asyncio.Task[Any]] = {}  # by digest

    async def detect(self) -> None:
        """Find out whether the server has the cache. Without it, each request carries its media."""
        try:
            self._has_cache = await self._client.post(ROUTE, {"payloads": []}, idempotent=True) == {"stored": 0}
        except (InputError, RequestRefused):
            self._has_cache = False

    def forget(self) -> None:
        """Assume that the server holds no medium."""
        self._uploads = {}

    async def post(self, route: str, payloads: Sequence[Payload], make_body: Callable[[list[str]], Any]) -> Any:
        """Send the body that `make_body` makes of the payloads' references, or after a cache miss of their data."""
        if payloads and self._has_cache:
            try:
                await self._upload(payloads)
                references = [REFERENCE + payload.digest for payload in payloads]
                return await self._client.post(route, make_body(references), idempotent=True)
            except RequestRefused as error:
                if MISS not in str(error):
                    raise
                for payload in payloads:  # the next turn uploads them again
                    self._uploads.pop(payload.digest, None)
        return await self._client.post(route, make_body([payload.data for payload in payloads]), idempotent=True)

    async def _upload(self, payloads: Sequence[Payload]) -> None:
        """Upload the payloads that no other request has uploaded, and wait until all have arrived."""
        if new := {payload.digest: payload.data for payload in payloads if self._needs_upload(payload)}:
            upload = asyncio.create_task(self._client.post(ROUTE, {"payloads": list(new.values())}, idempotent=True))
            self._uploads |= dict.fromkeys(new, upload)
        # Other requests wait for the same uploads, so this one's cancellation must not reach them.
        await asyncio.shield(asyncio.gather(*{self._uploads[payload.digest] for payload in payloads}))

    def _needs_upload(self, payload: Payload) -> bool:
        upload = self._uploads.get(payload.digest)
        return upload is None or (upload.done() and upload.exception() is not None)
