"""Check the rollout engine. A running server is queried; one that the run would start only has to be installed."""

import subprocess

from reelrl.checks.preflight.planned_run import PlannedRun, PreflightWarning
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers.delta.sender import check_receivers
from reelrl.engines.servers.pool import KINDS, ServerPool, raise_problems, run_problems
from reelrl.engines.servers.processes import Placement, interpreter
from reelrl.errors import InputError, count

HEADS = {"num_attention_heads": "attention", "linear_num_key_heads": "linear-attention"}
# It prints the package's version without importing it, which would take many seconds.
_PRINT_VERSION = """
import importlib.metadata, importlib.util, sys
if importlib.util.find_spec(name := sys.argv[1]):
    print(next((found.version for found in importlib.metadata.distributions(name=name)), "of an unknown version"))
"""


def tensor_parallel(run: PlannedRun) -> str:
    """Check that `rollout.tensor_parallel` divides the model's attention heads."""
    size, config = run.settings.rollout.tensor_parallel, run.family.config.get_text_config()
    heads = {name: getattr(config, key, None) for key, name in HEADS.items()}
    kv_heads = getattr(config, "num_key_value_heads", None) or heads["attention"] or 1
    choices = ", ".join(
        str(n) for n in range(1, kv_heads + 1) if all((h or n) % n == 0 for h in (kv_heads, *heads.values()))
    )
    setting = f"rollout.tensor_parallel (GEN_TP) is {size}"
    for name, number in (({"key-value": kv_heads} if size % kv_heads else {}) | heads).items():
        if number and number % size:
            raise InputError(
                f"{setting}, which does not divide the model's {number} {name} heads; choose from {choices}"
            )
    if size > kv_heads:
        raise PreflightWarning(
            f"{setting}, over the model's {kv_heads} key-value heads, so that their cache is held twice; "
            f"choose from {choices}"
        )
    if size > 1 and run.settings.rollout.engine == "embedded":
        raise PreflightWarning(
            f"{setting}, and no server is started; set it to 1, or name one in rollout.engine (ROLLOUT_ENGINE)"
        )
    return f"{size} divides the {count(kv_heads, 'key-value head')}"


def engine(run: PlannedRun) -> str:
    """Check that the engine's version can serve this model and its media. A running server also limits the context."""
    settings, name = run.settings, run.settings.rollout.engine
    if name == "embedded":
        return "embedded"
    kind, media = KINDS[name], run.data.media if run.has_data else set()
    if not settings.rollout.url:
        problems = run_problems(run.family, settings, media, Placement.beside(run.launch, settings))
        command = [python := interpreter(settings), "-c", _PRINT_VERSION, name]
        if not (release := subprocess.run(command, capture_output=True, text=True).stdout.strip()):
            problems.append(
                f"{python} has no {name}; install it in an environment of its own, and set server.python, "
                "or set rollout.engine=embedded"
            )
        elif reason := kind.releases.refusal(release):
            problems.append(f"{python} has {reason}")
        raise_problems(problems)
        if warning := kind.releases.warning(release):
            raise PreflightWarning(warning)
        return f"{kind.title} {release} is installed for {python}, and starts with the run"
    pool = ServerPool(run.stack, run.model.folder, run.family, media, Ranks(), settings)
    check_receivers(pool, settings)
    if run.has_data:
        run.encoder.guard.limit = pool.limit.within(settings.rollout.context)
    releases = sorted({server.release for server in pool.servers})
    warnings = [warning for release in releases if (warning := kind.releases.warning(release))]
    if (context := pool.limit.context or 0) < (settings.rollout.context or 0):
        warnings.append(
            f"rollout.context is {settings.rollout.context}, and a server has only {context}; restart it with more"
        )
    if warnings:
        raise PreflightWarning(". Also, ".join(warnings))
    served = f"{count(len(pool.servers), 'server')} of {kind.title} {' and '.join(releases)}"
    return f"{served}, with a context of {context:,}"
