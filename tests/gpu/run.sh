#!/usr/bin/env bash
# Run Python with these arguments for `make test-gpu` and `make bench-gpu`: offline, and for a limited time.
# The Makefile sets DEVICE, BUDGET, GPU_KIT and PYTHON. See docs/development.md.
set -euo pipefail
cd "$(dirname "$0")/../.."

export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 USE_HUB_KERNELS=NO
export PYTHONPATH=$PWD/core:$PWD/tests/support:$PWD/tests/gpu PYTHONUNBUFFERED=1
export TRANSFORMERS_VERBOSITY=${TRANSFORMERS_VERBOSITY:-error}  # its warnings would break up the table
# Jobs set this too, but cuBLAS reads it only once, and an earlier test may have started cuBLAS.
export CUBLAS_WORKSPACE_CONFIG=:4096:8
# Otherwise an import that looks for a GPU would start CUDA in the fork server, whose children then can't use it.
export PYTORCH_NVML_BASED_CUDA_CHECK=1
export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}

[ -d "$GPU_KIT" ] || PYTHON=.venv/bin/python
"$PYTHON" - "$DEVICE" <<'CHECK'
import sys
from importlib.util import find_spec

if sys.argv[1] not in ("cuda", "cpu"):
    sys.exit(f"DEVICE is {sys.argv[1]!r}; give cuda or cpu")
if not find_spec("torch"):
    sys.exit(f"{sys.executable} has no torch; set PYTHON to one that has, or GPU_KIT=none to use .venv")
import torch

if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch finds no GPU; add DEVICE=cpu to rehearse at small sizes")
device = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "CPU (a rehearsal at small sizes)"
print(f"{device}, torch {torch.__version__}, Python {sys.version.split()[0]}")
CHECK

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export TMPDIR=$scratch  # the models and checkpoints take gigabytes, and must go even after a kill
if [ -d "$GPU_KIT" ]; then
    "$PYTHON" -m tarfile --filter data --extract "$GPU_KIT/wheels.tar.xz" "$scratch"
    PYTHONPATH+=:$scratch/site
fi

# The program stops itself at the deadline. If it hangs in a kernel, SIGABRT prints where, and ends it.
ulimit -c 0
left=$((BUDGET > SECONDS ? BUDGET - SECONDS : 0))
timeout --foreground --signal ABRT $((left + 30)) \
    "$PYTHON" -X faulthandler "$@" --device="$DEVICE" --deadline=$(($(date +%s) + left))
