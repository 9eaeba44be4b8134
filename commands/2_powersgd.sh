#!/usr/bin/env bash
# 1, with gradients compressed by PowerSGD between replicas.
# Usage: [VARIABLE=value ...] bash commands/2_powersgd.sh [CONFIG.yaml ...] [key=value ...]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL_PATH=${MODEL_PATH:-$START_MODEL}
TRAIN_INDEX=${TRAIN_INDEX:-$SAMPLE}
VAL_INDEX=${VAL_INDEX:-}  # by default the val split of a manifest in TRAIN_INDEX
PROJECT_NAME=${PROJECT_NAME:-reelrl}
EXP_NAME=${EXP_NAME:-2_powersgd}
NNODES=${NNODES:-1}
NODE_RANK=${NODE_RANK:-0}
MASTER_ADDR=${MASTER_ADDR:-}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-}  # by default all, or two CPU ranks
SAVE_FREQ=${SAVE_FREQ:-10}
TEST_FREQ=${TEST_FREQ:-10}
ROLLOUT_ENGINE=${ROLLOUT_ENGINE:-}  # vllm or sglang; by default the trainer samples
GEN_TP=${GEN_TP:-}  # GPUs for each server; by default 1
SERVING_GPUS=${SERVING_GPUS:-0}  # of each node's, how many only serve; at 0 all take turns
SERVED_MODEL_NAME=${SERVED_MODEL_NAME:-}
NUM_WORKERS=${NUM_WORKERS:-}  # Harbor trials, or sessions with env.url, at once; by default 16

launch \
  compress.gradients.method=powersgd \
  compress.gradients.factor_dtype=bfloat16 \
  compress.gradients.error_decay=0.5 \
  "$@"
