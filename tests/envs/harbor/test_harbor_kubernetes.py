"""Harbor's Kubernetes back end against a real API server on loopback, which accepts pods and runs none."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from harbor_tasks import processes, write_task
from programs import free_ports
from reelrl.config.schema import HarborSettings
from reelrl.envs.harbor.runner import TrialRunner
from reelrl.errors import InputError
from sandboxes import eventually, installed

pytestmark = pytest.mark.harbor
PODS, RBAC = "/api/v1/namespaces/trials/pods", "/apis/rbac.authorization.k8s.io/v1"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client with all rights. The user `trainer` may use pods in any namespace, and `guest` may do nothing."""
    folder, (etcd, peer, port) = tmp_path_factory.mktemp("cluster"), [f"127.0.0.1:{port}" for port in free_ports(3)]
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
    (folder / "tokens").write_text("admin,admin,1,system:masters\ntrainer,trainer,2\nguest,guest,3\n")
    commands = [
        f"etcd --listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd} "
        f"--listen-peer-urls=http://{peer}",
        f"kube-apiserver --etcd-servers=http://{etcd} --bind-address=127.0.0.1 --secure-port={port.split(':')[1]} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
        "--cert-dir=. --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=test "
        "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem "
        "--enable-garbage-collector=false",  # no controller runs that would finish a deletion
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for name, *arguments in map(str.split, commands):
            program = installed(Path(sys.prefix, "kubernetes/bin", name), name)
            server = stack.enter_context(subprocess.Popen([program, *arguments], cwd=folder, stdout=log, stderr=log))
            stack.callback(server.kill)
        headers = {"Authorization": "Bearer admin"}
        admin = httpx.Client(base_url=f"https://{port}", headers=headers, verify=False, trust_env=False, timeout=30)
        stack.enter_context(admin)

        def is_ready():
            with suppress(httpx.TransportError):
                return admin.get("/readyz").is_success

        assert eventually(is_ready, 120), (folder / "log").read_text()[-2000:]
        rules = [{"apiGroups": [""], "resources": ["pods", "pods/exec"], "verbs": ["create", "get", "list", "delete"]}]
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "trials"},
            "subjects": [{"kind": "User", "name": "trainer"}],
        }
        strict = {"name": "trials", "labels": {"pod-security.kubernetes.io/enforce": "baseline"}}
        for path, body in {
            "/api/v1/namespaces": {"metadata": strict},
            "/api/v1/namespaces/trials/serviceaccounts": {"metadata": {"name": "default"}},
            f"{RBAC}/clusterroles": {"metadata": {"name": "trials"}, "rules": rules},
            f"{RBAC}/clusterrolebindings": {"metadata": {"name": "trials"}} | binding,
        }.items():
            admin.post(path, json=body).raise_for_status()
        yield admin


def kubeconfig(path, server, user):
    content = {
        "clusters": [{"name": "test", "cluster": {"server": str(server), "insecure-skip-tls-verify": True}}],
        "users": [{"name": user, "user": {"token": user}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        "current-context": "test",
    }
    path.write_text(json.dumps(content))
    return str(path)


def test_preflight_checks_the_cluster_the_namespace_and_the_permissions(harbor, cluster, tmp_path):
    files = {user: kubeconfig(tmp_path / user, cluster.base_url, user) for user in ("trainer", "guest", "unknown")}
    closed = kubeconfig(tmp_path / "closed", f"https://127.0.0.1:{free_ports(1)[0]}", "trainer")
    (tmp_path / "broken").write_text("clusters: [")
    with closing(TrialRunner(HarborSettings(kubeconfig=files["trainer"], namespace="trials"))) as runner:
        assert runner.check().endswith(f"in the namespace trials on {cluster.base_url}")
        for fields, message in [
            ({"namespace": "trails"}, "has no namespace trails"),
            ({"kubeconfig": files["guest"]}, "may not create pods, get pods"),
            ({"kubeconfig": files["unknown"]}, "answered 401"),
            ({"kubeconfig": closed}, "does not answer"),
            ({"kubeconfig": str(tmp_path / "broken")}, "can't be loaded"),
        ]:
            with pytest.raises(InputError, match=message):
                runner.check(**fields)
    assert cluster.get(PODS).json()["items"] == []


def test_the_server_accepts_the_pods_and_a_kill_leaves_none(harbor, cluster, tmp_path):
    write_task(tmp_path / "tasks" / "A Task_with an odd name", config='[environment]\ndocker_image = "debian:12"\n')
    settings = [
        f"harbor.kubeconfig={kubeconfig(tmp_path / 'config', cluster.base_url, 'trainer')}",
        "harbor.namespace=trials",
        "harbor.trial_timeout_s=500",
        "harbor.sandbox_kwargs={node_selector: {pool: sandboxes}}",
    ]
    arguments = ["tasks", "check", tmp_path / "tasks", "--keep", tmp_path / "trials", *settings]
    with subprocess.Popen([sys.executable, "-m", "reelrl", *arguments]) as command:
        try:
            eventually(lambda: len(cluster.get(PODS).json()["items"]) == 2 or command.poll() is not None, 120)
            pods = cluster.get(PODS).json()["items"]
        finally:
            command.send_signal(signal.SIGKILL)
    assert len(pods) == 2  # the oracle's, and that of the agent that does nothing
    for pod in pods:
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert (spec["activeDeadlineSeconds"], spec["nodeSelector"]) == (500, {"pool": "sandboxes"})
        assert (container["image"], container["securityContext"]["privileged"]) == ("debian:12", False)
        assert container["resources"]["requests"] == {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "10Gi"}
        assert pod["metadata"]["labels"]["app.kubernetes.io/managed-by"] == "reelrl"
    assert eventually(lambda: not processes(harbor))
    assert cluster.get(PODS).json()["items"] == []


def test_the_pod_of_a_trial_that_crashes_is_deleted(harbor, cluster, tmp_path):
    config = kubeconfig(tmp_path / "config", cluster.base_url, "trainer")
    fields = {"task": str(write_task(tmp_path / "task")), "folder": str(tmp_path / "crashing")}
    with (
        closing(TrialRunner(HarborSettings(agent="nop", kubeconfig=config, namespace="trials"))) as runner,
        ThreadPoolExecutor(1) as threads,
    ):
        outcome = threads.submit(asyncio.run, runner.run(**fields))
        assert eventually(lambda: cluster.get(PODS).json()["items"], 120)
        os.kill(only_child(only_child(runner.worker.pid)), signal.SIGKILL)
        assert outcome.result().exception == "TrialCrash"
    assert cluster.get(PODS).json()["items"] == []


def only_child(parent):
    (child,) = subprocess.check_output(["pgrep", "-P", str(parent)]).split()
    return int(child)
