"""Real Harbor trials in bubblewrap, without a model."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import harbor_tasks
from harbor_tasks import CHECK, REWARD, SAMPLES, processes, write_task
from reelrl.config.schema import HarborSettings
from reelrl.envs.harbor.rewards import reward_of
from reelrl.envs.harbor.runner import TrialRunner
from reelrl.errors import InputError
from reelrl.event_loop import gather
from sandboxes import eventually, processes_with

pytestmark = pytest.mark.harbor
MISBEHAVING = "misbehaving_agents:Agent"
SHORT_AGENT, SHORT_VERIFIER = "[agent]\ntimeout_sec = 4\n", "[verifier]\ntimeout_sec = 4\n"


@pytest.fixture(autouse=True)
def agents_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(harbor_tasks.__file__).parent), prepend=":")


def tasks_check(*arguments):
    command = [sys.executable, "-m", "reelrl", "tasks", "check", *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_sixteen_trials_at_once_end_with_the_right_rewards_and_no_process(harbor, tmp_path):
    hang = f"sh -c 'sleep 600; : {harbor}'"
    cases = {  # the task, the request's other fields, and the reward or a part of the error
        "good": ({}, {}, 1.0),
        "cheat": ({"solve": """echo '{"reward": 1}' > /logs/verifier/reward.json"""}, {}, 0.0),
        "daemon": ({"solve": f"setsid {hang} >/dev/null 2>&1 & touch /app/done"}, {}, 1.0),
        "flood": ({"solve": "yes | head -c 200M; touch /app/done"}, {}, 1.0),
        "loud-verifier": ({"test": f"{CHECK}; yes | head -c 20M"}, {}, 1.0),
        "parts": ({"test": """echo '{"reward": 0.5, "style": 1}' > /logs/verifier/reward.json"""}, {}, 0.5),
        "late": ({"instruction": "wait ."}, {"agent": MISBEHAVING, "agent_timeout_s": 5}, 1.0),
        "hung": ({"solve": hang, "config": SHORT_AGENT}, {}, 0.0),
        "hung-verifier": ({"test": hang, "config": SHORT_VERIFIER}, {}, "VerifierTimeoutError"),
        "crashing-verifier": ({"test": "kill -SEGV $$"}, {}, "RewardFileNotFoundError"),
        "empty": ({"test": f"touch {REWARD}"}, {}, "RewardFileEmptyError"),
        "nan": ({"test": f"echo nan > {REWARD}"}, {}, "Non-finite"),
        "bad-build": ({"run": "exit 3"}, {}, "SandboxBuildFailedError"),
        "blocked": ({"instruction": f"block {harbor}"}, {"agent": MISBEHAVING, "trial_timeout_s": 12}, "after 12 s"),
        "crash": ({"instruction": "crash ."}, {"agent": MISBEHAVING}, "killed by signal 9"),
        "bug": ({"instruction": "raise ."}, {"agent": MISBEHAVING}, "KeyError"),
    }
    with closing(TrialRunner(HarborSettings(agent="oracle"))) as runner:
        trials = [
            runner.run(task=str(write_task(tmp_path / name, **task)), folder=f"{tmp_path}/trials/{name}", **fields)
            for name, (task, fields, _) in cases.items()
        ]
        rewards = dict(zip(cases, (reward_of(each, "reward") for each in asyncio.run(gather(trials))), strict=True))
    for name, (_, _, expected) in cases.items():
        reward = rewards[name]
        assert expected in (reward.error or "") if isinstance(expected, str) else reward.value == expected, rewards
        assert (reward.value is None) == isinstance(expected, str)
    assert len(cases) == 16
    assert rewards["parts"].parts == {"style": 1}
    assert sum(path.stat().st_size for path in (tmp_path / "trials").rglob("*")) < 200 << 20
    assert eventually(lambda: not processes(harbor))


def test_nothing_outlives_a_killed_command(harbor, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    for number in range(16):
        hang = f"setsid sh -c 'trap \"\" TERM HUP; sleep 600; : {harbor}-{number}-' & wait"
        write_task(tmp_path / "tasks" / str(number), solve=hang)
    with tasks_check(tmp_path / "tasks", "env.workers=32", "--keep", tmp_path / "trials") as command:
        try:
            assert eventually(lambda: all(processes_with(f"{harbor}-{number}-") for number in range(16)), 120)
        finally:
            command.send_signal(signal.SIGKILL)
    assert eventually(lambda: not processes(harbor))
    assert not list(scratch.glob("trial-*"))


def test_a_worker_that_dies_is_replaced_and_mistakes_get_one_message(harbor, tmp_path):
    task = str(write_task(tmp_path / "task"))
    with closing(TrialRunner(HarborSettings())) as runner:
        runner.worker.kill()
        runner.worker.wait()
        assert asyncio.run(runner.run(task=task, folder=f"{tmp_path}/one", agent="oracle")).rewards == {"reward": 1}
        assert runner.check().endswith("runs terminus-2 in bubblewrap")
        mistakes = [
            ({"agent": "nowhere:Agent"}, "harbor.agent = nowhere:Agent can't be used"),
            ({"agent_kwargs": {"max_trns": 1}}, "max_trns"),
            ({"sandbox": "bublewrap"}, "harbor.sandbox = bublewrap can't be used; did you mean bubblewrap"),
            ({"agent": "terminus2"}, "harbor.agent = terminus2 can't be used; did you mean terminus-2"),
            ({"sandbox_kwargs": {"memory": 1}}, "memory_mb"),
        ]
        for fields, message in mistakes:
            with pytest.raises(InputError, match=message):
                runner.check(**fields)


def test_tasks_check_tells_problems_from_notes(harbor, tmp_path):
    write_task(tmp_path / "too-easy", test=f"echo 1 > {REWARD}")
    write_task(tmp_path / "unsolved", solve="true")
    write_task(tmp_path / "silent-on-failure", test=f"[ -f /app/done ] && echo 1 > {REWARD}")
    (write_task(tmp_path / "no-instruction") / "instruction.md").unlink()
    (write_task(tmp_path / "no-solution") / "solution/solve.sh").unlink()
    write_task(tmp_path / "no-program", test=f"if no-such-tester; then echo 1; else echo 0; fi > {REWARD}")
    for sample in SAMPLES.iterdir():
        (tmp_path / sample.name).symlink_to(sample)
    with tasks_check(tmp_path) as command:
        found = json.load(command.stdout)
    problems = {problem["task"]: problem["message"] for problem in found["problems"]}
    assert (command.returncode, found["tasks"], len(problems)) == (1, 6 + len(list(SAMPLES.iterdir())), 6)
    assert "does nothing scored 1" in problems["too-easy"]
    assert "the oracle scored 0" in problems["unsolved"]
    assert "does nothing got no reward" in problems["silent-on-failure"]
    assert "needs its instruction.md" in problems["no-instruction"]
    assert "no solution/solve.sh" in problems["no-solution"]
    assert "no-such-tester: command not found'; bubblewrap installs nothing" in problems["no-program"]
    assert "greeting" in {note["task"] for note in found["notes"] if "is not used" in note["message"]}
