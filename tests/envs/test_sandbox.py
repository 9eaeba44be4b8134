"""The guards of a real bubblewrap sandbox, as a task would meet them. All limits here are small."""

import asyncio
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path

import pytest

import reelrl
from reelrl.envs.sandbox import Sandbox, SandboxError, SandboxLimits, TransferError
from reelrl.envs.sandbox.bubblewrap import NOBODY, is_host_root
from reelrl.errors import InputError
from sandboxes import bwrap, eventually, installed, processes_with  # noqa: F401

pytestmark = pytest.mark.usefixtures("bwrap")
SMALL = SandboxLimits(memory_mb=100, disk_mb=8, processes=20, output_bytes=4000, download_mb=1)


class Shell:
    """A started sandbox with blocking calls."""

    def __init__(self, wait, sandbox):
        self.wait, self.sandbox = wait, sandbox

    def run(self, script, **options):
        return self.wait(self.sandbox.run(["/bin/bash", "-c", script], **options))

    def __call__(self, script, **options):
        result = self.run(script, **options)
        return (result.stdout + result.stderr).decode().strip()


@pytest.fixture
def sh():
    with asyncio.Runner() as runner:
        runner.run((sandbox := Sandbox(SMALL)).start())
        yield Shell(runner.run, sandbox)
        runner.run(sandbox.stop())


@pytest.fixture
def marker():
    return f"marker-{uuid.uuid4().hex}"


def test_files_and_background_processes_last_until_the_sandbox_stops(sh, marker):
    assert sh(f"mkdir /app; echo kept > /app/f; setsid bash -c 'exec -a {marker} sleep 999' & hostname") == "sandbox"
    result = sh.run("cat f - > /dev/stdout; echo $A > /dev/stderr; exit 3", cwd="/app", env={"A": "b"}, stdin=b"in")
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"kept\nin", b"b\n")
    assert processes_with(marker) and sh.run("true", cwd="/missing").exit_code == 127
    sh.wait(sh.sandbox.stop())
    assert not processes_with(marker)
    with pytest.raises(SandboxError, match="not running"):
        sh("true")


def test_the_users_files_variables_and_servers_are_out_of_reach(monkeypatch, tmp_path, request, marker):
    monkeypatch.setenv("MY_TOKEN", marker)
    (private := tmp_path / "private").write_text(marker)
    sh = request.getfixturevalue("sh")
    assert sh(f"ls {private} {__file__} {reelrl.__file__} 2>/dev/null; ls -A /home /tmp") == "/home:\n\n/tmp:"
    assert not sh("find /opt -path '*/site-packages/*'")
    assert "PATH=" in (variables := sh("env")) and marker not in variables
    assert (
        "Read-only" in sh(f"touch /usr/bin/{marker}") and sh("id -un; grep CapEff /proc/self/status")[-16:] == "0" * 16
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "refused" in sh(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert sh("grep : /proc/net/dev | cut -d: -f1") == "lo"


def test_time_and_output_are_limited(sh, marker):
    assert sh.run(f"(exec -a {marker} sleep 999) & sleep 999", timeout_s=0.3).exit_code is None
    assert eventually(lambda: not processes_with(marker))
    flood = sh.run("yes | head -c 5000000; echo end >&2")
    assert (flood.exit_code, len(flood.stdout), flood.stderr, flood.truncated) == (0, 4000, b"end\n", True)


def test_disk_and_processes_are_limited(sh):
    for folder in ("/tmp", "/dev/shm"):
        assert "No space" in sh(f"cd {folder}; for f in a b; do head -c 5M /dev/zero > $f; done; rm a b")
    assert "Read-only" in sh("touch /dev/file")
    start = "import subprocess\nfor n in range(40): print(n, flush=True); subprocess.Popen(['sleep', '999'])"
    result = sh.run("exec python3 -", stdin=start.encode())
    assert int(result.stdout.split()[-1]) < 20 and b"BlockingIOError" in result.stderr


def test_memory_is_limited_for_each_process_and_for_all_together(sh):
    assert "MemoryError" in sh("python3 -c 'bytearray(150 * 2**20)'")
    hold = "python3 -c 'import time; held = b\"x\" * 60 * 2**20; time.sleep(999)'"
    assert sh.run(f"{hold} & {hold} & wait -n", timeout_s=60).exit_code == 137


def test_a_task_that_kills_all_it_can_leaves_the_sandbox_running(sh):
    assert sh("sleep 999 & for s in INT TERM STOP KILL; do kill -$s 1; done; kill -9 $!; echo on").startswith("on")
    assert sh.run("kill -9 $$").exit_code == 137 and sh("echo still") == "still"


def test_a_sandbox_that_dies_is_an_error_and_no_exit_code(sh):
    async def die_while_running():
        command = asyncio.ensure_future(sh.sandbox.run(["/bin/sleep", "999"]))
        await sh.sandbox.run(["/bin/true"])
        sh.sandbox._process.kill()
        await command

    with pytest.raises(SandboxError, match="died"):
        sh.wait(die_while_running())
    with pytest.raises(SandboxError, match="died"):
        sh("true")


def test_copies_keep_contents_and_modes_and_never_follow_a_link_to_the_host(sh, tmp_path):
    (private := tmp_path / "private").write_text("secret")
    (source := tmp_path / "source/deep").mkdir(parents=True)
    (source / "run me").write_text("#!/bin/sh\necho ran")
    (source / "run me").chmod(0o755)
    (source / "link").symlink_to(private)
    sh.wait(sh.sandbox.upload(source.parent, "/app"))
    assert sh("cd /app/deep; mkfifo pipe; ln run* hard; touch a.log; './run me'; cat link 2>/dev/null") == "ran"
    sh.wait(sh.sandbox.download("/app", out := tmp_path / "out", exclude=["*.log"]))
    assert sorted(path.name for path in out.rglob("*")) == ["deep", "hard", "run me"]
    assert (out / "deep/hard").read_bytes() == sh.wait(sh.sandbox.read("/app/deep/run me")) == b"#!/bin/sh\necho ran"
    for path in ("/app/deep/link", "/app/deep/pipe", "/app", "/missing"):
        with pytest.raises(TransferError, match="not a file"):
            sh.wait(sh.sandbox.read(path))
    sh("truncate -s 5M /app/sparse")
    for copy in (sh.sandbox.read("/app/sparse"), sh.sandbox.download("/app", out)):
        with pytest.raises(TransferError, match="over 1 MB"):
            sh.wait(copy)


def test_a_download_stays_in_its_target_even_if_the_task_has_its_own_tar(sh, tmp_path):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../outside"))
    sh.wait(sh.sandbox.write("/packed", packed.getvalue()))
    sh.wait(sh.sandbox.write("/usr/local/bin/tar", b"#!/bin/sh\ncat /packed", 0o755))
    with pytest.raises(TransferError, match="outside"):
        sh.wait(sh.sandbox.download("/tmp", tmp_path / "out"))
    assert [path.name for path in tmp_path.rglob("*")] == ["out"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"memory": 5}, "did you mean memory_mb"), ({"disk_mb": "1G"}, "disk_mb is '1G'"), ({"processes": 0}, "above 0")],
)
def test_a_wrong_limit_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        SandboxLimits.from_keywords(keywords)


PARENT = """
import asyncio, os
from reelrl.envs.sandbox import SandboxLimits, Sandbox

async def main():
    async with Sandbox(SandboxLimits(processes=20)) as sandbox:
        script = "setsid bash -c 'exec -a $MARKER sleep 999' & touch /file && id -u && ulimit -u; unshare -U true"
        result = await sandbox.run(["/bin/bash", "-c", script], env={"MARKER": os.environ["MARKER"]})
        print(*result.stdout.decode().split(), result.exit_code, flush=True)
        await asyncio.sleep(999)

asyncio.run(main())
"""


@pytest.mark.parametrize("user", [None, NOBODY], ids=["this user", "an ordinary user"])
def test_no_process_and_no_file_outlives_a_killed_parent(bwrap, marker, user):  # noqa: F811
    if user and not is_host_root():
        pytest.skip("this user is an ordinary one")
    python = installed(Path(sys.prefix) / "harbor/bin/python", "Harbor") if user else sys.executable
    with tempfile.TemporaryDirectory() as name:  # which another user may enter, unlike tmp_path
        (folder := Path(name)).chmod(0o755)
        (scratch := folder / "scratch").mkdir()
        scratch.chmod(0o777)
        shutil.copytree(Path(reelrl.__file__).parent, folder / "reelrl", ignore=shutil.ignore_patterns("*.pyc"))
        if user and not all(path.stat().st_mode & 1 for path in Path(python).resolve().parents):
            pytest.skip("Harbor's Python is in a folder that other users can't enter")
        path = f"{Path(bwrap).resolve().parent}:{os.defpath}"
        env = {"PATH": path, "PYTHONPATH": name, "TMPDIR": str(scratch), "MARKER": marker}
        command = [Path(python).resolve(), "-c", PARENT]
        with subprocess.Popen(command, cwd=scratch, env=env, user=user, group=user, stdout=subprocess.PIPE) as parent:
            try:
                assert parent.stdout.readline() == b"0 20 1\n" and eventually(lambda: processes_with(marker))
            finally:
                parent.send_signal(signal.SIGKILL)
        assert eventually(lambda: not processes_with(marker)) and not list(scratch.iterdir())
