"""Read the body of a chat completions request. No URL in it is ever fetched."""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from reelrl.data.turn_fields import read_calls, read_tools
from reelrl.data.values import without_nulls
from reelrl.envs.base import BadRequest, ChatRequest
from reelrl.errors import InputError
from reelrl.types import MediaOptions, MediaRef, Message

_FRAMES = "data:video/jpeg"  # vLLM's form for a video's frames, which stand between commas
# The parameters that would change the sampling in a way that no engine here offers, with the values that don't.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
}


class _Model(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Url(_Model):
    url: str


_UrlOrText = Annotated[_Url, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class _Part(_Model):
    type: Literal["text", "refusal", "image_url", "video_url", "video"]
    text: str | None = None
    refusal: str | None = None
    image_url: _UrlOrText | None = None
    video_url: _UrlOrText | None = None
    video: list[_UrlOrText] | _UrlOrText | None = None
    fps: PositiveFloat | None = None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else content


class _Message(_Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts)] = []
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _StreamOptions(_Model):
    include_usage: bool | None = None


class _TemplateOptions(_Model):
    enable_thinking: bool | None = None


class _VideoOptions(_Model):
    num_frames: int | None = None  # vLLM takes -1 for no limit
    fps: float | None = None


class _MediaOptions(_Model):
    video: _VideoOptions = _VideoOptions()


class ChatBody(_Model):
    """A ChatBody is a chat completions request: OpenAI's parameters, and those of vLLM's that clients often add."""

    model: str = ""
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[str] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: _TemplateOptions | None = None
    media_io_kwargs: _MediaOptions | None = None

    @property
    def unsupported(self) -> list[str]:
        """Return the parameters that ask for something that can't be done, such as a penalty or a JSON grammar."""
        given = self.model_extra or {}
        return [name for name, neutral in _NEUTRAL.items() if given.get(name) not in (None, *neutral)]


def read_request(content: bytes, media_root: Path | None = None) -> tuple[ChatBody, ChatRequest]:
    """Return a request's parameters and its conversation, or raise BadRequest.

    Its media are data URLs, or else files under `media_root`.
    """
    try:
        body = ChatBody.model_validate(json.loads(content))
        without_nulls(body.tools)  # which refuses nesting so deep that a chat template could fail on it
    except ValidationError as error:
        first = error.errors()[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
        problem = f"{param}: {first['msg']}" if param else "the body must be a JSON object"
        raise BadRequest(problem, param or None) from error
    except InputError as error:
        raise BadRequest(f"tools: {error}", "tools") from error
    except (ValueError, RecursionError) as error:
        raise BadRequest("the body is not valid JSON") from error
    media = _MediaReader((body.media_io_kwargs or _MediaOptions()).video, media_root)
    messages = [_read_message(message, media, f"messages[{i}]") for i, message in enumerate(body.messages)]
    if messages[-1].role == "assistant":
        raise BadRequest("the last message is the assistant's; end with a user's or a tool's message", "messages")
    if len(tools := read_tools(body.tools or [])) != len(body.tools or []):
        raise BadRequest('each tool must be {"type": "function", "function": {"name": ...}}', "tools")
    return body, ChatRequest(
        _with_one_system_message(messages),
        tuple(media.refs),
        tools,
        may_call=(body.model_extra or {}).get("tool_choice") != "none",
        thinking=body.chat_template_kwargs.enable_thinking if body.chat_template_kwargs else None,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop or ())),
    )


class _MediaReader:
    """This collects a request's images and videos."""

    def __init__(self, video: _VideoOptions, root: Path | None) -> None:
        self._frames, self._fps = max(0, video.num_frames or 0) or None, max(0.0, video.fps or 0) or None
        self._root, self.refs = root, list[MediaRef]()

    def add(self, part: _Part, value: _Url | list[_Url], param: str) -> int:
        """Return the medium's index."""
        urls, fps = [each.url for each in (value if isinstance(value, list) else [value])], part.fps or self._fps
        sources = tuple(source for url in urls for source in self._sources(url, param))
        if part.type == "image_url":
            self.refs.append(MediaRef("image", sources[0]))
        elif isinstance(value, list) or urls[0].startswith(_FRAMES):
            self.refs.append(MediaRef("video", sources, MediaOptions(sample_fps=fps)))
        else:
            options = MediaOptions(fps=fps, max_frames=self._frames) if fps else MediaOptions(nframes=self._frames)
            self.refs.append(MediaRef("video", sources[0], options))
        return len(self.refs) - 1

    def _sources(self, url: str, param: str) -> list[Path | bytes]:
        if self._root and url.startswith("file://"):
            return [self._file(self._root, url.removeprefix("file://"), param)]
        head, _, data = url.partition(",")
        if not head.startswith("data:") or not head.endswith(";base64"):
            files_too = ", or start `reelrl serve` with --media-root" * url.startswith("file://")
            message = f"{param}: this URL is not opened; send the medium as data:TYPE;base64,DATA{files_too}"
            raise BadRequest(message, param)
        try:
            files = data.split(",") if head.startswith(_FRAMES) else [data]
            return [base64.b64decode("".join(unquote(each).split()), validate=True) for each in files]
        except ValueError as error:
            raise BadRequest(f"{param}: its data is not valid base64", param) from error

    def _file(self, root: Path, name: str, param: str) -> Path:
        """Return a file under the root. lmms-eval writes its name as it is, and other clients quote it."""
        for spelling in (name, unquote(name)):
            with suppress(OSError, ValueError, RuntimeError):  # too long, with a null byte, or a loop of links
                if (path := Path(spelling).resolve()).is_relative_to(root.resolve()) and path.is_file():
                    return path
        raise BadRequest(f"{param}: {name:.200} is not a file under the server's --media-root", param)


def _read_message(message: _Message, media: _MediaReader, param: str) -> Message:
    """Return the message with its adjacent texts joined, and add its images and videos to `media`."""
    parts: list[str | int] = []
    for index, part in enumerate(message.content):
        where = f"{param}.content[{index}]"
        if (value := getattr(part, part.type)) is None:
            raise BadRequest(f"{where} has the type {part.type}, and no such field", where)
        if not isinstance(value, str):
            if message.role not in ("user", "tool"):
                raise BadRequest(f"{where}: only a user's or a tool's message may hold media", where)
            parts.append(media.add(part, value, where))
        elif parts and isinstance(parts[-1], str):
            parts[-1] += value
        elif value:
            parts.append(value)
    if message.role == "tool":
        return Message("tool", tuple(parts), name=message.name or "", call_id=message.tool_call_id or "")
    if message.role != "assistant":
        return Message("user" if message.role == "user" else "system", tuple(parts))
    try:
        calls = read_calls(message.tool_calls or [])
    except InputError as error:
        raise BadRequest(f"{param}: {error}", f"{param}.tool_calls") from error
    return Message("assistant", tuple(parts), message.reasoning_content or message.reasoning or "", calls)


def _with_one_system_message(messages: list[Message]) -> tuple[Message, ...]:
    """Join the opening system messages, and make later ones the user's. Chat templates drop or refuse all but one."""
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    system = [Message("system", ("\n\n".join(message.text for message in messages[:opening]),))] if opening else []
    return (*system, *(replace(m, role="user") if m.role == "system" else m for m in messages[opening:]))
