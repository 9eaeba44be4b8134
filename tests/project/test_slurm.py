"""The Slurm script, against stand-ins for srun, scontrol and scancel."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from releases import write_tree

pytestmark = pytest.mark.repository
SCRIPT = Path(__file__).parents[2] / "commands/slurm.sbatch"
FILES = {
    # As the real one does, it kills its task if it gets SIGTERM itself.
    "bin/srun": """#!/bin/bash
SLURM_NODEID=1 "$@" &
trap 'kill -KILL $!; exit 137' TERM
wait $!
""",
    "bin/scontrol": """#!/bin/bash
case "$1 $2" in
  "show hostnames") printf 'gpu1\\ngpu2\\n' ;;
  "show job") echo "JobId=$3 JobState=$STATE Reason=None" ;;
  *) echo "scontrol $*" ;;
esac
""",
    "bin/scancel": '#!/bin/bash\n[[ $* == "--signal=TERM 77" ]] && kill -TERM "$(cat pid)"\n',
    "train.sh": """
[[ -z ${CODE:-} ]] || { echo "$NNODES $NODE_RANK $MASTER_ADDR [$1]"; exit "$CODE"; }
[[ ! -e checkpoint ]] || { echo resumed; exit; }
trap 'sleep 0.1; touch checkpoint; echo saved; exit 143' TERM
echo $$ >pid
echo training
for _ in {1..2000}; do sleep 0.02; done
""",
}


@pytest.fixture
def submit(tmp_path):
    write_tree(tmp_path, FILES)
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "gpu[1-2]", "STATE": "RUNNING"}

    def start(**variables):
        environment = os.environ | job | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"} | variables
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(["bash", SCRIPT, "train.sh", "a=b c"], cwd=tmp_path, env=environment, **streams)

    return start


def ended(job):
    return job.communicate(timeout=60)[0], job.returncode


def test_it_asks_for_all_memory_a_warning_and_requeueing():
    header = SCRIPT.read_text().partition("\nset ")[0]  # sbatch reads no directive after the first command
    wanted = {"--mem=0", "--requeue", "--open-mode=append", "--signal=TERM@300"}
    assert wanted <= set(re.findall(r"^#SBATCH (.*)", header, re.MULTILINE))


@pytest.mark.parametrize("code", [0, 1, 2])
def test_a_run_that_ends_by_itself_is_not_requeued(submit, code):
    assert ended(submit(CODE=str(code))) == ("2 1 gpu1 [a=b c]\n", code)


@pytest.mark.parametrize(
    ("receivers", "state", "output"),
    [
        (["ranks"], "RUNNING", "saved\nscontrol requeue 77\n"),
        (["script"], "RUNNING", "saved\nscontrol requeue 77\n"),
        (["script", "ranks"], "COMPLETING", "saved\n"),
    ],
    ids=["time limit or grace time", "only the script is told", "cancelled, or requeued by Slurm"],
)
def test_a_signal_saves_and_the_next_start_resumes(submit, tmp_path, receivers, state, output):
    job = submit(STATE=state)
    assert job.stdout.readline() == "training\n"
    for receiver in receivers:
        os.kill(job.pid if receiver == "script" else int((tmp_path / "pid").read_text()), signal.SIGTERM)
    job.wait(60)
    assert (tmp_path / "checkpoint").exists() and ended(job) == (output, 143)
    assert ended(submit(SLURM_RESTART_COUNT="1")) == ("resumed\n", 0)


def test_requeueing_has_a_limit(submit):
    output, code = ended(submit(CODE="143", SLURM_RESTART_COUNT="3", MAX_REQUEUES="3"))
    assert code == 143 and "submit it again" in output and "scontrol" not in output
