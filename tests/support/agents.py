"""Run an agent that uses the official OpenAI client as the environment of an episode."""

import base64
import io
from contextlib import ExitStack

import openai
from PIL import Image

from reelrl.envs.proxy import ChatProxy
from reelrl.types import Completion, Reward, Span, StopReason
from samples import question as make_question
from scripted import PATIENCE_S, ScriptedEngine, run_questions


class RepliesInOrder(ScriptedEngine):
    """Gives its turns in the order of the requests, whatever their contexts are. The last one repeats."""

    async def generate(self, context, params, seed):
        whole = self.turns[min(len(self.seen), len(self.turns) - 1)]
        self.seen.append(context.all_tokens)
        ids = whole[: params.max_new_tokens]
        reason = StopReason.END if ids == whole else StopReason.LENGTH
        return Completion(Span(context, tuple(ids)), (-1.0,) * len(ids), reason, 1.0)


def client_at(url, key="none"):
    return openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_S)


def run_agent(model, agent, engine=None, question=None, samples=1):
    """Return the group of episodes that each await `agent(client)`. By default the embedded engine samples."""
    with ExitStack() as stack:
        proxy = ChatProxy(stack, model[1])

        class Env:
            max_concurrency = None

            async def run(self, question, session):
                async with proxy.episode(question, session) as url, client_at(url) as client:
                    await agent(client)
                return Reward(1.0)

        return run_questions(*model, [question or make_question("Why?")], engine, samples, wrap_env=lambda _: Env())[0]


def user(*parts):
    """Return a user message of texts and other parts."""
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def data_url(content, kind):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def image_url(colour, size=(64, 64), format="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), format)
    return data_url(file.getvalue(), f"image/{format.lower()}")


def image_part(colour, size=(64, 64)):
    return {"type": "image_url", "image_url": {"url": image_url(colour, size)}}
