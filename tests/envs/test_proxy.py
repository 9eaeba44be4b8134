"""An agent with the official OpenAI client is an episode, whose recorded ids are those that were sampled."""

import asyncio

import pytest

from agents import image_part, run_agent, user

SETTINGS = "rollout.max_turns=6", "rollout.max_new_tokens=300"


@pytest.fixture(scope="module")
def model(make_policy):
    return make_policy("qwen3_vl", *SETTINGS)


async def ask(client, messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0]


def test_a_real_model_is_trained_on_the_ids_that_the_agent_got(model):
    got = []

    async def agent(client):
        messages = [user("What is this?", image_part("red"))]
        for _ in range(3):
            choice = await ask(client, messages, max_tokens=8, extra_body={"return_token_ids": True})
            got.append(tuple(choice.token_ids))
            messages += [{"role": "assistant", "content": choice.message.content.strip()}, user("Go on.")]
        await asyncio.gather(*(ask(client, [user(f"Task {n}")], max_tokens=2) for n in range(3)))

    group = run_agent(model, agent, samples=2)
    for episode in group.episodes:
        first, second, third, *others = (completion.span for completion in episode.completions)
        assert third.path[1::2] == [first, second, third] and len({span.parent for span in others}) == 3
        assert first.parent is group.prompt and group.prompt.media
    assert sorted(got) == sorted(c.span.tokens for episode in group.episodes for c in episode.completions[:3])
