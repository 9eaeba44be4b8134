"""Log-probs and gradients on both paths, against plain transformers in float32."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from oracle import both_ways, encode, gradient_error, load_plain, plain_logprobs, random_replies
from reelrl.models import attention, scoring
from reelrl.models.loading import tower_names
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
    for seed, question in enumerate(questions):
        assert both_ways(policy, settings, plain, question, random_replies(LENGTHS, seed), temperature) < TOLERANCE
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
        ["train.micro_batch_tokens=1", "train.logprob_chunk=3"],
        ["model.attention=eager"],
        ["train.shared_prefix=false", "train.micro_batch_tokens=600", "model.activation_checkpointing=true"],
    ],
    ids=["one row at a time", "eager", "plain path"],
)
def test_ways_of_running_change_nothing(make_policy, questions, name, arguments):
    policy, settings = make_policy(name, "model.freeze_vision=false", *arguments)
    assert_equal_to_plain(policy, settings, [questions["both"], questions["text"]], temperature=0.6)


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
    assert_equal_to_plain(*make_policy("qwen3_vl"), [questions["video"]])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models_share_their_prompt(make_policy, questions, name):
    policy, settings = make_policy(name)
    assert policy.shared_prefix
    assert_equal_to_plain(policy, settings, [questions["text"]])


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_image_models_take_the_plain_path(make_policy, questions, name):
    policy, settings = make_policy(name, "model.freeze_vision=false")
    assert not policy.shared_prefix
    assert_equal_to_plain(policy, settings, questions.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_tower_and_prompt_run_once_for_a_group(make_policy, questions, name):
    policy, settings = make_policy(name, "model.freeze_vision=false", "train.micro_batch_tokens=1")
    prompt, tower_calls, tokens = encode(policy, settings, questions["image"]), [], []
    base = policy.model.base_model
    tower = base.vision_model if name == "smolvlm" else base.visual
    tower.register_forward_hook(lambda *_: tower_calls.append(1))
    policy.model.get_decoder().norm.register_forward_hook(lambda _, __, out: tokens.append(out.shape[:2].numel()))
    scoring.backward(policy, prompt, random_replies([5] * 8), lambda scores: scores.logprobs.sum(), 1.0)
    assert len(tower_calls) == 1
    assert sum(tokens) == len(prompt) + 8 * 4


def test_logits_exist_only_a_chunk_at_a_time(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", "train.logprob_chunk=16")
    vocabulary, saved = policy.model.config.text_config.vocab_size, []
    sizes = []
    policy.model.lm_head.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    prompt = encode(policy, settings, questions["text"])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        scoring.backward(policy, prompt, random_replies([50] * 4), lambda scores: scores.logprobs.sum(), 1.0)
    assert max(sizes) == 16
    assert not [shape for shape in saved if shape[-1:] == (vocabulary,) and shape[0] <= 16]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_stray_placeholder_is_survived_and_carries_no_loss(make_policy, questions, name, shared):
    policy, settings = make_policy(name, f"train.shared_prefix={shared}")
    prompt, (episode,) = encode(policy, settings, questions["image"]), random_replies([6])
    blocked = policy.family.placeholder_ids
    expected = plain_logprobs(load_plain(settings.model.path, policy), prompt, episode.ids[:3], blocked)
    episode.ids[3] = blocked[-1]
    (found,) = scoring.logprobs(policy, prompt, [episode], 1.0)
    torch.testing.assert_close(found[:3], expected, atol=TOLERANCE, rtol=0)
    assert found[3] == 0 and (found[4:] > -50).all()


def test_micro_batches_stay_within_the_budget():
    lengths = [5, 90, 30, 31, 200, 1, 29]
    batches = scoring.split_by_tokens(lengths, 2, 100)
    assert sorted(i for batch in batches for i in batch) == list(range(7))
    assert [[lengths[i] for i in batch] for batch in batches] == [[200], [90], [31, 30, 29], [5, 1]]
