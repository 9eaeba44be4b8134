"""Requests to one server, with time-outs and bounded retries, on an event loop that has a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from reelrl.config.schema import ServerSettings
from reelrl.errors import InputError, ReelError, brief

CONNECT_S, FIRST_PAUSE_S = 10.0, 0.25
_BUSY = (429, 502, 503, 504)
_T = TypeVar("_T")


class ServerLost(ReelError):
    """A server is down, or has lost the trainer's weights. Sampling can start again once it is back."""


class Loop:
    """The calling thread only waits, so that a signal's handler can raise there at any moment."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def each(self, works: Iterable[Awaitable[_T]]) -> list[_T]:
        return self.wait(all_of(works))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def all_of(works: Iterable[Awaitable[_T]]) -> list[_T]:
    """At the same time. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_daemon(work: Callable[[], _T]) -> _T:
    """For a collective, which can't be cancelled, and must not keep the process alive if its peer has died."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def given_key(settings: ServerSettings) -> str:
    key = os.environ.get(settings.api_key_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"${settings.api_key_env} has a character that no key has, such as a curly quote; set it again"
        )
    return key


class Client:
    def __init__(self, url: str, settings: ServerSettings, missing_route: str, key: str | None = None) -> None:
        """`missing_route` is the remedy for a 404."""
        self.url, self._settings, self._missing_route = url, settings, missing_route
        key = key or given_key(settings)
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(settings.timeout_s, connect=CONNECT_S),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # the servers close idle ones after 5 s
            trust_env=False,  # a cluster's proxy is for the outside
        )

    async def get(self, route: str) -> Any:
        return await self._send("GET", route, None, self._settings.retries, min(self._settings.timeout_s, 60))

    async def post(self, route: str, body: Any = None, *, repeatable: bool = False) -> Any:
        retries = self._settings.retries if repeatable else 0
        return await self._send("POST", route, body or {}, retries, self._settings.timeout_s)

    async def fault(self, route: str) -> str | None:
        """Why it does not answer there, if it does not."""
        try:
            await self._send("GET", route, None, 0, min(self._settings.timeout_s, CONNECT_S))
        except ServerLost as error:
            return str(error)
        return None

    async def close(self) -> None:
        await self._client.aclose()

    async def _send(self, method: str, route: str, body: Any, retries: int, seconds: float) -> Any:
        for attempt in range(retries + 1):
            await asyncio.sleep(FIRST_PAUSE_S * (2**attempt - 1))
            try:
                async with asyncio.timeout(seconds):
                    response = await self._client.request(method, route, json=body)
            except (TimeoutError, httpx.ReadTimeout):
                fault = f"gave no answer in {seconds:g} s"
            except httpx.RequestError as error:
                fault = f"can't be reached ({brief(error)})"
            else:
                if response.status_code < 500 and response.status_code not in _BUSY:
                    return self._read(route, response)
                fault = f"failed on {route} with {response.status_code} ({_reason(response)})"
        raise ServerLost(f"{self.url} {fault}")

    def _read(self, route: str, response: httpx.Response) -> Any:
        if response.status_code in (401, 403):
            state = "is not its key" if given_key(self._settings) else "is not set"
            raise InputError(
                f"{self.url} refuses {route}, and ${self._settings.api_key_env} {state}; put its key there"
            )
        if response.status_code in (404, 405):
            raise InputError(f"{self.url} has no {route} ({_reason(response)}); {self._missing_route}")
        if not response.is_success:
            raise Refused(f"{self.url} refused {route} ({_reason(response)}); see its log")
        try:
            return response.json()
        except ValueError:  # some routes answer with nothing
            return None


class Refused(ReelError):
    """A server would not take a request."""


def _reason(response: httpx.Response) -> str:
    try:
        found = response.json()
    except ValueError:
        found = response.text
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return " ".join(str(found).split())[:300].rstrip(".") or response.reason_phrase
