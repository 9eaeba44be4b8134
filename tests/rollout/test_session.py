"""A session keeps the tokens that were sampled, whatever an environment does with their text."""

from dataclasses import replace

import pytest

from reelrl.envs.base import Observation
from reelrl.errors import InputError
from reelrl.types import Event, Message, Reward
from samples import question
from scripted import ScriptedEngine, run_questions

GO_ON = Observation(("Go on.",))


@pytest.fixture(scope="module")
def model(make_policy):
    return make_policy("qwen3_vl", "rollout.max_turns=3", "tools.use=[]")


def run(model, converse, engine=("First", "Second", "Third"), samples=1):
    """Return the episodes of an Env that awaits `converse(session, messages)`."""

    class Env:
        max_concurrency = None

        async def run(self, question, session):
            await converse(session, list(question.messages))
            return Reward(1.0)

    engine = list(engine) if isinstance(engine, tuple) else engine
    return run_questions(*model, [question("Why?")], engine, samples, wrap_env=lambda _: Env())[0].episodes


async def three_turns(session, messages):
    for _ in range(3):
        messages += [await session.chat(messages), GO_ON]


def test_earlier_replies_keep_their_sampled_ids_and_are_never_encoded(model, monkeypatch):
    """Each reply spells a special token in pieces and holds half a character, so its text encodes to other ids."""
    family, encoded = model[0].family, []
    tokenizer, process = family.tokenizer, family._process
    odd = [*(tokenizer.encode(char)[0] for char in "<|im_start|>"), tokenizer.encode("红")[0]]
    turns = [[*tokenizer.encode(f"SAMPLED {turn}"), *odd, tokenizer.eos_token_id] for turn in range(3)]
    assert all(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in turns)
    monkeypatch.setattr(family, "_process", lambda text, *a, **k: encoded.append(text) or process(text, *a, **k))
    engine = ScriptedEngine(tokenizer, turns)
    (episode,) = run(model, three_turns, engine)
    assert [list(completion.span.tokens) for completion in episode.completions] == turns
    for before, reply, seen, after in zip(engine.seen, turns, episode.observations, engine.seen[1:], strict=False):
        assert after == [*before, *reply, *seen.tokens] and "Go on." in tokenizer.decode(list(seen.tokens))
    assert len(encoded) == len(engine.seen) == 3 and not any("SAMPLED" in text for text in encoded)


def test_a_reply_tells_the_environment_its_text_and_its_turn(model):
    replies = []

    async def converse(session, messages):
        await three_turns(session, messages)
        replies.extend(messages[1::2])

    run(model, converse, ("First", model[0].family.tokenizer.encode("x" * 600), "Third"))
    assert (replies[0].text, replies[0].raw_text) == ("First", "First<|im_end|>")
    assert [(r.turn, r.is_truncated, r.is_last_turn) for r in replies] == [(0, 0, 0), (1, 1, 0), (2, 0, 1)]


def test_a_group_encodes_its_prompt_once(model, monkeypatch):
    family, calls = model[0].family, []
    encode = family.encode
    monkeypatch.setattr(family, "encode", lambda *arguments: calls.append(arguments) or encode(*arguments))
    assert len(run(model, three_turns, samples=4)) == 4 and len(calls) == 1


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda m: [m[0], replace(m[1], text="Edited"), *m[2:], GO_ON], "changed or dropped message 1"),
        (lambda m: [m[0], Message("assistant", (m[1].text,)), *m[2:], GO_ON], "changed or dropped message 1"),
        (lambda m: [Message("user", ("How?",)), *m[1:], GO_ON], "changed or dropped message 0"),
        (lambda m: [*m[:2], Observation(("Stop.",)), m[3], GO_ON], "changed or dropped message 2"),
        (lambda m: m[:3], "changed or dropped message 3"),
        (lambda m: [GO_ON], "changed or dropped message 0"),
        (lambda m: m, "added nothing after the last reply"),
        (lambda m: [*m, GO_ON, GO_ON], "added Observation, Observation after the last reply"),
        (lambda m: [*m, Message("user", ("Go on.",))], "added Message after the last reply"),
    ],
)
def test_a_rewritten_history_is_refused(model, rewrite, message):
    async def converse(session, messages):
        messages += [await session.chat(messages), GO_ON]
        await session.chat(rewrite([*messages, await session.chat(messages)]))

    with pytest.raises(InputError, match=f"row 7: the environment {message}.*; pass the conversation so far unchanged"):
        run(model, converse)


@pytest.mark.parametrize("opening", [[], [GO_ON]])
def test_a_conversation_opens_with_a_prompt(model, opening):
    with pytest.raises(InputError, match="row 7: the environment opened the conversation without a prompt"):
        run(model, lambda session, _: session.chat(opening))


def test_a_reset_forgets_the_episode_and_samples_it_again_with_the_same_seeds(model):
    async def twice(session, messages):
        await three_turns(session, list(messages))
        session.record(Event("lowered", "before the reset"))
        session.reset(question("Why?"))
        await three_turns(session, messages)

    policy, settings = model
    short = policy, settings.model_copy(update={"rollout": settings.rollout.model_copy(update={"max_new_tokens": 4})})
    (replayed,), (plain,) = (run(short, converse, engine=None) for converse in (twice, three_turns))
    assert replayed.spans == plain.spans and len(plain.completions) == 3 and not replayed.events
