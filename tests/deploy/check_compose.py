"""The compose file and the Prometheus configuration, as their own tools read them."""

import json
import re

from tests.support.processes import ROOT, Server, run


def services(*flags):
    return json.loads(run("docker-compose", *flags, "config", "--format=json", cwd=ROOT).stdout)[
        "services"
    ]


def test_only_the_server_starts_by_default_and_every_port_stays_on_loopback():
    assert list(services()) == ["tdserve"]
    everything = services("--profile=*")
    assert set(everything) == {"tdserve", "tdserve-gpu", "grpo", "prometheus"}
    assert {port["host_ip"] for s in everything.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    assert (
        everything["tdserve-gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 1
    )
    stages = re.findall(r" AS (\S+)", (ROOT / "deploy/Dockerfile").read_text())
    assert {s["build"]["target"] for s in everything.values() if "build" in s} <= set(stages)


def test_prometheus_accepts_its_files_and_the_servers_metrics(tmp_path):
    folder = ROOT / "deploy/prometheus"
    run("promtool", "check", "config", folder / "prometheus.yml")
    with Server("--device=cpu", "--metrics-listen=127.0.0.1:0", "--data-dir", tmp_path) as server:
        server.tdctl("show", "absent", check=False)
        exported = {series.partition("{")[0] for series in server.metrics()}
    for page in [folder / "alerts.yml", ROOT / "docs/monitoring.md"]:
        named = set(re.findall(r"tdserve_\w+", page.read_text()))
        assert named
        assert all({name, f"{name}_count"} & exported for name in named)
