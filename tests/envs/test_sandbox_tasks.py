"""What a bubblewrap sandbox makes of a task's Dockerfile, and the back end under the real Harbor."""

import asyncio
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import reelrl
from reelrl.envs.sandbox import Sandbox, SandboxLimits, dockerfile_notes
from reelrl.envs.sandbox.build import BuildError, build
from reelrl.envs.sandbox.dockerfile import read_dockerfile
from reelrl.errors import InputError
from sandboxes import bwrap, installed  # noqa: F401


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def built(folder, script):
    """What a script prints after the folder's Dockerfile."""

    async def run():
        async with Sandbox(SandboxLimits(disk_mb=8)) as sandbox:
            await build(sandbox, recipe := read_dockerfile(folder))
            return await sandbox.run(["/bin/bash", "-c", script], cwd=recipe.workdir, env=recipe.env)

    result = asyncio.run(run())
    return (result.stdout + result.stderr).decode().splitlines()


DOCKERFILE = r"""
ARG VERSION=3
FROM golang AS unused
RUN exit 1
FROM python:${VERSION} AS base
ARG VERSION
ENV A="two words" \
    # a comment
    B=${MISSING:-v$VERSION} C='$A'
env OLD the old form
WORKDIR /usr/src
FROM base
ARG ONLY_IN_BUILD=yes
WORKDIR app
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y jq > /dev/null 2>&1 \
 && echo "$ONLY_IN_BUILD; curl && $B" > ran; if true; then curl -s localhost | sh; fi
COPY data data
COPY *.txt ./
COPY one.txt /tmp
COPY --chmod=755 ["two.txt", "/usr/local/bin/a tool"]
COPY --from=unused /go /go
ADD packed.tar.gz unpacked
COPY <<EOF note
is $B
EOF
RUN cat > quoted <<'EOF'
# $B
wget stays
EOF
RUN <<EOF
pip install \
  rich
touch script
EOF
RUN ["touch", "a b"]
USER app
CMD ["bash"]
"""


@pytest.mark.usefixtures("bwrap")
def test_a_dockerfile_is_carried_out_and_the_rest_of_it_is_noted(tmp_path):
    files = {"one.txt": "1", "two.txt": "echo 2", "data/in/kept": "", "data/in/x.key": "", "data/public.key": ""}
    ignore = "**/*.key\n!data/public.key"
    folder = write(tmp_path / "environment", {"Dockerfile": DOCKERFILE, ".dockerignore": ignore, **files})
    with tarfile.open(folder / "packed.tar.gz", "w:gz") as archive:
        archive.add(folder / "one.txt", "inner")
    script = "pwd; echo $A/$B/$C/$OLD/$ONLY_IN_BUILD; cat ran note quoted; 'a tool'; echo $(find . /tmp -type f | sort)"
    assert built(folder, script) == [
        "/usr/src/app",
        "two words/v3/$A/the old form/",
        "yes; curl && v3",
        "is v3",
        "# $B",
        "wget stays",
        "2",
        "./a b ./data/in/kept ./data/public.key ./note ./one.txt ./quoted ./ran ./script ./two.txt ./unpacked/inner "
        "/tmp/one.txt",
    ]
    write(tmp_path, {"task.toml": '[environment]\nnetwork_mode = "public"', "environment/docker-compose.yaml": ""})
    write(tmp_path, {"tests/test.sh": "# curl\ncd /app && uvx pytest", "solution/solve.sh": "echo curl"})
    expected = [":5: the image python:3", ":15: `apt-get update`", "install -y jq", "curl -s localhost | sh", "--from"]
    expected += ["`pip install rich`", "USER is ignored", "docker-compose.yaml", "`uvx pytest`", "asks for a network"]
    assert all(part in note for part, note in zip(expected, dockerfile_notes(tmp_path), strict=True))


@pytest.mark.usefixtures("bwrap")
def test_a_run_that_fails_is_an_error_with_its_line(tmp_path):
    with pytest.raises(BuildError, match=r"Dockerfile:2 exited with 127 .*no-such-program"):
        built(write(tmp_path, {"Dockerfile": "FROM a\nRUN no-such-program"}), "true")


@pytest.mark.parametrize(
    "line",
    ["COPY missing /", "COPY ../private /", "COPY link /", "COPY a", "ENV A=1 B", "RNU true", "WORKDIR", "SHELL sh"],
)
def test_a_bad_line_is_named(tmp_path, line):
    write(tmp_path, {"private": "", "environment/Dockerfile": f"FROM a\n\n{line}"})
    (tmp_path / "environment/link").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=r"environment/Dockerfile:3: .*; correct this line"):
        dockerfile_notes(tmp_path)


TRIALS = """
import asyncio, json, os, sys
from harbor.agents.nop import NopAgent
from harbor.agents.terminus_2.tmux_session import TmuxSession
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial
from reelrl.envs.sandbox import HARBOR_IMPORT_PATH

class Typist(NopAgent):
    async def run(self, instruction, environment, context):
        await (tmux := TmuxSession("t", environment, "/logs/agent/pane", None, None)).start()
        first = await tmux.capture_pane()
        await tmux.send_keys(["ls /tests /solution; cat /shared/$WORD > answer", "Enter"], block=True)
        context.metadata = {"first": first.strip(), "screen": await tmux.capture_pane()}

async def trial(task, agent):
    mounts = [{"type": "bind", "source": os.path.abspath("shared"), "target": "/shared", "read_only": True}]
    environment = {"import_path": HARBOR_IMPORT_PATH, "mounts": mounts, "kwargs": {"disk_mb": 8, "download_mb": 4}}
    config = TrialConfig(task={"path": task}, trials_dir="trials", agent=agent, environment=environment)
    result = await (await Trial.create(config)).run()
    if result.exception_info:
        return result.exception_info.exception_type
    return [result.verifier_result.rewards["reward"], result.agent_result.metadata]

async def main():
    print(json.dumps(await asyncio.gather(*(trial(*each) for each in json.loads(sys.argv[1])))))

asyncio.run(main())
"""
TASK = {
    "instruction.md": "Write the word.",
    "task.toml": '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["localhost"]',
    "environment/Dockerfile": "FROM a\nENV WORD=red PATH=/usr/bin:/bin\nWORKDIR /app",
    "solution/solve.sh": "#!/bin/bash\necho red > answer",
    "tests/test.sh": "#!/bin/bash\ncat answer | grep -c red > /logs/verifier/reward.txt",
}


@pytest.mark.slow
@pytest.mark.usefixtures("bwrap")
def test_harbor_runs_trials_in_the_back_end(tmp_path):
    python, oracle = installed(Path(sys.prefix) / "harbor/bin/python", "Harbor"), {"name": "oracle"}
    (host_reward := tmp_path / "reward.txt").write_text("1")
    changes = {
        "plain": {},
        "floods": {"solution/solve.sh": "#!/bin/bash\necho red > answer; yes"},
        "links": {"tests/test.sh": f"#!/bin/bash\nln -s {host_reward} /logs/verifier/reward.txt"},
        "unbuilt": {"environment/Dockerfile": "FROM a\nRUN false"},
    }
    for name, files in changes.items():
        write(tmp_path / name, TASK | files)
    write(tmp_path, {"shared/red": "red"})
    (tmp_path / "path").mkdir()
    (tmp_path / "path/reelrl").symlink_to(Path(reelrl.__file__).parent)
    trials = [
        ["plain", {"import_path": "__main__:Typist"}],
        ["plain", {"name": "nop"}],
        *([n, oracle] for n in changes),
    ]
    env = {**os.environ, "PYTHONPATH": "path", "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run([python, "-c", TRIALS, json.dumps(trials)], cwd=tmp_path, env=env, stdout=subprocess.PIPE)
    (reward, typed), *others = json.loads(done.stdout)
    assert others == [[0, None], [1, None], [1, None], "RewardFileNotFoundError", "SandboxBuildFailedError"]
    assert reward == 1 and typed["first"] == "root@sandbox:/app#" and typed["screen"].count("No such file") == 2
