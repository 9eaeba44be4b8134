"""Run in vLLM's environment: read the bodies of a broadcast, by route, with the classes that its workers use."""

import json
import sys

from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Engine

for route, body in json.load(sys.stdin):
    if route == "/init_weight_transfer_engine":
        print(Engine.init_info_cls(**body["init_info"]).world_size)
    if route == "/update_weights":
        print(*Engine.update_info_cls(**body["update_info"]).names)
