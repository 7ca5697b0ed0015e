"""What goes wrong only on a GPU, shown by a real process on the simulated device."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch

import tdserve
from tests.support.processes import TIMEOUT, Server, eventually, run, variables_for

MIB = 1 << 20
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
HANGS_AT_1001_FLOATS = {"TDSERVE_SIM_HANG_SIZE": "4004"}


def watch_health(server):
    watch = grpc.insecure_channel(server.address).unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == SERVING
    return watch


def test_a_failed_device_turns_health_off_and_ends_the_process_sparing_the_checkpoint(tmp_path):
    flags = ["--device", "sim:0", "--data-dir", tmp_path]
    server = Server(*flags, env={"TDSERVE_SIM_FATAL_SIZE": "4004"})
    watch = watch_health(server)
    with tdserve.connect(server.address, retry_for=0) as client:
        client.put("saved", {"x": torch.ones(2)})
        client.checkpoint()
        with pytest.raises(tdserve.Error, match="illegal memory access"):
            client.put("fatal", {"x": torch.ones(1001)})
    assert next(watch) == NOT_SERVING
    watch.cancel()
    server.process.communicate(timeout=TIMEOUT)
    assert server.process.returncode == 1
    assert "device sim:0 has failed: sim error" in server.log()
    with Server(*flags) as restarted, tdserve.connect(restarted.address) as client:
        assert client["saved"]["x"].tolist() == [1, 1]


def test_a_hung_device_turns_health_off_and_ends_the_process_sparing_the_checkpoint(tmp_path):
    flags = ["--device", "sim:0", "--data-dir", tmp_path, "--shutdown-grace=0s"]
    server = Server(*flags, "--device-timeout=1s", env=HANGS_AT_1001_FLOATS)
    watch = watch_health(server)
    with tdserve.connect(server.address, retry_for=0) as client:
        client.put("saved", {"x": torch.ones(2)})
        client.checkpoint()
        with pytest.raises(tdserve.Error):
            client.put("saved", {"x": torch.ones(1001)})
    assert next(watch) == NOT_SERVING
    server.process.communicate(timeout=TIMEOUT)
    assert server.process.returncode == 1
    assert "device sim:0 has failed: it has not answered for 1s" in server.log()
    with Server(*flags) as restarted, tdserve.connect(restarted.address) as client:
        assert client["saved"]["x"].tolist() == [1, 1]


def test_sigterm_ends_a_server_whose_device_hangs():
    flags = ["--device", "sim:0", "--device-timeout=5s", "--shutdown-grace=0s"]
    server = Server(*flags, env=HANGS_AT_1001_FLOATS)
    with tdserve.connect(server.address, retry_for=0) as client:
        with pytest.raises(TimeoutError):
            tdserve.connect(server.address, timeout=1).put("stuck", {"x": torch.ones(1001)})
        with ThreadPoolExecutor() as pool:
            behind_it = pool.submit(client.put, "other", {"x": torch.ones(2)})
            log = server.stop()
        assert isinstance(behind_it.exception(), tdserve.Error)
    assert server.process.returncode == 1
    assert log.index("stopping on SIGTERM") < log.index("it has not answered")


def test_sigterm_ends_a_server_whose_device_hangs_as_it_starts():
    command = ["tdserve", "--listen=127.0.0.1:0", "--device=sim:0", "--shutdown-grace=0s"]
    env = variables_for("sim") | {"TDSERVE_SIM_HANG_SIZE": "4"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        # By the time it has a second thread, it no longer takes the signal's default action.
        eventually(lambda: len(list(Path(f"/proc/{process.pid}/task").iterdir())) > 1)
        process.terminate()
        log = process.communicate(timeout=TIMEOUT)[1]
    assert process.returncode == 0
    assert "before the start has finished" in log


def test_a_suspended_process_is_not_taken_for_a_hung_device():
    with Server("--device", "sim:0", "--device-timeout=1s") as server:
        with server.frozen(), pytest.raises(TimeoutError):
            tdserve.connect(server.address, timeout=3).status()
        with tdserve.connect(server.address) as client:
            with pytest.raises(TimeoutError):
                client.wait("absent", timeout=1)
            assert client.put("td", {"x": torch.ones(1)})["x"] == 1


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        ({}, True),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}, True),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, True),
        ({"PYTORCH_CUDA_ALLOC_CONF": ""}, True),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, False),
    ],
)
def test_freed_memory_does_not_fragment_unless_the_operator_says_so(settings, fits):
    env = {"TDSERVE_SIM_CAPACITY": str(78 * MIB), **settings}
    flags = ["--device", "sim:0", "--metrics-listen=127.0.0.1:0"]
    with Server(*flags, env=env) as server, tdserve.connect(server.address) as client:

        def put(name, mib):
            client.put(name, {"x": torch.zeros(mib * MIB, dtype=torch.uint8)})

        put("first", 40)
        client.delete("first")
        eventually(lambda: client.status().memory[0].used_bytes == 0)
        put("small", 2)
        if not fits:
            with pytest.raises(tdserve.ResourceExhaustedError, match="out of memory"):
                put("second", 41)
            return
        put("second", 41)
        assert server.metrics()['tdserve_memory_reserved_bytes{pool="sim:0"}'] == 43 * MIB
        assert "43.0 MiB of the device" in server.tdctl("status").stdout


def test_auto_says_why_it_uses_no_gpu_and_a_named_device_refuses_to_start():
    env = variables_for("sim") | {"TDSERVE_SIM_OLD_DRIVER": "1", "CUDA_VISIBLE_DEVICES": ""}
    with Server(env=env) as server:
        assert "using device cpu" in server.log()
        assert "warning: no GPU is used: the sim driver is too old" in server.log()
    done = run("tdserve", "--listen=127.0.0.1:0", "--device=sim:0", env=env, check=False)
    assert done.returncode == 1
    assert "device sim:0 is not available: the sim driver is too old" in done.stderr
