"""The `serve` command serves a model to chat clients or to a trainer elsewhere, and `receive` takes its weights."""

import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import prepare_libraries
from reelrl.errors import InputError

CHAT_PORT = 8000


def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL_OR_RUN] [CONFIG.yaml ...] [key=value ...]",
            help="A model's folder or Hub name, a checkpoint or a run; then settings.",
            show_default=False,
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches vLLM or SGLang can replace the weights.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"The port for chat: {CHAT_PORT} by default, 0 for a free one.")
    ] = None,
    media_root: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder whose files chat requests may name.")
    ] = None,
) -> None:
    """Serve OpenAI's chat API for a model or a run, or run vLLM or SGLang for a trainer elsewhere.

    With MODEL_OR_RUN it prints the API's base URL. With rollout.engine=vllm or sglang it prints the trainer's
    rollout.url, and with server.transport=delta it also receives the weights, on the port after the servers'.

    Example: reelrl serve runs/reelrl/demo --port 8000

    Example: reelrl serve commands/base.yaml rollout.engine=vllm server.python=/opt/vllm server.port=8000
    """
    arguments, asks_for_chat = arguments or [], port is not None or media_root is not None
    if arguments and _names_model(arguments[0]) and (asks_for_chat or not _names_rollout_servers(arguments)):
        _serve_chat(arguments, host, CHAT_PORT if port is None else port, media_root)
    elif asks_for_chat:
        raise InputError(
            "--port and --media-root are for chat; name a model or a run first, or give vLLM or SGLang server.port=N"
        )
    else:
        _serve_rollouts(arguments, host)


def _names_model(argument: str) -> bool:
    """Return whether an argument is a folder or a Hub name, and so neither a settings file nor `key=value`."""
    path = Path(argument).expanduser()
    with suppress(OSError):  # too long to be a file's name
        return path.is_dir() or not ("=" in argument or path.exists() or path.suffix in (".yaml", ".yml"))
    return False


def _names_rollout_servers(arguments: list[str]) -> bool:
    """Return whether the first argument is a run's folder that stands for its settings, which start vLLM or SGLang."""
    from reelrl.config import load_settings

    if not (Path(arguments[0]) / "config.yaml").is_file():
        return False
    rollout = load_settings(arguments, allow_masks=True).rollout
    if names_servers := rollout.engine != "embedded" and not rollout.url:
        from reelrl.cli.display import note

        note(f"starting {rollout.engine} for a trainer; to chat with this run's checkpoint instead, add --port")
    return names_servers


def _serve_chat(arguments: list[str], host: str, port: int, media_root: Path | None) -> None:
    from reelrl.cli.display import progress

    prepare_libraries()
    from reelrl.jobs.serve import serve_chat

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with progress(), suppress(KeyboardInterrupt):
        serve_chat(arguments[0], arguments[1:], host, port, media_root, lambda url: print(url, flush=True))


def _serve_rollouts(arguments: list[str], host: str) -> None:
    from reelrl.cli.display import progress
    from reelrl.config import load_settings

    settings = load_settings(arguments)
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
