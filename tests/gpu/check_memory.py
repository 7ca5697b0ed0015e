"""The device's memory, when it has been used before and when it is shared."""

import contextlib
import itertools
import os
import subprocess
import sys

import pytest

import tdserve
from tests.gpu.scaled import GIB, MIB, device_bytes, marked_zeros, timed
from tests.support.processes import eventually


def test_freed_memory_does_not_fragment(scaled):
    with scaled.serving("--max-batch-size", 1 << 40) as (_, client):
        # 40 and 41 GiB of 78: each fits, and the two together do not.
        first, second = (device_bytes(client) * share // 78 for share in (40, 41))
        with timed("put", first):
            client.put("first", {"x": marked_zeros(first)}, batch_size=[first])
        client.delete("first")
        eventually(lambda: client.status().memory[0].used_bytes == 0)
        client.put("small", {"x": marked_zeros(max(scaled.size(32 * MIB), 2 * MIB))})
        with timed("put", second):
            remote = client.put("second", {"x": marked_zeros(second)}, batch_size=[second])
        assert remote[[0, 1, second - 1]]["x"].tolist() == [1, 0, 1]
        status = client.status()
        used = status.memory[0].used_bytes
        print(f"used {used / GIB:.3f} GiB, reserved {status.reserved_bytes / GIB:.3f} GiB")


@contextlib.contextmanager
def neighbour(device, size, file):
    """Another process holds that much of the device. The CPU's memory is not ours to fill."""
    if not device.startswith("cuda"):
        os.truncate(file, size)  # Only the simulated device heeds it.
        yield
        os.truncate(file, 0)
        return
    program = (
        "import sys, torch; held = torch.empty(int(sys.argv[1]), dtype=torch.uint8, "
        "device=sys.argv[2]); print('holding', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, str(size), device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"holding\n"
        yield


def test_a_full_budget_beside_another_process(scaled, tmp_path):
    file = tmp_path / "neighbour"
    file.touch()
    with scaled.serving(env={"TDSERVE_SIM_NEIGHBOUR": str(file)}) as (_, client):
        memory = device_bytes(client)
        size = memory // 64

        def fill():
            """Returns the refusal, once it has seen that all that was stored can be read."""
            with pytest.raises(tdserve.ResourceExhaustedError) as refusal:  # noqa: PT012
                for mark in itertools.count(len(client.list()) + 1):
                    client.put(str(mark), {"x": marked_zeros(size, mark)}, batch_size=[size])
            for name in client:
                assert client[name][size - 2 :]["x"].tolist() == [0, int(name)]
            print(
                f"refused after {len(client.list())} puts of {size / GIB:.3f} GiB: {refusal.value}"
            )
            return str(refusal.value)

        with neighbour(scaled.device, memory // 2, file):
            refusal = fill()
        # A GPU that is scaled down has room for both.
        if scaled.device.startswith("sim") or (scaled.device != "cpu" and scaled.scale == 1):
            assert "out of memory" in refusal
        assert "--max-bytes" in fill()
        assert len(client.list()) == 44  # Seven eighths of four fifths of 64.
        assert len(client["1"].sample(1000)) == 1000

        for name in client:
            client.delete(name)
        eventually(lambda: client.status().reserved_bytes < 64 * MIB)
