"""Launch scripts for the importers' tests, and shorthands for translating them."""

from reelrl.launch_scripts.shell.command import VERL, Command
from reelrl.launch_scripts.shell.reading import read_arguments
from reelrl.launch_scripts.verl.translate import translate

A, M, R = "actor_rollout_ref.actor", "actor_rollout_ref.model", "actor_rollout_ref.rollout"
START = "python3 -m verl.trainer.main_ppo"
SCRIPT = rf"""#!/usr/bin/env bash
# It's like: {START} an.example=1
set -xeu
export ENGINE=${{1:-sglang}}
MODEL="${{MODEL:-org/some model}}"; RATE=2e-6
: "${{ROUNDS:=3}}"
prompt=$((1024 * 2)) reply=$(( prompt / 4 + ${{EXTRA:-1}} ))
files="['$ROOT/a.parquet', '$ROOT/b,c.parquet']"
if [ -d /nowhere ]; then
    UNUSED=1
fi
DATA=(
    data.train_files="$files"  # it's two
    "data.val_files=${{ROOT}}/val.parquet"
)
DATA+=(data.max_prompt_length=${{prompt}} data.max_response_length=$reply)
NONE=()
case "${{DEVICE:-gpu}}" in
    gpu | tpu)
        if [ "$ROUNDS" = 7 ] && [[ -n $MODEL ]]; then RATE=7e-6; elif [ -z "${{EXTRA:-}}" ]; then :; else RATE=1; fi
        ;;
    *) DATA+=(data.seed=5) ;;
esac
set -u  # not; RATE=8
(cd /; RATE=7)
: <<'END'
RATE=6
END
if [[ $ROUNDS -gt 5 && $MODEL == *th* ]]; then ROUNDS=${{ROOT##*/}}${{MODEL%r}}${{MODEL#*t}}${{DATA[1]%%/*}}; fi
echo "Next: {START} now" > /dev/null
[ "$ENGINE" != sglang ] && ENGINE=other
RATE=9 true
{START} \
    algorithm.adv_estimator=grpo "${{DATA[@]}}" "${{NONE[@]}}" \
    {M}.path="$MODEL" {R}.name=$ENGINE {R}.n=4 \
    {A}.optim.lr=$RATE trainer.total_epochs=$ROUNDS ${{UNSET:+never=1}} \
    'trainer.logger=["console","tensorboard"]' trainer.experiment_name=a\ b'$c'"\"" \
    ++{R}.n=8 +{A}.use_kl_loss=true $@ 2>&1 | cat
echo done
"""


def words(text, **environment):
    return read_arguments(text, VERL, environment)


def translation_of(*overrides):
    return translate(Command(list(overrides)))
