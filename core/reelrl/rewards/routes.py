"""Choose the rewards for each data source from `reward.routes`."""

from __future__ import annotations

import logging
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from reelrl.errors import InputError, suggest
from reelrl.rewards.grounding_rules import GROUNDING_RULES
from reelrl.rewards.rules import RULES, infer_rule
from reelrl.rewards.verl_scorers import scorer_for
from reelrl.types import Question

if TYPE_CHECKING:
    from reelrl.config.schema import RewardSettings

NAMES = (*RULES, *GROUNDING_RULES, "format", "judge", "verl", "function", "auto")
Route = dict[str, float]  # the weight of each reward
log = logging.getLogger(__name__)


class Routes:
    """Routes gives each source its weighted rewards."""

    def __init__(self, settings: RewardSettings) -> None:
        """Raise InputError for a route that names an unknown reward, or one whose settings are missing."""
        self._settings = settings
        self.names = {name for route in settings.routes.values() for name in route}
        for source, route in settings.routes.items():
            for name in route:
                if name not in NAMES:
                    raise InputError(f"reward.routes gives {source} the unknown reward {name}; {suggest(name, NAMES)}")
            if "function" in route and not settings.all_functions:
                raise InputError(f"reward.routes sends {source} to your function; set reward.function")
            if "judge" in route and not (settings.judge.url and settings.judge.model):
                raise InputError(
                    f"reward.routes sends {source} to a judge; set reward.judge.url and reward.judge.model"
                )

    def for_source(self, source: str) -> Route:
        """Return the source's route as the settings name it, which may include `auto`."""
        routes, default = self._settings.routes, "function" if self._settings.all_functions else "auto"
        matches = (route for pattern, route in routes.items() if fnmatchcase(source, pattern))
        return routes.get(source) or next(matches, {default: 1.0})

    def for_question(self, question: Question) -> Route:
        """Return the question's route, with the rule that fits its ground truth in place of `auto`."""
        return {infer_rule(question) if n == "auto" else n: w for n, w in self.for_source(question.source).items()}

    def check_sources(self, sources: Collection[str]) -> None:
        """Refuse the sources whose verl scorer is missing, and warn about a route or a function that scores none."""
        for source in sorted(sources):
            self.check_verl_source(source)
        for pattern in self._settings.routes:
            if not any(source == pattern or fnmatchcase(source, pattern) for source in sources):
                log.warning(f"reward.routes has {pattern}, which matches no data_source; {suggest(pattern, sources)}")
        self.warn_if_function_is_unused(sources)

    def check_verl_source(self, source: str) -> None:
        """Raise InputError if the source is routed to `verl`, and its scorer is not available."""
        if "verl" in self.for_source(source):
            scorer_for(source)

    def warn_if_function_is_unused(self, sources: Collection[str]) -> None:
        """Warn if the user has set a function, and the routes send all of these sources elsewhere."""
        if self._settings.all_functions and sources and not any("function" in self.for_source(s) for s in sources):
            key = "reward.function" if self._settings.function else "reward.functions"
            log.warning(
                f"{key} scores no data_source, because reward.routes covers them all; "
                "set reward.routes={} to use it for every source, or name `function` in a route"
            )
