"""Expand environment variables in the paths and names of a settings file."""

import os
import re
from typing import Any

from reelrl.errors import InputError

# Other settings are left alone: a dollar sign belongs in a regular expression or in LaTeX, and a variable's value is
# written to the run's records.
EXPANDED = (
    "model.path",
    "model.revision",
    "data.train",
    "data.val",
    "data.media_root",
    "data.format_prompt",
    "model.chat_template",
    "model.lora.adapter",
    "reward.function",
    "reward.functions",
    "env.function",
    "harbor.python",
    "harbor.kubeconfig",
    "harbor.namespace",
    "server.python",
    "server.weights_dir",
    "tools.use",
    "objective.advantage",
    "objective.loss",
    "parallel.rendezvous",
    "eval.checkpoint",
    "run.project",
    "run.experiment",
    "run.dir",
    "run.branch_from",
)
# Without braces only a name in capitals is a variable, so that a dollar sign in a run's or a file's name stays.
_VARIABLE = re.compile(r"\$(?:\$|\{(?:oc\.env:)?(?P<braced>[^}]*)\}|(?P<bare>[A-Z][A-Z0-9_]*\b))", re.ASCII)


def expand_variables(key: str, value: Any, origin: str) -> Any:
    """Replace `$NAME`, `${NAME}` and Hydra's `${oc.env:NAME}` in a setting. A variable without a value is an error."""

    def lookup(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        if found := os.environ.get(match["braced"] or match["bare"] or ""):
            return found
        raise InputError(
            f"{key} in {origin} holds {match[0]}, which is not a set environment variable; "
            "export it, write the value in its place, or write $$ for a dollar sign"
        )

    def expand(item: Any) -> Any:
        if isinstance(item, dict) and "function" in item:  # an entry of reward.functions
            return item | {"function": expand(item["function"])}
        return _VARIABLE.sub(lookup, item) if isinstance(item, str) else item

    if key not in EXPANDED:
        return value
    return list(map(expand, value)) if isinstance(value, list) else expand(value)
