"""Count the bytes that rollouts hold on the host: they follow the prompts, and not the samples of a group."""

import gc
import json
import threading
import tracemalloc
import weakref
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText

from mock_servers import MockSglang, _Handler
from oracle import encode
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import SamplingParams
from reelrl.engines.servers import sglang
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.request_body import CHUNK_BYTES, Base64, JsonBody
from reelrl.rollout import loading
from reelrl.rollout.encoding import Encoder
from reelrl.trainer.runner import ModelRunner
from samples import encoded, noise, question
from scripted import PATIENCE_S, event_loop, run_group

LARGE = ["data.video.max_pixels=262144", "data.video.max_frames=64", "rollout.context=100000"]
BYTES_PER_TOKEN = 2 * 32 * 32 * 3  # a token of Qwen3-VL's stands for 32 by 32 pixels of two frames


def video(frames, side):
    entry = {"video": [{"bytes": encoded(noise(side, side, seed))} for seed in range(frames)], "sample_fps": 1}
    return question("<video>What happens?", videos=[entry])


class DrainingSglang(MockSglang):
    """It keeps none of a large request, and answers only when a whole group has arrived, as a busy server would."""

    def __init__(self, folder, samples, prompt_tokens):
        super().__init__(folder, context=10**6)
        together, owner = threading.Barrier(samples, timeout=PATIENCE_S), self
        self.received = []

        class Handler(_Handler):
            def do_POST(self):
                if (size := int(self.headers.get("Content-Length", 0))) < 10**6:
                    return super().do_POST()
                owner.received.append(sum(len(self.rfile.read(min(8192, size - at))) for at in range(0, size, 8192)))
                together.wait()
                meta = {"finish_reason": {"type": "stop"}, "prompt_tokens": prompt_tokens}
                meta |= {"weight_version": owner.version, "output_token_logprobs": [[-1.0, 30, None]]}
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"output_ids": [30], "meta_info": meta}).encode())

        self._listener.RequestHandlerClass = Handler
        self.meddle = lambda route, body: (400, {"error": sglang.HANDSHAKE}) if "image_data" in body else None

    def restart(self):
        self.model, self.version = AutoModelForImageTextToText.from_pretrained(self._folder), "default"


def served_peak(make_policy, folder, run_dir, prompt, samples):
    """Return the most bytes that Python allocates while a server samples a group, and one request's size."""
    with ExitStack() as stack:
        mock = stack.enter_context(DrainingSglang(folder, samples, prompt.end))
        policy, settings = make_policy(folder, "rollout.engine=sglang", f"rollout.url={mock.url}", f"run.dir={run_dir}")
        pool = ServerPool(stack, folder, policy.family, {"video"}, Ranks(), settings)
        engine = ServerEngine(pool, Ranks(), settings, [256], nullcontext)
        engine.load_weights(ModelRunner(policy, settings).weights())
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        pool.loop.run_all(engine.generate(prompt, SamplingParams(2), seed) for seed in range(samples))
        assert len(mock.received) == samples
        return tracemalloc.get_traced_memory()[1], mock.received[0]


@pytest.mark.slow
def test_a_groups_requests_to_a_server_share_one_copy_of_the_media(make_policy, model_folder, tmp_path):
    prompt = encode(*make_policy("qwen3_vl", *LARGE), video(16, 512))
    (few, size), (many, _) = (served_peak(make_policy, model_folder("qwen3_vl"), tmp_path, prompt, n) for n in (2, 16))
    assert size > 10**7 and size < few < 2 * size
    assert many - few < 14 * 4 * CHUNK_BYTES < size  # a few chunks for each further request in flight


def test_a_body_in_chunks_is_the_same_json():
    payload = Base64("QUJD" * CHUNK_BYTES)
    body = {"ids": [1, 2], "stop": '看"\0', "bias": {"5": -1.5}, "none": [], "media": {"a": [payload, Base64("QQ==")]}}

    async def read(content):
        return [chunk async for chunk in content]

    with event_loop() as loop:
        first, retried = loop.run_all(map(read, [content := JsonBody(body)] * 2))
    assert json.loads(b"".join(first)) == body and first == retried
    assert max(map(len, first)) == CHUNK_BYTES and sum(map(len, first)) == int(content.headers["Content-Length"])


def test_the_embedded_engines_samples_share_one_copy_of_the_pixels_and_features(make_policy):
    def held(samples):
        policy, settings = make_policy("qwen3_vl", *LARGE, "reward.workers=1", "rollout.max_new_tokens=2")
        group = run_group(policy, settings, replace(video(4, 128), answer="A"), samples=samples)
        media = [span.media for episode in group.episodes for span in episode.spans if span.media]
        assert len(media) == samples
        tensors = tree_leaves([(dict(own.inputs), policy.features(own)) for own in media])
        return sum(
            {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values()
        )

    assert 32 * BYTES_PER_TOKEN < held(2) == held(16) < 1.1 * 32 * BYTES_PER_TOKEN


@pytest.mark.parametrize(("budget", "ahead"), [(0, 0), (1, 3), (100, 5)])
def test_prompts_are_encoded_ahead_within_the_budget_and_their_frames_freed(make_policy, monkeypatch, budget, ahead):
    monkeypatch.setattr(loading, "DECODE_THREADS", 1)
    policy, settings = make_policy("qwen3_vl", *LARGE, f"data.prefetch_mb={budget}")
    asked = [replace(video(2, 256), id=str(number)) for number in range(5)]  # 0.39 MB each
    frames, threads, load, original = [], [], loading.load_media, policy.family.encode

    def loaded(*arguments):
        media = load(*arguments)
        frames.extend(weakref.ref(frame) for medium in media for frame in medium.frames)
        return media

    monkeypatch.setattr(loading, "load_media", loaded)
    monkeypatch.setattr(
        policy.family, "encode", lambda *given: threads.append(threading.get_ident()) or original(*given)
    )
    encoder = Encoder(policy.family, [], settings)
    with closing(encoder.loader):
        encoder.prefetch_prompts(asked, 4)
        encoder.loader.submit(question("Why?"), lambda *_: 1).result()  # queued behind all that is prefetched
        gc.collect()
        assert len(threads) == ahead and not any(frame() for frame in frames)
        prompts = encoder.encode_prompts(asked, 4)
    assert len(threads) == 5 and threading.get_ident() not in threads
    assert [prompt.question for prompt in prompts] == asked
    assert {prompt.span for prompt in prompts} == {original(asked[0], load(asked[0], settings.data))}
    assert prompts[0].span.media.inputs["pixel_values_videos"].dtype == torch.uint8


def test_a_prompt_that_was_encoded_for_another_reply_length_is_encoded_again(make_policy):
    policy, settings = make_policy("qwen3_vl", *LARGE[:2], "rollout.context=150", "rollout.min_room=100")
    encoder, asked = Encoder(policy.family, [], settings), video(2, 256)
    with closing(encoder.loader):
        encoder.prefetch_prompts([asked], 1)
        (shrunk,), (whole,) = encoder.encode_prompts([asked], 80), encoder.encode_prompts([asked], 1)
    assert shrunk.span.end <= 70 < whole.span.end
