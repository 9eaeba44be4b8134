"""Build a reward function's arguments, with the values that its own trainer would pass."""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reelrl.rewards.conventions import Convention, Signature
from reelrl.rewards.extraction import Response, Turn
from reelrl.types import Episode, Medium, Question, StopReason, ToolCall


@dataclass(frozen=True)
class Sample:
    """A Sample is one episode of a group. It has an Episode's fields, apart from the reward, and the turns."""

    text: str
    response_length: int
    stop_reason: StopReason
    calls: list[ToolCall]
    turns: list[Turn]


@dataclass(frozen=True)
class TrainerState:
    """TrainerState has the fields of transformers' class that a reward uses to follow the run's progress."""

    global_step: int  # the optimizer steps that were taken before the replies were sampled
    max_steps: int


@dataclass(frozen=True)
class RewardInput:
    """A RewardInput gives one reply's value for each keyword, as the attribute of that name."""

    question: Question
    response: Response
    special_tokens: bool = False
    group_responses: Sequence[Response] = ()
    group_index: int = 0

    @property
    def data_source(self) -> str:
        return self.question.source

    @property
    def solution_str(self) -> str:
        response = self.response
        return (self.special_tokens and response.raw_transcript) or response.transcript or response.text

    @property
    def ground_truth(self) -> Any:
        return self.question.answer

    @property
    def extra_info(self) -> dict[str, Any]:
        """Return the row's fields, and verl's two additions. verl counts the prompt, replies and observations."""
        return {"num_turns": 2 * len(self.turns), "rollout_reward_scores": {}} | self.question.extra

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._episode.calls)

    @property
    def response_length(self) -> int:
        if self._episode.completions:
            return self._episode.response_length
        return len(self.completion_ids)

    @property
    def stop_reason(self) -> StopReason:
        return self._episode.stop_reason

    @property
    def turns(self) -> list[Turn]:
        response = self.response
        *earlier, last = response.turns or [Turn(response.text)]
        return [*earlier, Turn(last.reply, last.observation, response.starts_in_thinking, response.is_truncated)]

    @property
    def media(self) -> list[Medium]:
        return list(self.response.pixels)

    @property
    def media_info(self) -> list[dict[str, Any]]:
        return list(self.response.media)

    @property
    def group(self) -> list[Sample]:
        members = [RewardInput(self.question, response, self.special_tokens) for response in self.group_responses]
        return [Sample(m.solution_str, m.response_length, m.stop_reason, m.tool_calls, m.turns) for m in members]

    @cached_property
    def completion_ids(self) -> list[int]:
        """Return the ids that follow the prompt. Where none are known, each word and each mark stands for a token."""
        if self._episode.completions:
            return [token for span in self._episode.spans[1:] for token in span.tokens]
        if self.response.token_ids is not None:
            return list(self.response.token_ids)
        pieces = re.findall(r"[A-Za-z]+|\S", "\n".join(turn.reply for turn in self.turns))
        return [zlib.crc32(piece.encode(errors="replace")) for piece in pieces]

    @property
    def optimizer_steps(self) -> int:
        return max((completion.version for completion in self._episode.completions), default=0)

    @property
    def _episode(self) -> Episode:
        stop_reason = StopReason.LENGTH if self.response.is_truncated else StopReason.END
        return self.response.episode or Episode((), stop_reason=stop_reason)


def build_arguments(
    signature: Signature, inputs: Sequence[RewardInput], columns: Collection[str], max_steps: int
) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the keyword arguments of one call. `columns` are those that the data has."""
    convention, first = signature.convention, inputs[0]
    if convention is Convention.TRL:
        return [], _trl_keywords(signature, inputs, columns, max_steps)
    if convention.is_batch:
        attributes = {
            name: name if hasattr(RewardInput, name) else name.removesuffix("s") for name in signature.keywords
        }
        keywords = {name: [getattr(each, attribute) for each in inputs] for name, attribute in attributes.items()}
    else:
        keywords = {name: getattr(first, name) for name in signature.keywords}
    match convention:
        case Convention.POSITIONAL:
            return [first.solution_str, first.ground_truth], keywords
        case Convention.POSITIONAL_BATCH:
            return [[each.solution_str for each in inputs], [each.ground_truth for each in inputs]], keywords
        case Convention.EASYR1:
            return [_easyr1_input(first)], keywords
        case Convention.EASYR1_BATCH:
            return [list(map(_easyr1_input, inputs))], keywords
    return [], keywords


def _easyr1_input(reply: RewardInput) -> dict[str, Any]:
    return {
        "response": reply.solution_str,
        "response_length": reply.response_length,
        "ground_truth": reply.ground_truth,
    }


def _trl_keywords(
    signature: Signature, inputs: Sequence[RewardInput], known: Collection[str], max_steps: int
) -> dict[str, Any]:
    """Return a list for each column and each keyword, with one item for each reply."""
    rows = [trl_row(each.question, each.media) for each in inputs]
    present = {*known, *(name for each in inputs for name in each.question.extra)}
    names = {name for name in signature.columns if name in (*present, *rows[0], *signature.required_columns)}
    names |= present | {"data_source"} if signature.takes_all_columns else set()
    keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in sorted(names)}
    as_messages = signature.takes_messages
    as_messages = not inputs[0].question.is_plain_prompt if as_messages is None else as_messages
    for name in signature.keywords:
        match name:
            case "prompts":
                keywords[name] = [_prompt_messages(i.question) if as_messages else i.question.text for i in inputs]
            case "completions":
                keywords[name] = [_completion_messages(i) if as_messages else i.solution_str for i in inputs]
            case "trainer_state":
                keywords[name] = TrainerState(inputs[0].optimizer_steps, max_steps)
            case "log_extra" | "log_metric":
                pass  # the worker makes them
            case _ if name in present and name != "completion_ids":  # a column such as `group` wins, as in TRL
                keywords[name] = [row.get(name) for row in rows]
            case _:
                keywords[name] = [getattr(each, name) for each in inputs]
    return keywords


def trl_row(question: Question, media: Sequence[Medium] = ()) -> dict[str, Any]:
    """Return the row's columns. Those that reading the row has used up are rebuilt under their usual names."""
    images = [medium.frames[0] for medium in media[: len(question.media)] if medium.kind == "image"]
    return {
        **dict.fromkeys(("ground_truth", "answer", "solution"), question.answer),
        **dict.fromkeys(("problem", "question"), question.text),
        **dict.fromkeys(("id", "problem_id"), question.id),
        "data_source": question.source,
        "reward_model": {"ground_truth": question.answer},
        "extra_info": question.extra,
        "images": images,
        "image": next(iter(images), None),
    } | question.extra


def _prompt_messages(question: Question) -> list[dict[str, Any]]:
    """Return the prompt as messages. In a row with media, each content is a list of parts, which hold no pixels."""

    def part(value: str | int) -> dict[str, str]:
        return {"type": "text", "text": value} if isinstance(value, str) else {"type": question.media[value].kind}

    return [m.as_dict(list(map(part, m.parts)) if question.media else m.text) for m in question.messages]


def _completion_messages(reply: RewardInput) -> list[dict[str, Any]]:
    """Return an assistant message for each turn, with the calls that it made, and a tool message for each answer."""
    if len(turns := reply.turns) == 1:
        turns = [Turn(reply.solution_str)]
    messages: list[dict[str, Any]] = []
    for number, turn in enumerate(turns):
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
            for call in reply.tool_calls
            if call.turn == number and call.name and call.arguments
        ]
        messages.append({"role": "assistant", "content": turn.reply} | ({"tool_calls": calls} if calls else {}))
        if turn.observation is not None:
            messages.append({"role": "tool", "content": turn.observation})
    return messages
