"""An environment's changes to media, and the geometry that a medium's description gives a reward."""

from dataclasses import replace

import pytest
from PIL import Image

from cluster import on_ranks, train_rank
from reelrl.config import load_settings
from reelrl.errors import ReelError, Unusable
from reelrl.jobs.placement import _cost_of_moving
from reelrl.media import load_media
from reelrl.media.edits import shuffle_frames
from reelrl.media.load import load_clip
from reelrl.models.families import load_family
from reelrl.models.source import ModelSource
from reelrl.types import Reward
from runs import assert_same_metrics, distance, train, weights
from samples import clock_frames, encoded, load_medium, noise, question, time_shown, write_video
from scripted import run_questions

DATA = load_settings().data


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("clip") / "a.mp4", clock_frames(range(8), (128, 64)), range(8))
    return question("<video><image>", [noise(32, 32)], [path])


def test_shuffled_frames_keep_their_timestamps_in_the_prompt_and_in_clips(video):
    def times(medium):
        return [round(time_shown(frame)) for frame in medium.frames]

    (plain, image), shuffled = load_media(video, DATA), video.edit_media(shuffle_frames, 1)
    mixed, same_image = load_media(shuffled, DATA)
    assert mixed.timestamps == plain.timestamps and same_image == image
    assert times(mixed) != sorted(times(mixed)) == times(plain) == [*range(8)]
    assert times(load_clip(shuffled.media[0], 0, 9, 8, DATA)) == times(mixed)
    assert times(load_media(video.edit_media(shuffle_frames, 2), DATA)[0]) != times(mixed)


def test_the_original_does_not_show_what_an_edit_has_hidden():
    asked = question("<image>", [{"bytes": encoded(noise(80, 40)), "resized_width": 40, "resized_height": 20}])
    (medium,) = load_media(asked.edit_media(lambda m: replace(m, frames=(Image.new("RGB", (40, 20)),))), DATA)
    assert medium.original is None and medium.describe()["original_size"] == [80, 40]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.nothing, "AttributeError"),
        (lambda m: m.frames, "must return a Medium of the kind video"),
        (lambda m: replace(m, frames=list(m.frames)), "a tuple of Pillow images"),
        (lambda m: replace(m, frames=()), "at least one frame"),
        (lambda m: replace(m, frames=m.frames[::2]), "a rising timestamp for each frame"),
        (lambda m: replace(m, timestamps=m.timestamps[::-1]), "a rising timestamp for each frame"),
    ],
)
def test_a_faulty_edit_stops_the_run_with_its_line(video, edit, message):
    with pytest.raises(ReelError, match=message) as raised:
        load_media(video.edit_media(edit), DATA)
    assert f"test_edits.py:{edit.__code__.co_firstlineno}" in str(raised.value)
    assert not isinstance(raised.value, Unusable)


@pytest.mark.slow
@pytest.mark.parametrize("edited", [(), (0, 1), (2, 3)])
def test_episodes_with_the_same_edit_share_a_prompt_and_stay_on_their_rank(make_policy, video, edited):
    calls = []

    def counted(medium, seed):
        calls.append(medium.kind)
        return shuffle_frames(medium, seed)

    class Shuffling:
        max_concurrency = None

        async def run(self, question, session):
            if session.sample in edited:
                session.reset(question.edit_media(counted, 7))
            await session.chat(question.messages)
            return Reward(1.0)

    policy, settings = make_policy("qwen3_vl")
    (group,) = run_questions(policy, settings, [video], ["a"], samples=4, wrap_env=lambda env: Shuffling())
    assert calls == (["video", "image"] if edited else [])
    assert len({episode.spans[0] for episode in group.episodes}) == 1 + bool(edited)
    assert (_cost_of_moving(group) == float("inf")) == bool(edited)


async def shuffle_every_other(question, session):
    await session.start(question.edit_media(shuffle_frames, session.group_seed) if session.sample % 2 else question)
    return await session.score()


@pytest.mark.slow
def test_two_ranks_train_on_edited_media_as_one_does(run_arguments, tmp_path):
    given = f"env.function={__file__}:shuffle_every_other", "train.prompts_per_step=6", "train.steps=1"
    one = train(run_arguments("one", *given))
    assert_same_metrics(on_ranks(2, train_rank, run_arguments("two", *given))[0], one)
    train(run_arguments("plain", *given[1:]))
    first, second, plain = (weights(tmp_path / name) for name in ("one", "two", "plain"))
    assert distance(first, second) < 0.01 * distance(first, plain)


def test_a_description_has_the_sources_size_whatever_it_was_decoded_to(video, tmp_path):
    frames, small = clock_frames(range(4), (128, 64)), "data.video.max_pixels=2048"
    turned = write_video(tmp_path / "turned.mp4", frames, range(4), rotation=90)
    webp = encoded(frames[0], "WEBP", save_all=True, append_images=frames[1:])
    for source, size in ((video.media[0].source, [128, 64]), (turned, [64, 128]), (webp, [128, 64])):
        found = load_medium("video", source, small).describe()
        assert found["original_size"] == size == [2 * found["width"], 2 * found["height"]]
    strip = load_medium("video", [encoded(noise(800, 2))], sample_fps=1).describe()
    assert (strip["original_size"], strip["coverage"], strip["height"]) == ([800, 2], [1, 0.25], 8)
    (exif := Image.Exif())[0x0112] = 6
    photo = load_medium("image", encoded(noise(80, 40), "JPEG", exif=exif)).describe()
    assert (photo["original_size"], photo["exif_orientation"]) == ([40, 80], 6)


@pytest.mark.parametrize(("name", "unit"), [("qwen2_5_vl", "view_pixels"), ("qwen3_5", "thousandths")])
def test_a_family_adds_the_size_that_its_processor_got_and_its_unit(model_folder, name, unit):
    family, asked = load_family(ModelSource(name, model_folder(name))), question("<image>", [noise(333, 150)])
    (medium,) = load_media(asked, load_settings(["data.image.max_pixels=20000"]).data)
    media = family.encode(asked, [medium]).media
    (found,), (_, height, width) = media.descriptions, media.inputs["image_grid_thw"][0].tolist()
    size = [side * family.config.vision_config.patch_size for side in (width, height)]
    assert (found["view_size"], found["original_size"], found["box_unit"]) == (size, [333, 150], unit)
    assert list(family.as_seen(medium).frames[0].size) == size
