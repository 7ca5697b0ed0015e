"""The tdserve program, as operators and stock gRPC tools meet it."""

import base64
import json
import os
import shutil
import struct

import pytest

from tests.support.processes import ROOT, Server, run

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
        (["--workers", "-1"], "workers"),
    ],
)
def test_bad_flags_stop_the_start_with_the_cause(flags, message):
    done = run("tdserve", "--listen", "127.0.0.1:0", *flags, check=False)
    assert done.returncode > 0
    assert message in done.stderr


def test_health_and_reflection_answer(cpu_server):
    assert SERVICE in run("grpcurl", "-plaintext", cpu_server.address, "list").stdout
    for service in ["", SERVICE]:
        reply = grpcurl(cpu_server, "grpc.health.v1.Health/Check", {"service": service})
        assert reply == {"status": "SERVING"}


def test_a_small_put_and_get_can_be_typed(server):
    payload = base64.b64encode(struct.pack("<2f", 1, 2)).decode()
    tensor = {"kind": "KIND_TENSOR", "dtype": "DTYPE_FLOAT32", "shape": [2], "data": {"length": 8}}
    entries = [{"kind": "KIND_TENSORDICT", "shape": [2]}, {"key": "x", **tensor}]
    value = {"entry_count": 2, "payload_bytes": 8, "entries": entries, "payload": payload}
    put = grpcurl(server, f"{SERVICE}/Put", {"name": "typed", "value": value})
    got = grpcurl(server, f"{SERVICE}/Get", {"view": {"name": "typed"}, "key": {"parts": ["x"]}})
    assert got["version"] == put["version"]
    assert got["value"]["payload"] == payload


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
