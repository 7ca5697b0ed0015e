"""The dashboard's queries and the alerts, in a real Prometheus that scrapes real servers.

Beside the alerts as they are shipped runs a copy whose minutes pass in 0.4 s, with "Fast" in place
of "Tdserve". It shows what they do to an old process, after their `for`, and at their end.
"""

import contextlib
import json
import math
import re

import grpc
import pytest
import torch

import tdserve
from tests.support.processes import ROOT, Server, eventually
from tests.support.prometheus import INTERVAL, prometheus_in, reserved_address

MONITORING = ROOT / "deploy/helm/tdserve/monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
TARGETS = {f"{p['title']} {t['refId']}": t for p in PANELS for t in p["targets"]} | {
    note["name"]: {"expr": note["expr"], "legendFormat": note["titleFormat"]}
    for note in DASHBOARD["annotations"]["list"]
}
VARIABLES = [
    variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"
]
EVERYTHING = {variable["name"]: variable["allValue"] for variable in VARIABLES}
CHOSEN = {"instance": "busy", "queue": "rollouts", "replay": "buffer"}
INSTANCES = ["busy", "quiet", "restarted", "broken", "guarded", "early", "full"]
TOKEN = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def addresses():
    """Where each instance serves its metrics. Prometheus is slow to take up a new target."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(reserved_address()) for name in INSTANCES}


@pytest.fixture(scope="module")
def prometheus(addresses, tmp_path_factory):
    """It has Compose's configuration, but is given by address what Compose's DNS would tell it."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = (ROOT / "deploy/prometheus/prometheus.yml").read_text().partition("dns_sd_configs:")[0]
    config = config.replace("15s", INTERVAL).replace("[alerts.yml]", "[alerts.yml, fast.yml]")
    targets = [{"targets": [a], "labels": {"__meta_dns_name": n}} for n, a in addresses.items()]
    (folder / "prometheus.yml").write_text(f"{config}static_configs: {json.dumps(targets)}")
    (folder / "alerts.yml").write_text(ALERTS)
    fast = re.sub(r"\b(\d+)m\b", lambda minutes: f"{int(minutes[1]) * 400}ms", ALERTS)
    fast = fast.replace("Tdserve", "Fast").replace("tdserve:", "fast:")
    (folder / "fast.yml").write_text(fast.replace("name: tdserve", "name: fast"))
    with prometheus_in(folder) as running:
        yield running


@pytest.fixture(scope="module")
def start(addresses):
    """Starts an instance's server."""
    return lambda name, *flags, **options: Server(
        f"--metrics-listen={addresses[name]}", *flags, **options
    )


@pytest.fixture(scope="module", autouse=True)
def old_servers(prometheus, start, tmp_path_factory):
    """They grow old while other tests run, so that their own need not wait for that."""
    tokens = tmp_path_factory.mktemp("access") / "tokens"
    tokens.write_text(f"read-only {TOKEN}\n")
    fatal = {"TDSERVE_SIM_FATAL_SIZE": "4004"}
    with (
        start("broken", "--device", "sim:0", "--shutdown-grace=2m", env=fatal) as broken,
        start("guarded", "--auth-tokens", tokens) as guarded,
    ):
        yield {"broken": broken, "guarded": guarded}


def firing(instance, alert):
    return f'ALERTS{{instance="{instance}", alertname="{alert}", alertstate="firing"}}'


def ever_raised(prometheus, instance):
    """Without the alerts that it is down, as each instance is until its test starts it."""
    history = f'count_over_time(ALERTS{{instance="{instance}", alertname!~".*Down"}}[1h])'
    return {labels["alertname"] for labels, _ in prometheus.query(history)}


def wait_until_old(prometheus, instance):
    prometheus.wait_for(f'count_over_time(fast:new_process{{instance="{instance}"}}[1h])')
    prometheus.wait_for(
        f'tdserve_start_time_seconds{{instance="{instance}"}} unless fast:new_process'
    )


def refuse_a_put(server):
    """The server needs a budget of at most 4 MiB."""
    with tdserve.connect(server.address) as client, pytest.raises(tdserve.ResourceExhaustedError):
        client.put("huge", {"x": torch.zeros(2 << 20)})


def work(client):
    client.put("batch", {"x": torch.ones(256, 64)}, batch_size=[256]).fetch()
    queue = client.queue("rollouts", key="uid", max_rows=100)
    queue.update([1, 2, 3, 4], {"reward": 0.5}, create=True)
    queue.take(1).ack()
    replay = client.replay("buffer", max_rows=100)
    replay.append({"step": torch.arange(8)})
    replay.sample(1)


@pytest.fixture(scope="module")
def busy(prometheus, start, tmp_path_factory):
    """A server with every feature in use, whose counters have risen between two scrapes."""
    flags = ["--device", "sim:0", "--max-bytes=4MiB", "--durability=sync"]
    folder = tmp_path_factory.mktemp("data")
    with (
        start("busy", "--data-dir", folder, *flags) as server,
        tdserve.connect(server.address) as client,
    ):
        for _ in range(2):
            work(client)
            refuse_a_put(server)
            prometheus.wait_for_scrape("busy")
        yield server


def filled_in(query, values):
    """As Grafana does it, with a window that reaches back to the workload."""
    return re.sub(r"\$(\w+)", lambda name: (values | {"__rate_interval": "10m"})[name[1]], query)


@pytest.mark.usefixtures("busy")
class TestDashboard:
    @pytest.mark.parametrize("name", TARGETS)
    def test_a_query_has_data_for_its_legend_and_heeds_the_variables(self, prometheus, name):
        target = TARGETS[name]
        for values in EVERYTHING, CHOSEN:
            found = prometheus.wait_for(filled_in(target["expr"], values))
            assert all(math.isfinite(value) and value >= 0 for _, value in found)
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            assert len({legend.format(**labels) for labels, _ in found}) == len(found)
        for variable in ["instance", *re.findall(r"tdserve_(queue|replay)_", target["expr"])]:
            assert prometheus.query(filled_in(target["expr"], CHOSEN | {variable: "other"})) == []

    @pytest.mark.parametrize("variable", VARIABLES, ids=lambda variable: variable["name"])
    def test_a_variable_lists_its_choices(self, prometheus, variable):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        listed = prometheus.ask(f"label/{label}/values", **{"match[]": filled_in(series, CHOSEN)})
        assert CHOSEN[variable["name"]] in listed

    def test_panels_show_what_the_workload_did(self, prometheus):
        def shown(name):
            return prometheus.wait_for(filled_in(TARGETS[name]["expr"], CHOSEN))

        def value(name):
            ((_, only),) = shown(name)
            return only

        exact = {"Servers up A": 1, "Alerts firing A": 1, "Names and results A": 3}
        exact |= {"Rows in queues A": 3, "Rows in queues B": 100, "Rows in replay buffers A": 16}
        assert {name: value(name) for name in exact} == exact
        assert 1 / 64 <= value("Fullest device A") < 0.8
        assert 0 < value("Shortest uptime A") < 3600
        # Not 8 to 1 exactly: rates are extrapolated, and a scrape may fall between the two calls.
        assert value("Inserts and samples A") > 2 * value("Inserts and samples B")
        for name in ["Bytes", "Inserts and samples", "Log writes and syncs"]:
            assert min(value(f"{name} A"), value(f"{name} B")) > 0
        assert [labels["code"] for labels, _ in shown("Failures A")] == ["RESOURCE_EXHAUSTED"]
        for name in ["Calls A", "Median duration A", "99th percentile of duration A"]:
            assert {"Put", "Fetch", "TakeWork"} <= {labels["method"] for labels, _ in shown(name)}

    def test_the_dashboard_and_the_manual_have_every_metric_and_no_other(self, busy):
        def names_in(text):
            names = re.findall(r"\btdserve_\w+", text)
            return {re.sub(r"_(bucket|count|sum)$", "", name) for name in names}

        served = names_in(" ".join(busy.metrics()))
        assert names_in(json.dumps(DASHBOARD)) == served
        assert names_in((ROOT / "docs/monitoring.md").read_text()) == served
        assert names_in(ALERTS) <= served


def test_panels_are_distinct_do_not_overlap_and_use_the_chosen_data_source():
    assert len(TARGETS) == json.dumps(DASHBOARD).count('"expr"')
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert max(cells)[0] == 23
    askers = [*PANELS, *VARIABLES, *DASHBOARD["annotations"]["list"]]
    assert {asker["datasource"]["uid"] for asker in askers} == {"${datasource}"}


def test_the_manual_explains_every_alert():
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"Tdserve\w+", manual)) == set(re.findall(r"alert: (\w+)", ALERTS))


def test_a_first_start_quiet_and_the_errors_of_normal_use_raise_no_alert(prometheus, start):
    with start("quiet") as server, tdserve.connect(server.address) as client:
        prometheus.wait_for_scrape("quiet")
        remote = client.put("batch", {"x": torch.ones(2)}, batch_size=[2])
        queue = client.queue("jobs", key="id")
        for error, call in [
            (tdserve.NameNotFoundError, lambda: client["absent"].fetch()),
            (tdserve.VersionConflictError, lambda: client.put("batch", {}, expected_version=0)),
            (IndexError, lambda: remote[5].fetch()),
            (RuntimeError, lambda: remote.set("y", torch.ones(3))),
            (RuntimeError, lambda: remote.lock_().del_("x")),
            (TimeoutError, lambda: queue.take(1, timeout=0.01)),
            (EOFError, lambda: (queue.finish(), queue.take(1))),
        ]:
            with pytest.raises(error):
                call()
        prometheus.wait_for('count(tdserve_failures_total{instance="quiet"} > 0) >= 6')
        wait_until_old(prometheus, "quiet")
        prometheus.wait_for_scrape("quiet")
        assert ever_raised(prometheus, "quiet") == set()
        prometheus.wait_for_none('ALERTS{instance="quiet"}')


def test_a_crash_raises_an_alert_until_the_restart_and_another_after_it(prometheus, start):
    with start("restarted") as server:
        prometheus.wait_for_scrape("restarted")
        prometheus.wait_for_none('ALERTS{instance="restarted"}')
        server.kill()
    prometheus.wait_for(firing("restarted", "FastDown"))
    # A server may be away for longer than the alert lasts.
    prometheus.wait_for_none('count_over_time(tdserve_names{instance="restarted"}[6s])')
    with start("restarted"):
        prometheus.wait_for(firing("restarted", "TdserveRestarted"))
        wait_until_old(prometheus, "restarted")
        prometheus.wait_for_none('ALERTS{instance="restarted", alertname=~"Fast.+|.+Down"}')
        assert ever_raised(prometheus, "restarted") == {"TdserveRestarted", "FastRestarted"}


def test_the_first_internal_error_raises_an_alert_that_outlasts_the_server(prometheus, old_servers):
    with (
        old_servers["broken"] as server,
        tdserve.connect(server.address, retry_for=0) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        # A failed device ends the server, but not before this call has had its grace.
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        wait_until_old(prometheus, "broken")
        assert ever_raised(prometheus, "broken") == set()
        with pytest.raises(tdserve.Error, match="illegal memory access"):
            client.put("fatal", {"x": torch.ones(1001)})
        both = {"TdserveInternalErrors", "FastInternalErrors"}
        eventually(lambda: ever_raised(prometheus, "broken") == both)
        server.kill()
    prometheus.wait_for(firing("broken", "FastDown"))
    assert prometheus.query(firing("broken", "TdserveInternalErrors"))


def test_the_first_caller_without_a_token_or_without_rights_raises_an_alert(
    prometheus, old_servers
):
    with old_servers["guarded"] as server:
        wait_until_old(prometheus, "guarded")
        assert ever_raised(prometheus, "guarded") == set()
        for given in None, TOKEN:
            with (
                tdserve.connect(server.address, token=given) as client,
                pytest.raises(tdserve.AccessDeniedError),
            ):
                client.put("batch", {})
        for alert in "TdserveCallsRefused", "FastCallsRefused":
            prometheus.wait_for(f"count(count_over_time({firing('guarded', alert)}[1h])) == 2")
        summaries = [
            alert["annotations"]["summary"] for alert in prometheus.ask("alerts")["alerts"]
        ]
        assert "guarded has refused a call with PERMISSION_DENIED; see its log" in summaries


def test_an_error_before_a_processs_first_scrape_raises_an_alert(prometheus, start):
    def start_and_fail():
        server = servers.enter_context(start("early", "--max-bytes=4MiB"))
        refuse_a_put(server)
        return server

    with contextlib.ExitStack() as servers:
        with prometheus.frozen():
            first = start_and_fail()
        prometheus.wait_for(firing("early", "TdserveCallsRefused"))
        wait_until_old(prometheus, "early")
        prometheus.wait_for_none('ALERTS{instance="early", alertname=~"Fast.+"}')
        with prometheus.frozen():
            first.stop()
            start_and_fail()
        prometheus.wait_for(firing("early", "FastCallsRefused"))
        prometheus.wait_for(firing("early", "TdserveRestarted"))
    # The counter stood at 1 in every scrape of both processes.
    counter = 'tdserve_failures_total{instance="early", code="RESOURCE_EXHAUSTED"}'
    assert [value for _, value in prometheus.query(f"increase({counter}[1h])")] == [0]


def test_a_full_budget_and_a_full_disk_raise_alerts(prometheus, start, tmp_path):
    flags = ["--max-bytes=4MiB", "--data-dir", tmp_path, "--durability=log"]
    with start("full", *flags) as server, tdserve.connect(server.address) as client:
        client.put("most", {"x": torch.zeros(3400 << 10, dtype=torch.uint8)})
        server.limit_files_to(1 << 20)
        with pytest.raises(tdserve.LogError):
            client.put("more", {"x": torch.zeros(1)})
        prometheus.wait_for(firing("full", "TdserveLogFailing"))
        with pytest.raises(tdserve.CheckpointError):
            client.checkpoint()
        prometheus.wait_for(firing("full", "FastCheckpointFailing"))
        prometheus.wait_for(firing("full", "FastMemoryNearlyFull"))
        server.kill()
