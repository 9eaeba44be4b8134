"""How many tokens an engine lets a request ask for."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """With P prompt tokens (media expanded), N new ones and a context of C: P <= C - prompt and P + N <= C - total."""

    prompt: int
    total: int


RULES = {
    "embedded": Rule(prompt=1, total=0),
    "vllm": Rule(prompt=1, total=0),
    # Its scheduler refuses longer prompts, and cuts a larger N without saying so. Some versions allow one token more.
    "sglang": Rule(prompt=7, total=2),
}


@dataclass(frozen=True)
class Limit:
    context: int | None
    rule: Rule

    def room(self, length: int) -> int:
        """The most new tokens after this many; 0 if no request can be made."""
        if self.context is None:
            return sys.maxsize
        return 0 if length > self.context - self.rule.prompt else self.context - self.rule.total - length

    def within(self, context: int | None) -> "Limit":
        """This limit and the user's context at once."""
        if context is None or self.context is None:
            return Limit(context or self.context, self.rule)
        longest, most = min(self.context - self.rule.prompt, context - 1), min(self.context - self.rule.total, context)
        context = min(self.context, context)
        return Limit(context, Rule(context - longest, context - most))
