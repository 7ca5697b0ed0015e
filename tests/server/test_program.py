"""The tdserve program, as operators and stock gRPC tools meet it."""

import json
import os
import re
import shutil

import pytest
import torch

import tdserve
from tests.support.processes import ROOT, Server, free_port, run

SERVICE = "tdserve.v1.TensorDictService"


def grpcurl(server, method, request):
    return json.loads(
        run("grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method).stdout
    )


def test_sigterm_stops_it_cleanly_and_auto_logs_its_choice():
    server = Server()
    log = server.stop()
    assert server.process.returncode == 0
    assert "using device " in log
    assert "stopping on SIGTERM" in log


def test_flags_are_also_variables(tmp_path):
    env = {"TDSERVE_MAX_BYTES": "3MiB", "TDSERVE_RESULT_TTL": "7s", "TDSERVE_DEVICE": "cpu"}
    with Server(listen=f"unix:{tmp_path}/socket", env=env) as server:
        assert "0 B of 3.0 MiB" in server.tdctl("status").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cuda:99"], "device cuda:99 is not available"),
        (["--device", "gpu"], "expected auto, cpu or cuda:N"),
        (["--result-ttl", "soon"], "expected a duration"),
        (["--max-bytes", "lots"], "--max-bytes"),
        (["--device-timeout", "10ms"], "--device-timeout must be at least 1s"),
        (["--parent-pid", "-1"], "--parent-pid"),
        (["--workers", "-1"], "--workers"),
        (["--max-rank", "33"], "--max-rank must be from 1 to 32"),
        (["--max-names", "0"], "--max-names must be from 1"),
        (["--metrics-listen", "9340"], "--metrics-listen"),
        (["--tls-client-ca", "ca.pem"], "--tls-cert"),
        (["--data-dir", "/dev/null/data"], "/dev/null/data: cannot create"),
    ],
)
def test_bad_flags_stop_the_start_with_the_cause(flags, message):
    done = run("tdserve", "--listen", "127.0.0.1:0", *flags, check=False)
    assert done.returncode > 0
    assert message in done.stderr


def test_the_docs_list_every_flag():
    flags = set(re.findall(r"^ +(--[a-z-]+)", run("tdserve", "--help").stdout, re.MULTILINE))
    pages = "".join((ROOT / "docs" / page).read_text() for page in ["server.md", "limits.md"])
    assert set(re.findall(r"^\| `(--[a-z-]+)`", pages, re.MULTILINE)) == flags - {"--version"}


def test_metrics_status_and_log_show_what_happens_without_raw_user_text(tmp_path, transport):
    flags = ["--metrics-listen", "127.0.0.1:0", "--data-dir", tmp_path, "--max-bytes", "1MB"]
    name = "evil\x1b[2J\nname"
    with Server("--device", "cpu", *flags) as server, tdserve.connect(server.address) as client:
        remote = client.put(name, {"x": torch.zeros(50_000)}, batch_size=[50_000])
        kept = remote[[0, 1]].snapshot(), remote.snapshot()
        remote.fetch()
        with pytest.raises(tdserve.ResourceExhaustedError):
            client.put(name, {"x": torch.zeros(10**6)})
        metrics, shown, log = server.metrics(), server.tdctl("status").stdout, server.log()
        status = client.status(with_holders=True)
    assert metrics['tdserve_calls_total{method="Put"}'] == 2
    assert metrics['tdserve_call_duration_seconds_count{method="Fetch"}'] == 1
    assert metrics['tdserve_errors_total{code="RESOURCE_EXHAUSTED",method="Put"}'] == 1
    assert metrics['tdserve_received_bytes_total{method="Put"}'] > 200_000
    assert 200_000 < metrics['tdserve_sent_bytes_total{method="Fetch"}'] < 200_100
    assert metrics['tdserve_memory_used_bytes{pool="cpu"}'] == 200_008
    assert metrics['tdserve_memory_max_bytes{pool="cpu"}'] == 10**6
    assert (metrics["tdserve_results"], metrics["tdserve_waiters"]) == (len(kept), 0)
    assert metrics["tdserve_checkpoint_age_seconds"] > 0
    assert "evil" not in "".join(metrics)
    assert "195.3 KiB in names, 8 B in results, 0 B in transfers" in shown
    assert status.largest_names == {name: 200_000}
    caller = f"process {os.getpid()}" if transport == "shared" else "ipv4:127.0.0.1"
    assert f"Put from {caller}" in log
    for text in [shown, log]:
        assert "evil\\x1b[2J\\x0aname" in text


def test_health_and_reflection_answer(cpu_server):
    assert SERVICE in run("grpcurl", "-plaintext", cpu_server.address, "list").stdout
    for service in ["", SERVICE]:
        reply = grpcurl(cpu_server, "grpc.health.v1.Health/Check", {"service": service})
        assert reply == {"status": "SERVING"}


def test_the_demo_runs_the_five_operations(server):
    output = run("tdserve_demo", server.address).stdout
    for line in [
        "part: obs/pixels obs/state",
        "rest: uid tokens next/reward",
        '"prompt-3": 64 rollouts',
        "shape [64, 27]",
    ]:
        assert line in output


def test_run_says_in_one_line_how_to_get_a_conda_tool(tmp_path):
    for name in ["run", "environment.yml"]:
        shutil.copy(ROOT / name, tmp_path)
    for tool in ["bash", "dirname", "cmp", "head"]:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    done = run(tmp_path / "run", "demo", check=False, env=os.environ | {"PATH": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr.startswith("run: micromamba, mamba or conda is needed; get one at")
    assert done.stderr.count("\n") == 1


def test_a_thread_limit_is_explained():
    # Root is exempt from the limit on processes, so here the threads' stacks are what runs out.
    limited = ["prlimit", f"--stack={2**30}", f"--as={100 * 2**30}", "tdserve", "--device", "cpu"]
    refused = run(*limited, "--listen", "127.0.0.1:0", "--workers", "200", check=False)
    assert refused.returncode == 1
    assert "can be started; lower --workers" in refused.stderr


@pytest.mark.parametrize("program", ["tdserve", "tdctl"])
def test_a_usage_error_shows_control_characters_as_bytes(program):
    command = ["ls"] if program == "tdctl" else []
    said = run(program, *command, "--\x1b[2J\u202e\u2028", check=False).stderr
    assert r"--\x1b[2J\xe2\x80\xae\xe2\x80\xa8" in said


def test_tdctl_reaches_a_local_server_whatever_proxy_is_set(cpu_server):
    proxy = f"http://127.0.0.1:{free_port()}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    port = cpu_server.address.rpartition(":")[2]
    for address in [cpu_server.address, f"localhost:{port}", f"dns:///localhost:{port}"]:
        run("tdctl", "--address", address, "health", env=env | {"https_proxy": proxy})
