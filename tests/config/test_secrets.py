"""Plant secrets in settings and URLs, and look for them in all that reelrl writes and prints."""

import json
import logging
import shlex
import shutil
import sys
from contextlib import ExitStack, suppress
from unittest.mock import patch

import pytest

from made_up_runs import made_up
from media_server import media_server
from reelrl import masking
from reelrl.config import experiment_changes, load_settings, masked_settings
from reelrl.config.load import FIELDS
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers import processes
from reelrl.engines.servers.sglang import Sglang
from reelrl.errors import InputError, ReelError
from reelrl.files import file_digest
from reelrl.masking import MASK, mask, mask_options, mask_url
from reelrl.runs.checkpoint import Progress, save_checkpoint
from reelrl.runs.folder import RunFolder
from releases import TRAINER, faults, packed, reelrl_in_process, write_tree
from runs import outcome, train
from secret_settings import MARK, assert_clean, new_secret, planted, unmasked
from tables import save


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Start each test with no remembered secrets, and return a function that forgets them as a new process would."""
    monkeypatch.setattr(masking, "_known", known := [])
    return known.clear


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("http://ann:p%40ss@host:80/v1", "http://#@host:80/v1"),
        ("https://ann:p@ss@host/a@2x.png", "https://#@host/a@2x.png"),
        ("https://ann:a/b?c@host/v1", "https://#@host/v1"),
        ("http://ann:two words@host", "http://#@host"),
        ("ann:pw@node7:8000", "#@node7:8000"),
        ("https://token@host", "https://#@host"),
        ("https://h/a.png?X-Amz-Signature=ab&w=3&apiKey=c", "https://h/a.png?X-Amz-Signature=#&w=3&apiKey=#"),
        (["--api-key", "a", "-b", "--port", "1"], ["--api-key", "#", "#", "--port", "1"]),
        (["--hf_token=a b", "--admin-api-key", "c"], ["--hf_token=#", "--admin-api-key", "#"]),
        ("server.args=--api-key a b --port 1", "server.args=--api-key # --port 1"),
        ('server.args=["--api-key", "a", "--port", "1"]', 'server.args=["--api-key", #, "--port", "1"]'),
        ('{"s3": {"secret_access_key": "a b", "n": 1}}', '{"s3": {"secret_access_key": #, "n": 1}}'),
        ("env.reset={user: ann, password: a}", "env.reset={user: ann, password: #}"),
        ("env.reset.accessToken=a b", "env.reset.accessToken=#"),
        ("Authorization: Bearer abc", "Authorization: Bearer #"),
        ({"credentials": {"pin": 12, "ok": True}}, {"credentials": {"pin": "#", "ok": True}}),
        ({"api_key_env": "9f8e-pasted"}, {"api_key_env": "#"}),
        ("use hf_" + "a1" * 17, "use #"),
    ],
)
def test_secrets_are_masked_and_the_rest_is_kept(given, expected):
    masked = mask_options(given)
    assert json.dumps(masked) == json.dumps(expected).replace("#", MASK)
    assert mask_options(masked) == masked


@pytest.mark.parametrize(
    "value",
    [
        ["--tokenizer", "a/b", "--max-num-batched-tokens", "8192", "--monkey", "3"],
        "http://host:8000/@ann/a.png?page=2&mail=a@b.org",
        "http://[::1]:8000/@ann",
        "ssh://git@host/a.git",
        "Rules: find the key: it opens the door. Write to a@b.org.",
        "rewards.py:score",
        {"weights": {"token": 0.5}, "api_key_env": "MY_KEY_2", "password": ""},
    ],
)
def test_ordinary_values_are_not_masked(value):
    assert mask_options(value) == value


def test_the_defaults_have_nothing_to_mask():
    assert masked_settings(settings := load_settings()) == settings.model_dump(mode="json")


def test_a_reply_loses_only_what_is_certainly_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := f'a"{new_secret()}')
    load_settings(["server.args=--api-key password 12345678"])
    reply = 'login(password="x1") --token abc; see https://example.org/?q=12345678'
    assert mask(reply) == reply
    line = json.dumps({"error": f"{key} is wrong for http://ann:pw@host/?sig=1", "n": 1})
    assert json.loads(mask(line)) == {"error": f"{MASK} is wrong for http://{MASK}@host/?sig={MASK}", "n": 1}


def test_a_media_url_shows_no_value_of_its_query():
    assert mask_url("https://a:b@h/c d.png?oh=1&raw&e==") == f"https://{MASK}@h/c d.png?oh={MASK}&{MASK}&{MASK}"


def test_the_settings_that_take_free_text_are_found():
    keys = {argument.partition("=")[0] for argument in planted()}
    assert keys >= {"reward.judge.url", "server.args", "env.reset", "model.path", "data.train", "server.api_key_env"}


@pytest.mark.parametrize("value", [f"http://ann:{MARK}@host/", f"ann:{MARK}@host:80", f'--api-key {MARK} "'])
def test_a_refused_value_is_not_quoted_with_its_secret(value):
    errors = []
    for key in FIELDS:
        try:
            load_settings([f"{key}={value}"])
        except InputError as error:
            errors.append(str(error))
    assert any(MASK in error for error in errors) and [error for error in errors if MARK in error] == []


def record_run(folder, arguments, fails=False):
    """Record a run with these settings, through the writers that training uses, but without a model."""
    settings, run = load_settings(arguments), RunFolder(folder)
    made_up(folder, {0: [0.0] * 40, 2: [1.0] * 40})
    quoted = f"the judge at {settings.reward.judge.url} refused {settings.server.args[-1]}"
    with (
        patch.object(sys, "argv", ["reelrl", "train", *arguments]),
        patch.dict("os.environ", REELRL_LAUNCH=shlex.join(["bash", "commands/1_dense.sh", *arguments])),
        suppress(ReelError),
        run.running("train", settings, {}),
    ):
        logging.getLogger("reelrl").warning(quoted)
        run.write_trajectories("train", 1, [json.dumps({"id": "q", "notes": [], "error": quoted}) + "\n"])
        save_checkpoint(
            run.checkpoints, Progress(2, {}, {}), settings.model_dump(mode="json"), {}, Ranks(), lambda _: []
        )
        if fails:
            raise ReelError(quoted)
    return folder


@pytest.mark.parametrize("written_by", ["this version", "an earlier version"])
def test_a_secret_in_every_setting_reaches_no_output(tmp_path, forget, written_by):
    source, is_old = write_tree(tmp_path / "source", TRAINER), written_by == "an earlier version"
    arguments = planted()
    with unmasked() if is_old else ExitStack():
        runs = [record_run(source / f"results/{name}", arguments, name == "b") for name in "ab"]
    if is_old:
        assert MARK in (runs[0] / "config.yaml").read_text() and MARK in (runs[0] / "train.log").read_text()
    else:
        assert_clean(source)
    printed = ""
    for command, out in (("verdict", "."), ("report", "report.html"), ("bundle", "evidence")):
        forget()
        printed += reelrl_in_process(command, *runs, "--out", out, cwd=source, code=int(command == "verdict"))
        assert_clean(source / out if command != "verdict" else source / "verdict.md", source / "verdict.json")
    forget()
    assert faults(packed(source, tmp_path / "release")) == {}
    assert_clean(tmp_path / "release")
    assert MARK not in printed and MASK in (tmp_path / "release/evidence/runs/a/config.yaml").read_text()


@pytest.mark.parametrize("keeps_runs", [True, False])
def test_packing_masks_what_an_earlier_version_bundled(tmp_path, forget, keeps_runs):
    source = write_tree(tmp_path / "source", TRAINER | {"release.yaml": "checkpoints: [checkpoints/last]"})
    arguments = ["reward.judge.url=http://ann:" + MARK + "@judge/v1", f"server.args=--api-key {MARK} {new_secret()}"]
    with unmasked():
        run = record_run(source / "runs/a", arguments, fails=True)
        reelrl_in_process("report", run, cwd=source)
        reelrl_in_process("bundle", run, cwd=source)
    shutil.copytree(run / "checkpoints/global_step_2", source / "checkpoints/last")
    assert MARK in (source / "report.html").read_text() and MARK in (source / "evidence/verdict.md").read_text()
    if not keeps_runs:
        shutil.rmtree(source / "evidence/runs")
    forget()
    release = packed(source, tmp_path / "release")
    assert faults(release) == {}
    assert_clean(release)
    artifacts = json.loads((release / "evidence/index.json").read_text())["artifacts"]
    present = [each for each in artifacts if (release / each["name"]).is_file()]
    assert len(present) >= 3 and all(file_digest(release / each["name"]) == each["sha256"] for each in present)


def test_source_that_holds_a_secret_is_refused(tmp_path):
    secret = new_secret()
    source = write_tree(tmp_path / "source", TRAINER | {"commands/mine.yaml": f"server.args: --api-key {secret}\n"})
    with pytest.raises(InputError, match=r"mine.yaml line 1 holds a key in an option"):
        packed(source, tmp_path / "release")
    with unmasked():
        record_run(source / "results/a", [f"server.args=--api-key {secret}"])
    (source / "commands/mine.yaml").write_text(f"# Mine\n# {secret}\n")
    with pytest.raises(InputError, match=r"mine.yaml line 2 holds a secret from a run's settings"):
        packed(source, tmp_path / "release")


def test_a_masked_config_says_what_to_give_again(tmp_path):
    given = ["reward.judge.url=http://ann:pw@judge", "server.args=--api-key k", "env.reset={level: 3, token: t}"]
    run = record_run(tmp_path / "run", given)
    output = reelrl_in_process("train", run, code=2)
    assert "again in full: reward.judge.url=... server.args=... env.reset.token=...\n" in output
    again = load_settings([str(run), *given[:2], "env.reset.token=t"])
    assert (again.reward.judge.url, again.env.reset) == ("http://ann:pw@judge", {"level": 3, "token": "t"})


def test_a_new_secret_is_the_same_experiment():
    old, new = (load_settings([f"env.reset={{level: 3, token: {token}}}"]) for token in "ab")
    assert experiment_changes(masked_settings(old), new) == experiment_changes(old.model_dump(), new) == []
    (change,) = experiment_changes(old.model_dump(), load_settings([f"env.reset={{level: 4, token: {MARK}}}"]))
    assert "'level': 4" in change and MARK not in change


def test_nothing_printed_holds_a_secret(tmp_path):
    assert MARK not in (output := reelrl_in_process("train", *planted(), "--dry-run")) and json.loads(output)
    assert MARK not in reelrl_in_process("data", "check", f"https://ann:{MARK}@host/rows.parquet", code=2)
    assert MARK not in reelrl_in_process("data", "show", "a", "--row", f"https://ann:{MARK}@host/", code=2)


def test_a_server_that_logs_its_arguments_logs_no_secret(tmp_path, monkeypatch):
    script = "import sys; print(sys.argv[1:], {'api_key': [sys.argv[4]]}); sys.exit('KeyError: ' + sys.argv[2])"
    monkeypatch.setattr(Sglang, "command", lambda spec, _: (["-c", script, "--admin-api-key", spec.key], {}))
    settings = load_settings(["model.device=cpu", f"server.args=--api-key {MARK} --port 7", f"run.dir={tmp_path}"])
    with ExitStack() as stack:
        placement = processes.Placement("127.0.0.1", 1, False)
        (server,) = processes.start_servers(stack, Sglang, settings, tmp_path, placement, "a")
        server._supervisor.wait(60)
    assert server.last_error() == f"KeyError: {MASK}" and "'--port', '7'" in server.log.read_text()
    assert MARK not in server.log.read_text() and server.key not in server.log.read_text()


@pytest.mark.slow
def test_a_real_run_leaks_nothing_and_resumes(run_arguments, tmp_path, monkeypatch, forget):
    variables = {"XDG_CACHE_HOME": tmp_path / "cache", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": tmp_path / "out/home" for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    with media_server() as server:
        server.replies["/0.png"] = 403, {}, b""
        address = server.url.replace("://", f"://ann:{MARK}@")
        rows = [{"question": "?", "answer": "a", "image": f"{address}/{i}.png?oh={MARK}"} for i in range(4)]
        data = save(tmp_path / "rows.jsonl", rows)
        secrets = planted(["reward.judge", "server.", "env."])
        more = [f"data.train={data}", f"data.val={data}", "data.allow_urls=true", "train.save_freq=1", *secrets]
        train(run_arguments("unbroken", *more, "train.test_freq=1"))
        given = run_arguments("out/run", *more, "train.test_freq=1", "run.trackers=wandb,tensorboard")
        printed = ""
        for command in (
            ["train", *given, "train.steps=1"],
            ["train", *given],
            ["eval", tmp_path / "out/run", *secrets],
        ):
            forget()
            printed += reelrl_in_process(*command)
        assert outcome(tmp_path / "out/run") == outcome(tmp_path / "unbroken")
        printed += reelrl_in_process("export", "run", "--out", "model", cwd=tmp_path / "out")
        printed += reelrl_in_process("report", "run", cwd=tmp_path / "out")
        printed += reelrl_in_process("backfill", "run", cwd=tmp_path / "out")
        printed += reelrl_in_process("data", "check", data, "data.allow_urls=true", code=1)
        printed += reelrl_in_process(
            "data", "import", data, "data.allow_urls=true", "--skip-bad", "--out", tmp_path / "out/data"
        )
        printed += reelrl_in_process("serve-env", *given, "--package", tmp_path / "out/package")
    assert MARK not in printed and f"/0.png?oh={MASK} can't be downloaded (status 403)" in printed
    assert list(tmp_path.glob("out/run/wandb/offline-run-*/*.wandb"))
    assert_clean(tmp_path / "out")


def test_only_unmistakable_names_are_secret_among_a_functions_keywords():
    ordinary = {"answer_key": "final_answer_2", "eos_token": "<|im_end|>", "key": "k", "per_token": 3, "t": "key=v"}
    secret = {"api_key": "a1", "judge_password": "b2", "hf_token": "c3", "key": "hf_" + "x" * 32}
    for kwargs, expected in ((ordinary, ordinary), (secret, dict.fromkeys(secret, MASK))):
        words = [f"objective.loss_kwargs.{name}={value}" for name, value in kwargs.items()]
        words.append("reward.functions=" + json.dumps([{"function": "a.py:f", "kwargs": kwargs}]))
        saved = masked_settings(load_settings(["objective.loss=a.py:f", *words]))
        assert saved["objective"]["loss_kwargs"] == saved["reward"]["functions"][0]["kwargs"] == expected
        assert [MASK in word for word in mask_options(words)] == [kwargs is secret] * len(words)
    assert mask("final_answer_2") == "final_answer_2"


def test_no_default_setting_is_taken_for_a_secret():
    assert "__MASKED__" not in str(masked_settings(load_settings()))
