"""The `serve` and `receive` commands run on a node that serves a trainer elsewhere."""

import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import Arguments, prepare_libraries
from reelrl.errors import InputError


def serve(
    arguments: Arguments = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches it can replace the weights.")
    ] = "127.0.0.1",
) -> None:
    """Run vLLM or SGLang on this node's GPUs, set up for a trainer elsewhere. Prints its rollout.url.

    With server.transport=delta it also receives the weights, on the port after the servers'.

    Example: reelrl serve commands/base.yaml rollout.engine=vllm server.python=/opt/vllm server.port=8000
    """
    from reelrl.cli.display import progress
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    prepare_libraries()
    from reelrl.engines.servers.serving import serve

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with progress(), suppress(KeyboardInterrupt):
        serve(settings, host, lambda urls, receivers: _announce(host, urls, receivers, settings.rollout.engine))


def receive(
    folder: Annotated[Path, typer.Argument(help="Where to keep the weights. The servers must be able to read it.")],
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 0,
    api_key_env: Annotated[str, typer.Option(help="The variable that holds the key.")] = "ROLLOUT_API_KEY",
) -> None:
    """Receive weight deltas for servers that you started on this node. Prints its server.receiver.

    Example: reelrl receive /dev/shm/weights --host 0.0.0.0 --port 8100
    """
    from reelrl.cli.display import progress
    from reelrl.config.schema import ServerSettings
    from reelrl.engines.servers.delta.receiver import start_receiver

    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder for the weights")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with progress(), suppress(KeyboardInterrupt), ExitStack() as stack:
        _announce(host, [], [start_receiver(stack, folder, host, port, ServerSettings(api_key_env=api_key_env))])
        threading.Event().wait()


def _announce(host: str, urls: list[str], receivers: list[str], engine: str = "") -> None:
    """Print the settings that point a trainer at this node, on one line."""
    settings = [f"rollout.url={','.join(urls)}"] if urls else []
    settings += ["server.transport=delta", f"server.receiver={','.join(receivers)}"] if receivers else []
    settings += [f"rollout.engine={engine}"] if urls and receivers else []  # scripts read the address alone otherwise
    print(" ".join(settings).replace("127.0.0.1", socket.gethostname() if host == "0.0.0.0" else host), flush=True)
