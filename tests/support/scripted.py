"""Run episodes against a scripted or an embedded engine, outside of any job."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from reelrl.engines.base import SamplingParams
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.limits import RULES, Limit
from reelrl.envs.function import FunctionEnv
from reelrl.envs.tools import open_tools
from reelrl.event_loop import EventLoop
from reelrl.rewards import Scorer
from reelrl.rollout.encoding import Encoder
from reelrl.rollout.scheduler import run_groups
from reelrl.rollout.session import SessionContext
from reelrl.types import Completion, Span, StopReason

PATIENCE_S = 20  # for an event that has to come; only a test that fails waits this long


class ScriptedEngine:
    """Each turn is text, which gets an end token, or ids. The last one repeats. `seen` has each request's ids."""

    def __init__(self, tokenizer, turns):
        self.turns = [[*tokenizer.encode(t), tokenizer.eos_token_id] if isinstance(t, str) else t for t in turns]
        self.seen = []

    def count_episodes(self, change):
        pass

    async def generate(self, context, params, seed):
        self.seen.append(context.all_tokens)
        whole = self.turns[min(len(context.path) // 2, len(self.turns) - 1)]
        ids = whole[: params.max_new_tokens]
        reason = StopReason.END if ids == whole else StopReason.LENGTH
        return Completion(Span(context, tuple(ids)), (-1.0,) * len(ids), reason, 1.0)


@contextmanager
def event_loop():
    with ExitStack() as stack:
        yield EventLoop(stack)


def generate(policy, settings, requests, params):
    """Sample with the embedded engine. For each (context, seeds), returns a Completion for each seed."""
    with event_loop() as loop:
        engine = EmbeddedEngine(policy, settings.rollout, loop)
        found = iter(loop.run_all([engine.generate(c, params, seed) for c, seeds in requests for seed in seeds]))
        return [[next(found) for _ in seeds] for _, seeds in requests]


def run_group(policy, settings, question, engine=None, samples=1, params=None, rule=None):
    """The question's group, or its Skip, with the settings' tools and reward. `rule` names a row of RULES.

    `engine` is an Engine, or a list of turns for a ScriptedEngine. By default the embedded engine samples.
    """
    return run_questions(policy, settings, [question], engine, samples, params, rule)[0]


def run_questions(policy, settings, questions, engine=None, samples=1, params=None, rule=None, wrap_env=None):
    """Like `run_group`, for several questions at once. `wrap_env` takes the FunctionEnv, and returns the Env to use."""
    family, params = policy.family, params or SamplingParams(settings.rollout.max_new_tokens)
    with ExitStack() as stack:
        loop, encoder = EventLoop(stack), Encoder(family, stack.enter_context(open_tools(settings)), settings)
        stack.callback(encoder.loader.close)
        if rule:
            encoder.guard.limit = Limit(settings.rollout.context, RULES[rule])
        if isinstance(engine, list):
            engine = ScriptedEngine(family.tokenizer, engine)
        engine = engine or EmbeddedEngine(policy, settings.rollout, loop)
        scorer = stack.enter_context(closing(Scorer(settings.reward)))
        scorer.set_run(settings)
        encoder.keeps_media = scorer.needs_media
        env = FunctionEnv(stack, settings, encoder.toolbox, scorer, family.view_size)
        params = replace(params, stop_text=encoder.toolbox.stop_text)
        shared = SessionContext(engine, encoder, loop, params, settings.rollout.max_turns)
        seeds = [range(number * samples, (number + 1) * samples) for number in range(len(questions))]
        return loop.run(run_groups(wrap_env(env) if wrap_env else env, shared, questions, seeds))


class GateKeeper:
    """An Env that runs another, and opens the gate of `toy_tools.wait_at` once this many episodes have finished."""

    def __init__(self, env, gate, episodes):
        self._env, self._gate, self._remaining, self.max_concurrency = env, gate, episodes, env.max_concurrency

    async def run(self, question, session):
        reward = await self._env.run(question, session)
        self._remaining -= 1
        if not self._remaining:
            (self._gate / "open").touch()
        return reward
