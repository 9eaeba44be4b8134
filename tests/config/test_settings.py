import json

import pytest

from reelrl.config import experiment_changes, load_settings
from reelrl.errors import InputError


@pytest.fixture
def file(tmp_path):
    def write(content, name="a.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


def test_later_layers_win_and_arguments_come_last(file):
    first = file("train: {lr: 1e-5, steps: 3, seed: 1}\ndata.weights: {a: 1, b.c: 1}")
    second = file(json.dumps({"train.steps": 4, "train": {"seed": 2}}), "b.json")
    settings = load_settings(["train.seed=5", first, second, "data.weights.b.c=3"])
    assert (settings.train.lr, settings.train.steps, settings.train.seed) == (1e-5, 4, 5)
    assert settings.data.weights == {"a": 1, "b.c": 3}


def test_arguments_keep_their_text():
    settings = load_settings(["run.experiment=007", r"model.trainable=[0-9]+\.mlp", "reward.clamp=[0, 1]", "data.val="])
    assert (settings.run.experiment, settings.model.trainable) == ("007", r"[0-9]+\.mlp")
    assert (settings.reward.clamp, settings.data.val) == ((0, 1), [])


def test_resolved_settings_load_again(file):
    settings = load_settings(["reward.routes={a: exact, b: {math: 1, format: 0.1}}", "data.train=[x, y]"])
    assert load_settings([file(settings.model_dump_json())]) == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(file, encoding):
    assert load_settings([file("run:\r\n  project: 形状\r\n".encode(encoding))]).run.project == "形状"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "unknown setting train.stpes in the command line; did you mean train.steps?"),
        ("lr=3", "did you mean critic.lr or train.lr?"),
        ("train=3", "is a section"),
        ("train.steps=many", "train.steps = 'many' in the command line is not valid"),
        ("train.lr=nan", "train.lr = 'nan'"),
        ("model.trainable=(", "not a regular expression"),
        ("objective.loss=ppo", "give clipped, gspo, or your own function"),
        ("train.mini_batch_prompts=3", "must divide train.prompts_per_step"),
        ("absent.yaml", "absent.yaml: No such file"),
        ("actor_rollout_ref.rollout.n=4", "`reelrl from-verl` translates"),
        ("num_generations=4", "docs/coming-from.md has TRL's"),
        ("train.xyzzy_qqq_www_jjj=4", "docs/settings.md lists those of train"),
        ("val.parquet", "val.parquet is data"),
        ("train.lr", "write train.lr=VALUE"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(InputError) as caught:
        load_settings([argument])
    assert message in str(caught.value)


def test_a_run_folder_stands_for_its_settings(file, tmp_path):
    file("train.steps: 7", "config.yaml")
    assert load_settings([str(tmp_path)]).train.steps == 7
    with pytest.raises(InputError, match=r"did you mean .*config\.yaml"):
        load_settings([str(tmp_path / "config.yml")])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("train:\n  lr: 1\n  lr: 2\n", "line 3: lr is given twice"),
        ("train:\n\tlr: 1\n", "line 2"),
        ("- 1\n", "holds no settings"),
        ("a: " + "[" * 500 + "]" * 500, "nested more than 100"),
        ("run.project: caf\xe9".encode("latin-1"), "UTF-8"),
        ("train.lr: !!python/name:os.getcwd", "line 1"),
    ],
)
def test_a_bad_file_is_named(file, content, problem):
    with pytest.raises(InputError, match=f"a.yaml.*{problem}"):
        load_settings([file(content)])


def test_only_the_experiment_counts_as_a_change():
    changed = load_settings(["train.steps=7", "data.train=elsewhere", "train.micro_batch_tokens=9", "train.seed=1"])
    assert experiment_changes(load_settings().model_dump(), changed) == ["train.seed (0 -> 1)"]
