"""The python tool, in real sandboxes."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import reelrl
from reelrl.config import load_settings
from reelrl.envs.tools import open_tools
from reelrl.errors import InputError
from reelrl.media import load_media
from samples import clock_frames, encoded, noise, question, time_shown, write_video
from sandboxes import bwrap  # noqa: F401
from scripted import ScriptedEngine, run_group
from tool_turns import hermes, run_turns

pytestmark = pytest.mark.usefixtures("bwrap")
PICTURE, TIMES = noise(300, 200), [i / 4 for i in range(16)]
ASKED = question("<image>What?", [PICTURE])
ON = ["rollout.max_turns=9", "tools.use=[python, zoom, clip]"]


def call(name="python", **arguments):
    return hermes(name, **arguments)


def results(replies, *arguments, asked=ASKED):
    return run_turns(replies, *ON, *arguments, asked=asked)


def text(result):
    return "".join(part for part in result.observation.parts[1:-1] if isinstance(part, str))


def shown(result):
    return [medium.frames[0] for medium in result.observation.media]


def test_code_reads_the_original_and_earlier_results_and_returns_text_and_images():
    shrunk = question("<image>", [{"bytes": encoded(PICTURE), "resized_width": 30, "resized_height": 20}])
    code = "print(len(images))\nshow(np.asarray(images[1])[::-1])\nimages[0].crop((0, 0, 40, 30))"
    _, result = results([call("image_zoom_in_tool", bbox_2d=[0, 0, 500, 500]), call(code=code)], asked=shrunk)
    flipped, corner = shown(result)
    assert text(result) == "2" and corner.tobytes() == PICTURE.crop((0, 0, 40, 30)).tobytes()
    assert np.array_equal(flipped, np.asarray(PICTURE)[:100, :150][::-1])


@pytest.mark.slow
def test_whatever_goes_wrong_in_the_code_is_a_result_for_the_model():
    cases = {
        "print('before')\nimages[3]": 'before\n  File "<code>", line 2, in <module>\n    images[3]',
        "def (": "SyntaxError",
        "'\ud800'": "UnicodeEncodeError",
        "bytearray(400 * 2**20)": "MemoryError",
        "import os; os.kill(1, 9); os._exit(3)": "exited with 3",
        "for _ in range(5): images[0].show()": "at most 4 images",
        "show(images[0].crop((0, 0, 0, 0)))": "no pixels",
        "import os; os.write(3, b'\\xff' * 8)": "too large",
        "import reelrl": "No module named 'reelrl'",
        "print('x' * 10**5); 1 / 0": "ZeroDivisionError",
    }
    found = results([*(call(code=code) for code in cases), call(code=None)], "tools.python_memory_mb=300")
    for result, expected in zip(found, [*cases.values(), "code must be"], strict=True):
        assert expected in result.calls[0].error and len(text(result)) < 4100 and not shown(result)


@pytest.mark.slow
def test_code_that_hangs_is_ended_with_what_it_printed():
    (result,) = results([call(code="print('begun'); import time; time.sleep(999)")], "tools.timeout_s=5")
    assert result.calls[0].error == "the code ran for over 5 s\nbegun"


@pytest.mark.slow
def test_calls_share_nothing_and_repeat_their_random_numbers():
    code = (
        "import os, random\nprint(os.listdir(), random.random(), np.random.rand(), hash('a'))\nopen('f', 'w').close()"
    )
    first, second, silent = results([call(code=code), call(code=code), call(code="pass")])
    assert text(first) == text(second) and text(first).startswith("[] 0.") and "nothing" in text(silent)


@pytest.mark.slow
def test_videos_and_clips_are_files_whose_frames_have_the_times_of_the_prompt(tmp_path):
    path = tmp_path / "label-cat.mp4"
    write_video(path, clock_frames(TIMES), [time + 5 for time in TIMES])
    path.chmod(0o600)
    code = "for video in videos:\n  time, frame = next(read_frames(video, 2.25))\n  print(time)\n  show(frame)"
    leak = "print('label-cat' in open('/proc/self/mountinfo').read() + str(videos), len(list(read_frames(videos[0]))))"
    replies = [call("crop_video", start_time=2, end_time=3), call(code=code), call(code=leak)]
    _, frames, whole = results(replies, asked=question("<video>", videos=[str(path)]))
    assert text(frames) == "2.25\n2.25" and [time_shown(frame) for frame in shown(frames)] == [2.25, 2.25]
    assert text(whole) == "False 16"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cut", "edited", "frames"])
def test_code_sees_only_the_prompts_frames_of_a_video_that_is_not_shown_whole(tmp_path, kind):
    write_video(path := tmp_path / "v.mp4", clock_frames(TIMES), TIMES)
    video = {"cut": {"video": str(path), "video_start": 1, "video_end": 3}, "edited": str(path)}.get(kind)
    asked = question("<video>", videos=[video or [encoded(frame) for frame in clock_frames(TIMES[:3])]])
    if kind == "edited":
        asked = replace(asked, media=(replace(asked.media[0], edits=((reelrl.shuffle_frames, (1,)),)),))
    (medium,) = load_media(asked, load_settings([]).data)
    (result,) = results([call(code="[[t, int(np.sum(f))] for t, f in read_frames(videos[0])]")], asked=asked)
    expected = [[time, int(np.sum(frame))] for time, frame in zip(medium.timestamps, medium.frames, strict=True)]
    assert json.loads(text(result)) == expected


@pytest.mark.slow
def test_frames_of_a_rotated_video_are_upright_as_in_the_prompt(tmp_path):
    write_video(path := tmp_path / "v.mp4", [noise(96, 64)] * 4, TIMES[:4], rotation=90)
    asked = question("<video>", videos=[str(path)])
    (medium,) = load_media(asked, load_settings([]).data)
    (result,) = results([call(code="next(read_frames(videos[0]))[1]")], asked=asked)
    assert np.abs(np.asarray(shown(result)[0], int) - np.asarray(medium.frames[0])).mean() < 10


def fake_bwrap(monkeypatch, folder, script):
    """Put a script in bubblewrap's place, or nothing."""
    monkeypatch.setattr(sys, "prefix", str(folder))
    monkeypatch.setenv("PATH", str(folder))
    if script:
        (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bwrap").chmod(0o755)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "no bwrap on PATH; run `make harbor`"),
        ("echo 'bwrap: Unknown option --size' >&2; exit 1", "--size; run `make harbor`"),
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "namespace; it needs user namespaces"),
    ],
)
def test_a_missing_or_unusable_bubblewrap_is_refused_when_the_tools_are_opened(monkeypatch, tmp_path, script, message):
    fake_bwrap(monkeypatch, tmp_path, script)
    with pytest.raises(InputError, match=f"tools.use has python, but .*{message}"), open_tools(load_settings(ON)):
        pass
    with open_tools(load_settings(ON[:1])) as tools:
        assert "python" not in [tool.name for tool in tools]


@pytest.mark.slow
def test_an_episode_is_shown_the_codes_image_and_a_failed_sandbox_is_its_error(make_policy, monkeypatch, tmp_path):
    policy, settings = make_policy("qwen3_vl", *ON, "rollout.max_new_tokens=200")
    turns, asked = [call(code="images[0].resize((96, 64))"), "a"], question("<image>What?", [noise(64, 64)])
    (episode,) = run_group(policy, settings, asked, turns).episodes
    assert episode.observations[0].media.descriptions[0]["width"] == 96 and episode.reward.error is None

    class Breaking(ScriptedEngine):
        async def generate(self, context, params, seed):
            fake_bwrap(monkeypatch, tmp_path, "echo 'bwrap: out of namespaces' >&2; exit 1")
            return await super().generate(context, params, seed)

    (episode,) = run_group(policy, settings, asked, Breaking(policy.family.tokenizer, turns)).episodes
    assert episode.reward.value is None and "out of namespaces" in episode.reward.error
