"""Complete the pods of Harbor's Kubernetes back end, check the cluster, and delete the pods of a killed trial."""

import math
from pathlib import Path
from typing import Any

from harbor.environments.ack import _deep_merge
from harbor.models.task.config import TaskConfig
from harbor.models.trial.config import EnvironmentConfig
from kubernetes import client, config

TRIAL_LABEL = "reelrl/trial"
REQUEST_TIMEOUT_S = 15
# Harbor's back end writes `None` into a pod for a resource that the task leaves out, which no cluster accepts.
_RESOURCES = {"cpus": 1, "memory_mb": 2048, "storage_mb": 10240}
_POD_PERMISSIONS = ("create pods", "get pods", "list pods", "delete pods", "get pods/exec", "create pods/exec")


def with_pod_defaults(environment: EnvironmentConfig, task: TaskConfig, name: str, limit_s: float) -> EnvironmentConfig:
    """Give the trial's pods a label and a deadline, and take away the privileges that Harbor gives them."""
    pod = {
        # Harbor's `environment` label is the task's name, which need not be a valid label.
        "metadata": {"labels": {"app.kubernetes.io/managed-by": "reelrl", TRIAL_LABEL: name, "environment": name}},
        "spec": {
            "activeDeadlineSeconds": math.ceil(limit_s),
            "automountServiceAccountToken": False,
            "containers": [{"securityContext": {"privileged": bool(environment.kwargs.get("pod_privileged"))}}],
        },
    }
    kwargs = environment.kwargs | {"pod_overrides": _deep_merge(pod, environment.kwargs.get("pod_overrides") or {})}
    missing = {f"override_{key}": value for key, value in _RESOURCES.items() if getattr(task.environment, key) is None}
    return environment.model_copy(update={"kwargs": kwargs} | missing)


def _connect(options: dict[str, Any]) -> Any:
    """Connect as Harbor does: by the kubeconfig, or else as the pod that the trainer runs in."""
    settings, named = client.Configuration(), options.get("kubeconfig")
    if named or Path(config.KUBE_CONFIG_DEFAULT_LOCATION.split(":")[0]).expanduser().exists():
        config.load_kube_config(named, options.get("context"), settings)
    else:
        config.load_incluster_config(settings)
    settings.retries = 1
    return client.ApiClient(settings)


def delete_pods(options: dict[str, Any], name: str) -> None:
    """Delete the pods that have this trial's label."""
    api, namespace = client.CoreV1Api(_connect(options)), options["namespace"]
    limit = {"_request_timeout": REQUEST_TIMEOUT_S}
    for pod in api.list_namespaced_pod(namespace, label_selector=f"{TRIAL_LABEL}={name}", **limit).items:
        try:
            api.delete_namespaced_pod(pod.metadata.name, namespace, grace_period_seconds=0, **limit)
        except client.ApiException as error:
            if error.status != 404:
                raise


def check_cluster(options: dict[str, Any]) -> str:
    """Check that the cluster answers, that the user has the permissions, and that the namespace exists."""
    namespace = options["namespace"]
    try:
        api = _connect(options)
    except Exception as error:  # the client passes on whatever its YAML parser raises
        raise RuntimeError(f"the kubeconfig can't be loaded ({error}); set harbor.kubeconfig") from error
    host = api.configuration.host
    try:
        denied = [needed for needed in _POD_PERMISSIONS if not _is_allowed(api, namespace, needed)]
    except client.ApiException as error:
        raise RuntimeError(f"{host} answered {error.status} {error.reason}; check harbor.kubeconfig") from error
    except Exception as error:
        raise RuntimeError(f"{host} does not answer ({type(error).__name__}); check harbor.kubeconfig") from error
    if denied:
        raise RuntimeError(
            f"in the namespace {namespace} on {host}, the kubeconfig's user may not {', '.join(denied)}; "
            "grant that with a Role, or correct harbor.namespace"
        )
    # A user who may not read namespaces learns of a missing one only by creating something in it.
    pod = {"metadata": {"generateName": "reelrl-"}, "spec": {"containers": [{"name": "main", "image": "busybox"}]}}
    try:
        client.CoreV1Api(api).create_namespaced_pod(namespace, pod, dry_run="All", _request_timeout=REQUEST_TIMEOUT_S)
    except client.ApiException as error:
        if error.status == 404:  # any other refusal may be of this bare pod alone
            raise RuntimeError(f"{host} has no namespace {namespace}; create it, or set harbor.namespace") from error
    return f"the namespace {namespace} on {host}"


def _is_allowed(api: Any, namespace: str, permission: str) -> bool:
    verb, path = permission.split()
    resource, _, subresource = path.partition("/")
    attributes = {"namespace": namespace, "verb": verb, "resource": resource, "subresource": subresource}
    review = client.AuthorizationV1Api(api).create_self_subject_access_review(
        {"spec": {"resourceAttributes": attributes}}, _request_timeout=REQUEST_TIMEOUT_S
    )
    return bool(review.status.allowed)
