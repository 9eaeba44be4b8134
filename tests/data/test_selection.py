"""File order, a validation split cut from the training rows, limits on the rows, and a system prompt."""

import json
import re
from collections import Counter
from itertools import chain

import pytest

from cluster import on_ranks, train_rank
from reelrl.checks.inspection import Inspection
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.import_sources import open_sources
from reelrl.data.importing import Import
from reelrl.data.stream import Stream
from reelrl.errors import InputError
from reelrl.evidence.bundle import write_bundle
from reelrl.evidence.criteria import Criteria
from reelrl.evidence.recorded import read_arms
from reelrl.jobs import launch
from reelrl.types import no_progress
from runs import distance, lines, train, weights
from samples import encoded, noise, row, write_rows

SOURCES = "bbabbbabab" * 4  # 12 rows of a, and 28 of b


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Forty rows whose ids count up through two files, which are not listed by name, and their row groups."""
    folder = tmp_path_factory.mktemp("rows")
    rows = [row(f"Question {i}", source=source, id=str(i)) for i, source in enumerate(SOURCES)]
    paths = write_rows(folder / "z.parquet", rows[:25], row_group_size=7), write_rows(folder / "a.parquet", rows[25:])
    return f"data.train={json.dumps(list(map(str, paths)))}"


def opened(split, *arguments):
    return Dataset(load_settings(arguments).data, split)


def stream(*arguments, seed=0):
    return Stream(opened("train", *arguments), load_settings(arguments).data, seed)


def ids(questions):
    return [int(question.id) for question in questions]


@pytest.mark.parametrize("blocks", [1, 64])
def test_without_shuffling_rows_come_in_file_order_and_resume_anywhere(files, blocks):
    arguments, expected = (files, "data.shuffle=false", f"data.shuffle_blocks={blocks}"), [*range(40)] * 3
    assert ids(stream(*arguments).take(120)) == expected
    for stop in (1, 14, 25, 40, 53):
        first, second = stream(*arguments), stream(*arguments, seed=1)
        first.take(stop), first.peek(5)
        second.seek(json.loads(json.dumps(first.position)))
        assert ids(second.take(50)) == expected[stop : stop + 50]


def test_weights_interleave_sources_that_each_stay_in_file_order(files):
    drawn = ids(stream(files, "data.shuffle=false", "data.weights={a: 1, b: 1}").take(48))
    own = {name: [i for i, source in enumerate(SOURCES) if source == name] for name in "ab"}
    assert drawn[::2] == own["a"] * 2 and drawn[1::2] == own["b"][:24]


def test_held_out_rows_are_a_share_of_each_source_and_never_train(files):
    arguments = files, "data.val_fraction=0.25"
    val = opened("val", *arguments)
    assert val.rows_by_source == {"a": 3, "b": 7} and ids(val) != sorted(ids(val))[:10]
    for more in ("train.seed=5", "data.shuffle=false"):
        assert ids(opened("val", *arguments, more)) == ids(val)
        drawn = Counter(ids(stream(*arguments, more).take(60)))
        assert drawn == dict.fromkeys(set(range(40)) - set(ids(val)), 2)
    smaller = opened("val", files, "data.val_fraction=0.1")
    assert set(ids(smaller)) < set(ids(val))
    assert len({dataset.digest for dataset in (val, smaller, opened("train", *arguments), opened("train", files))}) == 4


def test_a_rows_questions_stay_together(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(noise(8, 8)))
    pairs = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    rows = [{"id": i, "image": "a.png", "conversations": pairs * (1 + i % 3)} for i in range(12)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    arguments = f"data.train={tmp_path / 'rows.json'}", "data.val_fraction=0.5", "data.shuffle=false"
    train, val = (opened(split, *arguments) for split in ("train", "val"))
    found = [{question.id.partition("#")[0] for question in dataset} for dataset in (train, val)]
    assert len(found[0]) == len(found[1]) == 6 and found[0].isdisjoint(found[1])
    assert len(train) == len(list(train)) == 24 - len(val)
    assert stream(*arguments).take(2 * len(train)) == list(train) * 2


def test_limits_take_the_first_rows_or_random_ones(files):
    assert ids(stream(files, "data.max_train_rows=27", "data.shuffle=false").take(30)) == [*range(27), 0, 1, 2]
    chosen = [set(ids(stream(files, "data.max_train_rows=9", seed=seed).take(40))) for seed in (0, 1)]
    assert chosen[0] == chosen[1] != set(range(9)) and len(chosen[0]) == 9
    assert len(opened("train", files, "data.max_train_rows=99", "data.max_val_rows=1")) == 40
    arguments = files, "data.val_fraction=0.25", "data.max_val_rows=4"
    assert len(val := opened("val", *arguments)) == 4 and len(train := opened("train", *arguments)) == 30
    assert set(ids(val)).isdisjoint(ids(train))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.val_fraction=0.001"], "of 40 rows, data.val_fraction=0.001 leaves none for validation; raise it"),
        (["data.val_fraction=0.999"], "leaves none for training; lower it"),
        (["data.val_fraction=0.1", "data.val=other.parquet"], "both give the validation rows"),
        (["data.val_fraction=0.1", "data.train="], "data.train is not set"),
    ],
)
def test_a_split_that_cant_be_made_is_refused(files, arguments, message):
    with pytest.raises(InputError, match=message):
        opened("val", files, *arguments)


@pytest.mark.slow
def test_check_show_and_import_hold_out_the_same_rows(tmp_path):
    rows = [row(f"Question {i}", source=source, id=str(i)) for i, source in enumerate(SOURCES)]
    path = str(write_rows(tmp_path / "rows.parquet", rows, row_group_size=7))
    settings = load_settings(["data.val_fraction=0.25", "data.system_prompt=Be brief."])
    held_out = sorted(ids(Dataset(settings.data, "val", [path])))
    assert Inspection(path, settings).check().rows == 40
    inspection = Inspection(path, settings, "val")
    found = inspection.check()
    assert (found.rows, found.sources) == (10, {"a": 3, "b": 7})
    assert inspection.show(held_out[-1])["id"] == str(held_out[-1])
    with pytest.raises(InputError, match="is not in this split"):
        inspection.show(min(set(range(40)) - set(held_out)))

    out = tmp_path / "imported"

    def run_import(data):
        Import(open_sources(path, None, data, out, "*", None, no_progress), data, out, 10**6).run()

    run_import(settings.data)
    with pytest.raises(InputError, match="an import of other rows or settings"):
        run_import(settings.data.model_copy(update={"system_prompt": "Be long."}))
    train, val = (opened(split, f"data.{split}={out}", "data.system_prompt=Be brief.") for split in ("train", "val"))
    assert sorted(ids(val)) == held_out and sorted(ids(train) + held_out) == list(range(40))
    assert {question.messages[0].text for question in train} == {"Be brief."}  # and not twice


def test_the_system_prompt_comes_before_a_rows_own(tmp_path):
    own = [{"role": "system", "content": "You are a cook."}, {"role": "user", "content": "Why?"}]
    path = write_rows(tmp_path / "rows.parquet", [row("<image>Why?", [noise(8, 8)]), row(own)])
    first, second = opened("train", f"data.train={path}", "data.system_prompt=Put <answer> tags, {not} <image>.")
    assert [(message.role, message.parts) for message in first.messages] == [
        ("system", ("Put <answer> tags, {not} <image>.",)),
        ("user", (0, "Why?")),
    ]
    assert [message.text for message in second.messages] == [
        "Put <answer> tags, {not} <image>.\n\nYou are a cook.",
        "Why?",
    ]


def test_a_hub_name_gives_the_split_after_its_at_sign(hub_here, tmp_path):
    def shard(first):
        rows = [{"problem": f"Why {i}?", "answer": "a", "id": i} for i in range(first, first + 4)]
        return write_rows(tmp_path / "shard.parquet", rows).read_bytes()

    names = ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001", "test-00000-of-00001")
    hub_here.commit("dataset", "team/geo3k", {f"data/{name}.parquet": shard(4 * i) for i, name in enumerate(names)})
    arguments = "data.train=team/geo3k@train", "data.val=team/geo3k@test"
    assert [ids(opened(split, *arguments)) for split in ("train", "val")] == [[*range(8)], [*range(12, 16)]]
    assert not any("validation" in path for path in hub_here.downloads())
    assert ids(opened("train", "data.train=team/geo3k@test")) == [*range(12, 16)]
    held_out = opened("val", arguments[0], "data.val_fraction=0.25")
    assert len(held_out) == 2 and set(ids(held_out)) < set(range(8))
    with pytest.raises(InputError, match="team/geo3k has no dev files"):
        opened("val", "data.val=team/geo3k@dev")


@pytest.mark.slow
def test_two_ranks_a_resumed_run_and_eval_hold_out_the_same_rows(run_arguments, tmp_path):
    def asked(name, split):
        files = sorted((tmp_path / name / "trajectories").glob(f"{split}*"))
        return [[line["id"] for line in lines(path)] for path in files]

    given = "data.val_fraction=0.25", "data.shuffle=false", "train.steps=3", "train.save_freq=1"
    train(run_arguments("whole", *given))
    train(run_arguments("resumed", *given, "train.stop_step=2"))
    train(run_arguments("resumed", *given))
    on_ranks(2, train_rank, run_arguments("ranks", *given))
    held_out = asked("whole", "val")[0]
    others = [f"q{i}" for i in range(12) if f"q{i}" not in held_out]
    assert len(held_out) == 3
    for name in ("whole", "resumed", "ranks"):
        assert [*chain(*asked(name, "train"))] == (others * 2)[:12] and asked(name, "val")[-1] == held_out
    assert distance(weights(tmp_path / "resumed"), weights(tmp_path / "whole")) == 0
    _, path = launch.evaluate(load_settings([str(tmp_path / "whole")]))
    assert [line["id"] for line in lines(path)] == held_out
    index = write_bundle(read_arms([tmp_path / "whole"]), Criteria(), tmp_path / "evidence")
    assert any(re.fullmatch(r"data\.val: .*rows\.parquet", entry["name"]) for entry in index["artifacts"])
    with pytest.raises(InputError, match=r"different experiment: data\.val_fraction"):
        train(run_arguments("whole", *given, "data.val_fraction=0.5"))
