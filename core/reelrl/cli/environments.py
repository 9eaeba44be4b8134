"""The `reelrl serve-env` command serves a dataset and its rewards as an OpenEnv environment."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.options import Arguments


def serve_env(
    arguments: Arguments = None,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 8000,
    package: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Write openenv.yaml and its app here, and stop.")
    ] = None,
) -> None:
    """Serve the questions, tools and rewards as an OpenEnv environment. Prints its env.url.

    Example: reelrl serve-env commands/base.yaml rollout.max_turns=3
    """
    from reelrl.cli.display import progress
    from reelrl.config import load_settings
    from reelrl.envs.openenv.serving import serve, write_package
    from reelrl.errors import InputError

    settings = load_settings(arguments or [])
    if settings.env.function:
        raise InputError("serve-env serves the built-in environment, and can't run env.function; unset that")
    with progress(), suppress(KeyboardInterrupt):
        if package:
            write_package(settings, port, package)
            print(f"The environment is in {package}")
        else:
            serve(settings, host, port, lambda url: print(f"env.url={url}", flush=True))
