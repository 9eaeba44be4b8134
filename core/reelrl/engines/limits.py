"""Work out how many tokens an engine lets a request ask for."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class LengthRule:
    """With P prompt tokens, N new ones and a context of C, an engine needs P <= C - prompt and P + N <= C - total."""

    prompt: int
    total: int


RULES = {
    "embedded": LengthRule(prompt=1, total=0),
    "vllm": LengthRule(prompt=1, total=0),
    # Its scheduler refuses longer prompts, and cuts a larger N without saying so. Some versions allow one token more.
    "sglang": LengthRule(prompt=7, total=2),
}


@dataclass(frozen=True)
class Limit:
    """A Limit is an engine's context length, with its rule for how much of that a request may use."""

    context: int | None
    rule: LengthRule

    def room(self, length: int) -> int:
        """Return the most new tokens that may follow this many, or 0 if no request can be made."""
        if self.context is None:
            return sys.maxsize
        return 0 if length > self.context - self.rule.prompt else self.context - self.rule.total - length

    def within(self, context: int | None) -> "Limit":
        """Return the limit that satisfies both this one and the user's `rollout.context`."""
        if context is None or self.context is None:
            return Limit(context or self.context, self.rule)
        longest, most = min(self.context - self.rule.prompt, context - 1), min(self.context - self.rule.total, context)
        context = min(self.context, context)
        return Limit(context, LengthRule(context - longest, context - most))
