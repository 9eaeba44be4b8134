"""`data.max_prompt_tokens`, and the truncation of text prompts."""

import pytest

from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.media import load_media
from reelrl.models.families import load_family
from reelrl.models.source import ModelSource
from reelrl.rollout.encoding import Encoder
from reelrl.types import Skip
from runs import lines, train
from samples import noise, question, row, write_rows

LONG = question(" ".join(map(str, range(100))))


@pytest.fixture(scope="module")
def encode(model_folder):
    family = load_family(ModelSource("qwen3_5", model_folder("qwen3_5")))

    def encode(asked, *arguments):
        settings = load_settings(arguments)
        return Encoder(family, [], settings).encode_prompt(asked, load_media(asked, settings.data), 20)

    encode.decode = family.tokenizer.decode
    return encode


@pytest.mark.parametrize("limit", ["data.max_prompt_tokens=101", "rollout.context=121"])
def test_a_text_prompt_is_cut_on_the_side_that_is_asked_for(encode, limit):
    whole = encode(LONG).span.tokens
    left, middle, right = (encode(LONG, limit, f"rollout.overlong=truncate_{s}") for s in ("left", "middle", "right"))
    assert left.span.tokens == whole[-101:] and middle.span.tokens == whole[:50] + whole[-51:]
    kept, ending, closing = encode.decode(right.span.tokens).partition("<|im_end|>")
    assert len(right.span.tokens) == 101 and encode.decode(whole).startswith(kept) and "0 1 2 3" in kept
    assert closing == encode.decode(whole).partition(ending)[2] == "\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert [(event.action, event.reason) for event in left.events] == [
        ("truncated", f"from {len(whole)} to 101 tokens, at the left")
    ]


def test_a_prompt_at_the_limit_stays_and_a_longer_one_gets_the_policy(encode):
    length = len(encode(LONG).span.tokens)
    at_limit = encode(LONG, f"data.max_prompt_tokens={length}", "rollout.overlong=truncate_left")
    assert len(at_limit.span.tokens) == length and not at_limit.events
    over, message = f"data.max_prompt_tokens={length - 1}", f"row 7: its {length} prompt tokens exceed data.max_prompt"
    assert len(encode(LONG, over, "rollout.overlong=truncate_left").span.tokens) == length - 1
    for policy in ("shrink", "skip"):
        assert message in encode(LONG, over, f"rollout.overlong={policy}").reason
    with pytest.raises(InputError, match=message):
        encode(LONG, over, "rollout.overlong=stop")
    assert isinstance(encode(LONG, "data.max_prompt_tokens=5", "rollout.overlong=truncate_right"), Skip)


def test_a_prompt_with_media_is_shrunk_and_never_cut(encode):
    asked, limit = question("<image>Why?", [noise(512, 512)]), "data.max_prompt_tokens=100"
    prompt = encode(asked, limit, "rollout.overlong=truncate_left")
    assert prompt.span == encode(asked, limit).span and prompt.span.end <= 100
    assert [event.action for event in prompt.events] == ["shrunk"]
    assert isinstance(
        encode(question(f"<image>{LONG.text}", [noise(64, 64)]), limit, "rollout.overlong=truncate_left"), Skip
    )


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "sft"])
def test_each_truncated_row_is_counted_and_recorded(run_arguments, tmp_path, job):
    shard = write_rows(tmp_path / "rows.parquet", [row(text) for text in (LONG.text, "Why?", LONG.text + "?", "How?")])
    given = f"data.train={shard}", "data.max_prompt_tokens=60", "rollout.overlong=truncate_left", "train.steps=1"
    (line,) = train(run_arguments("run", *given), job)
    assert (line["rows/truncated"], line["rows/skipped"]) == (2, 0)
    (path,) = (tmp_path / "run/trajectories").iterdir()
    cut = [group for group in lines(path) if group.get("notes")]
    assert [(len(group["prompt_ids"]), group["notes"][0]["action"]) for group in cut] == [(60, "truncated")] * 2
