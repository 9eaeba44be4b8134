"""Episodes whose turns are written out beforehand."""

from contextlib import nullcontext

from reelrl.engines.base import Sampling
from reelrl.engines.limits import RULES, Limit
from reelrl.envs.tools import open_tools
from reelrl.rollout.prompts import Prompter
from reelrl.rollout.turns import play
from reelrl.types import Episode, Skip, StopReason


class ScriptedEngine:
    """Each turn is text, which gets an end token, or ids. The last one repeats."""

    def __init__(self, tokenizer, turns):
        self.turns = [[*tokenizer.encode(t), tokenizer.eos_token_id] if isinstance(t, str) else t for t in turns]
        self.seen = []

    keeping_prompts = staticmethod(nullcontext)

    def generate(self, requests, sampling):
        return [[self.reply(request, sampling) for _ in request.seeds] for request in requests]

    def reply(self, request, sampling):
        history = request.history or Episode([], [], [], 0.0, StopReason.END)
        self.seen.append(request.prompt.ids + history.ids)
        whole = self.turns[min(len(history.observations), len(self.turns) - 1)]
        ids = whole[: request.budget]
        return Episode(
            ids, [True] * len(ids), [-1.0] * len(ids), 1.0, StopReason.END if ids == whole else StopReason.LENGTH
        )


def played(family, settings, question, engine, samples=1, sampling=None, rule=None):
    """The question's group, or its Skip. `engine` may be a list of turns, and `rule` names a row of RULES."""
    engine = ScriptedEngine(family.tokenizer, engine) if isinstance(engine, list) else engine
    sampling = sampling or Sampling(settings.rollout.max_new_tokens)
    with open_tools(settings) as tools:
        prompter = Prompter(family, tools, settings)
        if rule:
            prompter.guard.limit = Limit(settings.rollout.context, RULES[rule])
        (opening,) = prompter.open([question], sampling.max_new_tokens)
        return (
            opening if isinstance(opening, Skip) else play(engine, prompter, [opening], [range(samples)], sampling)[0]
        )
