"""The Helm chart against a real API server on loopback. It has no nodes, so no pod runs."""

import contextlib
import json
import os
import re

import pytest

import tdserve
from tests.support.processes import ROOT, Server, eventually, free_port, run, running
from tests.support.prometheus import INTERVAL, prometheus_in, reserved_address

CHART = ROOT / "deploy/helm/tdserve"
TOKEN = "admin-0123456789abcdef"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def cluster(folder):
    """Runs kubectl or helm against it."""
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


def install(cluster, release, values, kinds="statefulset,service,configmap"):
    """Returns what the API server then holds, by kind, once it has admitted the set's pod too."""
    cluster(
        "helm", "install", release, CHART, "--namespace=rl", "--values=-", input=json.dumps(values)
    )
    selector = f"--selector=app.kubernetes.io/instance={release}"
    listed = cluster("kubectl", "get", kinds, "-nrl", selector, "-ojson")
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
    assert env["TDSERVE_DIRECT_LISTEN"] == "off"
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
    assert env["TDSERVE_DIRECT_LISTEN"] == f"0.0.0.0:{ports['direct']}"
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    on_loopback = {
        name: "127.0.0.1:0" if name.endswith("LISTEN") else value for name, value in env.items()
    }
    with Server(env=on_loopback) as server:
        status = tdserve.connect(server.address).status()
        assert (status.memory[0].max_bytes, status.checkpoint_age) == (2 << 30, None)


def test_a_drain_may_stop_one_server_at_a_time_or_none(cluster, folder):
    """Kubernetes's own controllers make the pods and count them. The test reports their health."""

    def report(pod, is_ready):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        patch = f"--patch={json.dumps({'status': status})}"
        command = [
            "kubectl",
            "patch",
            "pod",
            f"drain-tdserve-{pod}",
            "-nrl",
            "--subresource=status",
        ]
        eventually(lambda: cluster(*command, patch, check=False).returncode == 0)

    def wait_for_healthy(count):
        def is_counted():
            budget = json.loads(
                cluster("kubectl", "get", "pdb/drain-tdserve", "-nrl", "-ojson").stdout
            )
            status = budget["status"]
            counted = status.get("observedGeneration"), status["expectedPods"]
            expected = budget["metadata"]["generation"], 3
            return (*counted, status["currentHealthy"]) == (*expected, count)

        eventually(is_counted)

    def evict(pod, query=""):
        name = f"drain-tdserve-{pod}"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"--raw=/api/v1/namespaces/rl/pods/{name}/eviction{query}"
        done = cluster("kubectl", "create", path, "-f-", input=json.dumps(eviction), check=False)
        assert done.returncode == 0 or "disruption budget" in done.stderr, done.stderr
        return done.returncode == 0

    def upgrade(value):
        cluster("helm", "upgrade", "drain", CHART, "-nrl", "--reuse-values", f"--set={value}")

    install(cluster, "drain", {"insecure": True, "servers": 3})
    flags = "--kubeconfig=config --controllers=statefulset,disruption --leader-elect=false"
    with running(folder, "kube-controller-manager", *flags.split(), "--secure-port=0"):
        for pod in range(3):
            report(pod, is_ready=True)
        wait_for_healthy(3)
        assert [evict(0), evict(1)] == [True, False]
        report(0, is_ready=False)  # Its successor is restoring.
        wait_for_healthy(2)
        assert not evict(1)
        report(1, is_ready=False)
        wait_for_healthy(1)
        assert [evict(1, "?dryRun=All"), evict(2)] == [True, False]

        upgrade("disruptionBudget.maxUnavailable=0")
        report(0, is_ready=True)
        wait_for_healthy(2)
        assert [evict(0), evict(1)] == [False, False]
        report(1, is_ready=True)
        wait_for_healthy(3)
        assert not evict(1)

        upgrade("disruptionBudget.maxUnavailable=50%")
        wait_for_healthy(3)
        assert [evict(0), evict(1), evict(2)] == [True, True, False]
        upgrade("disruptionBudget.enabled=false")
        assert evict(2)


def define_operators_kinds(cluster):
    """Without the Prometheus Operator's schemas, so any content is accepted."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    for kind in "PodMonitor", "PrometheusRule":
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [version],
            },
        }
        cluster("kubectl", "create", "--filename=-", input=json.dumps(definition))
    cluster("kubectl", "wait", "--for=condition=Established", "crd", "--all")


def test_the_charts_monitoring_sees_a_pod_come_back_on_another_node(cluster, tmp_path):
    define_operators_kinds(cluster)
    monitoring = {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "rl"}}
    values = {"insecure": True, "monitoring": monitoring}
    held = install(cluster, "watched", values, "statefulset,podmonitor,prometheusrule")
    monitor, rules = held["PodMonitor"], held["PrometheusRule"]
    assert monitor["metadata"]["labels"]["team"] == rules["metadata"]["labels"]["team"] == "rl"
    assert monitor["spec"]["selector"] == held["StatefulSet"]["spec"]["selector"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    container, env = container_of(held)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert env["TDSERVE_METRICS_LISTEN"].endswith(f":{ports[endpoint['port']]}")
    listed = cluster("kubectl", "get", "configmap", "-nrl", "-lgrafana_dashboard=1", "-ojson")
    assert [item["data"] for item in json.loads(listed.stdout)["items"]] == [
        {"tdserve.json": (CHART / "monitoring/dashboard.json").read_text()}
    ]

    # What the operator would make of the two.
    relabelings = [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in step.items()}
        for step in endpoint["relabelings"]
    ]
    job = {"job_name": "pods", "relabel_configs": relabelings}
    config = {
        "global": {"scrape_interval": INTERVAL, "evaluation_interval": INTERVAL},
        "rule_files": ["rules.yml"],
        "scrape_configs": [job | {"file_sd_configs": [{"files": ["pods.json"]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    (tmp_path / "rules.yml").write_text(json.dumps(rules["spec"]))

    @contextlib.contextmanager
    def pod_at(address, node):
        labels = {"__meta_kubernetes_namespace": "rl", "__meta_kubernetes_pod_name": "watched-0"}
        labels["node"] = node
        (tmp_path / "new").write_text(json.dumps([{"targets": [address], "labels": labels}]))
        (tmp_path / "new").rename(tmp_path / "pods.json")
        with Server(f"--metrics-listen={address}"):
            yield

    with (
        reserved_address() as first,
        reserved_address() as second,
        prometheus_in(tmp_path) as prometheus,
    ):
        restarted = 'ALERTS{alertname="TdserveRestarted", job="tdserve", instance="rl/watched-0"}'
        with pod_at(first, node="drained"):
            prometheus.wait_for_scrape("rl/watched-0")
            assert not prometheus.query(restarted)
        with pod_at(second, node="spare"):
            prometheus.wait_for(restarted)
            prometheus.wait_for_none('up{node="drained"}')
            prometheus.wait_for_scrape("rl/watched-0")
            prometheus.wait_for_none('ALERTS{alertname="TdserveDown"}')


def test_the_default_release_needs_no_operator_and_a_bad_budget_is_refused():
    template = ["helm", "template", CHART, "--set=insecure=true"]
    kinds = re.findall(r"^kind: (\w+)", run(*template).stdout, re.MULTILINE)
    assert sorted(kinds) == ["ConfigMap", "PodDisruptionBudget", "Service", "StatefulSet"]
    refused = run(*template, "--set=disruptionBudget.maxUnavailable=-1", check=False)
    assert "a number of servers or a percentage" in refused.stderr


def test_the_chart_is_clean_and_needs_a_choice_of_access():
    run("helm", "lint", "--strict", CHART, "--set=insecure=true")
    assert "auth.tokensSecret" in run("helm", "template", CHART, check=False).stderr
    assert (
        "needs tls.secret"
        in run("helm", "template", CHART, "--set=tls.verifyClients=true", check=False).stderr
    )
