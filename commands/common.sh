# Sourced by the five commands, whose variables it turns into settings. README.md, beside it, explains them.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# The variables that the user set, for the run's record. Where the nodes meet is left to whoever repeats it.
GIVEN=()
for name in MODEL_PATH TRAIN_INDEX VAL_INDEX PROJECT_NAME EXP_NAME NNODES NGPUS_PER_NODE SAVE_FREQ TEST_FREQ \
  ROLLOUT_ENGINE GEN_TP SERVING_GPUS SERVED_MODEL_NAME NUM_WORKERS \
  HARBOR_AGENT_IMPORT_PATH HARBOR_ENVIRONMENT_IMPORT_PATH K8S_KUBECONFIG K8S_NAMESPACE; do
  [[ -z ${!name:-} ]] || GIVEN+=("$name=${!name}")
done
GIVEN+=(bash "commands/$(basename "$0")" "$@")
SAMPLE=$ROOT/data/manifest.json
if [[ -f $ROOT/checkpoints/sft/config.json ]]; then
  START_MODEL=$ROOT/checkpoints/sft
else
  START_MODEL=HuggingFaceTB/SmolVLM2-256M-Video-Instruct
fi
if [[ -z ${PYTHON:-} ]]; then
  [[ -x $ROOT/.venv/bin/python ]] && PYTHON=$ROOT/.venv/bin/python || PYTHON=python3
fi

refuse() {
  echo "error: $1" >&2
  if [[ " ${GIVEN[*]} " == *" --json "* ]]; then
    printf '{"error": "%s"}\n' "$(printf %s "$1" | tr '[:cntrl:]' ' ' | sed 's/["\\]/\\&/g')"
  fi
  exit 2
}

count_gpus() {
  if [[ " $* " == *" model.device=cpu "* ]]; then
    echo 0
  elif [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true
  else
    { nvidia-smi --list-gpus 2>/dev/null || true; } | grep -c '^GPU' || true
  fi
}

# launch [CONFIG.yaml ...] [key=value ...]
launch() {
  local gpus ranks name argument printed code=0 rows=$TRAIN_INDEX job=(train) given=() settings=() meeting=()
  gpus=$(count_gpus "$@")
  ranks=${NGPUS_PER_NODE:-$((gpus ? gpus : 2))}
  MASTER_PORT=${MASTER_PORT:-29500}
  for name in NNODES ranks MASTER_PORT; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || refuse "${name/ranks/NGPUS_PER_NODE} is '${!name}'; give a whole number from 1"
  done
  [[ $NODE_RANK =~ ^(0|[1-9][0-9]*)$ ]] && ((NODE_RANK < NNODES)) ||
    refuse "NODE_RANK is '$NODE_RANK'; give one from 0 to $((NNODES - 1))"
  [[ $SERVING_GPUS =~ ^(0|[1-9][0-9]*)$ ]] && ((SERVING_GPUS < ranks)) ||
    refuse "SERVING_GPUS is '$SERVING_GPUS'; give a number from 0 to $((ranks - 1)), so that some GPUs train"
  ranks=$((ranks - SERVING_GPUS))
  [[ ${GEN_TP:-1} =~ ^[1-9][0-9]*$ ]] || refuse "GEN_TP is '$GEN_TP'; give a whole number from 1"
  [[ ${ROLLOUT_ENGINE:-vllm} =~ ^(embedded|vllm|sglang)$ ]] || refuse "ROLLOUT_ENGINE is '$ROLLOUT_ENGINE'; give vllm or sglang"
  [[ $NNODES == 1 || -n $MASTER_ADDR || " $* " == *" --dry-run "* ]] ||
    refuse "NNODES is $NNODES, and MASTER_ADDR is not set; give the address of node 0"
  for argument in "$@"; do
    [[ $argument == --preflight ]] || given+=("$argument")
    case $argument in
      --preflight | --smoke) job=(preflight --nodes "$NNODES" --ranks "$ranks") ;;
      run.project=*) PROJECT_NAME=${argument#*=} ;;
      run.experiment=*) EXP_NAME=${argument#*=} ;;
      data.train=*) rows=${argument#*=} ;;
      *.yaml | *.yml | *.json) [[ ! -f $argument ]] || "$PYTHON" -m reelrl.cli.shadowed "$argument" || true ;;
    esac
  done

  if [[ $TRAIN_INDEX -ef $SAMPLE || $TRAIN_INDEX -ef $ROOT/data ]]; then
    settings+=("$ROOT/commands/base.yaml")
    [[ $rows == "$TRAIN_INDEX" ]] || echo "warning: data.train= keeps the sample's settings; TRAIN_INDEX does not" >&2
  elif ((gpus)); then
    settings+=("$ROOT/commands/cluster.yaml")
  fi
  # Rows in a plain file are never their own validation.
  if [[ -z $VAL_INDEX ]] && grep -qs '"split": "val"' "${rows%manifest.json}manifest.json" "$rows/manifest.json"; then
    VAL_INDEX=$rows
  fi
  settings+=(
    "model.path=$MODEL_PATH" "data.train=$TRAIN_INDEX" "data.val=$VAL_INDEX"
    "run.project=$PROJECT_NAME" "run.experiment=$EXP_NAME" "run.dir=$ROOT/runs/$PROJECT_NAME/$EXP_NAME"
    "train.save_freq=$SAVE_FREQ" "train.test_freq=$TEST_FREQ"
    ${ROLLOUT_ENGINE:+"rollout.engine=$ROLLOUT_ENGINE"} ${GEN_TP:+"rollout.tensor_parallel=$GEN_TP"}
    ${SERVED_MODEL_NAME:+"server.name=$SERVED_MODEL_NAME"} ${NUM_WORKERS:+"env.workers=$NUM_WORKERS"}
    ${HARBOR_AGENT_IMPORT_PATH:+"harbor.agent=$HARBOR_AGENT_IMPORT_PATH"}
    ${HARBOR_ENVIRONMENT_IMPORT_PATH:+"harbor.sandbox=$HARBOR_ENVIRONMENT_IMPORT_PATH"}
    ${K8S_KUBECONFIG:+"harbor.kubeconfig=$K8S_KUBECONFIG"} ${K8S_NAMESPACE:+"harbor.namespace=$K8S_NAMESPACE"}
  )
  [[ -z $ROLLOUT_ENGINE || ! -d $ROOT/.venv-$ROLLOUT_ENGINE ]] || settings+=("server.python=$ROOT/.venv-$ROLLOUT_ENGINE")
  ((SERVING_GPUS == 0)) || settings+=("server.gpus=$(seq -s , "$ranks" $((ranks + SERVING_GPUS - 1)))")
  settings+=("${given[@]}")

  REELRL_LAUNCH=$("$PYTHON" -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "${GIVEN[@]}" 2>/dev/null) || true
  export REELRL_LAUNCH
  "$PYTHON" -c 'import reelrl' 2>/dev/null || refuse "$PYTHON has no reelrl; in $ROOT, run: pip install '.[train]'"
  if [[ " $* " == *" --dry-run "* || " $* " == *" --help "* || (${job[0]} == preflight && " $* " != *" --smoke "*) ]] ||
    ((NNODES * ranks == 1)); then
    exec "$PYTHON" -m reelrl "${job[@]}" "${settings[@]}"
  fi
  # A mistake in the settings is said once here, and not by each rank.
  if [[ ${job[0]} == train ]]; then
    printed=$("$PYTHON" -m reelrl train "${settings[@]}" --dry-run) || code=$?
    ((code == 0)) || [[ -z $printed ]] || echo "$printed"  # the error, with --json
    ((code == 0)) || exit "$code"
  fi
  if ((NNODES == 1)); then
    meeting=(--standalone --local-addr 127.0.0.1)
  else
    meeting=(--nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT")
  fi
  exec "$PYTHON" -m reelrl.cli.torchrun "${meeting[@]}" --nproc-per-node "$ranks" -m reelrl "${job[@]}" "${settings[@]}"
}
