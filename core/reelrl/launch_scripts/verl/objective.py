"""Translate verl's advantage, loss, KL terms, sampler corrections and group filter."""

from typing import Any, get_args

from reelrl.config.schema import Aggregation
from reelrl.config.schema.objective import GROUP_RELATIVE, RejectionRule
from reelrl.launch_scripts import rules
from reelrl.launch_scripts.translation import Translation
from reelrl.launch_scripts.verl.keys import ACTOR

_SAME_NAME = ("ppo", "grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "gpg", "gdpo")
_ADVANTAGES = {"gae": "ppo", "grpo_vectorized": "grpo", "rloo_vectorized": "rloo"} | {own: own for own in _SAME_NAME}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo", "geo_mean": "gmpo", "gpg": "gpg"}
_KL_ESTIMATORS = rules.KL_ESTIMATORS | {name: name for name in ("k1", "k2", "k3", "k1+", "k3+")}
_KL_ESTIMATORS |= {"kl+": "k1+", "mse+": "k2", "k2+": "k2", "low_var_kl+": "k3+"}
_CORRECTION = "algorithm.rollout_correction"
_WHOLE_REWARD = (None, "reward", "score", "seq_reward", "seq_final_reward")


def objective(translation: Translation) -> None:
    """Translate the keys under `algorithm`, and the actor's keys for the loss."""
    for part in (_advantage, _kl, _loss, _aggregation, _importance_weights, _rejection, _filter):
        part(translation)


def _advantage(translation: Translation) -> None:
    name = translation.choose("algorithm.adv_estimator", "gae", _ADVANTAGES, plugin="objective.advantage")
    if name == "grpo" and not translation.get("algorithm.norm_adv_by_std_in_grpo", True):
        name = "dr_grpo"
    rules.advantage(translation, name)
    if name in GROUP_RELATIVE and translation.settings["rollout.samples"] == 1:
        translation.notes.append("a group of one has nothing to compare with: raise rollout.samples")
    if name == "gdpo":
        if not (parts := translation.get("algorithm.gdpo_reward_keys", None, list)):
            translation.refuse("algorithm.gdpo_reward_keys", "gdpo needs the names of the reward's parts; list them")
        weights = translation.get("algorithm.gdpo_reward_weights", None, list)
        translation.set("objective.advantage_kwargs", {"parts": parts} | ({"weights": weights} if weights else {}))


def _kl(translation: Translation) -> None:
    in_loss = translation.get(f"{ACTOR}.use_kl_loss", False)
    translation.set("objective.kl_coef", translation.get(f"{ACTOR}.kl_loss_coef", 0.001) if in_loss else 0.0)
    if in_loss:
        estimator = translation.choose(f"{ACTOR}.kl_loss_type", "low_var_kl", _KL_ESTIMATORS)
        translation.set("objective.kl_estimator", estimator)
    translation.ignore(f"{ACTOR}.kl_loss_*", "use_kl_loss is false")
    if translation.settings["objective.advantage"] == "gdpo":
        translation.ignore("algorithm.use_kl_in_reward", "gdpo reads only the reward's parts")
    elif translation.get("algorithm.use_kl_in_reward", False):
        translation.choose("algorithm.kl_ctrl.type", "fixed", {"fixed": "fixed"})
        translation.set("objective.kl_reward_coef", translation.get("algorithm.kl_ctrl.kl_coef", 0.001))
        translation.set(
            "objective.kl_reward_estimator", translation.choose("algorithm.kl_penalty", "kl", _KL_ESTIMATORS)
        )
    translation.ignore("algorithm.use_kl_in_reward", "it is off")


def _loss(translation: Translation) -> None:
    if translation.get(f"{_CORRECTION}.bypass_mode", False):
        translation.set("objective.bypass_mode", True)
        losses = {"ppo_clip": "clipped", "reinforce": "gpg"}
        translation.set("objective.loss", translation.choose(f"{_CORRECTION}.loss_type", "ppo_clip", losses))
        translation.ignore(f"{ACTOR}.policy_loss.loss_mode", "in bypass mode, rollout_correction.loss_type decides")
        translation.notes.append(
            "bypass mode follows verl's documentation and its older trainer (trainer.use_v1=False). Its v1 trainer "
            "only takes the sampler's log-probs as the old ones, and applies no loss_type, weights or rejection"
        )
    else:
        translation.ignore(f"{_CORRECTION}.bypass_mode", "it is off")
        loss = translation.choose(f"{ACTOR}.policy_loss.loss_mode", "vanilla", _LOSSES, plugin="objective.loss")
        translation.set("objective.loss", loss)
    for side in ("low", "high"):
        clip = translation.get(f"{ACTOR}.clip_ratio_{side}", 0.2, float)
        translation.set(f"objective.clip_{side}", translation.get(f"{ACTOR}.clip_ratio", 0.2) if clip is None else clip)
    translation.ignore(
        f"{ACTOR}.clip_ratio", "verl itself reads it only where clip_ratio_low or clip_ratio_high is null"
    )
    if translation.settings["objective.loss"] == "sapo":
        defaults = {"tau_pos": 1.0, "tau_neg": 1.05}
        temperatures = {name: translation.get(f"{ACTOR}.{name}", default) for name, default in defaults.items()}
        translation.set("objective.loss_kwargs", temperatures)
        for name, value in temperatures.items():  # verl's own examples put them here, where its loss does not look
            translation.require_equal(f"{ACTOR}.policy_loss.{name}", value, f"{ACTOR}.{name}")


def _aggregation(translation: Translation) -> None:
    ours = translation.settings
    mode = translation.choose(f"{ACTOR}.loss_agg_mode", "token-mean", {name: name for name in get_args(Aggregation)})
    is_fixed = ours["objective.loss"] in ("sapo", "gmpo")
    translation.set("objective.aggregation", "seq-mean-token-mean" if is_fixed else mode)
    if ours["objective.aggregation"] != mode and (ours["objective.kl_coef"] or ours["objective.entropy_coef"]):
        translation.notes.append(
            f"verl averages the {ours['objective.loss']} loss within each reply, and its KL and entropy terms by "
            f"{mode}. Here all three are averaged within each reply"
        )


def _importance_weights(translation: Translation) -> None:
    ours = translation.settings
    if ours.get("objective.bypass_mode") and ours["objective.loss"] == "clipped":
        translation.ignore(f"{_CORRECTION}.rollout_is*", "in bypass mode PPO's ratio is the importance weight")
        return
    levels = {None: None, "token": "token", "sequence": "sequence"}
    if level := translation.choose(f"{_CORRECTION}.rollout_is", None, levels):
        translation.set("objective.importance_level", level)
        translation.set("objective.importance_cap", translation.get(f"{_CORRECTION}.rollout_is_threshold", 2.0))
        normalize = translation.get(f"{_CORRECTION}.rollout_is_batch_normalize", False)
        translation.set("objective.importance_normalize", normalize)
    translation.ignore(f"{_CORRECTION}.rollout_is*", "no importance weights are used")


def _rejection(translation: Translation) -> None:
    """Translate rules such as `token_k1,seq_max_k2` with their thresholds, such as `0.6_1.6,2.5`."""

    def listed(key: str) -> list[str]:
        return [item.strip() for item in (translation.get(key, None, str) or "").split(",") if item.strip()]

    def bounds(threshold: str) -> Any:
        numbers = [float(number) for number in threshold.split("_")]
        return numbers if len(numbers) > 1 else numbers[0]

    if names := listed(f"{_CORRECTION}.rollout_rs"):
        if not set(names) <= set(get_args(RejectionRule)):
            translation.refuse(f"{_CORRECTION}.rollout_rs", f"choose from {', '.join(get_args(RejectionRule))}")
        thresholds = listed(key := f"{_CORRECTION}.rollout_rs_threshold")
        try:
            pairs = zip(names, thresholds * len(names) if len(thresholds) == 1 else thresholds, strict=True)
            translation.set("objective.rejection", {name: bounds(threshold) for name, threshold in pairs})
        except ValueError:
            translation.refuse(key, "give one number or low_high for each rule, such as '0.6_1.6,2.5'")
    translation.ignore(f"{_CORRECTION}.rollout_rs*", "no sample is rejected")


def _filter(translation: Translation) -> None:
    section = "algorithm.filter_groups"
    if translation.get(f"{section}.enable", False):
        translation.set(
            "train.refill_rounds", rules.refill_rounds(translation.get(f"{section}.max_num_gen_batches", 0))
        )
        if (metric := translation.get(f"{section}.metric", "reward", str)) not in _WHOLE_REWARD:
            translation.set("train.filter_part", metric)
        translation.ignore(f"{section}.metric", "groups are judged by their rewards")
        translation.ignore(f"{section}.max_inflight_gen_batches", "a step's rounds of sampling take turns")
    translation.ignore(f"{section}.*", "groups are not filtered")
