"""Write replies and errors as OpenAI's API does."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.responses import Response

from reelrl.envs.base import ChatResult
from reelrl.envs.proxy.requests import ChatBody
from reelrl.types import Message

Json = dict[str, Any]


def json_response(content: Json, status: int = 200) -> Response:
    """Return a response in ASCII, which can quote even half of a surrogate pair. No client is to retry an error."""
    return Response(json.dumps(content), status, {"x-should-retry": "false"}, "application/json")


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    """Return an error in the form that OpenAI's clients turn into their exceptions."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return json_response({"error": {"message": message, "type": kind, "param": param, "code": code}}, status)


def completion_response(body: ChatBody, model: str, results: Sequence[ChatResult]) -> Response:
    """Return the replies to one request: as one object, or as server-sent events if it asked for a stream."""
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model or model}
    context = results[0].completion.span.parent
    assert context
    sampled = sum(len(result.completion.span.tokens) for result in results)
    usage = {"prompt_tokens": context.end, "completion_tokens": sampled, "total_tokens": context.end + sampled}
    choices = [_choice(body, index, result) for index, result in enumerate(results)]
    prompt_ids = {"prompt_token_ids": context.all_tokens} if body.return_token_ids else {}
    if not body.stream:
        return json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage} | prompt_ids)
    chunks: list[Json] = [{"choices": [delta]} for choice in choices for delta in _deltas(choice)]
    chunks[0] |= prompt_ids
    if body.stream_options and body.stream_options.include_usage:
        chunks = [*(chunk | {"usage": None} for chunk in chunks), {"choices": [], "usage": usage}]
    events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


def _choice(body: ChatBody, index: int, result: ChatResult) -> Json:
    message, completion = result.message, result.completion
    reason = "length" if result.is_truncated else "tool_calls" if message.calls else "stop"
    choice: Json = {"index": index, "message": _message(message), "finish_reason": reason, "logprobs": None}
    if body.logprobs:
        tokens = zip(map(result.decode, completion.span.tokens), completion.logprobs, strict=True)
        content: list[Json] = [
            {"token": text, "logprob": value, "bytes": None, "top_logprobs": []} for text, value in tokens
        ]
        choice["logprobs"] = {"content": content}
    return choice | ({"token_ids": completion.span.tokens} if body.return_token_ids else {})


def _message(message: Message) -> Json:
    return message.as_dict(message.text or (None if message.calls else ""))


def _deltas(choice: Json) -> Iterator[Json]:
    """Split a choice into a stream's chunks: the role, the reasoning, the text, each call, and the finish reason."""
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    deltas += [{"tool_calls": [{"index": i} | call]} for i, call in enumerate(message.get("tool_calls", ()))]
    for delta in deltas:
        yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {key: value for key, value in choice.items() if key != "message"} | {"delta": {}}
