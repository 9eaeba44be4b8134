"""Choose Harbor's environment for a trial, check it, and remove what a killed trial has left of it."""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from harbor.environments.docker.docker import DockerEnvironment
from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from harbor.models.task.config import TaskConfig
from harbor.models.trial.config import EnvironmentConfig

from reelrl.envs.harbor.messages import Request
from reelrl.envs.sandbox import HARBOR_IMPORT_PATH, find_program

_ALIASES = {"bubblewrap": HARBOR_IMPORT_PATH, "kubernetes": "ack"}
NAMES = {*_ALIASES, *(kind.value for kind in EnvironmentType)}
_COMPOSE_PROJECT = "com.docker.compose.project"
DOCKER_TIMEOUT_S = 60


def preload(sandbox: str) -> None:
    """Import one of Harbor's back ends once for all trials, since the Kubernetes client alone takes seconds."""
    if ":" not in sandbox or sandbox.startswith("harbor."):  # a user's module may start threads, which a fork loses
        with suppress(Exception):  # `check` reports it
            _environment_class(sandbox)


def _selector(sandbox: str) -> dict[str, Any]:
    name = _ALIASES.get(sandbox, sandbox)
    return {"import_path": name} if ":" in name else {"type": name}


def _environment_class(sandbox: str) -> Any:
    config = EnvironmentConfig(**_selector(sandbox))
    return EnvironmentFactory.get_environment_class(config.type, config.import_path)


def _is_kubernetes(request: Request) -> bool:
    """Return whether the class is Harbor's `ack` or derives from it, without importing the Kubernetes client."""
    return any(base.__module__ == "harbor.environments.ack" for base in _environment_class(request.sandbox).__mro__)


def _kwargs(request: Request) -> dict[str, Any]:
    """Return the user's arguments. A class of their own gets the Kubernetes settings too, if any is set."""
    is_own = ":" in request.sandbox and not issubclass(_environment_class(request.sandbox), DockerEnvironment)
    cluster = {"kubeconfig": request.kubeconfig, "namespace": request.namespace}
    cluster = {key: value for key, value in cluster.items() if value}
    if _is_kubernetes(request):
        # Without a registry Harbor can't build a missing image, so looking for it would only need Docker.
        defaults = {"namespace": "default", "skip_image_check": "registry" not in request.sandbox_kwargs}
        return defaults | cluster | request.sandbox_kwargs
    return (cluster if is_own else {}) | request.sandbox_kwargs


def environment(request: Request, task: TaskConfig, limit_s: float) -> EnvironmentConfig:
    """Return the configuration of a trial's sandbox."""
    config = EnvironmentConfig(**_selector(request.sandbox), kwargs=_kwargs(request))
    if not _is_kubernetes(request):
        return config
    from reelrl.envs.harbor.worker import pods

    return pods.with_pod_defaults(config, task, Path(request.folder).name, limit_s)


def check(request: Request) -> str:
    """Raise an error if the sandbox can't be used, and otherwise describe it."""
    kwargs, environment_class = _kwargs(request), _environment_class(request.sandbox)
    environment_class.parse_options(kwargs)
    if not _is_kubernetes(request):
        environment_class.preflight(kwargs=kwargs)
        if request.sandbox == "bubblewrap" and request.agent == "terminus-2" and not find_program("tmux"):
            raise RuntimeError("terminus-2 needs tmux, which the sandbox takes from this machine; install it")
        return request.sandbox
    from reelrl.envs.harbor.worker import pods

    return pods.check_cluster(kwargs)


def remove_leftovers(request: Request) -> None:
    """Remove a trial's pods or containers, which unlike bubblewrap's processes don't end with the trial's own."""
    name = Path(request.folder).name
    if _is_kubernetes(request):
        from reelrl.envs.harbor.worker import pods

        pods.delete_pods(_kwargs(request), name)
    elif issubclass(_environment_class(request.sandbox), DockerEnvironment):
        _remove_docker(name, ["container", "ls", "--all"], ["container", "rm", "--force", "--volumes"])
        _remove_docker(name, ["network", "ls"], ["network", "rm"])


def _remove_docker(trial: str, listing: list[str], removal: list[str]) -> None:
    """Remove the objects of the Compose projects that Harbor has named after the trial."""

    def docker(*words: str) -> str:
        done = subprocess.run(["docker", *words], capture_output=True, text=True, timeout=DOCKER_TIMEOUT_S, check=True)
        return done.stdout

    lines = docker(*listing, "--format", f'{{{{.ID}}}} {{{{.Label "{_COMPOSE_PROJECT}"}}}}').splitlines()
    if ids := [line.split()[0] for line in lines if line.partition(" ")[2].startswith(f"{trial}__")]:
        docker(*removal, *ids)
