"""The compose file, as Compose reads it. check_monitoring.py runs Prometheus on its files."""

import json
import re
from pathlib import Path

from tests.support.processes import ROOT, run

MONITORING = ROOT / "deploy/helm/tdserve/monitoring"


def services(*flags):
    return json.loads(run("docker-compose", *flags, "config", "--format=json", cwd=ROOT).stdout)[
        "services"
    ]


def test_only_the_server_starts_by_default_and_every_port_stays_on_loopback():
    assert list(services()) == ["tdserve"]
    everything = services("--profile=*")
    assert set(everything) == {"tdserve", "tdserve-gpu", "grpo", "prometheus", "grafana"}
    assert {port["host_ip"] for s in everything.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    assert (
        everything["tdserve-gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 1
    )
    stages = re.findall(r" AS (\S+)", (ROOT / "deploy/Dockerfile").read_text())
    assert {s["build"]["target"] for s in everything.values() if "build" in s} <= set(stages)


def test_clients_can_reach_the_lanes():
    everything = services("--profile=*")
    (shared,) = [volume["target"] for volume in everything["grpo"]["volumes"]]
    for server in everything["tdserve"], everything["tdserve-gpu"]:
        port = server["environment"]["TDSERVE_DIRECT_LISTEN"].rpartition(":")[2]
        assert (port, int(port)) in [(p["published"], p["target"]) for p in server["ports"]]
        assert server["environment"]["TDSERVE_SHARED_LISTEN"].startswith(f"unix:{shared}/")
        assert ("lanes", shared) in [(v["source"], v["target"]) for v in server["volumes"]]


def files_in(service):
    """Returns the text of each file that is mounted in a service, by its path there."""
    files = {}
    for volume in service["volumes"]:
        source = Path(volume["source"])
        assert (volume["type"], volume["read_only"], source.exists()) == ("bind", True, True)
        for file in source.iterdir() if source.is_dir() else [source]:
            files[str(volume["target"] / file.relative_to(source))] = file.read_text()
    return files


def test_prometheus_finds_the_servers_and_the_charts_alerts():
    everything = services("--profile=*")
    files = files_in(everything["prometheus"])
    config = files["/etc/prometheus/prometheus.yml"]
    rules = re.search(r"rule_files: \[(.*)\]", config)[1]
    assert files[f"/etc/prometheus/{rules}"] == (MONITORING / "alerts.yml").read_text()
    names, port = re.search(r"names: \[(.*)\], type: A, port: (\d+)", config).groups()
    assert names.split(", ") == ["tdserve", "tdserve-gpu"]
    for name in names.split(", "):
        assert everything[name]["environment"]["TDSERVE_METRICS_LISTEN"] == f"0.0.0.0:{port}"


def test_grafana_finds_prometheus_and_the_charts_dashboard():
    monitoring = services("--profile=monitoring")
    assert set(monitoring) == {"tdserve", "prometheus", "grafana"}
    files = files_in(monitoring["grafana"])
    home = monitoring["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home] == (MONITORING / "dashboard.json").read_text()
    provider = files["/etc/grafana/provisioning/dashboards/tdserve.yml"]
    assert Path(re.search(r"path: (\S+)", provider)[1]) == Path(home).parent

    source = files["/etc/grafana/provisioning/datasources/prometheus.yml"]
    host, port = re.search(r"url: http://(\w+):(\d+)", source).groups()
    assert [published["target"] for published in monitoring[host]["ports"]] == [int(port)]
    config = files_in(monitoring[host])["/etc/prometheus/prometheus.yml"]
    assert f"scrape_interval: {re.search(r'timeInterval: ([0-9a-z]+)', source)[1]}" in config
