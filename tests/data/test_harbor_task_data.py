"""Harbor tasks as data. None of this needs Harbor."""

import shutil
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harbor_tasks import SAMPLES, write_task
from reelrl.checks.inspection import Inspection
from reelrl.checks.startup import open_data
from reelrl.checks.tasks import check_tasks
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.tasks import read_task, task_folder
from reelrl.envs.harbor.defaults import with_agent_defaults
from reelrl.envs.harbor.messages import Outcome
from reelrl.envs.harbor.rewards import reward_of
from reelrl.errors import InputError
from reelrl.types import no_progress


def dataset(path, *arguments, split="train"):
    return Dataset(load_settings(arguments).data, split, [str(path)])


def index(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.fixture
def tasks(tmp_path):
    for name in ("a", "fix-the-test"):
        write_task(tmp_path / "tasks" / name, instruction=f"Do {name} with <image> and <video>.")
    return tmp_path / "tasks"


def test_a_folder_a_glob_and_one_task_are_data(tasks):
    for path, names in ((tasks, ["a", "fix-the-test"]), (tasks / "f*", ["fix-the-test"]), (tasks / "a", ["a"])):
        found = [(q.id, q.text, task_folder(q)) for q in dataset(path)]
        assert found == [(name, f"Do {name} with <image> and <video>.", tasks / name) for name in names]


def test_folders_above_the_tasks_name_the_splits(tmp_path):
    for name in ("train/a", "test/b"):
        write_task(tmp_path / name)
    assert [[q.id for q in dataset(tmp_path, split=split)] for split in ("train", "val")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("row", "arguments"),
    [
        ({"task_path": "tasks/a"}, []),
        ({"Task Dir": " tasks\\a "}, []),
        ({"path": "/on/another/machine/tasks/a/", "task": "a title"}, []),
        ({"task_path": "tasks/a/task.toml"}, []),
        ({"prompt": [{"role": "user", "content": "unused"}], "extra_info": {"task_path": "tasks/a"}}, []),
        ({"where": "tasks/a"}, ["data.columns.task=where"]),
        ({"meta": {"where": "tasks/a"}}, ["data.columns.task=meta.where"]),
    ],
)
def test_an_index_names_tasks(tasks, row, arguments):
    (question,) = dataset(index(tasks.parent / "index.parquet", [row | {"data_source": "shell"}]), *arguments)
    assert (question.id, question.source, task_folder(question)) == ("a", "shell", tasks / "a")


def test_a_wrong_column_or_path_names_its_remedy(tasks):
    path = index(tasks.parent / "index.parquet", [{"where": "tasks/a"}])
    with pytest.raises(InputError, match=r"task folders in data\.columns\.task"):
        dataset(path)
    with pytest.raises(InputError, match="did you mean where"):
        dataset(path, "data.columns.task=wher")
    with pytest.raises(InputError, match="is a part of the task"):
        check_tasks(str(tasks / "a/tests"), load_settings(), tasks, no_progress)
    assert [question.id for question in dataset(tasks / "a/task.toml")] == ["a"]


def test_other_rows_with_such_columns_stay_questions(tasks):
    row = {"question": "Why?", "answer": "So.", "task": "counting", "task_path": "tasks", "harbor_task": "x"}
    (question,) = dataset(index(tasks.parent / "rows.parquet", [row]))
    assert (question.answer, task_folder(question)) == ("So.", None)


def test_data_check_reports_each_bad_task(tasks):
    (write_task(tasks / "toml") / "task.toml").write_text("[agent")
    write_task(tasks / "empty", instruction=" ")
    (write_task(tasks / "untested") / "tests/test.sh").unlink()
    names = ["tasks/a", "tasks/gone", None, "tasks/toml", "tasks/empty", "tasks/untested"]
    path = index(tasks.parent / "index.parquet", [{"task_path": name} for name in names])
    found = Inspection(str(path), load_settings()).check()
    assert (found.questions, found.notes) == (1, {})
    expected = ["row 1: tasks/gone is not a folder", "row 2: its task_path is None", "is not valid", "is empty"]
    expected += ["has no tests/test.sh"]
    assert all(text in problem["message"] for text, problem in zip(expected, found.problems, strict=True))


def test_the_digest_follows_the_content_and_not_the_place(tasks, tmp_path):
    path = index(tmp_path / "index.parquet", [{"task_path": "tasks/a"}])
    before = dataset(tasks).digest, dataset(path).digest
    assert dataset(shutil.copytree(tasks, tmp_path / "moved")).digest == before[0]
    (tasks / "a/environment/.env").write_text("A=1")
    assert {dataset(tasks).digest, dataset(path).digest}.isdisjoint(before)


def test_only_images_inside_the_task_are_shown(tmp_path):
    links = '![a](environment/shape.png) <img src="/app/my%20b.png"> ![](../secret.png) ![](https://a.example/c.png)'
    task = write_task(tmp_path / "task", instruction=links)
    for path in (task / "environment/shape.png", task / "environment/my b.png", tmp_path / "secret.png"):
        shutil.copy(SAMPLES / "shape-colour/environment/shape.png", path)
    question = read_task(task)
    assert [medium.source.name for medium in question.media] == ["shape.png", "my b.png"]
    assert "does not see" in question.warnings[0]


def test_an_agent_run_has_its_own_defaults_only_for_what_is_unset():
    settings = with_agent_defaults(load_settings())
    assert (settings.rollout.max_turns, settings.rollout.repeatable, settings.tools.use) == (20, False, [])
    assert with_agent_defaults(load_settings(["rollout.max_turns=3"])).rollout.max_turns == 3


@pytest.mark.parametrize(
    ("job", "argument", "message"),
    [
        ("train", "harbor.python=/nowhere", "neither a python nor an environment"),
        ("train", "env.function=a.py:b", "unset env.function"),
        ("sft", "train.steps=1", "no replies to teach"),
    ],
)
def test_what_cannot_run_tasks_is_refused(tasks, job, argument, message):
    with ExitStack() as stack, pytest.raises(InputError, match=message):
        open_data(stack, load_settings([f"data.train={tasks}", argument]), job)


@pytest.mark.parametrize(
    ("outcome", "was_refused", "value"),
    [
        (Outcome({"reward": 0}), False, 0),
        (Outcome({"score": 0.5}), False, 0.5),
        (Outcome({"a": 1, "b": 1}), False, None),
        (Outcome({}), False, None),
        (Outcome({"reward": 1}, "AgentTimeoutError"), False, 1),
        (Outcome({}, "AgentTimeoutError"), False, None),
        (Outcome({"reward": 0}, "APIConnectionError"), False, None),
        (Outcome({"reward": 0}, "BadRequestError"), False, None),
        (Outcome({"reward": 0}, "BadRequestError"), True, 0),
        (Outcome({}, "RewardFileNotFoundError"), True, None),
    ],
)
def test_a_failure_is_never_a_zero(outcome, was_refused, value):
    reward = reward_of(outcome, "reward", was_refused)
    assert (reward.value, bool(reward.error)) == (value, value is None)
