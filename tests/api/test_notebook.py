"""The Python API in a real IPython kernel, whose event loop is running and whose functions have no file."""

import re
from contextlib import contextmanager

import pytest
from jupyter_client import KernelManager

from runs import outcome, status

FUNCTIONS = """
import asyncio, functools, pathlib, reelrl

asyncio.get_running_loop()
WEIGHT = 0.5

def variety(text):
    return len(set(text))

def make_reward(scale):
    return lambda solution_str: scale * variety(solution_str)

def centred(group, weight):
    rewards = [episode.reward.value for episode in group.episodes]
    return [weight * (r - sum(rewards) / len(rewards)) for r in rewards]

async def env(question, session):
    if session.step == 2 and pathlib.Path("wait").exists():
        pathlib.Path("wait").unlink()
        print("ready for Ctrl-C", flush=True)
        await asyncio.Event().wait()
    await session.start(question)

def train(*layers):
    advantage = functools.partial(centred, weight=WEIGHT)
    return reelrl.train(*layers, reward=make_reward(2), advantage=advantage, env=env)
"""


@contextmanager
def notebook(folder):
    """Yield a function from a cell's code to its error, or None. It interrupts a cell that asks for that."""
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    kernel.start_kernel(cwd=str(folder))
    client = kernel.blocking_client()

    def watch(message):
        if "ready for Ctrl-C" in message["content"].get("text", ""):
            kernel.interrupt_kernel()

    def run(code):
        reply = client.execute_interactive(code, output_hook=watch, stop_on_error=False, timeout=300)["content"]
        return f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else None

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.slow
def test_an_interrupted_run_resumes_from_the_same_cell_in_a_new_kernel(run_arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cell = f"run = train(*{run_arguments('run')})"
    with notebook(tmp_path) as run:
        assert run(FUNCTIONS) is None and run(f"train(*{run_arguments('unbroken')})") is None
        (tmp_path / "wait").touch()
        assert run(cell).startswith("KeyboardInterrupt: stopped after step 1")
    assert status(tmp_path / "run") == "interrupted"
    with notebook(tmp_path) as run:
        assert run("WEIGHT = None") is None and run(f"# a new first line{FUNCTIONS}") is None and run(cell) is None
        assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
        assert "has changed" not in (tmp_path / "run/train.log").read_text()
        assert "the content of objective.advantage" in run(f"WEIGHT = 1.0\n{cell}")
        failure = run(f"def variety(text):\n    return 1 / 0\ntrain(*{run_arguments('failing')})")
        assert failure.startswith("ReelError: ") and re.search(r"ZeroDivisionError: .*, at /\S+\.py:2\)", failure)
