"""The five launch commands' compression settings, scaled down for tiny models."""

SMALL = ["compress.gradients.rank=2", "compress.activations.rank=16", "train.mini_batch_prompts=2"]
SMALL += ["compress.anchor.cadence=2", "compress.anchor.delay=3", "compress.merger.cadence=2"]
GRADIENTS = ["compress.gradients.method=powersgd"]
METHOD = [*GRADIENTS, "compress.activations.method=powersgd", "compress.anchor.enabled=true"]
METHOD += ["compress.merger.method=signed_ema"]
ARMS = {
    "1_dense": ["compress.gradients.method=none"],
    "2_powersgd": GRADIENTS,
    "3_signed_ema_b50": [*METHOD, "compress.anchor.beta=0.5"],
    "4_signed_ema_b50_lookahead": [*METHOD, "compress.anchor.beta=0.5", "compress.anchor.lookahead=fixed_linear"],
    "5_signed_ema_b00": [*METHOD, "compress.anchor.beta=0"],
}
