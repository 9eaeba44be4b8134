"""Every rank gets every group, and only the rank that sampled a group has its pixels."""

import pickle
from dataclasses import replace

import pytest
import torch

from cluster import joined, on_ranks
from reelrl.config import load_settings
from reelrl.rollout.exchange import assign_owners, make_groups
from reelrl.types import Completion, EncodedMedia, Episode, Group, MediaRef, Message, Question, Reward, Skip, Span

FILE = b"pixels" * 200_000
OWNERS = [1, 0, 1, 0, 1]
TURNS = 600  # a chain of this many spans is deeper than Python's recursion limit


def row(name):
    return Question(name, "test", (Message("user", (0, "What?")),), (MediaRef("image", FILE),), "a")


QUESTIONS = [row("a"), row("b"), row("skipped"), row("long"), Question("seed", "env", (), (), None)]


def make_group(question):
    """Return a group that has a megabyte of pixels in its question, its prompt and its first observation."""
    if question.id == "skipped":
        return Skip(question, "it can't be read")

    def media(digest):
        return EncodedMedia(digest, ({"kind": "image"},), 1, torch.zeros(3, 2), {"pixel_values": torch.ones(250_000)})

    prompt = Span(None, (1, 2), media(question.id.encode()))
    replies = [Span(prompt, (3,))]
    for turn in range(TURNS if question.id == "long" else 1):
        replies.append(Span(Span(replies[-1], (4, 5), None if turn else media(b"crop")), (6,)))
    episode = Episode(tuple(Completion(span, (-1.0,)) for span in replies), Reward(0.5))
    return [Group(row(question.id), prompt, (episode,), from_env=not question.messages)]


def exchange(rendezvous):
    """Check this rank's view of the batch, and return the bytes that it sent."""
    with joined(rendezvous) as ranks:
        sent, gather = [], ranks.world.all_gather_object
        ranks.world.all_gather_object = lambda value: sent.append(len(pickle.dumps(value))) or gather(value)
        batch = make_groups(ranks, QUESTIONS, OWNERS, lambda own: list(map(make_group, own)))
    assert len(batch.questions) == 5 and batch.skips == (Skip(QUESTIONS[2], "it can't be read"),)
    assert [(group.question.id, group.owner) for group in batch.groups] == [
        ("a", 1),
        ("b", 0),
        ("long", 0),
        ("seed", 1),
    ]
    for group in batch.groups:
        is_own, (episode,) = group.owner == ranks.rank, group.episodes
        assert group.episodes == make_group(group.question)[0].episodes and episode.spans[0] == group.prompt
        for media in (group.prompt.media, episode.observations[0].media):
            assert bool(media.inputs) == (media.positions is not None) == is_own
            assert media.descriptions == ({"kind": "image"},)
        # Each rank has read the data set's rows itself. An environment's question exists only where it was reset.
        assert group.question.media[0].source == (FILE if is_own or not group.from_env else b"")
        assert group.question.text == "What?"
    return sum(sent)


def test_groups_reach_every_rank_in_order_and_without_their_pixels():
    assert all(0 < sent < 300_000 for sent in on_ranks(2, exchange))


@pytest.mark.parametrize("video_first", [True, False])
def test_a_video_weighs_more_than_a_few_short_texts(video_first):
    text = replace(row("text"), media=(), messages=(Message("user", ("Why?",)),))
    video = replace(row("video"), media=(MediaRef("video", b""),))
    questions = [video, text, text, text] if video_first else [text, text, text, video]
    owners = assign_owners(questions, load_settings().data, 10, ranks=2)
    assert owners.count(owners[questions.index(video)]) == 1
