"""The calls that models write, and what the tools make of them. No model is loaded."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from reelrl.config import load_settings
from reelrl.envs.tools import Toolbox, ToolContext, open_tools
from reelrl.errors import InputError
from reelrl.media import load_media
from samples import clock_frames, encoded, noise, question, time_shown, write_video
from tool_turns import hermes, run_turns

ZOOM, PICTURE = "image_zoom_in_tool", noise(800, 400)
ASKED = question("<image>What?", [PICTURE], place="here")


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def grounding(**arguments):
    return f"<grounding>{json.dumps(arguments)}</grounding>"


results = partial(run_turns, asked=ASKED)


def pixels(result):
    (medium,) = result.observation.media
    return np.asarray(medium.frames[0]).tolist()


def crop(*box):
    return np.asarray(PICTURE.crop(box)).tolist()


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (hermes(ZOOM, bbox_2d=[100, 250, 200, 500], label="sign", img_idx=0), []),
        (hermes(ZOOM, bbox=[80, 100, 160, 200]), ["tools.unit=pixels"]),
        (hermes(ZOOM, bbox_2d=[20, 25, 40, 50]), ["tools.unit=view_pixels"]),
        ("I wonder.</think>\n" + xml(ZOOM, bbox_2d=[100, 250, 200, 500], img_idx=0), ["tools.format=xml"]),
        (grounding(bbox_2d=[0.1, 0.25, 0.2, 0.5], source="original_image"), ["tools.format=grounding"]),
    ],
)
def test_each_format_and_unit_cuts_the_same_pixels_from_the_original(reply, settings):
    shrunk = question("<image>", [{"bytes": encoded(PICTURE), "resized_width": 100, "resized_height": 50}])
    for asked in [ASKED] if "tools.unit=view_pixels" in settings else [ASKED, shrunk]:
        (result,) = results([reply], "data.image.max_pixels=20000", *settings, asked=asked)
        assert pixels(result) == crop(80, 100, 160, 200) and result.calls[0].error is None


def test_a_crop_can_be_zoomed_into_and_a_box_is_clamped():
    boxes = [
        ([0.5, 0.5, 1.2, 1.1], "original_image"),
        ([0, 0, 0.5, 0.5], "observation_1"),
        ([0, 0, 1, 1], "observation_3"),
    ]
    first, second, third = results([grounding(bbox_2d=box, source=s) for box, s in boxes], "tools.format=grounding")
    assert (pixels(first), pixels(second)) == (crop(400, 200, 800, 400), crop(400, 200, 600, 300))
    assert (
        second.observation.parts[0] == "Observation 2:\n" and "observation_1 or observation_2" in third.calls[0].error
    )


def test_a_box_on_a_padded_strip_is_found_in_the_original():
    strip = noise(2000, 10)  # shown with as much white again, above and below
    (result,) = results([hermes(ZOOM, bbox_2d=[0, 500, 50, 1000])], asked=question("<image>", [strip]))
    assert pixels(result) == np.asarray(strip.crop((0, 5, 100, 10))).tolist()


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (hermes(ZOOM, bbox_2d=[0, 0, 1000, 2]), "too small or too thin"),
        (hermes(ZOOM, bbox_2d=[0.1, 0.1, 0.9, 0.9]), "from 0 to 1000"),
        (hermes(ZOOM, bbox_2d=[500, 0, 100, 500]), "left before its right"),
        (hermes(ZOOM, bbox_2d=[1100, 0, 1200, 500]), "outside the image"),
        (hermes(ZOOM, bbox_2d=[0, 0, 4000, 3000]), "outside the image"),
        (hermes(ZOOM, bbox_2d=[0, 0, float("nan"), 500]), "finite number"),
        (hermes(ZOOM, bbox_2d=[0, 0, 10**400, True]), "finite number"),
        (hermes(ZOOM, bbox_2d="__import__('os')"), "four numbers"),
        (hermes(ZOOM, bbox_2d=[0, 0, 500, 500], img_idx=1), "from 0 to 0"),
        (hermes("crop_video", start_time=0, end_time=1), f'no tool "crop_video"; use {ZOOM}'),
        ("<tool_call>{'name': 1}</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "x", "arguments": [1]}', "must be {"),
        ("<tool_call>" + "[" * 500 + "]" * 500, "nested too deeply"),
        ("<tool_call><function=x><parameter=a>1</function></tool_call>", "each parameter"),
    ],
)
def test_a_bad_call_gets_an_error(reply, error):
    (result,) = results([reply])
    assert error in result.calls[0].error and not result.observation.media
    assert "".join(result.observation.parts) == f"<tool_response>\nError: {result.calls[0].error}\n</tool_response>"


def test_no_mangled_call_raises():
    rng, replies = random.Random(0), []
    for _ in range(600):
        text = rng.choice([hermes, xml])(ZOOM, bbox_2d=[100, 250, 200, 500], img_idx=0)
        start = rng.randrange(len(text))
        junk = rng.choice(["", "-", "e999", "null", '"\\ud800"', "[]", "{}", "<", "\n", ".5"])
        replies.append(text[:start] + junk + text[start + rng.randrange(4) :])
    calls = [vars(call) for result in results(replies) for call in result.calls]
    assert 100 < sum(call["error"] is not None for call in calls) < len(calls)
    assert json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()


def test_which_calls_count():
    good = hermes(ZOOM, bbox_2d=[0, 0, 500, 500])
    thought, answered, many = results([f"<think>{good}</think>No.", f"{good}<answer>a</answer>", good * 9])
    assert not thought.calls and not answered.calls
    assert len(many.observation.media) == 4 and "only the first 4" in many.calls[-1].error


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """30 frames in the first second, then one a second."""
    times = [i / 30 for i in range(30)] + list(range(1, 10))
    return write_video(tmp_path_factory.mktemp("clip") / "uneven.mp4", clock_frames(times), times)


@pytest.mark.parametrize(
    ("start", "end", "times"), [(5, 7, [5, 6, 7]), (5.2, 5.3, [5]), (8, 99, [8, 9]), (1, 9, [1, 5, 9])]
)
def test_a_clip_has_true_times_from_the_rows_own_video(uneven, start, end, times):
    call = hermes("crop_video", video_path="other.mp4", start_time=start, end_time=end)
    (result,) = results(
        [call], "tools.clip_frames=3", "data.video.max_frames=2", asked=question("<video>", videos=[uneven])
    )
    assert list(result.observation.media[0].timestamps) == times
    assert [time_shown(frame) for frame in result.observation.media[0].frames] == pytest.approx(times, abs=0.15)


def test_a_clip_stays_within_the_video_and_the_rows_span(uneven):
    calls = [hermes("get_video_clip_frame", start_time=a, end_time=b) for a, b in ((-1, 2), (3, 3), (50, 60), (0, 9))]
    whole = results(calls[:3], asked=question("<video>", videos=[uneven]))
    assert ["0 or more" in whole[0].calls[0].error, "after it" in whole[1].calls[0].error] == [True, True]
    assert whole[2].calls[0].error == "the video ends at 10 s"
    part = question("<video>", videos=[{"video": str(uneven), "video_start": 2, "video_end": 4}])
    late, clamped = results(calls[2:], asked=part)
    assert late.calls[0].error == "the video ends at 4 s" and clamped.observation.media[0].timestamps == (2, 3, 4)


def test_times_from_a_cut_are_the_same_in_the_prompt_and_in_a_clip(uneven):
    from_cut = "data.video.timestamps=from_cut"
    part = question("<video>", videos=[{"video": str(uneven), "video_start": 3, "video_end": 6}])
    (shown,) = load_media(part, load_settings([from_cut]).data)
    assert shown.timestamps == (0, 1, 2, 3) and shown.describe()["time_offset"] == 3
    calls = [hermes("crop_video", start_time=a, end_time=b) for a, b in ((1, 2), (0, 99), (3, 4), (8, 9))]
    inner, whole, late = results(calls[:3], from_cut, asked=part)
    (clip,) = inner.observation.media
    assert clip.timestamps == (1, 2) and list(map(time_shown, clip.frames)) == pytest.approx([4, 5], abs=0.15)
    assert whole.observation.media == [replace(shown, taken_from=0)] and late.calls[0].error == "the video ends at 3 s"
    open_ended = question("<video>", videos=[{"video": str(uneven), "video_start": 3}])
    assert results(calls[3:], from_cut, asked=open_ended)[0].calls[0].error == "the video ends at 7 s"
    between = question("<video>", videos=[{"video": str(uneven), "video_start": 3.2, "video_end": 3.4}])
    assert load_media(between, load_settings([from_cut]).data)[0].timestamps == (0,)


@pytest.mark.slow
def test_tools_share_an_episodes_state_whichever_worker_runs_them():
    tools = "tools.use=[toy_tools:note, toy_tools:recall, toy_tools:misbehave]"
    settings = load_settings(["rollout.max_turns=9", "tools.workers=2", tools])
    first, second = (ToolContext(ASKED, [], None) for _ in range(2))
    with open_tools(settings) as opened:
        toolbox = Toolbox(opened, "", settings)

        def run(context, name, **arguments):
            return toolbox.run(context, toolbox.format.find(hermes(name, **arguments)), 0).observation.parts[1]

        assert list(opened[0].parameters["properties"]) == ["state"]
        assert [run(first, "note", state="a"), run(second, "note", state="x")] == ["1", "1"]
        for name, arguments in (
            ("note", {"state": "raise"}),
            ("note", {"state": "lock"}),
            ("misbehave", {"how": "die"}),
        ):
            assert run(first, name, **arguments).startswith("Error")
        assert run(first, "note", state="b") == "2"
        assert [run(first, "recall"), run(second, "recall")] == ["a b", "x"]


def test_a_clip_from_a_list_of_frames(uneven):
    asked = question("<video>", videos=[uneven])
    frames = replace(asked.media[0], source=tuple(map(encoded, clock_frames([i / 2 for i in range(10)]))))
    (result,) = results([hermes("crop_video", start_time=1, end_time=2)], asked=replace(asked, media=(frames,)))
    assert (
        [time_shown(frame) for frame in result.observation.media[0].frames]
        == list(result.observation.media[0].timestamps)
        == [1, 1.5, 2]
    )


@pytest.mark.slow
def test_users_tools_get_typed_arguments_and_return_text_images_and_video():
    calls = [
        xml("rotate", angle=90, label="007"),
        xml("echo", text="1", loud=True),
        hermes("flicker"),
        xml("rotate", angle="x"),
    ]
    turned, echoed, video, bad = results(calls, "tools.use=[toy_tools:rotate, toy_tools:echo, toy_tools:flicker]")
    assert (
        turned.observation.parts[1] == "00790"
        and pixels(turned) == np.asarray(PICTURE.rotate(90, expand=True)).tolist()
    )
    assert json.loads(echoed.observation.parts[1]) == {"text": "1", "loud": True, "extra": {"place": "here"}}
    assert video.observation.media[0].timestamps == (1, 2) and video.observation.media[0].frames[1].getpixel(
        (0, 0)
    ) == (200, 200, 200)
    assert bad.calls[0].error.startswith("angle: Input should be a valid integer")


@pytest.mark.slow
def test_a_users_tool_that_fails_costs_only_its_call():
    calls = [hermes("misbehave", how=how) for how in ("hang", "die", "raise", "empty", "timeless")]
    errors = [r.calls[0].error for r in results(calls, "tools.use=toy_tools:misbehave", "tools.timeout_s=1")]
    for error, expected in zip(
        errors, ("timed out after 1 s", "status 3", "KeyError", "without pixels", "not seconds"), strict=True
    ):
        assert expected in error


@pytest.mark.parametrize("result", ["Red", "<tool_response>\nRed\n</tool_response>"])
def test_a_traces_result_is_wrapped_once(result):
    turns = [("user", "<image>"), ("assistant", "A call"), ("tool", result)]
    with open_tools(settings := load_settings(["rollout.max_turns=2"])) as tools:
        offered = Toolbox(tools, "", settings).offer(question([{"role": r, "content": c} for r, c in turns], [PICTURE]))
    assert offered.conversation[-1] == {"role": "user", "content": "<tool_response>\nRed\n</tool_response>"}


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        (["tools.use=zom"], "", "did you mean zoom"),
        (["tools.use=[zoom, zoom]"], "", "two tools named"),
        (["tools.use=toy_tools:missing"], "", "toy_tools:missing, which can't be used"),
        (["tools.use=toy_tools:untyped"], "", "JSON types"),
        (["tools.observation=none"], "", "must hold {result}"),
        (["tools.format=grounding", "tools.use=toy_tools:echo"], "", "can call only zoom"),
        ([], "Use <tool_call> to zoom.", "row 7: .* set tools.unit"),
        ([], "Use <grounding> to zoom.", "row 7 .* set tools.format=grounding"),
    ],
)
def test_mistakes_are_named(settings, text, message):
    with (
        pytest.raises(InputError, match=message),
        open_tools(s := load_settings(["rollout.max_turns=2", *settings])) as tools,
    ):
        Toolbox(tools, "", s).offer(question(f"<image>{text}", [PICTURE]))
