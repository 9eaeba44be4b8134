"""The `comm_eff` keys of a public fork of verl. Where they are silent, the values of its published run apply."""

from typing import Any

from reelrl.from_verl.account import Account
from reelrl.from_verl.keys import COMM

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


def compression(account: Account) -> None:
    if not account.get(f"{COMM}.enabled", False):
        account.ignore(f"{COMM}.*", "comm_eff.enabled is false")
        return
    masks = account.get(f"{COMM}.mask.enabled", False)
    codec = account.choose(f"{COMM}.compression_type", "mask" if masks else "powersgd", _CODECS)
    if masks != (codec == "mask") and f"{COMM}.mask.enabled" in account.given:
        account.refuse(
            f"{COMM}.mask.enabled", "compression_type says otherwise, and only one codec runs; make them agree"
        )
    account.set("compress.activations.method", codec)
    account.set("compress.activations.clean_cadence", account.get(f"{COMM}.clean_cadence", 0))
    for key, (setting, default) in _BY_CODEC.get(codec, {}).items():
        account.set(f"compress.activations.{setting}", account.get(f"{COMM}.{codec}.{key}", default))
    for other in (other for other in _BY_CODEC if other != codec):
        account.ignore(f"{COMM}.{other}.*", f"the codec is {codec}")
    _anchor(account)


def _anchor(account: Account) -> None:
    anchor, merger = f"{COMM}.anchor", f"{COMM}.spectral"
    account.set("compress.anchor.enabled", enabled := account.get(f"{anchor}.enabled", False))
    if account.get(f"{merger}.enabled", False):
        if not enabled:
            account.refuse(f"{merger}.enabled", "the merger needs the anchor; turn that on, or this off")
        modes = {"signed_ema": "signed_ema", "none": "none"}
        account.set("compress.merger.method", account.choose(f"{merger}.correction_mode", "signed_ema", modes))
        account.set("compress.merger.alpha", account.get(f"{merger}.signed_ema_alpha", 0.25))
        account.set("compress.merger.cadence", account.get(f"{merger}.cadence", 20))
    else:
        account.ignore(f"{merger}.*", "spectral.enabled is false")
    if not enabled:
        account.ignore(f"{anchor}.*", "anchor.enabled is false")
        return
    if not account.get(f"{anchor}.replay_paired_batch", True):
        account.refuse(
            f"{anchor}.replay_paired_batch", "the anchor replays the mini-batch of its weights; set it to true"
        )
    account.set("compress.anchor.delay", account.get(f"{anchor}.delay_K", 20))
    account.set("compress.anchor.cadence", account.get(f"{anchor}.cadence", 20))
    account.set("compress.anchor.owns_q", account.get(f"{anchor}.owns_q", True))
    account.set("compress.anchor.beta", account.get(f"{merger}.beta_anc", 0.5))
    account.ignored.pop(f"{merger}.beta_anc", None)
    if account.get(f"{anchor}.lookahead_anchor", False):
        modes = {"fixed_linear": "fixed_linear", "disabled": "none", "none": "none"}
        account.set("compress.anchor.lookahead", account.choose(f"{anchor}.lookahead_mode", "fixed_linear", modes))
        account.set("compress.anchor.strength", account.get(f"{anchor}.lookahead_strength", 1.0))
    else:
        account.ignore(f"{anchor}.lookahead_*", "anchor.lookahead_anchor is false")
