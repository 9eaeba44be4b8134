"""`reelrl serve` runs rollout servers without a trainer, for a trainer that names them in `rollout.url`."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers.delta.receiver import start_receiver
from reelrl.engines.servers.http import read_api_key
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.processes import Placement, gpu_sets
from reelrl.engines.servers.weight_sync import weights_folder
from reelrl.errors import InputError
from reelrl.models.families import load_family
from reelrl.models.source import find_model

POLL_S = 2


def serve(settings: Settings, host: str, announce: Callable[[list[str], list[str]], None]) -> None:
    """Serve until a signal comes. A server that exits is restarted, and its trainer then sends it the weights.

    `announce` gets the servers' addresses, and for deltas that of each one's receiver.
    """
    if settings.rollout.engine == "embedded" or settings.rollout.url:
        raise InputError("to serve, set rollout.engine to vllm or sglang, and leave rollout.url to the trainer")
    if settings.rollout.engine == "sglang" and not read_api_key(settings.server):
        name = settings.server.api_key_env
        raise InputError(f"SGLang takes weights only with a key; set ${name} to the same secret here and for training")
    model = find_model(settings.model)
    with ExitStack() as stack:
        placement = Placement(host, torch.cuda.device_count(), is_colocated=False)
        receivers = []
        if settings.server.transport == "delta":
            servers = len(gpu_sets(settings, placement.gpus))
            port = settings.server.port and settings.server.port + servers
            receivers = [start_receiver(stack, weights_folder(settings), host, port, settings.server)] * servers
        family = load_family(model, settings.data.chat_template_kwargs)
        pool = ServerPool(stack, model.folder, family, set(), Ranks(), settings, placement)
        announce([server.url for server in pool.servers], receivers)
        while True:
            time.sleep(POLL_S)
            if pool.has_exited_server:
                pool.ensure_running()
