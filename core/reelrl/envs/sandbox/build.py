"""Carry out a Dockerfile's steps in a running sandbox."""

import tarfile
from pathlib import Path, PurePosixPath

from reelrl.envs.sandbox.dockerfile import CopyStep, Recipe, RunStep, WriteStep
from reelrl.envs.sandbox.sandbox import Sandbox, TransferError
from reelrl.errors import ReelError, printable


class BuildError(ReelError):
    """A step of a Dockerfile failed in the sandbox."""


async def build(sandbox: Sandbox, recipe: Recipe) -> None:
    """Run the recipe's steps in order. A step that fails is an error, since a half-built task would score a zero."""
    for step in recipe.steps:
        try:
            match step:
                case RunStep():
                    await _run(sandbox, step)
                case WriteStep():
                    await sandbox.write(step.target, step.text.encode(), step.mode)
                case CopyStep():
                    await _copy(sandbox, step, recipe)
        except TransferError as error:
            raise BuildError(f"{step.origin}: {error}") from error


async def _run(sandbox: Sandbox, step: RunStep) -> None:
    result = await sandbox.run(["/usr/bin/env", *step.argv], cwd=step.cwd, env=step.env)
    if result.exit_code:
        output = printable((result.stderr or result.stdout)[-300:].decode(errors="replace").strip())
        raise BuildError(
            f"{step.origin} exited with {result.exit_code} in bubblewrap, which has no image and no network; if the "
            f"task needs them, run it on Docker or Kubernetes. It wrote: {output or 'nothing'}"
        )


async def _copy(sandbox: Sandbox, step: CopyStep, recipe: Recipe) -> None:
    source, target = step.source, PurePosixPath(step.target)
    if source.is_dir():
        await sandbox.upload(source, str(target), recipe.includes)
        if step.mode is not None:
            paths = (str(target / path.relative_to(source)) for path in source.rglob("*") if _is_copied(path, recipe))
            await _run(sandbox, RunStep(step.origin, ("chmod", "--", f"{step.mode:o}", str(target), *paths), "/", {}))
    elif step.unpack and tarfile.is_tarfile(source):
        await sandbox.unpack(source.read_bytes(), str(target))
    else:
        if step.target.endswith("/") or (await sandbox.run(["/usr/bin/test", "-d", str(target)])).exit_code == 0:
            target /= source.name
        await sandbox.write(str(target), source.read_bytes(), step.mode or source.stat().st_mode)


def _is_copied(path: Path, recipe: Recipe) -> bool:
    return recipe.includes(path) and not path.is_symlink()
