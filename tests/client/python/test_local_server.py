"""local_server, and the demo that uses it."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import tdserve
from tests.support.processes import eventually, run, variables_for


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_it_takes_flags_ignores_variables_and_saves_as_it_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("TDSERVE_AUTH_TOKENS", "/absent")
    folder = tmp_path / "a b; $c"
    flags = {"data_dir": folder, "result_ttl": 90, "idle_timeout": timedelta(minutes=1)}
    with tdserve.local_server(torch.device("cpu"), max_bytes=4e3, **flags) as server:
        assert server.address.startswith("127.0.0.1:")
        with tdserve.connect(server.address) as client:
            client.put("td", {"x": torch.arange(3)})
            assert client.status().memory[0].max_bytes == 4000
        with pytest.raises(TypeError, match="a server's `address`"):
            tdserve.connect(server)
        with pytest.raises(TypeError, match="pass its address"):
            pickle.dumps(server)
    assert has_ended(server.pid)
    assert "stopping on SIGTERM" in server.log()
    server.stop()
    with tdserve.local_server("cpu", data_dir=folder) as again:
        assert tdserve.connect(again.address)["td"]["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:99"}, "device cuda:99 is not available"),
        ({"max_bytes": "lots"}, "--max-bytes"),
        ({"colour": "red"}, "--colour"),
    ],
)
def test_a_failed_start_raises_the_cause(options, cause):
    with pytest.raises(tdserve.Error, match=cause):
        tdserve.local_server(**options)


def test_without_a_server_it_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "tdserve_server", None)
    with pytest.raises(tdserve.Error, match="install tdserve-server"):
        tdserve.local_server()


def test_a_server_on_the_path_does_not_get_this_programs_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(torch.__file__).parents[1]))
    monkeypatch.setitem(sys.modules, "tdserve_server", None)
    with tdserve.local_server("cpu") as server:
        assert b"PYTHONPATH=" not in Path(f"/proc/{server.pid}/environ").read_bytes()


def test_a_server_that_has_died_is_reported_when_it_is_stopped():
    server = tdserve.local_server("cpu")
    os.kill(server.pid, signal.SIGKILL)
    with pytest.raises(tdserve.Error, match="status -9"):
        server.stop()


def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as pool:
        server = pool.submit(tdserve.local_server, "cpu").result()
    with server, tdserve.connect(server.address) as client:
        with pytest.raises(TimeoutError):
            client.wait("absent", timeout=1)
        assert client.list() == []


def test_it_survives_ctrl_c_and_a_forks_exit_but_not_its_parent():
    program = """if True:
        import os, signal, sys, time, tdserve
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        server = tdserve.local_server("cpu")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            print(server.pid, tdserve.connect(server.address).list(), flush=True)
        time.sleep(600)
    """
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as parent:
        try:
            pid, names = parent.stdout.readline().split()
        finally:
            parent.kill()
        assert names == "[]"
        eventually(lambda: has_ended(pid))


def test_a_gpu_that_cannot_be_used_is_a_warning(tmp_path, monkeypatch):
    program = tmp_path / "tdserve"
    program.write_text(
        '#!/bin/sh\nTDSERVE_SIM_OLD_DRIVER=1 LD_PRELOAD="$SIM" PATH="$REAL_PATH" exec tdserve "$@"'
    )
    program.chmod(0o755)
    monkeypatch.setenv("SIM", variables_for("sim")["LD_PRELOAD"])
    monkeypatch.setenv("REAL_PATH", os.environ["PATH"])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(sys.modules, "tdserve_server", None)
    with pytest.warns(RuntimeWarning, match="no GPU is used: the sim driver is too old"):
        tdserve.local_server().stop()


def test_the_demo_runs_the_five_operations_on_a_server_of_its_own():
    output = run(sys.executable, "-m", "tdserve.demo", "--device", "cpu").stdout
    for line in [
        "256 rollouts, on cpu",
        "[('obs', 'pixels'), ('obs', 'state')]",
        "['uid', 'tokens', ('next', 'reward')]",
        "prompt-3: 64 rollouts",
        "shape [64, 27]",
    ]:
        assert line in output.splitlines()


def test_the_demo_leaves_a_shared_server_as_it_was(server, client, device):
    before = client.list()
    output = run(sys.executable, "-m", "tdserve.demo", "--address", server.address).stdout
    assert f"256 rollouts, on {device}" in output
    assert client.list() == before
