"""Log-probs and gradients on both paths, against plain transformers in float32."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from oracle import (
    backward,
    both_ways,
    encode,
    episode,
    episodes_both_ways,
    gradient_error,
    load_plain,
    micro_batches,
    plain_logprobs,
    random_replies,
    trainer_logprobs,
)
from reelrl.models import attention, tree_attention
from reelrl.models.loading import tower_names
from samples import question
from tiny import FAMILIES, OTHER_MODELS, TEXT_MODELS, build

TOLERANCE = 1e-4
LENGTHS = [1, 2, 9, 70, 5]  # 70 crosses a chunk of Qwen3.5's linear attention


@pytest.fixture(scope="module")
def make_policy(make_policy, tmp_path_factory):
    """A random Qwen3.5 forgets so fast that its summed log-decays lose 1e-4 in float32, in plain transformers too.

    A slower decay rounds ten times less, and leaves more of the prompt in the state that the replies read.
    """
    steady = build("qwen3_5", tmp_path_factory.mktemp("steady"))
    weights = load_file(path := steady / "model.safetensors")
    save_file({name: w - 3 * name.endswith("A_log") for name, w in weights.items()}, path, {"format": "pt"})
    return lambda name, *arguments: make_policy(steady if name == "qwen3_5" else name, *arguments)


def assert_equal_to_plain(policy, settings, questions, temperature=1.0):
    plain = load_plain(settings.model.path, policy)
    for seed, asked in enumerate(questions):
        assert both_ways(policy, settings, plain, asked, random_replies(LENGTHS, seed), temperature) < TOLERANCE
        assert gradient_error(policy, plain) < TOLERANCE
        plain.zero_grad()
        policy.model.zero_grad()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_fast_path_matches_plain_transformers(make_policy, questions, name, frozen, checkpointing):
    policy, settings = make_policy(
        name, f"model.freeze_vision={frozen}", f"model.activation_checkpointing={checkpointing}"
    )
    assert policy.shared_prefix
    assert tower_names(policy.model).isdisjoint(policy.trainable_weights()) == frozen
    assert_equal_to_plain(policy, settings, questions.values())


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    [
        ["train.micro_batch_tokens=1", "train.logprob_chunk=3", "model.mlp_chunk=3"],
        ["model.attention=eager"],
        ["train.shared_prefix=false", "train.micro_batch_tokens=600", "model.activation_checkpointing=true"],
    ],
    ids=["one row at a time", "eager", "plain path"],
)
def test_ways_of_running_change_nothing(make_policy, questions, name, arguments):
    policy, settings = make_policy(name, "model.freeze_vision=false", *arguments)
    assert_equal_to_plain(policy, settings, [questions["both"], questions["text"]], temperature=0.6)


def deep_tree(prompt):
    """Return episodes that branch at the prompt, after a reply and after an observation, with one-token spans."""
    first, seen, other, second, long, a, b, c = random_replies([4, 3, 2, 5, 70, 1, 1, 1], seed=prompt.end)
    paths = [
        (first, seen, second),
        (first, seen, a),
        (first, other, long),
        (first, seen, second, b, c),
        (first,),  # it ends where others go on
        (a, b, c),
        (a, c, b),
        (b,),
        (first, seen, second),  # a copy, with its own weights
    ]
    return [episode(prompt, *path) for path in paths]


@pytest.mark.parametrize("budget", [10_000, 12])
@pytest.mark.parametrize("name", [*FAMILIES, "mistral"])
def test_deep_trees_of_several_prompts_match_plain_transformers(make_policy, questions, name, budget):
    policy, settings = make_policy(name, "model.freeze_vision=false", f"train.micro_batch_tokens={budget}")
    asked = [questions["text"], question("How so?")] if name == "mistral" else questions.values()
    episodes = [each for own in asked for each in deep_tree(encode(policy, settings, own))]
    assert (len(micro_batches(policy, settings, episodes)) == 1) == (budget == 10_000)
    plain = load_plain(settings.model.path, policy)
    assert episodes_both_ways(policy, settings, plain, episodes) < TOLERANCE
    assert gradient_error(policy, plain) < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_lora_matches_plain_peft(make_policy, questions, name):
    policy, settings = make_policy(name, "model.lora.rank=2", "model.freeze_vision=false")
    for weight in policy.trainable_weights().values():
        torch.nn.init.normal_(weight, std=0.02)
    layers = {key.partition(".lora_")[0] for key in policy.trainable_weights()}
    plain = load_plain(settings.model.path, policy)
    get_peft_model(plain, LoraConfig(r=2, lora_alpha=32, target_modules="|".join(layers)))
    plain.load_state_dict(policy.model.state_dict())
    assert both_ways(policy, settings, plain, questions["both"], random_replies(LENGTHS)) < TOLERANCE
    assert gradient_error(policy, plain) < TOLERANCE


def test_attention_in_blocks_changes_nothing(make_policy, questions, monkeypatch):
    monkeypatch.setattr(attention, "MASK_ELEMENTS", 1000)
    monkeypatch.setattr(tree_attention, "MIN_QUERIES", 8)
    monkeypatch.setattr(tree_attention, "MAX_QUERIES", 24)
    assert_equal_to_plain(*make_policy("qwen3_vl"), [questions["video"]])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models_share_their_prompt_if_sdpa_can_run_them(make_policy, questions, name):
    policy, settings = make_policy(name)
    assert policy.shared_prefix == (name != "gemma2")  # which caps its attention scores
    assert_equal_to_plain(policy, settings, [questions["text"]])


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_image_models_take_the_plain_path(make_policy, questions, name):
    policy, settings = make_policy(name, "model.freeze_vision=false")
    assert not policy.shared_prefix
    assert_equal_to_plain(policy, settings, questions.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_tower_and_prompt_run_once_for_a_group(make_policy, questions, name):
    policy, settings = make_policy(name, "model.freeze_vision=false")
    prompt, tower_calls, tokens = encode(policy, settings, questions["image"]), [], []
    base = policy.model.base_model
    tower = base.vision_model.encoder if name == "smolvlm" else base.visual
    tower.register_forward_hook(lambda *_: tower_calls.append(1))
    policy.model.get_decoder().norm.register_forward_hook(lambda _, __, out: tokens.append(out.shape[:2].numel()))
    backward(policy, settings, [episode(prompt, ids) for ids in random_replies([5] * 8)])
    assert len(tower_calls) == 1
    assert sum(tokens) == prompt.end + 8 * 4


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_stray_placeholder_is_survived_and_carries_no_loss(make_policy, questions, name, shared):
    policy, settings = make_policy(name, f"train.shared_prefix={shared}")
    prompt, (ids,) = encode(policy, settings, questions["image"]), random_replies([6])
    blocked = policy.family.placeholder_ids
    expected = plain_logprobs(load_plain(settings.model.path, policy), prompt, ids[:3], blocked)
    ids[3] = blocked[-1]
    (found,) = trainer_logprobs(policy, settings, [episode(prompt, ids)])
    torch.testing.assert_close(found[:3], expected, atol=TOLERANCE, rtol=0)
    assert len(found) == 5 and (found > -50).all()


def test_equal_replies_run_once_and_each_keeps_its_weight(make_policy, questions):
    first, second = random_replies([4, 3])
    found = []
    for shared in (True, False):
        policy, settings = make_policy("qwen3_vl", f"train.shared_prefix={shared}")
        prompt, shapes = encode(policy, settings, questions["image"]), []
        policy.blocks[0].register_forward_pre_hook(lambda _, given, shapes=shapes: shapes.append(given[0].shape[:2]))
        backward(policy, settings, [episode(prompt, ids) for ids in (first, second, first, first)])
        assert shapes == [(1, prompt.end + 3 + 2) if shared else (4, prompt.end + 3)]
        found.append(torch.cat([weight.grad.flatten() for weight in policy.trainable_weights().values()]))
    assert (found[0] - found[1]).norm() < TOLERANCE * found[1].norm()
