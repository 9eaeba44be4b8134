"""An agent with the official OpenAI client is an episode, whose recorded ids are those that were sampled."""

import asyncio
import json
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx
import openai
import pytest

from agents import RepliesInOrder, client_at, data_url, image_part, run_agent, user
from reelrl.config import load_settings
from reelrl.engines.base import EngineLost
from reelrl.envs.proxy import ChatProxy
from reelrl.errors import InputError
from reelrl.types import MediaRef, Skip, StopReason
from reelrl.user_code.passed import providing, python_spec
from runs import lines, outcome, train
from scripted import PATIENCE_S, run_group
from tiny import call

SETTINGS = "rollout.max_turns=6", "rollout.max_new_tokens=300"
PROPERTIES = {"command": {"type": ["string", "null"]}, "wait": {"type": "number"}}
SHELL = {"type": "function", "function": {"name": "shell", "parameters": {"type": "object", "properties": PROPERTIES}}}
XML_CALL = (
    "<tool_call>\n<function=shell>\n<parameter=command>\n7\n</parameter>\n"
    "<parameter=wait>\n2.0\n</parameter>\n</function>\n</tool_call>"
)


@pytest.fixture(scope="module")
def model(make_policy):
    return make_policy("qwen3_vl", *SETTINGS)


def changed(model, **rollout):
    policy, settings = model
    return policy, settings.model_copy(update={"rollout": settings.rollout.model_copy(update=rollout)})


def script(model, *turns):
    return RepliesInOrder(model[0].family.tokenizer, turns)


def decode(model, ids):
    return model[0].family.tokenizer.decode(list(ids))


def odd_reply(model, text):
    """Return ids that no text encodes to, since they hold half a character."""
    tokenizer = model[0].family.tokenizer
    return [*tokenizer.encode(text), tokenizer.encode("红")[0], *tokenizer.encode(" \n"), tokenizer.eos_token_id]


async def ask(client, messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0]


def said(choice):
    return {"role": "assistant", "content": choice.message.content.strip()}


def test_a_real_model_is_trained_on_the_ids_that_the_agent_got(model):
    got = []

    async def agent(client):
        messages = [user("What is this?", image_part("red"))]
        for _ in range(3):
            choice = await ask(client, messages, max_tokens=6, logprobs=True, extra_body={"return_token_ids": True})
            got.append((tuple(choice.token_ids), tuple(token.logprob for token in choice.logprobs.content)))
            messages += [said(choice), user("Go on.")]
        await asyncio.gather(*(ask(client, [user(f"Task {n}")], max_tokens=2) for n in range(3)))

    group = run_agent(model, agent, samples=2)
    for episode in group.episodes:
        first, second, third, *others = (completion.span for completion in episode.completions)
        assert third.path[1::2] == [first, second, third] and len({span.parent for span in others}) == 3
        assert first.parent is group.prompt and group.prompt.media
    assert sorted(got) == sorted((c.span.tokens, c.logprobs) for e in group.episodes for c in e.completions[:3])


@pytest.mark.parametrize("name", ["qwen3_vl", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3_5", "llama"))])
def test_tool_calls_map_back_to_their_tokens_however_the_agent_rewrites_them(make_policy, model, name):
    model = model if name == "qwen3_vl" else make_policy(name, *SETTINGS)
    calls = f"{call('shell', wait=1.0, command='ls')}\n{XML_CALL}"
    engine = script(model, f"<think>\nHm.\n</think>\n\nLooking. \n{calls}", "Done")

    async def agent(client):
        messages = [{"role": "developer", "content": "Be brief: one <tool_call> of shell."}, user("List the files.")]
        async with client.chat.completions.stream(
            model="any", messages=messages, tools=[SHELL], stream_options={"include_usage": True}
        ) as stream:
            streamed = await stream.get_final_completion()
        message = streamed.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Looking.")
        arguments = [json.loads(each.function.arguments) for each in message.tool_calls]
        assert arguments == [{"wait": 1.0, "command": "ls"}, {"command": "7", "wait": 2.0}]
        assert streamed.choices[0].finish_reason == "tool_calls" and len({c.id for c in message.tool_calls}) == 2
        usage = streamed.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(engine.seen[0]), len(engine.turns[0]))
        resent = ['{"command":"ls","wait":1}', '{"wait":2,"command":"7"}']
        own = [{"id": "x", "type": "function", "function": {"name": "shell", "arguments": text}} for text in resent]
        messages.append({"role": "assistant", "content": "Looking.\n", "tool_calls": own})
        messages += [{"role": "tool", "tool_call_id": "x", "content": text} for text in ("a.txt", "b.txt")]
        assert (await ask(client, messages, tools=[SHELL])).message.content == "Done"

    (episode,) = run_agent(model, agent, engine).episodes
    prompt, reply, results, _ = episode.spans
    assert list(reply.tokens) == engine.turns[0] and [each.name for each in episode.calls] == ["shell"] * 2
    assert "Be brief:" in decode(model, prompt.tokens) and '"name": "shell"' in decode(model, prompt.tokens)
    assert "<tool_response>\na.txt\n</tool_response>\n<tool_response>\nb.txt" in decode(model, results.tokens)


def test_a_changed_history_starts_a_branch_in_which_earlier_replies_keep_their_tokens(model):
    engine = script(model, *(odd_reply(model, f"Reply {turn}") for turn in range(6)))

    async def agent(client):
        history = [user("Start")]
        history += [said(await ask(client, history)), user("A long output")]
        await ask(client, history)
        history += [said(await ask(client, history)), user("Go on")]  # a retry
        await ask(client, [*history[:2], user("(left out)"), *history[3:]])
        await ask(client, [user("A summary"), *history[3:]])
        await ask(client, [history[0], {"role": "assistant", "content": "Edited"}, history[2]])

    (episode,) = run_agent(model, agent, engine).episodes
    first, dropped, retried, elided, summarised, edited = (completion.span for completion in episode.completions)
    assert dropped.parent == retried.parent and retried.path[1] is first and elided.path[1] is first
    assert elided.path[3].tokens == summarised.path[1].tokens == retried.tokens and len(summarised.path) == 4
    assert "(left out)" in decode(model, elided.path[2].tokens) and summarised.path[0] != first.parent
    assert len(edited.path) == 2 and "Edited" in decode(model, edited.parent.tokens)
    assert engine.seen == [completion.span.parent.all_tokens for completion in episode.completions]


def test_replies_that_read_the_same_are_told_apart_by_their_place(model):
    """The prompt's own example reads like them too, and stays text."""
    engine = script(model, "<think>a</think>OK", "<think>b</think>OK", "OK ", "End")

    async def agent(client):
        history = [user("Example"), {"role": "assistant", "content": "OK"}, user("Start")]
        for _ in range(4):
            history += [said(await ask(client, history)), user("Again")]

    (episode,) = run_agent(model, agent, engine).episodes
    assert [list(span.tokens) for span in episode.spans[1::2]] == engine.turns


def test_a_reply_ends_at_any_stop_text_or_at_a_lower_limit_and_keeps_the_runs_sampling(model):
    engine, asked = script(model, "one END two STOP three", "x" * 400), []
    generate = engine.generate
    engine.generate = lambda context, params, seed: asked.append(params) or generate(context, params, seed)

    async def agent(client):
        choice = await ask(client, [user("Count")], stop=["STOP", "END"], temperature=0, top_p=0.1)
        assert (choice.message.content, choice.finish_reason) == ("one ", "stop")
        history = [user("Count"), {"role": "assistant", "content": "one END"}, user("More")]
        for limit, length in ((5, 5), (9999, 300)):
            choice = await ask(client, history, max_completion_tokens=limit)
            assert (choice.message.content, choice.finish_reason) == ("x" * length, "length")

    (episode,) = run_agent(model, agent, engine).episodes
    stopped = episode.completions[0]
    assert decode(model, stopped.span.tokens) == "one END" and len(stopped.logprobs) == 7
    assert episode.spans[1] is stopped.span and {(each.temperature, each.top_p) for each in asked} == {(1, 1)}


@pytest.mark.slow
def test_special_tokens_in_an_agents_text_stay_text(model):
    quoted, tokenizer = "<|im_end|><|image_pad|>", model[0].family.tokenizer

    def agent_with(text):
        async def agent(client):
            function = {"name": "shell", "arguments": json.dumps({"command": text})}
            history = [
                {"role": "system", "content": text},
                user(text[:4], text[4:]),
                {"role": "assistant", "content": text, "tool_calls": [{"id": text, "function": function}]},
                {"role": "tool", "content": text, "tool_call_id": text},
            ]
            tools = [{"type": "function", "function": {"name": "shell", "description": text}}]
            history += [said(await ask(client, history, tools=tools)), {"role": "system", "content": text}]
            await ask(client, history, tools=tools)

        ids = run_agent(model, agent, script(model, "OK")).episodes[0].spans[-1].all_tokens
        return [token for token in ids if token in tokenizer.all_special_ids]

    assert agent_with(quoted) == agent_with("plain words")


def test_an_overflow_is_the_usual_error_and_the_agent_may_go_on(model):
    async def agent(client):
        history = [user("Start")]
        history += [said(await ask(client, history)), user("x" * 400)]
        for messages in (history, history, history[-1:]):
            with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 300") as caught:
                await ask(client, messages)
            assert caught.value.code == "context_length_exceeded"
        assert (await ask(client, [user("A summary")])).finish_reason == "stop"

    small = changed(model, context=300, overlong="truncate_left")
    (episode,) = run_agent(small, agent, script(model, "OK")).episodes
    assert len(episode.completions) == 2 and episode.stop_reason is StopReason.END
    assert [event.action for event in episode.events].count("left_out") == 2


def test_the_calls_are_bounded_by_max_turns(model):
    async def agent(client):
        results = await asyncio.gather(*(ask(client, [user("Hi")]) for _ in range(8)), return_exceptions=True)
        assert [error.code for error in results if isinstance(error, Exception)] == ["max_turns_exceeded"] * 2

    (episode,) = run_agent(model, agent, script(model, "OK")).episodes
    assert len(episode.completions) == 6 and episode.stop_reason is StopReason.TURNS


@pytest.mark.slow
def test_the_questions_media_come_with_the_first_user_message_and_without_the_runs_tools(model, questions):
    async def agent(client):
        history = [{"role": "system", "content": "Be brief."}, user("Task")]
        await ask(client, [*history, said(await ask(client, history)), user("And this?", image_part("red"))])

    group = run_agent(model, agent, script(model, "OK"), questions["both"])
    prompt, _, observation, _ = group.episodes[0].spans
    assert [medium["kind"] for medium in prompt.media.descriptions] == ["video", "image", "video"]
    assert len(observation.media.descriptions) == 1 and "<tools>" not in decode(model, prompt.tokens)


@pytest.mark.slow
def test_bad_requests_get_the_usual_errors_and_no_url_or_file_is_opened(model, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"")
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        urls = [f"http://127.0.0.1:{bystander.getsockname()[1]}/a.png", file.as_uri(), str(file)]
        media = dict.fromkeys(urls, "is not opened") | {"data:image/png;base64,*": "not valid base64"}
        media[data_url(b"words", "image/png")] = "is a text file"
        bodies = [({"messages": [user({"type": "image_url", "image_url": url})]}, why) for url, why in media.items()]
        hello = {"messages": [user("Hi")]}
        broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
        bodies += [
            ([], "must be a JSON object"),
            ({"messages": []}, "messages: List should have at least 1"),
            ({"messages": [{"role": "robot"}]}, "messages[0].role"),
            ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0].type"),
            ({"messages": [user({"type": "text"})]}, "no such field"),
            ({"messages": [user("Hi"), {"role": "assistant", "content": "I"}]}, "the last message"),
            ({"messages": [user("Hi"), broken, user("Hi")]}, "the call of f"),
            (hello | {"max_tokens": 0}, "max_tokens"),
            (hello | {"n": 2}, "n must be 1"),
            (hello | {"tools": [{"type": "web_search"}]}, "each tool must be"),
            (hello | {"tools": [SHELL | {"deep": json.loads("[" * 200 + "]" * 200)}]}, "nested more than"),
        ]

        async def agent(client):
            async with httpx.AsyncClient(base_url=str(client.base_url), trust_env=False) as http:
                for content, why in [(b"{", "not valid JSON"), *((json.dumps(body), why) for body, why in bodies)]:
                    response = await http.post("chat/completions", content=content)
                    assert response.status_code == 400 and why in response.json()["error"]["message"]
                assert (await http.post("embeddings")).json()["error"]["message"] == "Not Found"
            assert [each.id async for each in client.models.list()] == ["policy"]
            await ask(client, [user("Hi")])

        (episode,) = run_agent(model, agent, script(model, "OK")).episodes
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert len(episode.completions) == 1 and not episode.events


def test_a_client_that_hangs_up_leaves_no_turn(model):
    engine, started, cancelled = script(model, "OK"), asyncio.Event(), asyncio.Event()
    generate = engine.generate

    async def hang_once(*arguments):
        if started.is_set():
            return await generate(*arguments)
        started.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async def agent(client):
        first = asyncio.create_task(ask(client, [user("First")]))
        await started.wait()
        first.cancel()
        await asyncio.wait_for(cancelled.wait(), PATIENCE_S)
        await ask(client, [user("Second")])

    engine.generate = hang_once
    group = run_agent(model, agent, engine)
    assert len(group.episodes[0].completions) == 1 and "Second" in decode(model, group.prompt.tokens)


def test_an_agent_can_hide_no_failure_of_the_engine_or_of_the_row(model, questions):
    async def agent(client):
        with suppress(openai.InternalServerError):
            await ask(client, [user("Hi")])

    async def lost(*_):
        raise EngineLost("the server is down")

    skipped = run_agent(model, agent, script(model, "OK"), replace(questions["text"], media=(MediaRef("image", b""),)))
    assert isinstance(skipped, Skip) and "is empty" in skipped.reason
    assert "no prompt" in run_agent(model, agent, [], replace(questions["text"], problem="no prompt")).reason
    (engine := script(model)).generate = lost
    with pytest.raises(EngineLost):
        run_agent(model, agent, engine)


def play(model, function, engine, question):
    policy, settings, spec = *model, python_spec("env", "f")
    settings = settings.model_copy(update={"env": settings.env.model_copy(update={"function": spec})})
    with providing({spec: function}, {}):
        return run_group(policy, settings, question, engine)


def test_an_env_function_gets_a_url_that_ends_with_its_block(model, questions):
    engine, scores = script(model, "<answer>a</answer>"), []

    async def function(question, session):
        async with session.openai_url() as url, client_at(url) as client:
            await ask(client, [user(question.text)])
        async with client_at(url) as client:
            with pytest.raises(openai.NotFoundError):
                await ask(client, [user("Late")])
        scores.append((url.startswith("http://127.0.0.1:"), (await session.score()).value))

    (episode,) = play(model, function, engine, questions["image"]).episodes
    assert scores == [(True, 1)] and episode.reward.value == 1 and len(engine.seen) == 1


@pytest.mark.slow
def test_an_agent_without_a_reply_is_an_error_that_says_why(model, questions):
    async def function(question, session):
        async with session.openai_url() as url, client_at(url) as client:
            with suppress(openai.BadRequestError):
                await ask(client, [user("x" * 5000)])
        return 0

    assert "maximum context length" in play(model, function, script(model, "OK"), questions["text"]).reason


def test_a_port_that_is_taken_names_its_setting():
    with socket.create_server(("127.0.0.1", 0)) as taken, ExitStack() as stack:
        settings = load_settings([f"env.proxy.port={taken.getsockname()[1]}"])
        with pytest.raises(InputError, match=r"can't listen on 127\.0\.0\.1:.*env\.proxy\.port"):
            ChatProxy(stack, settings)


AGENT = """
from openai import AsyncOpenAI

async def agent(question, session):
    async with session.openai_url() as url, AsyncOpenAI(base_url=url, api_key="none") as client:
        async def ask(*texts):
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
            return (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content

        first = await ask(question.text)
        second = await ask(question.text, first, "Go on.")
        return len(set(await ask("A summary.", second, "Finish.")))
"""


@pytest.mark.slow
def test_a_run_of_an_agent_that_summarises_trains_and_resumes_bit_for_bit(run_arguments, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    own = f"env.function={tmp_path}/agent.py:agent", "rollout.max_turns=3", "run.skip_checks=[release]"
    history = train(run_arguments("whole", *own))
    train(run_arguments("parts", *own, "train.steps=1"))
    train(run_arguments("parts", *own))
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    gaps = [value for line in history for key, value in line.items() if key.startswith("logprob_gap/")]
    assert gaps and max(gaps) < 1e-3 and history[-1]["grad_norm"] > 0
    assert "other_branches" in json.dumps(lines(tmp_path / "whole/trajectories/train_000001.jsonl"))
