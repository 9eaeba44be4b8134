#!/usr/bin/env bash
# One launch command on 4 nodes of 8 GPUs. It has run only against stand-ins for Slurm's commands, never on a real Slurm.
# From the release's folder:
#   MODEL_PATH=... TRAIN_INDEX=... sbatch commands/slurm.sbatch commands/2_powersgd.sh [key=value ...]
# At the time limit, or when it is preempted, the run saves a checkpoint, and the job is requeued and resumes.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MAX_REQUEUES=${MAX_REQUEUES:-20}  # so that a step that never fits in the time limit is not tried for ever
if (($# == 0)) || [[ ! $MAX_REQUEUES =~ ^(0|[1-9][0-9]*)$ ]]; then
  echo "error: usage: [MAX_REQUEUES=20] sbatch commands/slurm.sbatch commands/1_dense.sh [key=value ...]" >&2
  exit 2
fi
export NNODES=$SLURM_JOB_NUM_NODES
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# True once Slurm itself has cancelled or requeued the job. It has then signalled the ranks too.
job_is_ending() {
  [[ $(scontrol show job "$SLURM_JOB_ID") =~ JobState=(COMPLETING|CANCELLED|PENDING|PREEMPTED|REQUEUE|TIMEOUT) ]]
}

# Slurm kills the ranks when this script ends, so it has to outlive a SIGTERM while they save. scancel passes the
# signal to the ranks. Signalling srun is the last resort, since srun then kills them without a checkpoint.
stop_ranks() {
  trap '' TERM
  signalled=1
  job_is_ending || scancel --signal=TERM "$SLURM_JOB_ID" || kill -TERM "$srun_pid" || true
}

signalled=0
srun bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' - "$@" &
srun_pid=$!
trap stop_ranks TERM
wait "$srun_pid" || true  # a signal ends this wait early
code=0
wait "$srun_pid" || code=$?

# A run that SIGTERM stopped exits with 143. One that failed by itself would only fail again.
if ((code == 143 || (signalled && code))) && ! job_is_ending; then
  if ((${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)); then
    scontrol requeue "$SLURM_JOB_ID" || echo "error: Slurm did not requeue the job; submit it again to resume" >&2
  else
    echo "error: the job has reached MAX_REQUEUES ($MAX_REQUEUES); submit it again to resume" >&2
  fi
fi
exit "$code"
