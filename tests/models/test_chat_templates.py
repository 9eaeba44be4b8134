"""Where chat templates are found, and what SFT teaches under published ones, which TRL's package holds."""

import json
import shutil
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import tiny
from reelrl.checks.inspection import Inspection
from reelrl.config import load_settings
from reelrl.envs.base import Observation
from reelrl.envs.tools import open_tools
from reelrl.errors import InputError, Unusable
from reelrl.jobs.export import export
from reelrl.models.families import load_family
from reelrl.models.families.qwen import Qwen3VL
from reelrl.models.families.text import TextOnly
from reelrl.models.source import ModelSource, find_model
from reelrl.rollout.encoding import Encoder
from reelrl.types import Span
from runs import train
from samples import load_media, noise, question
from tables import read, save

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
OWN = {
    "always_open": CHATML.replace("OPENING", "<think>\n"),
    "always_empty": CHATML.replace("OPENING", "<think>\n\n</think>\n\n"),
    "always_closed": CHATML.replace("OPENING", "</think>"),
    "adds_empty": CHATML.replace("OPENING", "").replace("{{ m.c", "{{ '<think></think>' * (not loop.first) }}{{ m.c"),
    "drops_thinking": CHATML.replace("OPENING", "").replace("m.content", "m.content.split('</think>')[-1].lstrip()"),
}
ASK = {"role": "user", "content": "Is 91 prime?"}
THINKING = {"role": "assistant", "content": "No.", "reasoning_content": "It is 7 times 13."}
INLINE = {"role": "assistant", "content": "<think>\nIt is 7 times 13.\n</think>\n\nNo."}
PLAIN = {"role": "assistant", "content": "No."}
FACTOR = {"type": "function", "function": {"name": "factor", "description": "Factor it.", "parameters": {}}}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "factor", "arguments": '{"n": 91, "by": [7]}'}}]}
RESULT = {"role": "tool", "content": "7, 13"}
HERMES = '<tool_call>\n{"name": "factor", "arguments": {"n": 91, "by": [7]}}\n</tool_call>'
XML = "<tool_call>\n<function=factor>\n<parameter=n>\n91\n</parameter>\n<parameter=by>\n[7]\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


@cache
def family_with(template):
    is_visual = "vl" in template or "qwen3_5" in template
    config, processor = tiny.configure("qwen3_vl" if is_visual else "llama")
    processor.chat_template = OWN.get(template) or (PUBLISHED / f"{template}.jinja").read_text()
    return (Qwen3VL if is_visual else TextOnly)(config, processor)


@pytest.fixture
def teach(tmp_path):
    """From a template's name and a row to each taught turn's prompt and reply, decoded."""

    def teach(template, messages, *arguments, **columns):
        (asked,), family = (
            read(save(tmp_path / "rows.jsonl", [{"messages": messages} | columns])),
            family_with(template),
        )
        turns = Encoder(family, [], load_settings(arguments)).taught_turns(asked, [])
        stops, decode = family.stop_ids([]), family.tokenizer.decode
        return [
            (decode(family.encode(t.context, [], t.prompt_cut).all_tokens), decode(family.encode_reply(t.text, stops)))
            for t, _ in turns
        ]

    return teach


@pytest.mark.parametrize("reply", [THINKING, INLINE], ids=["field", "inline"])
@pytest.mark.parametrize(
    "template", ["qwen3_5_nothink", "qwen3_5_think", "qwen3", "qwen3_thinking_2507", "qwen3_vl", "qwen2_5_vl", *OWN]
)
def test_reasoning_is_taught_in_one_think_block(teach, template, reply):
    ((prompt, taught),) = teach(template, [ASK, reply])
    assert (prompt + taught).endswith(f"<|im_end|>\n<|im_start|>assistant\n{INLINE['content']}<|im_end|>")
    assert "7 times" in taught


@pytest.mark.parametrize(
    ("template", "expected"),
    [("qwen3_5_nothink", "No."), ("always_empty", "No."), ("always_open", "\n</think>\n\nNo."), ("qwen3_vl", "No.")],
)
def test_a_reply_without_reasoning_follows_the_usual_prompt_and_leaves_no_block_open(teach, template, expected):
    ((prompt, taught),) = teach(template, [ASK, PLAIN])
    family = family_with(template)
    assert prompt == family.tokenizer.decode(family.encode(question(ASK["content"]), []).all_tokens)
    assert taught == f"{expected}<|im_end|>"


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v10"])
def test_a_template_with_its_own_channel_for_reasoning_uses_it(teach, template):
    ((prompt, taught),) = teach(template, [ASK, THINKING])
    assert "7 times 13" in taught and "channel" in taught and "<think>" not in prompt + taught


@pytest.mark.parametrize(
    ("reply", "options", "problem"),
    [
        (THINKING, {"enable_thinking": False}, "enable_thinking is false"),
        (PLAIN | {"content": "Well. <think>Hm.</think> No."}, None, "think tags other than one block"),
        (PLAIN | {"content": "<think>Hm, so"}, None, "think tags other than one block"),
    ],
)
def test_a_turn_that_would_have_two_blocks_is_skipped(teach, reply, options, problem):
    with pytest.raises(Unusable, match=f"row 0.*{problem}"):
        teach("qwen3_5_nothink", [ASK, reply], chat_template_kwargs=options)


def test_check_notes_such_a_turn_and_show_prints_what_is_taught(model_folder, tmp_path):
    rows = [{"messages": [ASK, THINKING], "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    settings = load_settings([f"model.path={model_folder('qwen3_5')}"])
    inspection = Inspection(str(save(tmp_path / "rows.jsonl", rows)), settings)
    assert [rows for note, rows in inspection.check(1).notes.items() if "SFT can't teach" in note] == [[1]]
    (turn,) = inspection.show(0)["taught"]
    assert turn == {"text": "It is 7 times 13.\n</think>\n\nNo.<|im_end|>", "enable_thinking": True}


@pytest.mark.parametrize(
    ("template", "settings", "call"),
    [
        ("qwen3_vl", [], HERMES),
        ("qwen2_5", [], HERMES),
        ("qwen3_5_nothink", [], XML),
        ("llama3_1", [], '{"name": "factor", "parameters": {"n": 91, "by": [7]}}'),
        ("gemma4_v10", [], "<|tool_call>call:factor{by:[7],n:91}<tool_call|>"),  # its prompt is no prefix of a turn
        ("qwen2_5_vl", [], HERMES),  # this template knows no tools
        ("qwen2_5_vl", ["tools.format=xml"], XML),
    ],
)
def test_calls_are_taught_in_the_models_own_form(teach, template, settings, call):
    (first, taught), (second, _) = teach(template, [ASK, CALL, RESULT, PLAIN], *settings, tools=[FACTOR])
    assert taught.startswith(f"{call}<|") and first.count("Factor it.") == 1
    assert "7, 13" in second.partition(call)[2]


def test_a_template_that_joins_arguments_as_text_gets_their_json(teach):
    (_, taught), _ = teach("deepseekv3_v2", [ASK, CALL, RESULT, PLAIN])
    assert 'factor\n```json\n{"n": 91, "by": [7]}\n```' in taught


def test_tools_that_the_prompt_describes_are_not_described_again(teach):
    system = {"role": "system", "content": f"<tools>{json.dumps(FACTOR)}</tools>"}
    ((prompt, _),) = teach("qwen3_vl", [system, ASK, CALL], tools=[FACTOR])
    assert prompt.count("Factor it.") == 1


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl"])
def test_an_rl_prompt_has_the_rows_calls_as_context_beside_the_runs_tools(tmp_path, template):
    noise(64, 64).save(tmp_path / "a.png")
    row = {"messages": [ASK, CALL, RESULT], "tools": [FACTOR], "image": "a.png", "answer": "no"}
    (asked,), family = read(save(tmp_path / "rows.jsonl", [row])), family_with(template)
    with open_tools(settings := load_settings(["rollout.max_turns=2"])) as tools:
        prompt = Encoder(family, tools, settings).encode_unguarded(asked, load_media(asked, settings.data))
    text = family.tokenizer.decode(prompt.all_tokens)
    assert f"assistant\n{HERMES}<|im_end|>\n<|im_start|>user\n<tool_response>\n7, 13\n</tool_response>" in text
    assert "Factor it." in text and "image_zoom_in_tool" in text


@pytest.mark.parametrize(
    ("template", "message"), [("qwen3_vl", {"role": "developer", "content": "Be brief."}), ("phi3", RESULT)]
)
def test_a_message_that_the_template_would_skip_is_refused(teach, template, message):
    with pytest.raises(InputError, match=f"row 0.*leaves out a message with the role {message['role']}"):
        teach(template, [ASK, message, PLAIN])


def test_a_template_for_text_gets_text_from_a_vision_model_and_refuses_media():
    config, processor = tiny.configure("qwen3_vl")
    processor.chat_template = OWN["always_open"]
    family, shown = Qwen3VL(config, processor), question("<image>?", [noise(64, 64)])
    assert "user\nWhy?<|im_end|>" in family.tokenizer.decode(family.encode(question("Why?"), []).all_tokens)
    with pytest.raises(InputError, match="has no place for media"):
        family.encode(shown, load_media(shown, load_settings([]).data))


def move_template(folder, place):
    """Move a model's template into another file. Of named ones, that for tools starts with a word of its own."""
    text = (folder / "chat_template.jinja").read_text()
    if place == "additional_chat_templates":
        (folder / place).mkdir()
        return (folder / place / "tool_use.jinja").write_text("TOOLS{{ tools | length }}" + text)
    (folder / "chat_template.jinja").unlink()
    name, _, as_list = place.partition(" ")
    named = [
        {"name": "tool_use", "template": "TOOLS{{ tools | length }}" + text},
        {"name": "default", "template": text},
    ]
    config = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    return (folder / name).write_text(json.dumps(config | {"chat_template": named if as_list else text}))


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
@pytest.mark.parametrize(
    "place",
    [
        "chat_template.json",
        "tokenizer_config.json",
        "processor_config.json",
        "tokenizer_config.json list",
        "processor_config.json list",
        "additional_chat_templates",
    ],
)
def test_a_template_is_found_wherever_it_was_saved_and_is_saved_again(model_folder, tmp_path, name, place):
    def prompts(folder):
        family = load_family(ModelSource(name, folder))
        family.processor.save_pretrained(saved := tmp_path / f"{folder.name}-saved")
        family.config.save_pretrained(saved)
        asked = read(save(tmp_path / "rows.jsonl", [{"question": "Why?"}, {"question": "Why?", "tools": [FACTOR]}]))
        return [family.template.render(each) for each in asked], saved

    move_template(moved := shutil.copytree(model_folder(name), tmp_path / "moved"), place)
    (plain, with_tools), _ = prompts(model_folder(name))
    found, saved = prompts(moved)
    assert found == [plain, "TOOLS1" * (not place.endswith("json")) + with_tools] == prompts(saved)[0]


def test_named_templates_are_fetched_and_have_a_digest_of_their_own(model_folder, hub_here):
    files = {path.name: path.read_bytes() for path in model_folder("llama").iterdir()}
    hub_here.commit(
        "model", "o/m", files | {"additional_chat_templates/tool_use.jinja": b"T", "onnx/config.json": b"{}"}
    )
    source = find_model(load_settings(["model.path=o/m", "model.revision=main"]).model)
    assert load_family(source).template.source(with_tools=True) == "T" and not (source.folder / "onnx").exists()
    without = ModelSource("llama", model_folder("llama")).digests
    assert source.digests.keys() - without.keys() == {"model.chat_templates"} and source.digest == without["model"]


def loaded(folder, *arguments):
    settings = load_settings([f"model.path={folder}", *arguments])
    return load_family(find_model(settings.model), settings.data.chat_template_kwargs), settings


def test_template_variables_reach_prompts_observations_and_taught_turns(model_folder, tmp_path):
    family, settings = loaded(model_folder("qwen3_5"), "data.chat_template_kwargs.enable_thinking=true")
    encoder, asked = Encoder(family, [], settings), question("Why?")
    prompt = family.encode(asked, [])
    written = family.tokenizer.apply_chat_template(asked.conversation, add_generation_prompt=True, enable_thinking=True)
    assert list(prompt.tokens) == written["input_ids"]
    observed = encoder.encode_observation(asked, Observation(("Seen.",)), Span(prompt, (70,)), 8).span
    for span in (prompt, observed):
        assert family.tokenizer.decode(span.tokens).endswith("assistant\n<think>\n")
    assert family.template.render(replace(asked, thinking=False)).endswith("</think>\n\n")  # the row's own wins

    family, settings = loaded(model_folder("qwen3_5"), "data.chat_template_kwargs.enable_thinking=false")
    (reasoned,) = read(save(tmp_path / "rows.jsonl", [{"messages": [ASK, THINKING]}]))
    with pytest.raises(Unusable, match="enable_thinking is false"):
        Encoder(family, [], settings).taught_turns(reasoned, [])


def test_a_template_file_replaces_the_models_and_changes_its_digest(model_folder, tmp_path, caplog):
    own = f"model.chat_template={PUBLISHED / 'gptoss.jinja'}"
    family, settings = loaded(model_folder("llama"), own, "data.chat_template_kwargs={reasoning_effort: low, typo: 1}")
    assert "Reasoning: low" in family.template.render(question("Why?"))
    assert "data.chat_template_kwargs.typo has no effect" in caplog.text and "reasoning_effort" not in caplog.text
    assert find_model(settings.model).digest != ModelSource("llama", model_folder("llama")).digest


@pytest.mark.parametrize(
    ("text", "setting", "message"),
    [
        (None, "train.seed=0", "model.chat_template: .*t.jinja can't be read"),
        ("{% if %}", "train.seed=0", "with this model.chat_template, the chat template fails"),
        ("", "train.seed=0", "leaves out the user's message"),
        (CHATML, "data.chat_template_kwargs.tokenize=true", "tokenize is not a variable that can be set"),
        (CHATML, "data.chat_template_kwargs.enable_thinking=never", "must be true or false"),
    ],
)
def test_a_template_that_cant_be_used_is_refused_when_it_loads(model_folder, tmp_path, text, setting, message):
    if text is not None:
        (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(InputError, match=message):
        loaded(model_folder("llama"), f"model.chat_template={tmp_path / 't.jinja'}", setting)


@pytest.mark.slow
def test_an_export_has_the_template_that_it_was_trained_with(run_arguments, tmp_path):
    (path := tmp_path / "t.jinja").write_text(text := "{{ opening + ':' }}" + CHATML)
    given = f"model.chat_template={path}", "data.chat_template_kwargs.opening=Hello", "train.prompts_per_step=1"
    train(
        run_arguments(
            "run", f"data.train={save(tmp_path / 'a.jsonl', [{'messages': [ASK, PLAIN]}])}", *given, model="llama"
        ),
        "sft",
    )
    export(tmp_path / "run", tmp_path / "export", None, None, 10**9)
    assert (tmp_path / "export/chat_template.jinja").read_text() == text
