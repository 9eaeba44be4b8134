"""A medium goes to a server once. The plugin's middleware runs under uvicorn, in front of an app that echoes."""

import runpy
import socket
import threading

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from reelrl.config.schema import ServerSettings
from reelrl.engines.servers.http import Client
from reelrl.engines.servers.media_cache import PLUGIN, MediaUploader, Payload
from scripted import event_loop

SIZE = 100_000
A, B, C = (Payload.of(letter * SIZE) for letter in "ABC")


@pytest.fixture
def connect(monkeypatch):
    """Return a function that starts a server, and gives a function that sends a group's turn and counts its media."""
    received, servers = [], []

    async def echo(request):
        return JSONResponse(await request.json())

    def make(capacity):
        app = Starlette(routes=[Route("/generate", echo, methods=["POST"])])
        if capacity is not None:
            monkeypatch.setenv("REELRL_MEDIA_CACHE_GB", str(capacity * SIZE / 2**30))
            app = runpy.run_path(str(PLUGIN / "reelrl_media.py"))["MediaCache"](app)

        async def counting(scope, receive, send):
            received.append(int(dict(scope["headers"])[b"content-length"]))
            await app(scope, receive, send)

        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(counting, lifespan="off", log_config=None, ws="none"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        servers.append(
            (server, client := Client(f"http://127.0.0.1:{listener.getsockname()[1]}", ServerSettings(), ""))
        )
        loop.run((uploader := MediaUploader(client)).detect())

        def turn(*payloads, samples=4):
            received.clear()
            posts = (uploader.post("/generate", payloads, lambda media: {"media": media}) for _ in range(samples))
            assert loop.run_all(posts) == [{"media": [payload.data for payload in payloads]}] * samples
            return sum(received) // SIZE

        return turn

    with event_loop() as loop:
        yield make
        for server, client in servers:
            loop.run(client.close())
            server.should_exit = True


def test_each_medium_crosses_once_for_all_samples_and_turns(connect):
    turn = connect(capacity=10)
    assert [turn(A), turn(A, B, B), turn(A, B, C), turn()] == [1, 1, 1, 0]


def test_a_medium_that_was_evicted_is_sent_again(connect):
    turn = connect(capacity=2.5)
    assert [turn(A), turn(B), turn(A), turn(C), turn(A)] == [1, 1, 0, 1, 0]  # C took the place of B
    assert [turn(B, samples=1), turn(B), turn(B)] == [1, 1, 0]  # inline after the miss, and then uploaded again


def test_media_that_exceed_the_cache_go_with_the_request(connect):
    assert connect(capacity=1.5)(A, B, samples=1) == 4


def test_a_server_without_the_plugin_gets_the_media_in_each_request(connect):
    assert connect(capacity=None)(A) == 4
