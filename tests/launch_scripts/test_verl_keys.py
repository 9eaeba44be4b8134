"""The keys and defaults that we read are those of the published verl, which `make test-verl` installs."""

from pathlib import Path

import pytest
import yaml

from reelrl.launch_scripts.overrides import read_overrides
from reelrl.launch_scripts.verl.keys import COMM
from reelrl.launch_scripts.verl.translate import translate_keys
from scripts import A, M, R

VERL = Path(__file__).parents[2] / ".venv/verl/verl"
pytestmark = [pytest.mark.verl, pytest.mark.skipif(not VERL.is_dir(), reason="run `make test-verl`")]


def defaults_of(name):
    return read_overrides([], yaml.safe_load((VERL / f"trainer/config/_generated_{name}.yaml").read_text()))


def test_each_key_that_we_read_is_verls_and_has_its_default():
    defaults, correction, read = defaults_of("ppo_trainer"), "algorithm.rollout_correction", {}
    switches = {f"{A}.use_kl_loss": True, f"{A}.use_dynamic_bsz": True, f"{A}.clip_ratio_low": None}
    switches |= {f"{correction}.rollout_is": "token", f"{correction}.rollout_rs": "token_k1"}
    switches |= {"algorithm.filter_groups.enable": True, "algorithm.use_kl_in_reward": True}
    switches |= {f"{M}.lora_rank": 1, f"{A}.optim.lr_scheduler_type": "cosine", f"{A}.policy_loss.loss_mode": "sapo"}
    switches |= {f"{R}.name": "vllm", "algorithm.adv_estimator": "grpo", "custom_reward_function.path": "a.py"}
    for given in (switches, {f"{correction}.bypass_mode": True, "reward.custom_reward_function.path": "a.py"}):
        read |= translate_keys(given).defaults
    del read[f"{COMM}.enabled"]
    assert len(read) > 85 and read.keys() <= defaults.keys()
    differing = {key for key, value in read.items() if value not in (defaults[key], [defaults[key]])}
    assert differing == {f"{R}.name"}  # which verl requires


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_all_of_verls_keys_are_accounted_for(estimator):
    given = {key: value for key, value in defaults_of("ppo_trainer").items() if not key.endswith("_target_")}
    given = {key: value for key, value in given.items() if "${" not in str(value) and "\0" not in str(value)}
    del given[f"{R}.name"], given["trainer.default_local_dir"]
    translation = translate_keys(given | (chosen := {"algorithm.adv_estimator": estimator}))
    assert len(given) > 600 and translation.unsupported == {} and not translation.open_keys
    assert translation.settings == translate_keys(chosen).settings
