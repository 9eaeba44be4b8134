"""`reelrl serve-env`, as OpenEnv's own client and validator see it."""

import base64
import io
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from PIL import Image

from environments import served
from reelrl.config import load_settings
from reelrl.envs.openenv.connection import OpenEnvServer
from reelrl.envs.openenv.served_dataset import ServedDataset, ServedEpisode
from releases import reelrl, run
from runs import lines, train
from samples import noise_video, question

SECRET = "heliotrope"
OPENENV = Path(sys.executable).with_name("openenv")
PIXELS = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
REWARD = """
def score(solution_str, ground_truth):
    if "boom" in solution_str:
        raise ValueError(ground_truth)
    return float(solution_str.endswith(ground_truth))
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiz")
    Image.fromarray(PIXELS).save(folder / f"{SECRET}.png")
    noise_video(folder / "clip.mp4", 4)
    (folder / f"{SECRET}.mp4").write_bytes(b"\0" * 99)
    media = [{"images": [f"{SECRET}.png"]}, {"videos": ["clip.mp4"]}, {"videos": [f"{SECRET}.mp4"]}]
    rows = [
        {"id": f"{SECRET}{i}", "prompt": "Which?", "answer": SECRET, "note": SECRET, **m} for i, m in enumerate(media)
    ]
    for name, own in (("train", rows[:2]), ("val", rows)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    (folder / "reward.py").write_text(REWARD)
    data = [f"data.{name}={folder}/{name}.jsonl" for name in ("train", "val")]
    return [*data, f"reward.function={folder}/reward.py:score", "reward.workers=1", "rollout.max_turns=2"]


@pytest.fixture(scope="module")
def url(settings):
    with served(*settings) as found:
        yield found


def client(url):
    from openenv.core import GenericEnvClient

    return GenericEnvClient(url).sync()


def pixels(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))


@pytest.mark.slow
def test_the_official_client_plays_an_episode_with_images(url):
    assert url.startswith("http://127.0.0.1:")
    with client(url) as env:
        first = env.reset(seed=0, episode_id="mine")
        assert "image_zoom_in_tool" in first.observation["text"] and first.observation["text"].count("<image>") == 1
        assert (pixels(first.observation["images"][0]) == PIXELS).all()
        call = {"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [0, 0, 500, 500]}}
        second = env.step({"text": f"<tool_call>{json.dumps(call)}</tool_call>"})
        assert not second.done and (pixels(second.observation["images"][0]) == PIXELS[:32, :48]).all()
        assert env.state() == {"episode_id": "mine", "step_count": 1}
        last = env.step({"text": SECRET})
        assert (last.done, last.reward, last.metadata) == (True, 1, {"accuracy": 1})
        video = env.reset(seed=1).observation
        assert video["text"].count("s:<image>") == len(video["images"]) > 1
        assert env.step({"text": "no idea"}).reward == 0


def test_the_original_image_is_the_first_image_also_after_a_video(settings, tmp_path):
    asked = question("<video><image>Which?", [Image.fromarray(PIXELS)], [noise_video(tmp_path / "clip.mp4", 2)])
    with ExitStack() as stack:
        episode = ServedEpisode(ServedDataset(stack, load_settings([*settings, "tools.format=grounding"])), asked)
        (crop,) = episode.step('<grounding>{"bbox_2d": [0, 0, 0.5, 0.5], "source": "original_image"}').images
    assert np.array_equal(pixels(crop), PIXELS[:32, :48])


@pytest.mark.slow
def test_the_schema_has_the_digest_that_earlier_runs_recorded(url):
    """A run against this server resumes only while the digest stays the same."""
    digest = OpenEnvServer(load_settings([f"env.url={url}"])).digest
    assert digest == "552a58c0ffa9370083ec95a9118c735d153e37a326bb16a830fdd502a183ff6a"


def test_a_package_from_an_earlier_version_finds_its_import():
    from reelrl.envs.openenv import serving
    from reelrl.rollout.environments.serving import packaged

    assert packaged is serving.packaged


def test_nothing_that_it_sends_holds_the_answer(url):
    sent = [httpx.get(f"{url}/{route}").text for route in ("metadata", "schema", "state", "openenv.yaml")]
    refused = [httpx.post(f"{url}/reset", json={"seed": 2, "split": "val"})]
    refused += [
        httpx.post(f"{url}/reset", json={"split": "test"}),
        httpx.post(f"{url}/step", json={"action": {"text": ""}}),
    ]
    assert [reply.status_code for reply in refused] == [500, 400, 400]
    with client(url) as env:
        sent += [env.reset(seed=0), env.state(), env.step({"text": "wrong"}), env.state()]
        with pytest.raises(RuntimeError, match="no episode is open"):
            env.step({"text": "a second guess"})
        sent += [env.reset(seed=1), env.step({"text": '<tool_call>{"name": "crop_video"}</tool_call>'})]
        with pytest.raises(RuntimeError, match="the reward failed") as failure:
            env.step({"text": "boom"})
    assert SECRET not in repr([sent, [reply.text for reply in refused], failure.value])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_openenv_validates_the_server_and_the_package(url, settings, tmp_path):
    assert "Verdict: PASS" in run(OPENENV, "validate", url)
    reelrl("serve-env", *settings, "--package", tmp_path)
    assert "Verdict: PASS" in run(OPENENV, "validate", tmp_path, "--level", "static")
    assert yaml.safe_load(httpx.get(f"{url}/openenv.yaml").text)["app"] == "app:app"
    assert "/ws" in run(sys.executable, "-c", "from app import app; print([r.path for r in app.routes])", cwd=tmp_path)
    assert "can't listen on" in reelrl("serve-env", *settings, "--port", url.rpartition(":")[2], code=2)


@pytest.mark.slow
def test_it_can_be_trained_against_with_no_field_named(url, run_arguments, tmp_path):
    history = train(
        run_arguments("run", f"env.url={url}", "env.val_episodes=3", "env.val_reset={split: val}", "train.steps=1")
    )
    assert (history[0]["val/questions"], history[0]["val/rows/skipped"], history[1]["reward/mean"]) == (2, 1, 0)
    assert {line["modality"] for line in lines(tmp_path / "run/trajectories/train_000001.jsonl")} == {"image"}
