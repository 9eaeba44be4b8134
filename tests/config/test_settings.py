import json

import pytest
import yaml

from reelrl.config import experiment_changes, load_settings
from reelrl.config.load import flat_settings
from reelrl.errors import InputError
from reelrl.runs.folder import RunFolder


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


@pytest.mark.parametrize("text", ["0654321", "2.50", "2025-03-01", "no", "1e3", "12:30", "0x1F", "1_000", "=", ".inf"])
def test_a_file_keeps_text_as_typed(file, text):
    path = file(f"model.revision: {text}\ndata:\n  val:\n  - {text}\n  weights:\n    {text}: 2\n")
    settings = load_settings([path, f"server.args=[--tag, {text}]"])
    assert (settings.model.revision, settings.data.val, settings.data.weights) == (text, [text], {text: 2})
    assert settings.server.args == ["--tag", text]


def test_numbers_and_booleans_in_a_file(file):
    text = "train: {seed: 017, steps: 0x10, lr: 1e-5, shared_prefix: off}\nserver.gpus: 0\n"
    text += "env.reset: {level: 3, hard: true, pin: 0123, day: 2025-03-01, at: 12:30, none: null, more: {p: [0.5]}}"
    settings = load_settings([file(text), "env.val_reset={level: 4}"])
    train = settings.train
    assert (train.seed, train.steps, train.lr, train.shared_prefix, settings.server.gpus) == (17, 16, 1e-5, False, [0])
    assert json.dumps([settings.env.reset, settings.env.val_reset]) == (
        '[{"level": 3, "hard": true, "pin": "0123", "day": "2025-03-01", "at": "12:30", "none": null, '
        '"more": {"p": [0.5]}}, {"level": 4}]'
    )


def test_an_empty_value_unsets(file):
    first = file("run.experiment: a\ntrain.steps: 3\nreward.routes: {a: exact}\ndata.weights: {a: 1, b: 2}")
    second = file("run:\n  experiment:\nobjective.dual_clip:\nreward.routes:\ndata.weights:\n  a:\n", "b.yaml")
    settings = load_settings([first, second, "train.steps="])
    assert experiment_changes(load_settings().model_dump(), settings) == [
        "data.weights ({} -> {'b': 2.0})",
        "objective.dual_clip (3.0 -> None)",
    ]
    assert (settings.run.experiment, settings.train.steps) == ("default", 100)
    assert "steps" not in settings.train.model_fields_set


def test_paths_in_a_file_may_hold_variables(file, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    monkeypatch.delenv("ABSENT", raising=False)
    text = "run.dir: ${SCRATCH}/r\ndata.train: [$SCRATCH/a, '${oc.env:SCRATCH}/$$b']\nsft.reply: It is ${answer}$."
    settings = load_settings([file(text)])
    assert (settings.run.dir, settings.data.train) == ("/big/r", ["/big/a", "/big/$b"])
    assert settings.sft.reply == "It is ${answer}$."
    for name in ("${ABSENT}", "$ABSENT", "${run.project}"):
        with pytest.raises(InputError, match=r"run.dir in .*a.yaml holds \$.*not a set environment variable"):
            load_settings([file(f"run.dir: {name}/r")])


def test_a_runs_saved_settings_load_unchanged(file, tmp_path):
    arguments = ["run.dir=${HOME}/r", "run.experiment=1.10", "model.revision=1e3", "objective.dual_clip=null"]
    arguments += ["env.reset={a: 1.0e-05, b: '7', c: 1e3, d: [no, null]}", "data.weights={010: 1}", "train.lr=1e-7"]
    settings = load_settings(arguments)
    file(yaml.safe_dump(settings.model_dump(mode="json")), "config.yaml")
    file(json.dumps({"format": 1, "settings": {"run": {"dir": str(tmp_path)}}}), "run.json")
    loaded = load_settings([str(tmp_path / "config.yaml")])
    assert json.dumps(flat_settings(loaded)) == json.dumps(flat_settings(settings))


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
        ("objective.loss=ppo", "give clipped, gspo, gspo_token, cispo, sapo, gmpo, gpg, or your own function"),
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


def test_a_functions_keyword_arguments_keep_their_types(tmp_path):
    given = ["weight=0.5", "boxed=false", "tries=3", "rate=1e-3", "name=007", "text=a: b"]
    expected = {"weight": 0.5, "boxed": False, "tries": 3, "rate": 0.001, "name": "007", "text": "a: b"}
    assert load_settings(["env.function=a.py:f", *(f"env.kwargs.{pair}" for pair in given)]).env.kwargs == expected
    entries = (
        "[{function: 'a.py:f', kwargs: {weight: 0.5, boxed: false, tries: 3, rate: 1e-3, name: 007, text: 'a: b'}}]"
    )
    (path := tmp_path / "own.yaml").write_text(f"reward: {{functions: {entries}}}")
    for argument in (str(path), f"reward.functions={entries}"):
        assert load_settings([argument]).reward.functions[0].kwargs == expected


def test_exponents_are_numbers_only_in_keyword_arguments_and_such_text_survives_a_runs_config(tmp_path):
    values = "{level: 1e5, id: 12e34, text: '1e5'}"
    settings = load_settings([f"env.reset={values}", "env.function=a.py:f", f"env.kwargs={values}"])
    assert settings.env.reset == {"level": "1e5", "id": "12e34", "text": "1e5"}
    assert settings.env.kwargs == {"level": 1e5, "id": 12e34, "text": "1e5"}
    with RunFolder(tmp_path).running("train", settings, {}):
        assert load_settings([str(tmp_path / "config.yaml")]).env == settings.env
