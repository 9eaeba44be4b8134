"""Run Harbor's trials in bubblewrap. Only Harbor's own Python can import this module."""

import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities

from reelrl.envs.sandbox.bubblewrap import SandboxLimits
from reelrl.envs.sandbox.build import BuildError, build
from reelrl.envs.sandbox.dockerfile import read_dockerfile
from reelrl.envs.sandbox.sandbox import Sandbox, check_sandbox

# terminus-2 reads its first screen as soon as tmux has started. On a busy machine the shell's prompt may come later.
_OPENS_TERMINAL = re.compile(r"tmux new-session .*'bash --login'")
_AWAIT_PROMPT = "until tmux capture-pane -p | grep -q .; do sleep 0.01; done"
_PROMPT_TIMEOUT_S = 10


class BubblewrapEnvironment(BaseEnvironment):
    """This Harbor back end needs no container engine. The fields of `SandboxLimits` are its keyword arguments.

    A task's own `memory_mb` and `storage_mb` apply where they are lower. Every command runs as the sandbox's root.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        limits = SandboxLimits.from_keywords(
            {f.name: kwargs.pop(f.name) for f in fields(SandboxLimits) if f.name in kwargs}
        )
        super().__init__(*args, **kwargs)
        limits = replace(
            limits,
            memory_mb=min(limits.memory_mb, self._effective_memory_mb or limits.memory_mb),
            disk_mb=min(limits.disk_mb, self._effective_storage_mb or limits.disk_mb),
        )
        # Logs have space of their own, so an agent that floods its terminal still gets verified and its log still fits
        # in a download.
        logs = dict.fromkeys(("/logs/agent", "/logs/verifier"), max(1, limits.download_mb // 4))
        for mount in (mount for mount in self._host_mounts if mount["type"] != "bind" or not mount.get("read_only")):
            raise ValueError(f"bubblewrap takes only read-only bind mounts; make {mount['target']} one, or remove it")
        self._sandbox = Sandbox(limits, {mount["target"]: Path(mount["source"]) for mount in self._host_mounts}, logs)

    @staticmethod
    def type() -> str:
        """Return the back end's name."""
        return "bubblewrap"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """Raise an InputError with the remedy if a keyword argument is wrong, or this machine can't start a sandbox."""
        check_sandbox(SandboxLimits.from_keywords(kwargs or {}))

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Accept every network policy, since a sandbox without a network reaches no host that a policy forbids."""
        allowlists = [name for name in EnvironmentCapabilities.model_fields if name.startswith("network_allowlist")]
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, **dict.fromkeys(allowlists, True)
        )

    async def _apply_network_policy(self, network_policy: Any) -> None:
        """Leave the sandbox without a network, whatever the policy allows."""

    def _validate_definition(self) -> None:
        self._recipe = read_dockerfile(self.environment_dir)

    async def start(self, force_build: bool) -> None:
        """Start the sandbox, and carry out the task's Dockerfile in it."""
        await self._sandbox.start()
        try:
            await build(self._sandbox, self._recipe)
            folders = ["/logs/artifacts", self.task_env_config.workdir or "/", *self._mount_targets(writable_only=True)]
            await self._sandbox.run(["/bin/mkdir", "-p", "--", *folders])
            await self._upload_environment_dir_after_start()
        except BaseException as error:
            await self._sandbox.stop()
            if isinstance(error, BuildError):
                raise SandboxBuildFailedError(str(error)) from error
            raise

    async def stop(self, delete: bool) -> None:
        """End the sandbox. Its files are in memory, so they go even if `delete` is false."""
        await self._sandbox.stop()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a command in bash. One that times out raises the same error as in Harbor's Docker back end."""
        result = await self._sandbox.run(
            ["/bin/bash", "-c", command],
            cwd=cwd or self.task_env_config.workdir or self._recipe.workdir,
            env={**self._recipe.env, **(self._merge_env(env) or {})},
            timeout_s=timeout_sec or None,
        )
        if result.exit_code is None:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if result.exit_code == 0 and _OPENS_TERMINAL.search(command):
            await self._sandbox.run(["/bin/bash", "-c", _AWAIT_PROMPT], timeout_s=_PROMPT_TIMEOUT_S)
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        if result.truncated:
            stderr += f"\n[the output was cut at {self._sandbox.limits.output_bytes} bytes]"
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file into the sandbox."""
        await self._sandbox.write(str(target_path), Path(source_path).read_bytes(), Path(source_path).stat().st_mode)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Copy a folder's contents into the sandbox."""
        await self._sandbox.upload(Path(source_dir), str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file out of the sandbox."""
        data = await self._sandbox.read(str(source_path))
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy a folder's plain files out of the sandbox."""
        await self._sandbox.download(str(source_dir), Path(target_dir))

    async def download_dir_with_exclusions(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str]
    ) -> None:
        """Copy a folder's plain files out of the sandbox, except those that match a pattern."""
        await self._sandbox.download(str(source_dir), Path(target_dir), exclude)
