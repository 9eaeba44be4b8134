"""Translate the `comm_eff` keys of a public fork of verl. The defaults are the values of its published run."""

from typing import Any

from reelrl.launch_scripts.translation import Translation
from reelrl.launch_scripts.verl.keys import COMM

_CODECS = {"powersgd": "powersgd", "mask": "mask", "prf_mask": "mask", "dense": "none", "none": "none"}
_BY_CODEC: dict[str, dict[str, tuple[str, Any]]] = {
    "powersgd": {"rank": ("rank", 77), "seed": ("seed", 0), "pp_size": ("pp_size", 8)},
    "mask": {
        "p": ("drop", 0.9),
        "rescale": ("rescale", True),
        "mask_recompute": ("mask_recompute", True),
        "exact_k": ("exact_k", False),
        "seed": ("seed", 0),
        "pp_size": ("pp_size", 8),
    },
}


def compression(translation: Translation) -> None:
    """Translate the keys for activation compression, the anchor and the merger."""
    if not translation.get(f"{COMM}.enabled", False):
        translation.ignore(f"{COMM}.*", "comm_eff.enabled is false")
        return
    masks = translation.get(f"{COMM}.mask.enabled", False)
    codec = translation.choose(f"{COMM}.compression_type", "mask" if masks else "powersgd", _CODECS)
    if masks != (codec == "mask") and f"{COMM}.mask.enabled" in translation.given:
        translation.refuse(
            f"{COMM}.mask.enabled", "compression_type says otherwise, and only one codec runs; make them agree"
        )
    translation.set("compress.activations.method", codec)
    translation.set("compress.activations.clean_cadence", translation.get(f"{COMM}.clean_cadence", 0))
    for key, (setting, default) in _BY_CODEC.get(codec, {}).items():
        translation.set(f"compress.activations.{setting}", translation.get(f"{COMM}.{codec}.{key}", default))
    for other in (other for other in _BY_CODEC if other != codec):
        translation.ignore(f"{COMM}.{other}.*", f"the codec is {codec}")
    _anchor(translation)


def _anchor(translation: Translation) -> None:
    anchor, merger = f"{COMM}.anchor", f"{COMM}.spectral"
    translation.set("compress.anchor.enabled", enabled := translation.get(f"{anchor}.enabled", False))
    if translation.get(f"{merger}.enabled", False):
        if not enabled:
            translation.refuse(f"{merger}.enabled", "the merger needs the anchor; turn that on, or this off")
        modes = {"signed_ema": "signed_ema", "none": "none"}
        translation.set("compress.merger.method", translation.choose(f"{merger}.correction_mode", "signed_ema", modes))
        translation.set("compress.merger.alpha", translation.get(f"{merger}.signed_ema_alpha", 0.25))
        translation.set("compress.merger.cadence", translation.get(f"{merger}.cadence", 20))
    else:
        translation.ignore(f"{merger}.*", "spectral.enabled is false")
    if not enabled:
        translation.ignore(f"{anchor}.*", "anchor.enabled is false")
        return
    if not translation.get(f"{anchor}.replay_paired_batch", True):
        translation.refuse(
            f"{anchor}.replay_paired_batch", "the anchor replays the mini-batch of its weights; set it to true"
        )
    translation.set("compress.anchor.delay", translation.get(f"{anchor}.delay_K", 20))
    translation.set("compress.anchor.cadence", translation.get(f"{anchor}.cadence", 20))
    translation.set("compress.anchor.owns_q", translation.get(f"{anchor}.owns_q", True))
    translation.set("compress.anchor.beta", translation.get(f"{merger}.beta_anc", 0.5))
    translation.ignored.pop(f"{merger}.beta_anc", None)
    if translation.get(f"{anchor}.lookahead_anchor", False):
        modes = {"fixed_linear": "fixed_linear", "disabled": "none", "none": "none"}
        translation.set(
            "compress.anchor.lookahead", translation.choose(f"{anchor}.lookahead_mode", "fixed_linear", modes)
        )
        translation.set("compress.anchor.strength", translation.get(f"{anchor}.lookahead_strength", 1.0))
    else:
        translation.ignore(f"{anchor}.lookahead_*", "anchor.lookahead_anchor is false")
