"""Define the routes of `reelrl watch`. Each page is whole HTML at its own URL, and `watch.js` keeps it up to date."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from markupsafe import Markup
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from reelrl.errors import InputError
from reelrl.evidence.recorded import Arm
from reelrl.evidence.report import templates
from reelrl.evidence.report.charts import CURVES, curves
from reelrl.files import first_validation_error, joint_digest
from reelrl.masking import mask
from reelrl.monitor.findings import MODALITIES
from reelrl.monitor.status import read_status
from reelrl.monitor.watch.filters import EVIDENCE, PROBLEMS, EpisodeFilter
from reelrl.monitor.watch.watched_run import WatchedRun
from reelrl.types import StopReason

HERE = Path(__file__).parent
MAX_POINTS = 1000
LIVE_CURVES = {
    "reward/mean": "Reward",
    "reward/accuracy": "Training accuracy",
    **CURVES,
    "response_cut": "Share of replies cut off",
    "groups/zero_variance": "Tied groups",
    "grad_norm": "Gradient norm",
    "val/loss": "Held-out loss",
    "loss": "Loss",
}
# Should a model's text ever get into a page as markup, it could still run no script and load nothing.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; "
    "style-src 'unsafe-inline'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Page = tuple[str, dict[str, Any]]  # a template's name, and its values


class Pages:
    """Pages renders the views of some runs. Starlette calls its methods in worker threads."""

    def __init__(self, runs: Sequence[WatchedRun]) -> None:
        self._runs = {run.name: run for run in runs}
        self._templates = templates(HERE / "templates")
        self._templates.finalize = _masked
        self._templates.globals["evidence"] = EVIDENCE

    def respond(self, view: Callable[[Request], Page], request: Request) -> Response:
        """Render a view, or answer 304 if the browser already has it and no run has changed."""
        own = [self._run(request)] if "run" in request.path_params else self._runs.values()
        version = f'"{joint_digest(str(run.version()) for run in own)[:16]}"'
        if request.headers.get("If-None-Match") == version:
            return Response(status_code=304, headers=HEADERS)
        name, values = view(request)
        return self._render(name, {"version": "" if values.get("is_pending") else version} | values)

    def error(self, request: Request, error: Exception) -> Response:
        code, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (404, str(error))
        return self._render("error.html", {"message": message, "version": None}, code)

    def _render(self, name: str, values: dict[str, Any], code: int = 200) -> Response:
        page = self._templates.get_template(name).render({"runs": list(self._runs.values()), "run": None} | values)
        return HTMLResponse(page.encode(errors="replace"), code, HEADERS)  # a folder's name need not be Unicode

    def _run(self, request: Request) -> WatchedRun:
        if not (run := self._runs.get(name := request.path_params["run"])):
            raise HTTPException(404, f"no run named {name} is being watched")
        return run

    def overview(self, request: Request) -> Page:
        """Show each run's status and findings, and the curves of all."""
        arms, statuses = [], list[Any]()
        for watched in self._runs.values():
            try:
                arms.append(Arm(watched.name, [run := watched.read()]))
                statuses.append((watched, read_status(run), None))
            except (InputError, OSError) as error:  # the other runs are still shown
                arms[len(statuses) :] = [Arm(watched.name, [])]
                statuses.append((watched, None, str(error)))
        keys = {key for arm in arms for run in arm.runs for line in run.metrics for key in line} - {"step"}
        chosen = [key for key in dict.fromkeys(request.query_params.getlist("metric")) if key in keys]
        lines = curves(arms, dict.fromkeys([*chosen, *LIVE_CURVES]), MAX_POINTS)
        charts = [{"key": key, "title": LIVE_CURVES.get(key, key), "lines": own} for key, own in lines.items()]
        return "overview.html", {
            "statuses": statuses,
            "charts": charts,
            "chosen": chosen,
            "others": sorted(keys - {*lines}),
        }

    def episodes(self, request: Request) -> Page:
        """List the groups that match a filter. With a question's id, that follows the question across the steps."""
        try:
            wanted = EpisodeFilter.model_validate({key: value for key, value in request.query_params.items() if value})
        except ValidationError as error:
            raise HTTPException(400, "the filter's {} is wrong: {}".format(*first_validation_error(error))) from error
        found, sources = (run := self._run(request)).search(wanted)
        choices = {
            "split": {"train": "training", "val": "validation"},
            "source": {name: name for name in sorted({*sources, *filter(None, [wanted.source])})},
            "modality": {name: name for name in MODALITIES},
            "stop_reason": {reason.value: reason.value for reason in StopReason},
            "problem": PROBLEMS,
        }
        values = {"run": run, "wanted": wanted, "found": found, "choices": choices, "is_pending": found.is_out_of_time}
        return "episodes.html", values

    def group(self, request: Request) -> Page:
        """Show a group's samples side by side, with what the model saw."""
        run, (step, split, line) = self._run(request), map(request.path_params.get, ("step", "split", "line"))
        group, pictures = run.group(step, split, line)
        follow = EpisodeFilter(source=group.source, question=group.id).query()
        values = {"run": run, "step": step, "split": split, "group": group, "follow": follow}
        return "group.html", values | {"seen": pictures, "is_pending": pictures is None}


def _masked(value: Any) -> Any:
    """Mask the secrets in a value that a template prints, since an earlier version's run may hold some."""
    if isinstance(value, Markup | int | float) or (isinstance(value, str) and value.startswith("data:image/jpeg;")):
        return value
    return mask(str(value))


def make_app(paths: Sequence[Path]) -> Starlette:
    """Return the application for these runs. Raise an InputError if one of the folders holds no run."""
    distinct = {path.resolve(): path for path in paths}
    runs = [WatchedRun(path, name) for path, name in zip(distinct.values(), _names(list(distinct)), strict=True)]
    pages = Pages(runs)

    @asynccontextmanager
    async def indexing(app: Starlette) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(run.keep_indexing()) for run in runs]
        yield
        for task in tasks:
            task.cancel()

    routes = [
        Route("/", partial(pages.respond, pages.overview)),
        Route("/runs/{run}/episodes", partial(pages.respond, pages.episodes)),
        Route("/runs/{run}/{split}/{step:int}/{line:int}", partial(pages.respond, pages.group)),
        Route("/plotly.js", lambda request: FileResponse(str(files("plotly") / "package_data/plotly.min.js"))),
        Mount("/static", StaticFiles(directory=HERE / "static")),
    ]
    # Another site can point its own name at 127.0.0.1, and would then be allowed to read the pages.
    only_loopback = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    handlers = {HTTPException: pages.error, InputError: pages.error}
    return Starlette(routes=routes, middleware=[only_loopback], exception_handlers=handlers, lifespan=indexing)


def _names(folders: Sequence[Path]) -> list[str]:
    """Name each run after its folder, with as many of the folders above it as it takes to tell the runs apart."""
    for depth in range(1, max(len(folder.parts) for folder in folders)):
        if len(set(names := [":".join(folder.parts[-depth:]) for folder in folders])) == len(folders):
            return names
    return [f"{number}:{folder.name}" for number, folder in enumerate(folders, 1)]


def serve(app: Starlette, listener: socket.socket) -> None:
    """Answer requests until the process is interrupted."""
    uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="error", access_log=False)).run([listener])
