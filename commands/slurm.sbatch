#!/usr/bin/env bash
# One launch command on 4 nodes of 8 GPUs. NOT RUN: it has not met a real Slurm. From the release's folder:
#   MODEL_PATH=... TRAIN_INDEX=... sbatch commands/slurm.sbatch commands/2_powersgd.sh [key=value ...]
# Submit it again to resume.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

export NNODES=$SLURM_JOB_NUM_NODES
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
srun bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' - "$@"
