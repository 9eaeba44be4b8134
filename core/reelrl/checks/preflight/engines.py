"""Checks on the servers: those that run already are asked, and those that the trainer would start are only found."""

import subprocess

from reelrl.checks.preflight.subject import Doubt, Subject
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers.pool import KINDS, ServerPool, check_run
from reelrl.engines.servers.processes import Placement, interpreter
from reelrl.errors import InputError, count

HEADS = {"num_attention_heads": "attention", "linear_num_key_heads": "linear-attention"}
_FIND = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def tensor_parallel(subject: Subject) -> str:
    size, config = subject.settings.rollout.tensor_parallel, subject.family.config.get_text_config()
    heads = {name: getattr(config, key, None) for key, name in HEADS.items()}
    shared = getattr(config, "num_key_value_heads", None) or heads["attention"] or 1
    choices = ", ".join(
        str(n) for n in range(1, shared + 1) if all((h or n) % n == 0 for h in (shared, *heads.values()))
    )
    setting = f"rollout.tensor_parallel (GEN_TP) is {size}"
    for name, number in (({"key-value": shared} if size % shared else {}) | heads).items():
        if number and number % size:
            raise InputError(
                f"{setting}, which does not divide the model's {number} {name} heads; choose from {choices}"
            )
    if size > shared:
        raise Doubt(
            f"{setting}, over the model's {shared} key-value heads, so that their cache is held twice; "
            f"choose from {choices}"
        )
    if size > 1 and subject.settings.rollout.engine == "embedded":
        raise Doubt(f"{setting}, and no server is started; set rollout.engine (ROLLOUT_ENGINE)")
    return f"{size} divides the {count(shared, 'key-value head')}"


def engine(subject: Subject) -> str:
    settings, name = subject.settings, subject.settings.rollout.engine
    if name == "embedded":
        return "embedded"
    title, media = KINDS[name].title, subject.data.media if subject.has_data else set()
    if not settings.rollout.url:
        check_run(subject.family, settings, media, Placement.beside(subject.launch, settings))
        if subprocess.run([python := interpreter(settings), "-c", _FIND, name], capture_output=True).returncode:
            raise InputError(
                f"{python} has no {name}; install it in an environment of its own, and set server.python, "
                "or set rollout.engine=embedded"
            )
        return f"{title} is installed for {python}, and starts with the run"
    pool = ServerPool(subject.stack, subject.model.folder, subject.family, media, Ranks(), settings)
    if subject.has_data:
        subject.encoder.guard.limit = pool.limit.within(settings.rollout.context)
    if (context := pool.limit.context or 0) < (settings.rollout.context or 0):
        raise Doubt(
            f"rollout.context is {settings.rollout.context}, and a server has only {context}; restart it with more"
        )
    info = pool.servers[0].info
    return f"{count(len(pool.servers), 'server')} of {title} {info.release}, with a context of {context:,}"
