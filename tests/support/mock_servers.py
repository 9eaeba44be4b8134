"""Servers on loopback that speak the engines' routes: one that runs a text model, and one that replays a recording."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (answer := self.server.owner.receive(self.path, json.loads(content or "{}"))) is None:
            return self.connection.shutdown(socket.SHUT_RDWR)
        status, reply = answer[0], json.dumps(answer[1]).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client that gave up is no fault here."""


class Loopback:
    """`answer(route, body)` gives (status, reply). A test's `meddle` may answer first, or give False to hang up."""

    def __init__(self, port=0):
        self.requests, self.meddle = [], lambda route, body: None
        self._listener = _Listener(("127.0.0.1", port), _Handler)
        self._listener.owner, self.url = self, f"http://127.0.0.1:{self._listener.server_port}"

    def receive(self, route, body):
        self.requests.append((route, body))
        if (found := self.meddle(route, body)) is False:
            return None
        return found or self.answer(route, body)

    def bodies(self, route):
        return [body for asked, body in self.requests if asked == route]

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()


class MockSglang(Loopback):
    """It samples from plain transformers, and keeps SGLang's limits."""

    def __init__(self, folder, port=0, context=512):
        super().__init__(port)
        self._folder, self._context, self._lock = folder, context, threading.Lock()
        self.release = "1.0.1"
        self.restart()

    def restart(self):
        self.model, self.version = AutoModelForCausalLM.from_pretrained(self._folder), "default"

    def answer(self, route, body):
        with self._lock:
            match route:
                case "/ready" | "/abort_request":
                    return 200, {}
                case "/server_info":
                    facts = {"version": self.release, "dtype": "float32", "tp_size": 1, "page_size": 1}
                    sizes = {"max_req_input_len": self._context - 6, "max_total_num_tokens": 10**6}
                    return 200, facts | sizes | {"allow_auto_truncate": False, "enable_deterministic_inference": True}
                case "/model_info":
                    return 200, {"architectures": self.model.config.architectures, "weight_version": self.version}
                case "/update_weights_from_disk" if not body:
                    return 400, {"error": "model_path is required"}
                case "/update_weights_from_disk":
                    for path in Path(body["model_path"]).glob("*.safetensors"):
                        assert not self.model.load_state_dict(load_file(path), strict=False).unexpected_keys
                    self.version = body["weight_version"]
                    return 200, {"success": True}
                case "/generate":
                    return self._generate(body["input_ids"], body["sampling_params"])
            return 404, {"detail": "Not Found"}

    @torch.no_grad()
    def _generate(self, prompt, sampling):
        if len(prompt) > self._context - 6 or len(prompt) + sampling["max_new_tokens"] > self._context:
            return 400, {"error": {"message": "too long"}}
        random, ids, logprobs = torch.Generator().manual_seed(sampling["sampling_seed"]), [], []
        while len(ids) < sampling["max_new_tokens"] and not set(ids[-1:]) & set(sampling["stop_token_ids"]):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            scores = (logits / (sampling["temperature"] or 1)).log_softmax(-1)
            ids.append(
                int(scores.exp().multinomial(1, generator=random) if sampling["temperature"] else scores.argmax())
            )
            logprobs.append([float(scores[ids[-1]]), ids[-1], None])
        finish = {"type": "stop" if ids[-1] in sampling["stop_token_ids"] else "length"}
        meta = {"finish_reason": finish, "prompt_tokens": len(prompt), "weight_version": self.version}
        return 200, {"output_ids": ids, "meta_info": meta | {"output_token_logprobs": logprobs}}
