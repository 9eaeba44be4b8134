"""`reelrl serve MODEL_OR_RUN` answers the official OpenAI client."""

import asyncio
import gc
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
import pytest

from agents import client_at, data_url, image_part, image_url, user
from reelrl.cli import engines
from reelrl.config import load_settings
from reelrl.envs.proxy.requests import read_request
from reelrl.errors import InputError
from reelrl.jobs import launch
from reelrl.jobs.serve import ServedModel, serve_chat
from reelrl.types import Span
from runs import lines, train
from samples import SMALL_MEDIA, noise_video, row, write_rows
from scripted import event_loop


@contextmanager
def serving(*arguments, **variables):
    """Yield the base URL of a server, which has to end cleanly on SIGTERM."""
    command = [sys.executable, "-m", "reelrl", "serve", *map(str, arguments), "model.device=cpu", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield url
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read() and process.wait() == 0


def video(url):
    return {"type": "video_url", "video_url": {"url": url}}


async def check_a_served_model(url, clip, outside):
    async with client_at(url, "wrong") as client:
        with pytest.raises(openai.AuthenticationError):
            await client.models.list()
    async with client_at(url, "secret") as client:
        (model,) = [each.id async for each in client.models.list()]

        async def ask(*parts, **options):
            options = {"temperature": 0, "max_tokens": 8} | options
            return await client.chat.completions.create(model=model, messages=[user(*parts, "Why?")], **options)

        def texts(completion):
            return [choice.message.content for choice in completion.choices]

        frames = [image_url(colour, format="JPEG") for colour in ("red", "blue", "red", "green")]
        in_one_url = "data:video/jpeg;base64," + ",".join(frame.partition(",")[2] for frame in frames)
        media = ["", image_part("red"), video(data_url(clip.read_bytes(), "video/mp4")), video(f"file://{clip}")]
        media += [video(in_one_url), {"type": "video", "video": frames}]
        alone = [await ask(part) for part in media]
        assert list(map(texts, await asyncio.gather(*map(ask, media)))) == list(map(texts, alone))
        text, image, sent, named, joined, listed = ((each.usage.prompt_tokens, texts(each)) for each in alone)
        assert sent == named and joined == listed and text[0] < image[0] < listed[0] < sent[0]
        fewer = await ask(media[3], extra_body={"media_io_kwargs": {"video": {"num_frames": 2}}})
        assert text[0] < fewer.usage.prompt_tokens < listed[0]

        first, again, other = [texts(await ask(temperature=1, n=3, seed=seed)) for seed in (1, 1, 2)]
        assert first == again != other and len(set(first)) == 3
        assert texts(await ask(temperature=1, extra_body={"top_k": 1})) == text[1]
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in await ask(stream=True)]) == text[1][0]
        assert (await ask(max_tokens=20, extra_body={"min_tokens": 20})).usage.completion_tokens == 20

        for path in (outside, clip.parent / ".." / outside.name, clip.parent / "link.mp4"):
            with pytest.raises(openai.BadRequestError, match="not a file under the server's --media-root"):
                await ask(video(f"file://{path}"))
        with pytest.raises(openai.BadRequestError, match="presence_penalty is not supported"):
            await ask(presence_penalty=1)
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
            await ask("x" * 5000)


@pytest.mark.slow
def test_a_model_answers_text_images_and_videos_with_the_requests_sampling(model_folder, tmp_path):
    (root := tmp_path / "media").mkdir()
    clip, outside = noise_video(root / "a clip.mp4", 8), noise_video(tmp_path / "outside.mp4", 2)
    (root / "link.mp4").symlink_to(outside)
    arguments = model_folder("qwen3_5"), "data.video.max_pixels=4096", "rollout.max_new_tokens=4", "--media-root", root
    with socket.socket() as unfinished, serving(*arguments, ROLLOUT_API_KEY="secret") as url:
        unfinished.connect(("127.0.0.1", urlsplit(url).port))  # is still being read when the server is stopped
        head = "POST /v1/chat/completions HTTP/1.1", "Host: here", "Authorization: Bearer secret", "Content-Length: 9"
        unfinished.sendall("\r\n".join([*head, "", "{"]).encode())
        asyncio.run(check_a_served_model(url, clip, outside))


@pytest.mark.slow
def test_a_run_is_served_from_its_newest_checkpoint_as_eval_samples_it(run_arguments, tmp_path):
    val = write_rows(tmp_path / "val.parquet", [row("Why?")])
    arguments = run_arguments(
        "run", f"data.val={val}", "model.lora.rank=4", "train.lr=0.1", "run.skip_checks=[release]"
    )
    train(arguments)
    paths = [launch.evaluate(load_settings([*arguments, *more]))[1] for more in ([], ["eval.checkpoint=start"])]
    trained, untrained = (lines(path)[0]["episodes"][0]["text"] for path in paths)
    with serving(tmp_path / "run") as url, openai.OpenAI(base_url=url, api_key="none") as client:
        completion = client.chat.completions.create(model="any", messages=[user("Why?")], temperature=0)
    assert completion.choices[0].message.content == trained != untrained


@pytest.mark.slow
def test_requests_join_a_running_batch_and_only_the_kv_cache_keeps_any_of_them(make_policy):
    options = "rollout.repeatable=false", "rollout.batch_tokens=600", "rollout.batch_rows=4", "model.feature_cache_mb=0"
    policy, settings = make_policy("qwen3_vl", *options, *SMALL_MEDIA)

    def spans():
        gc.collect()
        return sum(type(each) is Span for each in gc.get_objects())

    async def ask(shade, length):
        body = {"messages": [user(image_part((shade, 0, 0)))], "max_tokens": length, "min_tokens": 2}
        return await model.complete(*read_request(json.dumps(body | {"temperature": 0}).encode()))

    async def overtake():
        policy.stop_ids[:] = policy.family.placeholder_ids[:1]  # so that no reply ends by itself
        long = asyncio.create_task(ask(0, 400))
        while not model._engine._scheduler:
            await asyncio.sleep(0)
        await ask(1, 2)
        return long.cancel()

    with event_loop() as loop:
        model, counts = ServedModel("tiny", policy, settings, loop), []
        assert loop.run(overtake())
        for first in (10, 70):
            loop.run_all(ask(shade, 2) for shade in range(first, first + 60))
            counts.append(spans())
    assert counts[1] <= counts[0] + 4


@pytest.mark.parametrize(
    ("arguments", "port", "served"),
    [
        (["org/model"], None, "chat"),
        (["embedded"], None, "chat"),
        (["vllm"], 8000, "chat"),
        (["vllm"], None, "rollouts"),
        (["embedded", "rollout.engine=sglang"], None, "rollouts"),
        (["vllm/config.yaml"], None, "rollouts"),
        (["missing.yaml"], None, "rollouts"),
        (["model.path=org/model", "rollout.engine=vllm"], None, "rollouts"),
        ([], None, "rollouts"),
    ],
)
def test_settings_that_name_vllm_or_sglang_start_those(arguments, port, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for engine in ("embedded", "vllm"):
        (tmp_path / engine).mkdir()
        (tmp_path / engine / "config.yaml").write_text(f"rollout.engine: {engine}")
    started = []
    for kind in ("chat", "rollouts"):
        monkeypatch.setattr(engines, f"_serve_{kind}", lambda *_, kind=kind: started.append(kind))
    engines.serve(arguments, port=port)
    assert started == [served]


def test_what_cannot_be_served_is_refused_before_a_model_loads(tmp_path, monkeypatch):
    def refusal(*arguments):
        with pytest.raises(InputError) as caught:
            serve_chat(str(tmp_path), arguments, "127.0.0.1", 0, None, print)
        return str(caught.value)

    assert "has no config.json" in refusal()
    assert "remove rollout.engine" in refusal("rollout.engine=vllm")
    monkeypatch.setattr("reelrl.jobs.serve.is_loopback", lambda listener: False)
    assert "set $ROLLOUT_API_KEY" in refusal()
    (tmp_path / "run.json").write_text("{}")
    assert "has no checkpoint yet" in refusal()
