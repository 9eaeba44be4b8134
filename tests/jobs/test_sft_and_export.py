"""Supervised training, and the folders that `export` writes, read back by plain transformers."""

import json
import shutil
from contextlib import nullcontext
from signal import SIGKILL

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from marks import slow
from oracle import encode, load_plain, plain_logprobs
from reelrl.checks.startup import _warn_once
from reelrl.config import load_settings
from reelrl.errors import InputError, ReelError
from reelrl.jobs import launch
from reelrl.jobs.export import export
from reelrl.models.export import write_export
from reelrl.models.streaming import StoredModel
from reelrl.release.tensors import index_problems
from reelrl.types import Message
from runs import lines, outcome, signalled, train, weights
from samples import noise, question, row, write_rows
from tables import save
from tiny import FAMILIES

TURNS = [
    ("system", "Be brief."),
    ("user", "<image>What?"),
    ("assistant", "A cat."),
    ("user", "And <image>?"),
    ("assistant", "狗"),
]


@pytest.fixture(scope="module")
def conversation(tmp_path_factory):
    content = row("", [noise(64, 64), noise(64, 64, 1)], answer=None)
    content["messages"] = [{"role": role, "content": text} for role, text in TURNS]
    del content["prompt"]
    return write_rows(tmp_path_factory.mktemp("sft") / "chat.parquet", [content])


@pytest.mark.parametrize("name", [*FAMILIES, "llava"])
def test_the_loss_is_on_assistant_tokens_only(run_arguments, make_policy, conversation, tmp_path, name):
    settings = [f"data.train={conversation}", f"data.val={conversation}", "train.prompts_per_step=1", "train.steps=1"]
    before, step = train(run_arguments("run", *settings, model=name), "sft")
    policy, settings = make_policy(name)
    tokenizer, plain, total, tokens = policy.family.tokenizer, load_plain(settings.model.path, policy), 0, 0
    for group, end in zip(lines(tmp_path / "run/trajectories/train_000001.jsonl"), (2, 4), strict=True):
        ids = group["episodes"][0]["ids"]
        assert tokenizer.decode(ids) == f"{TURNS[end][1]}<|im_end|>"
        messages = [{"role": role, "content": text} for role, text in TURNS[:end]]
        asked = question(messages, [noise(64, 64, seed) for seed in range(end // 2)])
        total -= plain_logprobs(plain, encode(policy, settings, asked), ids, policy.family.placeholder_ids).sum()
        tokens += len(ids)
    (total / tokens).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters() if weight.grad is not None])
    assert [before["val/loss"], step["loss"], step["grad_norm"]] == pytest.approx(
        [total.item() / tokens] * 2 + [norm.item()], rel=1e-4
    )
    assert before["val/accuracy"] is None and step["val/loss"] < before["val/loss"]


@pytest.mark.slow
def test_ground_truths_are_learned_and_a_kill_changes_nothing(run_arguments, mixed_shard, tmp_path):
    settings = [f"data.val={mixed_shard}", "reward.function=", "sft.reply=The answer is {answer}", "train.lr=2e-2"]
    settings += ["train.steps=40", "train.schedule=linear", "train.prompts_per_step=3", "train.test_freq=40"]
    settings += ["rollout.max_new_tokens=20"]
    history = train(run_arguments("unbroken", *settings), "sft")
    assert (history[0]["val/accuracy"], history[-1]["val/accuracy"]) == (0, 1)
    assert signalled(run_arguments("run", *settings), SIGKILL, "adam", 25, job="sft") == -SIGKILL
    train(run_arguments("run", *settings), "sft")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    with pytest.raises(InputError, match="it is a run of `reelrl sft`"):
        train(run_arguments("run", *settings))


def test_rl_asks_the_question_before_the_last_assistant_turn(run_arguments, conversation, tmp_path, caplog):
    _warn_once.cache_clear()
    train(run_arguments("run", f"data.train={conversation}", "train.steps=1"))
    (group, *_) = lines(tmp_path / "run/trajectories/train_000001.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(load_settings(run_arguments("run")).model.path)
    assert "A cat." in (prompt := tokenizer.decode(group["prompt_ids"])) and "狗" not in prompt
    assert "only SFT uses" in caplog.text


def test_a_row_with_nothing_to_learn_is_refused(run_arguments, tmp_path):
    with pytest.raises(InputError, match="row 0 has no assistant turn and no ground truth"):
        train(run_arguments("run", f"data.train={write_rows(tmp_path / 'a.parquet', [row('?', answer=None)])}"), "sft")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        slow("smolvlm", ["model.lora.rank=2", "model.freeze_vision=false"]),
        slow("qwen2_5_vl", [r"model.trainable=layers\.1"]),
        ("qwen3_vl", ["model.freeze_vision=false"]),
        slow("qwen3_5", ["model.lora.rank=2"]),
        slow("gemma3", []),
    ],
)
def test_an_export_is_the_trained_model(run_arguments, mixed_shard, tmp_path, name, settings):
    history = train(run_arguments("run", f"data.val={mixed_shard}", "train.lr=1e-2", *settings, model=name), "sft")
    out = tmp_path / "export"
    assert export(tmp_path / "run", out, None, None, 60_000)["logprob_gap"] < 1e-4
    names = {path.name for path in out.iterdir()}
    assert sum(name.endswith(".safetensors") for name in names) > 1 and not list(index_problems(out, names, ()))
    model, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and AutoProcessor.from_pretrained(out).chat_template
    assert not any("lora" in key for key in model.state_dict())
    assert not any(str(tmp_path.parent) in path.read_text() for path in out.glob("*.json"))
    again = [f"data.val={mixed_shard}", f"model.path={out}", "train.steps=1"]
    assert train(run_arguments("again", *again), "sft")[0]["val/loss"] == pytest.approx(
        history[-1]["val/loss"], abs=1e-4
    )
    assert history[-1]["val/loss"] < history[0]["val/loss"] - 0.01


@pytest.mark.slow
def test_an_rl_checkpoint_of_a_text_model_in_bfloat16(run_arguments, model_folder, tmp_path):
    data = write_rows(tmp_path / "text.parquet", [row("Why?")])
    train(run_arguments("run", f"data.train={data}", model="gpt2"))
    checkpoint, out = tmp_path / "run/checkpoints/global_step_2", tmp_path / "export"
    moved = shutil.copytree(model_folder("gpt2"), tmp_path / "moved")
    for _ in range(2):  # over the earlier export
        assert 0 < export(checkpoint, out, str(moved), "bfloat16", 10**9)["logprob_gap"] < 0.1
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert (
        json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys()
        == weights(tmp_path / "run").keys()
    )
    assert (
        launch.evaluate(load_settings(run_arguments("eval", f"model.path={out}", f"data.val={data}")))[0][
            "val/questions"
        ]
        == 1
    )
    with pytest.raises(InputError, match="other model files"):
        export(checkpoint, out, str(model_folder("llama")), None, 10**9)
    with pytest.raises(InputError, match="choose a new folder"):
        export(checkpoint, moved, None, None, 10**9)


@pytest.mark.slow
def test_an_export_that_behaves_otherwise_is_not_written(run_arguments, tmp_path, monkeypatch):
    train(run_arguments("run"), "sft")

    def spoil(folder):
        (folder / "config.json").write_text(
            (folder / "config.json").read_text().replace('"rope_theta": 100.0', '"rope_theta": 9.0')
        )

    monkeypatch.setattr("reelrl.models.export._complete_index", spoil)
    with pytest.raises(ReelError, match="saving and loading changed its log-probs"):
        export(tmp_path / "run", tmp_path / "export", None, None, 10**9)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def set_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("tokenizers_end", ["<|im_end|>", "<|endoftext|>"])
def test_an_export_stops_at_the_end_token_that_was_taught(make_policy, model_folder, tmp_path, tokenizers_end):
    """The configurations name <|endoftext|>, 256, and the template ends a turn with <|im_end|>, 258."""
    folder, out = shutil.copytree(model_folder("llama"), tmp_path / "base"), tmp_path / "export"
    set_json(folder / "config.json", eos_token_id=256)
    set_json(folder / "generation_config.json", eos_token_id=256, top_p=0.8)  # a flaw, without do_sample
    set_json(folder / "tokenizer_config.json", eos_token=tokenizers_end)
    policy, settings = make_policy(folder)
    turn = policy.family.taught_turn(question("A fruit?"), [], Message("assistant", ("fig",)))
    assert policy.family.tokenizer.decode(policy.family.encode_reply(turn.text, policy.stop_ids)) == "fig<|im_end|>"
    start = StoredModel(policy.source, policy.family)
    write_export(start, settings, lambda weights: nullcontext({}), out, torch.float32, 10**9)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [256, 258]
    assert model.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[258], 99.0]]).tolist() == [[5, 258]]


@pytest.mark.slow
def test_sft_follows_a_rows_flags_reasoning_and_calls(run_arguments, tmp_path, caplog):
    messages = [
        {"role": "user", "content": "Half of 18?"},
        {"role": "assistant", "content": "8", "weight": 0},
        {"role": "user", "content": "No."},
        {"role": "tool_call", "content": '{"name": "halve", "arguments": {"n": 18}}'},
        {"role": "tool_response", "content": "9"},
        {"role": "assistant", "content": "9", "reasoning_content": "So it is."},
    ]
    data = save(tmp_path / "rows.jsonl", [{"messages": messages}])
    settings = [f"data.train={data}", "train.prompts_per_step=1", "train.steps=1", "model.lora.rank=2"]
    with caplog.at_level("INFO", "reelrl"):
        train(arguments := run_arguments("run", *settings, model="qwen3_5"), "sft")
    decode = AutoTokenizer.from_pretrained(load_settings(arguments).model.path).decode
    call, answer = lines(tmp_path / "run/trajectories/train_000001.jsonl")
    assert decode(call["episodes"][0]["ids"]).startswith("<tool_call>\n<function=halve>\n<parameter=n>\n18")
    assert decode(answer["prompt_ids"] + answer["episodes"][0]["ids"]).endswith(
        "assistant\n<think>\nSo it is.\n</think>\n\n9<|im_end|>"
    )
    assert caplog.text.count("LoRA adapts") == 1
