"""Boxes, points, tracks and time spans: the forms that they are written in, their units, and gaming."""

import json
import random
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from PIL.ImageOps import exif_transpose, invert
from typer.testing import CliRunner

from reelrl.checks.inspection import Inspection
from reelrl.cli import app
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
from reelrl.rewards.grounding import box_iou, multi_box_iou, multi_span_iou, point_accuracy, track_iou
from reelrl.rewards.overlap import iou, spans_iou
from samples import encoded, question, write_video
from scoring import reward_of
from scripted import run_group

BOX, OTHER, FAR = [10, 20, 50, 60], [60, 10, 90, 40], [0, 90, 5, 95]
HALF = [10, 20, 30, 60]  # of BOX
VIDEO_INPUTS = "pixel_values_videos", "video_grid_thw"


@pytest.mark.parametrize(
    "text",
    [
        "[10, 20, 50, 60]",
        "10, 20, 50, 60",
        "It is at (10.0,20.0,50.0,60.0).",
        '```json\n[\n\t{"bbox_2d": [10, 20, 50, 60], "label": "dog 2"}\n]\n```',
        'The answer is:\n```json\n{"bbox_2d": ["10", "20", "50", "60"]}\n```',
        "<think>Not [1, 2, 3, 4].</think><answer>[{'Position': [10, 20, 50, 60], 'Confidence': 0.93}]</answer>",
        "Beside [1, 2, 3, 4]. <answer> (10,20),(50,60) </answer>",
        "<|object_ref_start|>the dog<|object_ref_end|><|box_start|>(10,20),(50,60)<|box_end|>",
        "the dog(10,20),(50,60)",
        "<ref>dog</ref><box>[[10, 20, 50, 60]]</box>",
        "<box>10 20 50 60</box>",
        "<|begin_of_box|>[[10,20,50,60]]<|end_of_box|>",
        r"So \boxed{[10, 20, 50, 60]}",
        '{"y1": 20, "x1": 10, "x2": 50, "y2": 60}',
        "{'xmin': 10, 'ymin': 20, 'xmax': 50, 'ymax': 60}",
    ],
)
def test_each_form_of_a_box_is_read_in_a_reply_and_in_a_ground_truth(text):
    assert (box_iou(text, HALF), box_iou(str(HALF), text)) == (0.5, 0.5)


@pytest.mark.parametrize(
    "truth", [tuple(BOX), [BOX], {"bbox": BOX, "area": 9}, [[10, 20], [50, 60]], list(map(str, BOX)), np.array(BOX)]
)
def test_a_ground_truth_may_be_a_list_or_a_struct(truth):
    assert box_iou(str(HALF), truth) == 0.5


@pytest.mark.parametrize(
    "reply",
    [
        f"{BOX} or {OTHER}",
        f"<answer>{OTHER}</answer><answer>{BOX}</answer>",
        "[50, 60, 10, 20]",
        "[10, 20, 50, 60, 70]",
        "[10, 20, 50]",
        "[1e999, nan, inf, 60]",
        f"<think>{BOX}",
        f"<think>{BOX}</think>I can't tell.",
        f'<tool_call>{{"name": "zoom", "arguments": {{"bbox_2d": {BOX}}}}}</tool_call>',
        "",
    ],
)
def test_a_hedged_broken_or_unfinished_box_scores_nothing(reply):
    assert box_iou(reply, BOX) == 0


def test_a_huge_box_scores_next_to_nothing_even_at_the_images_edge():
    medium = {"original_size": [100, 100]}
    assert box_iou("[0, 0, 100, 100]", BOX, medium) == 0.16
    assert box_iou("[50, 50, 9999, 9999]", [50, 50, 100, 100], medium) < 0.001


def test_a_route_records_the_answer_or_why_there_is_none():
    assert reward_of(f"<answer>{HALF}</answer>", BOX, "box_iou").answer == str(HALF)
    assert reward_of("A dog.", BOX, "box_iou").no_answer == "it gives no box"
    cut_off = reward_of(Response(f"<answer>[{BOX}, [60, 1", is_truncated=True), [BOX], "multi_box_iou")
    assert (cut_off.value, cut_off.no_answer) == (0, "it was cut off inside its answer")


def test_overlaps_equal_a_count_of_cells():
    rng = random.Random(0)
    for _ in range(300):
        a, b, c, d, e = (sorted(rng.sample(range(12), 2)) for _ in range(5))
        one, two = ({(x, y) for x in range(*xs) for y in range(*ys)} for xs, ys in ((a, b), (c, d)))
        assert iou((a[0], b[0], a[1], b[1]), (c[0], d[0], c[1], d[1])) == len(one & two) / len(one | two)
        one, two = {*range(*a), *range(*b)}, {*range(*c), *range(*d), *range(*e)}
        assert spans_iou([a, b], [c, d, e]) == len(one & two) / len(one | two)


def labelled(**boxes):
    return json.dumps([{"bbox_2d": box, "label": label} for label, box in boxes.items()])


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ([OTHER, BOX], [BOX, OTHER], 1),
        ([HALF, OTHER], [BOX, OTHER], 0.75),
        ([BOX], [BOX, OTHER], 0.5),
        ([BOX, BOX], [BOX, OTHER], 0.5),
        ([HALF, BOX, OTHER, FAR], [BOX, OTHER], 0.5),
        ([BOX, OTHER] * 50, [BOX, OTHER], 0.02),
        ("(10,20),(50,60) and (60,10),(90,40)", [BOX, OTHER], 1),
        (labelled(Dog=BOX, cat=OTHER), labelled(dog=BOX, cat=OTHER), 1),
        (labelled(cat=BOX, dog=OTHER), labelled(dog=BOX, cat=OTHER), 0),
        (labelled(puppy=BOX), labelled(dog=BOX), 1),
        ("<answer>No Objects</answer>", [], 1),
        ("```json\n[]\n```", "<answer>None</answer>", 1),
        ("[]", [BOX], 0),
        ([BOX], [], 0),
        ("Hello.", [], 0),
    ],
)
def test_several_boxes_pair_up_and_each_spare_or_missing_one_costs(reply, truth, expected):
    assert multi_box_iou(str(reply), truth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ('[{"point_2d": [30, 40], "label": "dog"}]', BOX, 1),
        ('<point x="30" y="40" alt="dog">dog</point>', "<|box_start|>(10,20),(50,60)<|box_end|>", 1),
        ("click(x=30, y=40)", BOX, 1),
        ('{"x": 30, "y": 61}', BOX, 0),
        ("(30, 40) (31, 41)", [BOX, OTHER], 0.5),
        ("[[70, 20], [30, 40]]", [BOX, OTHER], 1),
        (str([[x, y] for x in range(0, 100, 10) for y in range(0, 100, 10)]), BOX, 0.01),
        ("[30, 40]", [45, 60], 1),  # 25 pixels apart, which is a twentieth of the diagonal
        ("[30, 40]", [46, 60], 0),
        ("[[30, 40], [200, 200]]", [[201, 199], [31, 39]], 1),
        (str(BOX), BOX, 0),
    ],
)
def test_a_point_hits_a_box_or_lies_near_a_point(reply, truth, expected):
    assert point_accuracy(reply, truth, {"original_size": [400, 300]}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ([HALF, OTHER], {"answer": [BOX, OTHER]}, 0.75),
        ([OTHER, BOX], [BOX, OTHER], 0),
        ([BOX], [BOX, OTHER], 0.5),
        ([BOX, OTHER, BOX, OTHER], [BOX, OTHER], 0.5),
        ([BOX, [0] * 4, OTHER], [BOX, [0] * 4, OTHER], 1),
        ([BOX, BOX, OTHER], [BOX, [0] * 4, OTHER], 2 / 3),
        ([[0] * 4] * 3, [BOX, [0] * 4, [0] * 4], 0),
        ([BOX, OTHER], [BOX, None, OTHER], 1 / 3),
        ([{"time": 2.5, "bbox_2d": OTHER}, {"time": 1.0, "bbox_2d": BOX}], {"1": BOX, "2.5": OTHER}, 1),
        ({7: BOX, 9: OTHER}, [{"frame": 7, "bbox": BOX}, {"frame": 8, "bbox": OTHER}], 1 / 3),
        ([{"time": 1, "bbox_2d": box} for box in (BOX, OTHER)], {"1": BOX}, 0),
    ],
)
def test_a_track_is_compared_frame_by_frame(reply, truth, expected):
    assert track_iou(str(reply), truth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>1 to 2</think><answer>B</answer><glue>[(60.0, 70.0), (10, 20)]</glue>", 1),
        ("<answer>10.0 to 20.0</answer>", 0.5),
        ("<answer>10 and 20</answer>", 0.5),
        ("It happens at 10s - 20s and 1:00–1:10.", 1),
        ("between 10 and 20 seconds, and from 60 to 65 seconds", 0.75),
        ('[{"start_time": "00:10", "end_time": "00:20"}, {"start": 60, "end": 70}]', 1),
        (str([[10, 20]] * 9), 0.5),
        ("0 to 1000", 0.02),
        ("[[10, 20], [70, 60]]", 0),
    ],
)
def test_time_spans_score_the_time_that_they_cover(reply, expected):
    assert multi_span_iou(reply, {"answer": "B", "glue": [[10, 20], [60, 70]]}) == pytest.approx(expected)


def test_an_option_and_its_time_spans_are_scored_from_one_reply():
    reply, truth = "<think>So.</think><answer>B</answer><glue>[(10, 15)]</glue>", {"answer": "B", "glue": [[10, 20]]}
    assert reward_of(reply, truth, {"choice": 1, "multi_span_iou": 1}).parts == {"choice": 1, "multi_span_iou": 0.5}


@pytest.mark.slow
@pytest.mark.repository
def test_the_documented_reward_function_gets_the_models_coordinates(make_policy, tmp_path):
    page = (Path(__file__).parents[2] / "docs/rewards.md").read_text().partition("### Grounding in your own reward")[2]
    (file := tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    policy, settings = make_policy("qwen3_vl", f"reward.function={file}:compute_score", "rollout.max_new_tokens=40")
    asked = question("<image>?", [marked((200, 100), BOX)], answer=BOX)
    (episode,) = run_group(policy, settings, asked, ["[50, 200, 250, 600]"]).episodes
    assert (episode.reward.value, episode.reward.accuracy) == pytest.approx((2, 1))


def test_a_threshold_makes_each_overlap_right_or_wrong():
    assert [box_iou(str(HALF), BOX, iou_threshold=threshold) for threshold in (0.5, 0.51)] == [1, 0]
    assert multi_box_iou(str([HALF, FAR]), [BOX, OTHER], iou_threshold=0) == 0.5
    for name in ("temporal_iou", "multi_span_iou"):
        settings = load_settings([f"reward.routes={{test: {name}}}", "reward.grounding.iou_threshold=0.7"])
        with closing(Scorer(settings.reward)) as scorer:
            cases = [(question("?", answer=[0, 10]), Response(reply)) for reply in ("0 to 7", "0 to 6")]
            assert [reward.value for reward in scorer.score(cases)] == [1, 0]


@pytest.mark.parametrize(
    ("truth", "fields"),
    [
        ([100, 50, 300, 150], {}),
        ([250, 250, 750, 750], {"truth_unit": "thousandths"}),
        ([25, 25, 75, 75], {"truth_unit": "percent"}),
        ([0.25, 0.25, 0.75, 0.75], {"truth_unit": "fraction"}),
        ([100, 50, 200, 100], {"truth_format": "xywh"}),
    ],
)
def test_a_row_may_give_its_own_unit(truth, fields):
    medium = {"original_size": [400, 200], "view_size": [56, 28], "box_unit": "view_pixels"}
    assert reward_of(Response("[14, 7, 42, 21]", media=(medium,)), truth, "box_iou", **fields).value == 1


@pytest.mark.parametrize(
    ("name", "truth", "fields", "problem"),
    [
        ("box_iou", "a dog", {}, "has no box"),
        ("multi_box_iou", None, {}, "has no box"),
        ("box_iou", [BOX, OTHER], {}, "has 2 boxes, which multi_box_iou"),
        ("box_iou", [50, 60, 10, 20], {}, "truth_format=xywh"),
        ("box_iou", [0.1, 0.2, 0.5, 0.6], {}, "set reward.grounding.truth_unit"),
        ("box_iou", BOX, {"truth_unit": "fraction"}, "outside 1x1 fraction"),
        ("box_iou", [100, 200, 500, 600], {"width": 200, "height": 200}, "outside 200x200 pixels"),
        ("box_iou", BOX, {"truth_unit": "inches"}, "not one of pixels"),
        ("box_iou", BOX, {"media_index": 1}, "media_index is 1"),
        ("multi_box_iou", [BOX, [1, 2, 3]], {}, "is neither a box"),
        ("track_iou", [{"frame": 1, "bbox": BOX}, {"frame": 1, "bbox": OTHER}], {}, "several boxes for one frame"),
        ("multi_span_iou", [[5, 2]], {}, "does not end after it starts"),
    ],
)
def test_a_ground_truth_that_would_be_misread_is_refused(name, truth, fields, problem):
    settings = load_settings([f"reward.routes={{test: {name}}}"])
    with closing(Scorer(settings.reward)) as scorer, pytest.raises(InputError, match=problem):
        scorer.check(question("?", answer=truth, **fields))


def marked(size, box):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), fill="black")
    return picture


def seen_by(policy, settings, asked):
    """The dark box and the size of the first frame in the pixels that Qwen's tower gets, and the question's group."""
    group = run_group(policy, settings, asked, ["?"])
    inputs, vision = group.prompt.media.inputs, policy.family.config.vision_config
    pixels, grid = ("pixel_values", "image_grid_thw") if "pixel_values" in inputs else VIDEO_INPUTS
    (_, rows, columns), side, merge = inputs[grid][0].tolist(), vision.patch_size, vision.spatial_merge_size
    patches = inputs[pixels][: rows * columns, : side**2].reshape(rows // merge, -1, merge, merge, side, side)
    ys, xs = np.nonzero(patches.permute(0, 2, 4, 1, 3, 5).reshape(rows * side, columns * side).numpy() < 128)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]), (columns * side, rows * side), group


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("case", ["resized", "shrunk", "padded", "video"])
def test_the_box_that_the_model_sees_wins_in_its_own_coordinates(make_policy, tmp_path, model, case):
    size, box = ((6000, 20), [1500, 0, 4500, 20]) if case == "padded" else ((900, 500), [150, 100, 600, 400])
    arguments = ["data.image.max_pixels=200000", "data.video.max_pixels=100000", "rollout.max_new_tokens=40"]
    arguments += ["rollout.context=200"] * (case == "shrunk")
    policy, settings = make_policy(model, "reward.routes={test: box_iou}", *arguments)
    if case == "video":
        asked = question(
            "<video>?", videos=[write_video(tmp_path / "a.mp4", [marked(size, box)] * 2, [0, 1])], answer=box
        )
    else:
        asked = question("<image>?", [marked(size, box)], answer=box)
    dark, view, group = seen_by(policy, settings, asked)
    assert [event.action for event in group.events] == ["shrunk"] * (case == "shrunk")
    reply = dark if model == "qwen2_5_vl" else (dark / (view * 2) * 1000).round().astype(int)
    own, in_pixels = (run_group(policy, settings, asked, [str(b)]).episodes[0].reward for b in (reply.tolist(), box))
    assert own.value > 0.9 and in_pixels.value < 0.7


def score(tmp_path, rows, *arguments):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["score", str(path), "--reply", "reply", "--json", "reward.routes={'*': box_iou}", *arguments]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_ground_truth_may_be_in_the_pixels_that_a_rotated_file_stores(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    (tmp_path / "a.png").write_bytes(encoded(marked((200, 100), BOX), exif=exif))
    with Image.open(tmp_path / "a.png") as stored:
        upright = list(invert(exif_transpose(stored)).getbbox())
    row = {"question": "?", "image": "a.png", "reply": str(upright)}
    rows = [row | {"answer": BOX}, row | {"answer": upright, "truth_unit": "pixels"}]
    assert score(tmp_path, rows, "reward.grounding.truth_unit=stored_pixels")["scores"] == [1, 1]


def test_score_takes_the_size_from_the_image_or_the_row_and_never_guesses_it(tmp_path):
    marked((200, 100), BOX).save(tmp_path / "a.png")
    row = {"question": "?", "answer": BOX, "reply": "[50, 200, 250, 600]"}
    rows = [row | {"image": "a.png"}, row | {"width": 200, "height": 100}, row]
    found = score(tmp_path, rows, "reward.grounding.reply_unit=thousandths")
    assert found["scores"] == [pytest.approx(1), pytest.approx(1), None] and "size is needed" in found["errors"][2]
    assert "set model.path" in score(tmp_path, rows, "reward.grounding.reply_unit=view_pixels")["errors"][0]
    assert score(tmp_path, [row | {"image": "absent.png", "reply": str(HALF)}])["scores"] == [0.5]


@pytest.mark.slow
def test_the_functions_follow_the_runs_settings_and_the_rows_fields(tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "from reelrl import box_iou\n"
        "def f(solution_str, ground_truth, media_info):\n"
        "    own = box_iou(solution_str, ground_truth, media_info, reply_unit='pixels')\n"
        "    return {'score': box_iou(solution_str, ground_truth, media_info), 'own': own}\n"
    )
    marked((200, 100), BOX).save(tmp_path / "a.png")
    marked((64, 64), BOX).save(tmp_path / "b.png")
    row = {"question": "?", "answer": BOX, "reply": "[50, 200, 250, 600]"}
    rows = [row | {"images": ["a.png"], "answer": [10, 20, 40, 40], "truth_format": "xywh"}]
    rows += [row | {"images": ["b.png", "a.png"], "media_index": 1}, row | {"width": 200, "height": 100}]
    settings = f"reward.function={mine}:f", "reward.routes={'*': {box_iou: 1, function: 1}}", "reward.workers=1"
    found = score(tmp_path, rows, *settings, "reward.grounding.reply_unit=thousandths")
    assert found["parts"] == [pytest.approx({"box_iou": 1, "function": 1, "function/own": 0})] * 3


@pytest.mark.slow
def test_score_takes_the_unit_from_the_model(tmp_path, model_folder):
    marked((200, 100), BOX).save(tmp_path / "a.png")
    rows = [{"question": "?", "image": "a.png", "answer": BOX, "reply": "[50, 200, 250, 600]"}]
    assert score(tmp_path, rows, f"model.path={model_folder('qwen3_vl')}")["scores"] == [pytest.approx(1)]


def test_data_check_finds_a_ground_truth_that_is_off_its_image(tmp_path):
    marked((200, 100), BOX).save(tmp_path / "a.png")
    rows = [{"question": "?", "image": "a.png", "answer": str(truth)} for truth in (BOX, [50, 200, 250, 600], "dog")]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = Inspection(str(path), load_settings(["reward.routes={'*': box_iou}"])).check()
    assert [problem["row"] for problem in found.problems] == [2]
    assert [rows for note, rows in found.notes.items() if "outside its image" in note] == [[1]]
