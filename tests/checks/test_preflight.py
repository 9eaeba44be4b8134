"""Each check of `reelrl preflight` passes on a sound run, and has a way to fail."""

import json
import shutil
import socket
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from arms import ARMS, SMALL
from cluster import on_ranks
from mock_servers import MockSglang
from reelrl.batching.tree import TokenTree
from reelrl.checks.preflight import memory, release
from reelrl.checks.preflight.runner import CHECKS
from reelrl.cli import app
from reelrl.config import load_settings
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.errors import ReelError
from reelrl.files import write_json
from reelrl.jobs.smoke import smoke
from reelrl.models.policy import Policy
from reelrl.release import hashing
from reelrl.release.fixes import new_fix
from reelrl.release.listing import Listing, describe, write_manifests
from runs import train
from samples import row, write_rows


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(release, "SOURCE", tmp_path / "release/core/reelrl")


def failures(*arguments):
    result = CliRunner().invoke(app, ["preflight", "--json", *map(str, arguments)], catch_exceptions=False)
    report = json.loads(result.stdout)
    found = {check["name"]: check["message"] for check in report["checks"] if not check["ok"]}
    assert report["ok"] == (not found) == (result.exit_code == 0)
    return found


def test_a_sound_run_passes_every_check_and_nothing_is_written(run_arguments, tmp_path):
    result = CliRunner().invoke(app, ["preflight", *run_arguments("runs/a")])
    assert [line.split()[:2] for line in result.stdout.splitlines()[:-1]] == [["ok", name] for name in CHECKS]
    assert result.exit_code == 0 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("settings", ["rollout.sampels=2"], "did you mean rollout.samples?"),
        ("settings", ["rollout.samples=1"], "set it to 2 or more"),
        ("data", ["data.train=absent.parquet"], "absent.parquet does not exist"),
        ("model", ["model.path=./absent"], "./absent does not exist"),
        ("model", ["model.trainable=nothing"], "matches no weight"),
        ("batch", ["parallel.replicas=3", "--ranks=4"], "does not divide the 4 ranks"),
        ("batch", ["--nodes=2", "--ranks=4"], "some of the 8 ranks have nothing to do"),
        ("batch", ["parallel.sequence=4", "--ranks=2"], "does not divide the 2 ranks; set it to one of 1, 2,"),
        ("sequence", ["parallel.sequence=3", "--ranks=3"], "2 key heads; on 3 ranks, set it to one of 1"),
        ("sequence", ["parallel.sequence=2", "--ranks=2", "train.shared_prefix=false"], "needs train.shared_prefix"),
        ("devices", ["server.gpus=1"], "this run is on the CPU"),
        (
            "tensor_parallel",
            ["rollout.tensor_parallel=3"],
            "does not divide the model's 2 key-value heads; choose from 1, 2",
        ),
        ("tensor_parallel", ["rollout.tensor_parallel=4"], "over the model's 2 key-value heads"),
        ("tensor_parallel", ["rollout.tensor_parallel=2"], "no server is started"),
        ("engine", ["rollout.engine=vllm"], "has no vllm; install it"),
        ("prompts", ["rollout.context=30"], "exceed the context of 30"),
        (
            "memory",
            ["rollout.max_new_tokens=1000000000", "rollout.context=2000000000"],
            "set model.activation_checkpointing=true",
        ),
        ("disk", ["run.dir=/dev/null/run"], "can't be written"),
    ],
)
def test_a_bad_setting_fails_its_check(run_arguments, monkeypatch, name, settings, message):
    monkeypatch.setenv("NODE_RANK", "1")  # which needs no port
    found = failures(*run_arguments("run", *settings))
    assert message in found.pop(name)
    assert all(other.startswith("not checked") for other in found.values())


@pytest.mark.slow
def test_only_the_built_in_group_advantages_need_two_samples(run_arguments, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def reinforce(group):\n    return [each.reward.value for each in group.episodes]\n"
    )
    given = run_arguments("run", "rollout.samples=1", "train.steps=1")
    assert "set it to 2 or more" in failures(*given, "objective.advantage=rloo")["settings"]
    assert train([*given, "objective.advantage=mine.py:reinforce"])[0]["grad_norm"] > 0


def test_all_faults_are_found_at_once(run_arguments):
    found = failures(*run_arguments("run", "data.train=absent", "rollout.tensor_parallel=3", "run.dir=/dev/null/a"))
    assert found.keys() == {"data", "media", "prompts", "harbor", "tensor_parallel", "disk"}


def test_cut_weights_and_damaged_media_are_found(run_arguments, model_folder, tmp_path):
    shutil.copytree(model_folder("qwen3_vl"), tmp_path / "model")
    (path := tmp_path / "model/model.safetensors").write_bytes(path.read_bytes()[:-9])
    (tmp_path / "a.mp4").write_bytes(b"no video" * 99)
    write_rows(tmp_path / "rows.parquet", [row("<video>?", videos=["a.mp4"]), row("?")])
    found = failures(*run_arguments("run", "model.path=model", "data.train=rows.parquet"))
    assert "model.safetensors: it is not a valid" in found["model"] and "rows.parquet row 0" in found["media"]
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_too_few_gpus_and_gpus_that_both_train_and_serve(run_arguments, monkeypatch):
    for name, value in {"is_available": True, "device_count": 4, "is_bf16_supported": True}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    given = run_arguments("run", "model.device=cuda", "train.prompts_per_step=8")
    assert "8 ranks are to run on a node with 4 GPUs" in failures(*given, "--ranks=8")["devices"]
    served = [*given, "--ranks=3", "rollout.engine=vllm"]
    assert "names GPU 2, and the first 3 train" in failures(*served, "server.gpus=2,3")["devices"]
    assert "does not divide the 3 serving GPUs" in failures(*served, "rollout.tensor_parallel=2")["devices"]


@pytest.mark.slow
def test_a_model_that_cannot_fit_stops_a_run_unless_the_check_is_skipped(run_arguments, model_folder, monkeypatch):
    size = (model_folder("qwen3_vl") / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_memory", lambda *_: 0.9 * size)
    assert "each rank loads it whole" in failures(*run_arguments("run", "parallel.replicas=1"), "--ranks=4")["memory"]
    monkeypatch.setattr(memory, "available_memory", lambda *_: size)
    assert "shard over more ranks" in failures(*run_arguments("run"))["memory"]
    with pytest.raises(ReelError, match="weights and optimizer take"):
        train(run_arguments("run"))
    assert train(run_arguments("run", "run.skip_checks=memory", "train.steps=1"))


@pytest.mark.slow
def test_the_disk_check_knows_a_checkpoints_size(run_arguments, monkeypatch, tmp_path):
    train(run_arguments("real", "train.steps=1"))
    size = sum(path.stat().st_size for path in tmp_path.glob("real/checkpoints/*/*.safetensors"))
    given = run_arguments("run", "train.steps=100")  # two are kept, and a third is written beside them
    for free, fails in ((2.9 * size, True), (3 * size, False)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: namedtuple("Usage", "free")(free))
        assert ("disk" in failures(*given)) == fails


@pytest.mark.slow
def test_ports_that_are_taken(run_arguments, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        found = failures(*run_arguments("run", "rollout.engine=sglang", f"server.port={port}"))
        assert f"port {port} on 127.0.0.1 can't be used" in found["ports"]
        monkeypatch.setenv("MASTER_PORT", str(port))
        assert "change MASTER_PORT" in failures(*run_arguments("run"), "--nodes=2")["ports"]


@pytest.mark.slow
def test_a_server_is_asked_for_its_model_and_context(run_arguments, model_folder, tmp_path, monkeypatch):
    write_rows(tmp_path / "rows.parquet", [row("?"), row("?" * 200)])
    with MockSglang(model_folder("llama"), context=128) as server:
        served = ["data.train=rows.parquet", "rollout.engine=sglang", f"rollout.url={server.url}"]
        found = failures(*run_arguments("run", *served, "rollout.context=999", model="llama"))
        assert "a server has only 128" in found["engine"] and "context of 128" in found["prompts"]
        assert "serves a LlamaForCausalLM" in failures(*run_arguments("run", *served, model="mistral"))["engine"]
        assert server.version == "default" and not server.bodies("/generate")
        for key, words in (("“a”", "such as a curly quote"), ("wrong\r", "is not its key"), ("", "is not set")):
            monkeypatch.setenv("ROLLOUT_API_KEY", key)
            server.meddle = lambda route, _: (401, {}) if route.startswith("/update") else None
            assert words in failures(*run_arguments("run", *served, model="llama"))["engine"]
        server.meddle = lambda *_: False
        assert "can't be reached" in failures(*run_arguments("run", *served, model="llama"))["engine"]


@pytest.fixture
def root(tmp_path, model_folder):
    """A release with a model, a script and source."""
    root = tmp_path / "release"
    shutil.copytree(model_folder("qwen3_vl"), root / "checkpoints/sft")
    for name in ("commands/run.sh", "core/a.py"):
        (root / name).parent.mkdir()
        (root / name).write_text("old\n")
    paths = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and "core" not in path.parts]
    write_manifests(root, Listing(files=describe(root, paths), payload=["checkpoints", "commands"]))
    return root


@pytest.mark.slow
def test_a_flipped_bit_in_the_releases_model_stops_a_run_and_an_edited_script_does_not(run_arguments, root, caplog):
    given = run_arguments("run", f"model.path={root}/checkpoints/sft", "train.steps=1")
    assert not failures(*given)
    (root / "commands/run.sh").write_text("new\n")
    assert "changed: commands/run.sh" in failures(*given)["release"]
    assert train(given) and "changed: commands/run.sh" in caplog.text
    content = bytearray((path := root / "checkpoints/sft/model.safetensors").read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(ReelError, match=r"model\.safetensors has other content"):
        train([*given, "run.dir=again"])


@pytest.mark.slow
def test_a_run_hashes_the_releases_model_once(run_arguments, root, monkeypatch):
    again, own = [], hashing._hash
    monkeypatch.setattr(hashing, "_hash", lambda *given: again.append(given[1].path) or own(*given))
    train(run_arguments("run", f"model.path={root}/checkpoints/sft", "train.steps=1"))
    assert "commands/run.sh" in again and "checkpoints/sft/model.safetensors" not in again


@pytest.mark.slow
def test_a_pending_fix_stops_a_run(run_arguments, root, tmp_path):
    shutil.copytree(root, tmp_path / "fixed")
    (tmp_path / "fixed/core/a.py").write_text("new\n")
    new_fix("001-a", root, tmp_path / "fixed", tmp_path / "fixes")
    shutil.move(tmp_path / "fixes", root)
    assert "lacks the fix 001-a; run its tools/apply_fixes.py" in failures(*run_arguments("run"))["release"]
    with pytest.raises(ReelError, match="lacks the fix"):
        train(run_arguments("run"))


@pytest.mark.slow
def test_versions_are_compared_with_the_releases(run_arguments, root):
    (root / "constraints.txt").write_text("# pins\ntorch==1.0.0\n")
    assert "not 1.0.0" in failures(*run_arguments("run"))["versions"]
    packages = {"torch": torch.__version__, "transformers": "4.0.0"}
    write_json(root / "environments/trainer/environment.json", {"packages": packages})
    message = failures(*run_arguments("run"))["versions"]
    assert message.startswith("transformers is") and message.endswith("environments/trainer/restore.sh")


SMOKE = ["model.freeze_vision=false", "rollout.context=300", "train.prompts_per_step=12"]


def smoked(rendezvous, arguments):
    return {check.name: (check.ok, check.message) for check in smoke(load_settings([*arguments, rendezvous]))}


@pytest.mark.slow
def test_smoke_passes_on_two_shards_and_leaves_nothing(run_arguments, tmp_path):
    found, _ = on_ranks(2, smoked, run_arguments("run", *SMOKE, "parallel.replicas=1", model="qwen3_5"))
    assert [ok for ok, _ in found.values()] == [True] * 3 and not list(tmp_path.iterdir())
    assert all(
        kind in found[name][1] for kind in ("image", "video") for name in ("smoke: gradients", "smoke: log-probs")
    )
    assert "episodes of 300 tokens" in found["smoke: memory"][1]


@pytest.mark.slow
def test_smoke_sees_a_wrong_shared_prefix_path(run_arguments, monkeypatch):
    """Each reply's positions go on from its sibling's, as if the tree were one sequence."""
    monkeypatch.setattr(TokenTree, "positions", property(lambda tree: torch.arange(tree.length)[None]))
    assert failures(*run_arguments("run", *SMOKE), "--smoke").keys() == {"smoke: gradients", "smoke: log-probs"}


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "what"), [(100, "training on episodes of 300 tokens"), (2, "the smoke test")])
def test_smoke_reports_running_out_of_memory(run_arguments, monkeypatch, limit, what):
    forward = Policy.forward

    def limited(policy, batch):
        if max(batch.lengths) > limit:
            raise torch.OutOfMemoryError
        return forward(policy, batch)

    monkeypatch.setattr(Policy, "forward", limited)
    assert f"{what} ran out of memory" in failures(*run_arguments("run", *SMOKE), "--smoke")["smoke"]


@pytest.mark.slow
def test_smoke_measures_a_full_micro_batch_of_distinct_replies(run_arguments, monkeypatch, tmp_path):
    """Real replies here have one token. With 100 each, a group is just over 7,000 tokens, and two fit the budget."""
    trees, forward, generate = [], Policy.forward, EmbeddedEngine.generate
    monkeypatch.setattr(Policy, "forward", lambda policy, batch: trees.append(batch.tree) or forward(policy, batch))
    monkeypatch.setattr(
        EmbeddedEngine,
        "generate",
        lambda engine, context, params, seed: generate(engine, context, replace(params, max_new_tokens=1), seed),
    )
    write_rows(tmp_path / "rows.parquet", [row("?" * length, id=f"q{length}") for length in range(1, 5)])
    settings = ["data.train=rows.parquet", "rollout.samples=70", "rollout.max_new_tokens=100"]
    assert not failures(*run_arguments("run", *settings, "train.micro_batch_tokens=15000", model="llama"), "--smoke")
    largest = max(trees, key=lambda tree: tree.length)
    assert len(largest.nodes) == 2 * (1 + 70) and 2 * 70 * 99 < largest.length <= 15000


METHOD = [*SMALL, *ARMS["4_signed_ema_b50_lookahead"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        METHOD,
        ["objective.advantage=ppo", "critic.warmup_steps=1", "rollout.samples=1", "model.dtype=bfloat16"],
        ["model.lora.rank=2", "objective.kl_coef=0.1", "rollout.max_turns=2", "train.refill_rounds=1"],
        ["train.shared_prefix=false", "train.steps=1", "train.warmup_steps=1"],
    ],
    ids=["compression", "ppo", "lora", "plain"],
)
def test_smoke_passes_with_other_settings(run_arguments, tmp_path, settings):
    checks = list(smoke(load_settings(run_arguments("run", *settings))))
    assert [(check.status, check.name) for check in checks] == [
        ("ok", f"smoke: {name}") for name in ("gradients", "memory", "log-probs")
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_trackers_key_is_checked_only_if_it_is_on(run_arguments, monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    assert not failures(*run_arguments("run"))
    assert "set WANDB_API_KEY" in failures(*run_arguments("run", "run.trackers=wandb"))["trackers"]
    assert not failures(*run_arguments("run", "run.trackers=wandb"), "--warn")
