"""Record what a real vLLM server answers in `served_runs`' run, and give those answers again to the same requests."""

import base64
import copy
import hashlib
import json
from pathlib import Path

import httpx
import msgpack

from mock_servers import Loopback

RECORDING = Path(__file__).with_name("servers") / "vllm_replies.json"
GENERATE, SERVER_INFO = "/inference/v1/generate", "/server_info?config_format=json"
_READ = {
    "model_config": ("multimodal_config", "max_model_len", "dtype", "logprobs_mode"),
    "parallel_config": ("world_size", "data_parallel_size"),
    "scheduler_config": ("max_num_seqs",),
}


def _key(route, body):
    """Hash a request. Pixels count only by shape, as their last bits depend on the CPU; the log-probs check them."""
    if route != GENERATE:
        return f"{route} {body.get('method', '')}".strip()
    body = copy.deepcopy(body)
    if features := body.get("features"):
        del features["mm_hashes"]
        for kind, items in features["kwargs_data"].items():
            unpacked = (msgpack.unpackb(base64.b64decode(item), ext_hook=lambda _, raw: len(raw)) for item in items)
            features["kwargs_data"][kind] = list(unpacked)
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]


class Recorder(Loopback):
    def __init__(self, url):
        super().__init__()
        self._url, self._replies = url, {}

    def answer(self, route, body):
        method = "GET" if route in ("/health", "/version", "/weight_info", SERVER_INFO) else "POST"
        response = httpx.request(method, self._url + route, json=body, timeout=300, trust_env=False)
        reply = kept = response.json() if response.content else None
        if route == SERVER_INFO:  # the rest describes the machine
            config = reply["vllm_config"]
            kept = {"vllm_config": {part: {key: config[part][key] for key in keys} for part, keys in _READ.items()}}
        if body.get("method") == "get_model_inspection":
            kept = {"results": [reply["results"][0].partition("\n")[0]]}
        self._replies[_key(route, body)] = kept
        return response.status_code, reply

    def save(self, path):
        entries = (
            f"{json.dumps(key)}:{json.dumps(r, separators=(',', ':'))}" for key, r in sorted(self._replies.items())
        )
        path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


class Replay(Loopback):
    """A request that was not recorded is refused. Versions are each run's own, and so are put in."""

    def __init__(self, path=RECORDING):
        super().__init__()
        self.replies, self.version = json.loads(path.read_text()), "default"

    def answer(self, route, body):
        if (key := _key(route, body)) not in self.replies:
            return 400, {"error": "not recorded; run `make test-engines-all RECORD=1`"}
        reply = copy.deepcopy(self.replies[key])
        if route == "/update_weight_version":
            self.version = body["new_version"]
        if route == "/weight_info":
            reply["weight_version"] = self.version
        for span in (s for c in (reply["choices"] if route == GENERATE else ()) for s in c["weight_versions"]):
            span["version"] = self.version
        return 200, reply
