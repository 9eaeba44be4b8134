"""Send requests to one server, with time-outs and bounded retries."""

import asyncio
import os
from typing import Any

import httpx2
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from reelrl.config.schema import ServerSettings
from reelrl.engines.base import EngineLost
from reelrl.engines.servers.request_body import JsonBody
from reelrl.errors import InputError, ReelError, brief

CONNECT_S, FIRST_PAUSE_S = 10.0, 0.25
TOO_MANY_REQUESTS = 429


def read_api_key(settings: ServerSettings) -> str:
    """Return the servers' API key from the environment, or an empty string."""
    key = os.environ.get(settings.api_key_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"${settings.api_key_env} has a character that no key has, such as a curly quote; set it again"
        )
    return key


def retrying(error: type[Exception], tries: int) -> AsyncRetrying:
    """Return a caller that tries again after this kind of error, with a pause that doubles each time."""
    return AsyncRetrying(
        retry=retry_if_exception_type(error),
        stop=stop_after_attempt(tries),
        wait=wait_exponential(FIRST_PAUSE_S),
        reraise=True,
    )


class Client:
    """A Client talks to one server, and turns its failures into messages with a remedy."""

    def __init__(self, url: str, settings: ServerSettings, missing_route_hint: str, key: str | None = None) -> None:
        """Prepare the connection pool. `missing_route_hint` is the remedy that a 404 is reported with."""
        self.url, self._settings, self._missing_route_hint = url, settings, missing_route_hint
        key = key or read_api_key(settings)
        self._client = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(settings.timeout_s, connect=CONNECT_S),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),  # the servers close idle ones after 5 s
            trust_env=False,  # a cluster's proxy is for the outside
        )

    async def get(self, route: str) -> Any:
        return await self._send("GET", route, None, self._settings.retries, min(self._settings.timeout_s, 60))

    async def post(self, route: str, body: Any = None, *, idempotent: bool = False) -> Any:
        retries = self._settings.retries if idempotent else 0
        return await self._send("POST", route, JsonBody(body or {}), retries, self._settings.timeout_s)

    async def health_error(self, route: str) -> str | None:
        """Return why the server does not answer on this route, or None if it does."""
        try:
            await self._send("GET", route, None, 0, min(self._settings.timeout_s, CONNECT_S))
        except EngineLost as error:
            return str(error)
        return None

    async def close(self) -> None:
        await self._client.aclose()

    async def _send(self, method: str, route: str, body: JsonBody | None, retries: int, seconds: float) -> Any:
        return await retrying(EngineLost, retries + 1)(self._send_once, method, route, body, seconds)

    async def _send_once(self, method: str, route: str, body: JsonBody | None, seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request(
                    method, route, content=body, headers=body.headers if body else None
                )
        except (TimeoutError, httpx2.ReadTimeout) as error:
            raise EngineLost(f"{self.url} gave no answer in {seconds:g} s") from error
        except httpx2.RequestError as error:
            raise EngineLost(f"{self.url} can't be reached ({brief(error)})") from error
        if response.is_server_error or response.status_code == TOO_MANY_REQUESTS:
            raise EngineLost(f"{self.url} failed on {route} with {response.status_code} ({_reason(response)})")
        return self._read(route, response)

    def _read(self, route: str, response: httpx2.Response) -> Any:
        if response.status_code in (401, 403):
            state = "is not its key" if read_api_key(self._settings) else "is not set"
            raise InputError(
                f"{self.url} refuses {route}, and ${self._settings.api_key_env} {state}; put its key there"
            )
        if response.status_code in (404, 405):
            raise InputError(f"{self.url} has no {route} ({_reason(response)}); {self._missing_route_hint}")
        if not response.is_success:
            raise RequestRefused(f"{self.url} refused {route} ({_reason(response)}); see its log")
        try:
            return response.json()
        except ValueError:  # some routes answer with nothing
            return None


class RequestRefused(ReelError):
    """A server would not take a request."""


def _reason(response: httpx2.Response) -> str:
    try:
        found = response.json()
    except ValueError:
        found = response.text
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return " ".join(str(found).split())[:300].rstrip(".") or response.reason_phrase
