"""The python tool runs the model's code in a new sandbox that holds the episode's media."""

import io
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
from PIL import Image

from reelrl.config import Settings
from reelrl.envs.sandbox import CommandResult, Sandbox, SandboxError, SandboxLimits, TransferError, check_sandbox
from reelrl.envs.sandbox.bubblewrap import MB, OWN, PYTHON
from reelrl.envs.sandbox.sandbox import run_blocking
from reelrl.envs.tools import python_runner
from reelrl.envs.tools.tool import Tool, ToolContext, ToolError, ToolOutput, UnreadableMedia
from reelrl.errors import InputError, Unusable
from reelrl.media.load import image_medium, load_media
from reelrl.media.recovery import Recovery
from reelrl.types import MediaRef, Medium

MAX_IMAGES = 4  # that one call may show
_SHOWN_BYTES, _SCRATCH_MB = 256 * MB, 256
_PACKAGES = {"numpy": "numpy.libs", "PIL": "pillow.libs", "av": "av.libs"}  # each with its wheel's shared libraries
_DESCRIPTION = (
    "Run Python code, and get what it prints. `images` holds the conversation's images as Pillow images, and `videos` "
    "its video files. `read_frames(video, start, end)` yields (seconds, image) for each frame. `show(image)` lets you "
    "see an image. Pillow and numpy are installed. Each call starts afresh."
)
_Files = Mapping[str, bytes | Path]  # by their paths in the sandbox


def python_tool(settings: Settings) -> Tool:
    """Build the python tool. It runs once here, so that a machine that can't run it is found before a model loads."""
    try:
        check_sandbox()
        trial = run_blocking(_execute("import av", {}, {}, settings, timeout_s=120))
        if trial.exit_code != 0:
            raise SandboxError(_last_line(trial))
    except InputError as error:
        raise InputError(f"tools.use has python, but {error}") from error
    except SandboxError as error:
        raise InputError(
            f"tools.use has python, but it can't run ({error}); raise tools.python_memory_mb if that is low, and "
            "install numpy, pillow and av from wheels, in a place that all users may read"
        ) from error
    slots = threading.Semaphore(settings.tools.workers)

    def run(context: ToolContext, arguments: dict[str, Any]) -> ToolOutput:
        if not isinstance(code := arguments.get("code"), str):
            raise ToolError("code must be the text of a Python program")
        with slots:
            images = {f"/media/image_{i}.png": _png(medium) for i, medium in enumerate(context.images)}
            result = run_blocking(
                _execute(code, images, _videos(context, settings), settings, settings.tools.timeout_s)
            )
            return _to_output(result, settings)

    parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
    return Tool("python", _DESCRIPTION, parameters, run, aliases=("code_interpreter",))


async def _execute(code: str, images: _Files, videos: _Files, settings: Settings, timeout_s: float) -> CommandResult:
    """Run the code. Any failure before it starts is a SandboxError, and any after that is the code's own."""
    mounts = {f"{OWN}/runner.py": Path(python_runner.__file__)}
    for name, libraries in _PACKAGES.items():
        package = Path(getattr(find_spec(name), "origin", "")).parent
        mounts |= {f"{OWN}/packages/{p.name}": p for p in (package, package.with_name(libraries)) if p.exists()}
    request = {"code": code, "images": list(images), "videos": list(videos), "max_images": MAX_IMAGES}
    # Media are copied rather than mounted: /proc lists a mount's source, and a file's name may give its label away.
    files = {**images, **videos}
    try:
        size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
        limits = SandboxLimits(memory_mb=settings.tools.python_memory_mb, disk_mb=_SCRATCH_MB + size // MB)
        async with Sandbox(limits, mounts) as sandbox:
            for path, file in files.items():
                await sandbox.write(path, file)
            result = await sandbox.run(
                [PYTHON, "-S", "-u", f"{OWN}/runner.py"],
                cwd="/tmp",
                env={"PYTHONPATH": f"{OWN}/packages", "PYTHONHASHSEED": "0"},
                stdin=json.dumps(request).encode(),
                timeout_s=timeout_s,
                stdout_bytes=_SHOWN_BYTES,
            )
    except (OSError, TransferError) as error:
        raise SandboxError(f"the episode's media did not reach the sandbox: {error}") from error
    if not result.stdout:
        raise SandboxError(f"Python did not start in the sandbox: {_last_line(result)}")
    return result


def _last_line(result: CommandResult) -> str:
    ending = "it timed out" if result.exit_code is None else f"it exited with {result.exit_code}"
    return result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or ending


def _to_output(result: CommandResult, settings: Settings) -> ToolOutput:
    """Return the text and the images of a call that succeeded, or raise ToolError with the text of one that failed."""
    text, limit = result.stderr.decode(errors="replace").strip(), settings.tools.python_output_chars
    if len(text) > limit:  # an error comes last, so the end is kept too
        text = f"{text[: limit // 2]}\n[the output is cut here]\n{text[limit // 2 - limit :]}"
    if result.exit_code != 0:
        endings = {
            None: f"the code ran for over {settings.tools.timeout_s:g} s",
            1: "the code failed",
            137: f"the code was killed; it may use {settings.tools.python_memory_mb} MB of memory",
        }
        ending = endings.get(result.exit_code, f"the code exited with {result.exit_code}")
        raise ToolError(f"{ending}\n{text}".strip())
    min_pixels, max_pixels = settings.tools.min_pixels or settings.data.image.min_pixels, settings.data.image.max_pixels
    shown = [image_medium(image, min_pixels, max_pixels) for image in _shown_images(result.stdout[1:])]
    return [text, *shown] if text else [*shown] or ["The code printed and showed nothing."]


def _shown_images(data: bytes) -> Iterator[Image.Image]:
    """Read the runner's images. The code can write any bytes here, so they are raw pixels and meet no decoder."""
    stream, header = io.BytesIO(data), python_runner.HEADER
    for _ in range(MAX_IMAGES):
        if len(head := stream.read(header.size)) < header.size:
            return
        width, height = header.unpack(head)
        if not 0 < 3 * width * height <= len(data) - stream.tell():
            raise ToolError("the images are too large to show")
        yield Image.frombytes("RGB", (width, height), stream.read(3 * width * height))


def _png(medium: Medium) -> bytes:
    (medium.original or medium.frames[0]).copy().save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _videos(context: ToolContext, settings: Settings) -> _Files:
    """Return the question's videos, and then those that tools have returned."""
    own = [_video_file(ref, context, settings) for ref in context.question.media if ref.kind == "video"]
    return {f"/media/video_{i}": file for i, file in enumerate([*own, *map(_encode, context.returned_videos)])}


def _video_file(ref: MediaRef, context: ToolContext, settings: Settings) -> bytes | Path:
    """Return a video's own file, or only the prompt's frames if the file holds what a cut or an edit has hidden."""
    is_cut = ref.options.video_start or ref.options.video_end is not None
    if not (isinstance(ref.source, tuple) or is_cut or ref.edits):
        return ref.source
    try:
        (medium,) = load_media(replace(context.question, media=(ref,)), settings.data, Recovery.of_run(settings))
    except Unusable as error:
        raise UnreadableMedia("the video can't be read") from error
    return _encode(medium)


def _encode(medium: Medium) -> bytes:
    """Write a video's frames, without loss, as a Matroska file with their timestamps to the millisecond."""
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        container.metadata["title"] = "reelrl"
        stream = container.add_stream("ffv1", rate=1000, options={"g": "1"})
        (stream.width, stream.height), stream.pix_fmt, last = medium.frames[0].size, "bgr0", -1
        for time, image in zip(medium.timestamps, medium.frames, strict=True):
            frame, last = av.VideoFrame.from_image(image), max(last + 1, round(time * 1000))
            frame.pts, frame.time_base = last, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
