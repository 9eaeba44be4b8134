"""Remember which contexts lie in the KV cache, so that a prompt or an earlier turn is not computed again."""

from collections.abc import Container, Iterable

from reelrl.engines.kv_cache import KVCache
from reelrl.engines.prefill import Prefix, prefill
from reelrl.models.policy import Policy
from reelrl.types import Span


class PrefixCache:
    """The PrefixCache holds prefixes of one weight version, until their slots are wanted for something else."""

    def __init__(self, policy: Policy, cache: KVCache) -> None:
        self._policy, self._cache = policy, cache
        self._prefixes: dict[Span, Prefix] = {}  # the least recently used first, and a prompt after all its turns

    def __len__(self) -> int:
        return len(self._prefixes)

    def longest(self, context: Span) -> Span | None:
        """Return the last span on the context's path that is cached. Of a reply, the last few tokens are not."""
        return next((span for span in reversed(context.path) if span in self._prefixes), None)

    def missing(self, context: Span) -> int:
        """Return the number of free slots that `get` needs."""
        found = self.longest(context)
        prompt = 0 if found else context.path[0].end
        known = self._prefixes[found].length if found else prompt
        return self._cache.rounded(prompt) + self._cache.rounded(context.end - known)

    def get(self, context: Span) -> Prefix:
        """Return the context's prefix. The prompt is prefilled on its own, so that other turns can share it."""
        found = self.longest(context)
        past = self._prefixes[found] if found else self._extend(Prefix(), context.path[0])
        return past if past.length == context.end else self._extend(past, context)

    def _extend(self, past: Prefix, context: Span) -> Prefix:
        prefix = prefill(self._policy, self._cache, past, context)
        self.store(context, prefix)
        self._cache.release(prefix.extents[len(past.extents) :])
        return prefix

    def store(self, span: Span, prefix: Prefix) -> None:
        """Hold the prefix as that of this span, in place of any other."""
        self._cache.hold(prefix.extents)
        self.evict([span])
        self._prefixes[span] = prefix
        if (prompt := span.path[0]) in self._prefixes:
            self._prefixes[prompt] = self._prefixes.pop(prompt)

    def evict(self, spans: Iterable[Span]) -> None:
        for span in spans:
            if prefix := self._prefixes.pop(span, None):
                self._cache.release(prefix.extents)

    def evict_oldest(self, keep: Container[Span]) -> bool:
        """Evict the least recently used prefix that is not in `keep`, and return whether there was one."""
        if oldest := next((span for span in self._prefixes if span not in keep), None):
            self.evict([oldest])
        return oldest is not None
