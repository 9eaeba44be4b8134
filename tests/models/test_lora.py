"""LoRA says which weights it leaves out."""

import transformers as tf

from reelrl.config.schema import LoraSettings
from reelrl.models.lora import Adapters


def test_a_hybrid_models_other_weights_are_named(make_policy):
    policy, _ = make_policy("qwen3_5", "model.lora.rank=2", "model.lora.targets=attn")
    line, adapters = policy.adapters.describe(), len(policy.trainable_weights()) // 2
    assert line.startswith(f"LoRA adapts {adapters} layers") and "\n" not in line
    for kind in (
        "embeddings (embed_tokens)",
        "the output layer (lm_head)",
        "convolutions (conv1d)",
        "linear layers outside model.lora.targets (gate_proj, up_proj, down_proj)",
        "linear_attn.A_log",
        "the frozen vision tower",
        "norms",
    ):
        assert kind in line


def test_fused_experts_come_first_with_their_share():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(vocab_size=64, num_hidden_layers=1, **sizes, **heads))
    share = 1 - 4 * 32 * 32 / model.num_parameters()
    line = Adapters(model, LoraSettings(rank=2), set(), 0).describe()
    assert f"4 layers, and leaves out {share:.1%} of the weights: fused experts (experts.gate_up_proj, experts." in line
