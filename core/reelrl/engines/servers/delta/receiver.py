"""Take weights over HTTP on a serving node, and keep them in a folder that the node's engines load.

`GET /weights` answers with the store's status. `PUT /weights` takes a message in chunks, and answers likewise.
"""

import hmac
import ipaddress
import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from reelrl.config.schema import ServerSettings
from reelrl.engines.servers.delta.encoding import BadMessage
from reelrl.engines.servers.delta.store import WeightStore
from reelrl.engines.servers.http import read_api_key
from reelrl.errors import InputError, ReelError, brief, printable

ROUTE = "/weights"
READ_BYTES = 1 << 20
log = logging.getLogger(__name__)


class _Listener(ThreadingHTTPServer):
    store: WeightStore
    key: str


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = 120  # for each read, after which an upload that has stalled frees the store

    def handle(self) -> None:
        with suppress(ConnectionError):  # the trainer has gone
            super().handle()

    def do_GET(self) -> None:
        if self._admit():
            self._answer(HTTPStatus.OK, asdict(self.server.store.status()))

    def do_PUT(self) -> None:
        if not self._admit():
            return
        chunks = self._read_chunks()
        try:
            status = self.server.store.apply(chunks)
        except ReelError as error:
            log.warning(f"weights were refused: {printable(str(error))}")
            with suppress(BadMessage):
                for _ in chunks:  # the trainer reads the answer only when it has sent everything
                    pass
            self._answer(HTTPStatus.CONFLICT, {"error": str(error)})
        else:
            self._answer(HTTPStatus.OK, asdict(status))

    def _admit(self) -> bool:
        """Return whether the request has the key and the route. If not, answer it."""
        given, key = self.headers.get("Authorization", ""), self.server.key
        if key and not hmac.compare_digest(given.encode(), f"Bearer {key}".encode()):
            self._answer(HTTPStatus.UNAUTHORIZED, {"error": "the API key is missing or wrong"})
        elif self.path != ROUTE:
            self._answer(HTTPStatus.NOT_FOUND, {"error": "this is reelrl's receiver of weights"})
        else:
            return True
        return False

    def _read_chunks(self) -> Iterator[bytes]:
        """Yield the request's body, which has HTTP's chunked encoding."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            raise BadMessage("it is not sent in chunks")
        try:
            while (left := int(self.rfile.readline(32), 16)) > 0:
                while left and (chunk := self.rfile.read(min(left, READ_BYTES))):
                    left -= len(chunk)
                    yield chunk
                self.rfile.readline(2)
            self.rfile.readline(2)
        except (ValueError, OSError) as error:
            raise BadMessage("its upload broke off") from error

    def _answer(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep no access log."""


def start_receiver(stack: ExitStack, folder: Path, host: str, port: int, settings: ServerSettings) -> str:
    """Receive weights into `folder` until the stack closes, and return the receiver's address."""
    key = read_api_key(settings)
    try:
        if not key and not ipaddress.ip_address(socket.gethostbyname(host or "0.0.0.0")).is_loopback:
            raise InputError(
                "a receiver that other nodes can reach needs a key; "
                f"set ${settings.api_key_env} to the same secret here and for training"
            )
        listener = stack.enter_context(_Listener((host, port), _Handler))
    except OSError as error:
        raise InputError(
            f"the receiver can't listen on {host}, port {port} ({brief(error)}); change the host or the port"
        ) from error
    if not key:
        log.warning(f"${settings.api_key_env} is not set, so every user of this node can send the receiver weights")
    listener.store, listener.key = WeightStore(stack, folder), key
    threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
    stack.callback(listener.shutdown)
    return f"http://{host.replace('0.0.0.0', '127.0.0.1')}:{listener.server_port}"
