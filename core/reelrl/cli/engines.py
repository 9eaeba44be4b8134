"""The `reelrl serve` command runs inference servers for a trainer on another node."""

import signal
import socket
import sys
from contextlib import suppress
from typing import Annotated

import typer

from reelrl.cli.options import Arguments, prepare_libraries


def serve(
    arguments: Arguments = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches it can replace the weights.")
    ] = "127.0.0.1",
) -> None:
    """Run vLLM or SGLang on this node's GPUs, set up for a trainer elsewhere. Prints its rollout.url.

    Example: reelrl serve commands/base.yaml rollout.engine=vllm server.python=/opt/vllm server.port=8000
    """
    from reelrl.cli.display import progress
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    prepare_libraries()
    from reelrl.engines.servers.serving import serve

    def announce(urls: list[str]) -> None:
        name = socket.gethostname() if host == "0.0.0.0" else host
        print(f"rollout.url={','.join(urls).replace('127.0.0.1', name)}", flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with progress(), suppress(KeyboardInterrupt):
        serve(settings, host, announce)
