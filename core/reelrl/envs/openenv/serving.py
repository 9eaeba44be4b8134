"""Implement `reelrl serve-env`: run the server, or write a folder that OpenEnv's own tools can run."""

import atexit
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from reelrl.config import Settings, load_settings
from reelrl.config.yaml_text import dump_yaml
from reelrl.envs.openenv.extra import require_openenv
from reelrl.envs.openenv.served_dataset import ServedDataset
from reelrl.errors import InputError
from reelrl.files import folder_contents, write_text
from reelrl.masking import MASK, mask_options
from reelrl.output_lock import writing_in

SETTINGS = "settings.yaml"
_APP = f'''"""Run from where the settings' relative paths start: uvicorn --app-dir THIS_FOLDER app:app"""

from pathlib import Path

from reelrl.envs.openenv.serving import packaged

app = packaged(Path(__file__).with_name("{SETTINGS}"))
'''
log = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` gets the URL once the port is open and the data has passed its checks."""
    require_openenv()
    with ExitStack() as stack:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = stack.enter_context(socket.create_server((host, port), family=family))
        except OSError as error:
            raise InputError(f"can't listen on {host}:{port} ({error.strerror}); change --port or --host") from error
        dataset, port = ServedDataset(stack, settings), listener.getsockname()[1]

        import uvicorn

        from reelrl.envs.openenv.server import create_app

        server = uvicorn.Server(uvicorn.Config(create_app(dataset, port), log_level="warning"))
        announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])


def write_package(settings: Settings, port: int, out: Path) -> None:
    """Check the data, and write the settings, `app.py` and `openenv.yaml` to `out`."""
    require_openenv()
    with writing_in(out):
        _write_package(settings, port, out)


def _write_package(settings: Settings, port: int, out: Path) -> None:
    if folder_contents(out) - {"openenv.yaml", "app.py", SETTINGS, "__pycache__"}:
        raise InputError(f"{out} holds other files; choose a new folder")
    with ExitStack() as stack:
        ServedDataset(stack, settings)
    from reelrl.envs.openenv.server import manifest

    relevant = settings.model_dump(
        mode="json", include={"data", "reward", "tools", "rollout", "env"}, exclude_unset=True
    )
    if (masked := mask_options(relevant)) != relevant:
        log.warning(f"{out / SETTINGS} has {MASK} in place of each secret; fill those in where the environment runs")
    write_text(out / SETTINGS, dump_yaml(masked))
    write_text(out / "app.py", _APP)
    write_text(out / "openenv.yaml", manifest(settings, port))


def packaged(path: Path) -> Any:
    """Return the application for a folder from `write_package`, whose `app.py` imports this function by name."""
    require_openenv()
    from reelrl.envs.openenv.server import create_app

    atexit.register((stack := ExitStack()).close)
    port = yaml.safe_load(path.with_name("openenv.yaml").read_bytes())["port"]
    return create_app(ServedDataset(stack, load_settings([str(path)])), port)
