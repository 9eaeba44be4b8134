"""Describe an episode for its reward."""

from collections.abc import Sequence
from itertools import zip_longest

from reelrl.envs.base import ChatMessage, Observation, Reply
from reelrl.rewards import Response, Turn
from reelrl.rollout.encoding import EncodedPrompt, Encoder
from reelrl.types import Episode


def make_response(
    episode: Episode, messages: Sequence[ChatMessage], prompt: EncodedPrompt | None, encoder: Encoder
) -> Response:
    """Return the episode as a reward reads it. `messages` is its conversation, up to the last reply."""
    replies = [message for message in messages if isinstance(message, Reply)]
    if not replies or not prompt:
        return Response("", episode=episode)
    family, last = encoder.family, replies[-1]
    observations = [
        "".join(part for part in message.parts if isinstance(part, str))
        for message in messages
        if isinstance(message, Observation)
    ]
    returned = [medium for reply in replies[1:] for medium in reply.seen]
    ids = [token for span in episode.spans[1:] for token in span.tokens]
    return Response(
        last.text,
        last.starts_in_thinking,
        last.is_truncated,
        transcript=episode.text,
        raw_transcript=family.tokenizer.decode(ids) if observations else last.raw_text,
        turns=tuple(
            Turn(reply.text, observation, reply.starts_in_thinking, reply.is_truncated)
            for reply, observation in zip_longest(replies, observations)
        ),
        episode=episode,
        media=prompt.span.media.descriptions if prompt.span.media else (),
        pixels=(*prompt.seen, *map(family.as_seen, returned)) if encoder.keeps_media else (),
    )
