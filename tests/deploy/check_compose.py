"""The compose file and the Prometheus configuration, as their own tools read them."""

import contextlib
import json
import re
import shutil

import tdserve
from tests.support.processes import ROOT, Server, eventually, free_port, http_get, run, running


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


def test_clients_can_reach_the_lanes():
    everything = services("--profile=*")
    (shared,) = [volume["target"] for volume in everything["grpo"]["volumes"]]
    for server in everything["tdserve"], everything["tdserve-gpu"]:
        port = server["environment"]["TDSERVE_BULK_LISTEN"].rpartition(":")[2]
        assert (port, int(port)) in [(p["published"], p["target"]) for p in server["ports"]]
        assert server["environment"]["TDSERVE_SHARED_LISTEN"].startswith(f"unix:{shared}/")
        assert ("lanes", shared) in [(v["source"], v["target"]) for v in server["volumes"]]


def test_prometheus_loads_its_files_and_scrapes_what_the_alerts_and_the_manual_name(tmp_path):
    folder = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "prometheus")
    address = f"127.0.0.1:{free_port()}"

    def ask(path):
        with contextlib.suppress(OSError):
            return json.loads(http_get(f"{address}/api/v1/{path}"))["data"]
        return []

    flags = ["--device", "sim:0", "--metrics-listen=127.0.0.1:0", "--data-dir", tmp_path / "data"]
    with Server(*flags, "--durability=log") as server:
        server.tdctl("show", "absent", check=False)
        with tdserve.connect(server.address) as client:  # These have series of their own.
            client.queue("queue", key="uid", max_rows=8)
            client.replay("buffer", max_rows=8)
        # Compose's DNS is not here, so the target is given by address.
        config = (folder / "prometheus.yml").read_text().partition("dns_sd_configs:")[0]
        target = f'static_configs: [{{targets: ["{server.side_address("metrics")}"]}}]'
        (folder / "prometheus.yml").write_text(config.replace("15s", "1s") + target)
        with running(folder, "prometheus", f"--web.listen-address={address}"):
            eventually(lambda: "tdserve_names" in ask("label/__name__/values"))
            scraped = set(ask("label/__name__/values"))
            assert len(ask("rules")["groups"][0]["rules"]) == 4
    for page in [folder / "alerts.yml", ROOT / "docs/monitoring.md"]:
        named = set(re.findall(r"tdserve_\w+", page.read_text()))
        assert named
        assert [name for name in named if not {name, f"{name}_count"} & scraped] == []
