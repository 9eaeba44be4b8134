"""Define the `run` and `mirror` settings."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PositiveFloat,
)

from reelrl.config.schema.base import OPERATIONAL, Section, split_at_commas


def _is_bucket(url: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/[^/]+)*/?", url):
        raise ValueError("not a bucket; give s3://bucket/prefix, and for R2 also mirror.endpoint")
    return url.rstrip("/")


def _is_endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.-]+(:\d+)?/?", url):
        raise ValueError("not a service's address; give https://HOST, and put the bucket in mirror.url")
    return url.rstrip("/")


SkippableCheck = Literal["release", "versions", "kernels", "memory", "disk"]


class RunSettings(Section):
    """These settings name the run, and say where its results go."""

    project: Annotated[str, OPERATIONAL] = "reelrl"
    """The project's name, which is part of the default `run.dir` (verl's `project_name`)."""
    experiment: Annotated[str, OPERATIONAL] = "default"
    """The experiment's name, which is part of the default `run.dir` (verl's `experiment_name`)."""
    dir: Annotated[str | None, OPERATIONAL] = None
    """The run's folder. By default it is `runs/<project>/<experiment>`."""
    branch_from: str | None = None
    """A checkpoint folder of another run. This run continues from it, under its own settings."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(split_at_commas), OPERATIONAL] = []
    """The [trackers](runs.md#trackers-and-the-mirror) that also get the metrics: `wandb`, `tensorboard`, or both."""
    skip_checks: Annotated[list[SkippableCheck], BeforeValidator(split_at_commas), OPERATIONAL] = []
    """The [preflight checks](runs.md#preflight) to skip, of `release`, `versions`, `kernels`, `memory` and `disk`."""

    @property
    def folder(self) -> Path:
        """Return the run's folder."""
        return Path(self.dir).expanduser() if self.dir else Path("runs", self.project, self.experiment)


class MirrorSettings(Section):
    """These settings copy the run's folder to an S3 bucket."""

    url: Annotated[Annotated[str, AfterValidator(_is_bucket)] | None, OPERATIONAL] = None
    """The run is [mirrored](runs.md#the-mirror) to `project/experiment` in this `s3://bucket/prefix`."""
    endpoint: Annotated[Annotated[str, AfterValidator(_is_endpoint)] | None, OPERATIONAL] = None
    """The endpoint of an S3 service other than Amazon's, such as `https://ACCOUNT.r2.cloudflarestorage.com`."""
    wait_s: Annotated[PositiveFloat, OPERATIONAL] = 3600
    """How long a finished run waits for its last upload."""
