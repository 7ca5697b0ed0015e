"""The Helm chart against a real API server on loopback. It has no nodes, so no pod runs."""

import json
import os
import re

import pytest

import tdserve
from tests.support.processes import ROOT, Server, eventually, free_port, run, running

CHART = ROOT / "deploy/helm/tdserve"
TOKEN = "admin-0123456789abcdef"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs kubectl or helm against it."""
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peer, api = (f"127.0.0.1:{free_port()}" for _ in range(3))
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "clusters": [
            {
                "name": "test",
                "cluster": {
                    "server": f"https://{api}",
                    "certificate-authority": "certs/apiserver.crt",
                },
            }
        ],
    }
    (folder / "config").write_text(json.dumps(config))
    env = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
    etcd_flags = f"--listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd} --listen-peer-urls=http://{peer}"
    api_flags = f"""
        --etcd-servers=http://{etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={api.partition(":")[2]} --endpoint-reconciler-type=none --cert-dir=certs
        --token-auth-file=tokens.csv --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=https://{api} --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key --disable-admission-plugins=ServiceAccount
    """

    def tool(*command, **options):
        return run(*command, env=env, **options)

    with (
        running(folder, "etcd", *etcd_flags.split()),
        running(folder, "kube-apiserver", *api_flags.split()),
    ):
        eventually(lambda: tool("kubectl", "get", "--raw=/readyz", check=False).returncode == 0)
        tool("kubectl", "create", "namespace", "rl")
        tool("kubectl", "label", "namespace", "rl", "pod-security.kubernetes.io/enforce=restricted")
        yield tool


def install(cluster, release, values):
    """Returns what the API server then holds, by kind, once it has admitted the set's pod too."""
    cluster(
        "helm", "install", release, CHART, "--namespace=rl", "--values=-", input=json.dumps(values)
    )
    selector = f"--selector=app.kubernetes.io/instance={release}"
    listed = cluster("kubectl", "get", "statefulset,service,configmap", "-nrl", selector, "-ojson")
    held = {item["kind"]: item for item in json.loads(listed.stdout)["items"]}
    spec = held["StatefulSet"]["spec"]
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "pod"},
        "spec": dict(spec["template"]["spec"]),
    }
    claims = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])]
    pod["spec"]["volumes"] = pod["spec"].get("volumes", []) + [
        {"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims
    ]
    cluster("kubectl", "create", "-nrl", "--dry-run=server", "--filename=-", input=json.dumps(pod))
    return held


def container_of(held):
    container = held["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]
    return container, {variable["name"]: variable.get("value", "") for variable in container["env"]}


def test_a_secured_gpu_release_is_accepted(cluster):
    values = {
        "servers": 3,
        "auth": {"tokensSecret": "t"},
        "tls": {"secret": "c", "verifyClients": True},
    }
    held = install(cluster, "train", values)
    spec, (container, env) = held["StatefulSet"]["spec"], container_of(held)
    assert (spec["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (3, "1")
    assert (held["Service"]["spec"]["clusterIP"], held["Service"]["metadata"]["name"]) == (
        "None",
        spec["serviceName"],
    )
    assert spec["template"]["spec"]["terminationGracePeriodSeconds"] == 600
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
        assert env["TDSERVE_HEALTH_LISTEN"].endswith(f":{container[probe]['grpc']['port']}")
    assert env["TDSERVE_BULK_LISTEN"] == "off"
    mounts = tuple(mount["mountPath"] + "/" for mount in container["volumeMounts"])
    assert [value.startswith(mounts) for value in env.values() if value.startswith("/")] == [
        True
    ] * 5
    assert set(env) <= set(re.findall(r"TDSERVE_\w+", run("tdserve", "--help").stdout))
    servers = tdserve.connect(held["ConfigMap"]["data"]["TDSERVE_ADDRESS"]).servers
    assert [s.address for s in servers] == [
        f"train-tdserve-{i}.train-tdserve.rl.svc:7340" for i in range(3)
    ]
    cluster(
        "helm", "upgrade", "train", CHART, "--namespace=rl", "--reuse-values", "--set=servers=4"
    )


def test_a_cpu_releases_settings_start_a_real_server(cluster):
    values = {
        "insecure": True,
        "gpu": {"enabled": False},
        "checkpoints": {"enabled": False},
        "flags": {"max-bytes": 2 << 30, "result-ttl": "30s"},
    }
    container, env = container_of(install(cluster, "tdserve", values))
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert env["TDSERVE_BULK_LISTEN"] == f"0.0.0.0:{ports['bulk']}"
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    on_loopback = {
        name: "127.0.0.1:0" if name.endswith("LISTEN") else value for name, value in env.items()
    }
    with Server(env=on_loopback) as server:
        status = tdserve.connect(server.address).status()
        assert (status.memory[0].max_bytes, status.checkpoint_age) == (2 << 30, None)


def test_the_chart_is_clean_and_needs_a_choice_of_access():
    run("helm", "lint", "--strict", CHART, "--set=insecure=true")
    assert "auth.tokensSecret" in run("helm", "template", CHART, check=False).stderr
    assert (
        "needs tls.secret"
        in run("helm", "template", CHART, "--set=tls.verifyClients=true", check=False).stderr
    )
