"""What a large transfer adds to the peak memory of a client process."""

import gc
import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tests.support.on_device import run_on

MIB = 1 << 20
ROWS, COLUMNS = 8192, 16384  # 512 MiB of float32.
MAX_EXTRA_BYTES = 128 * MIB


def extra_bytes_of(call):
    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def layouts_of(memory):
    """Returns the same elements as every kind of value that could tempt a copy."""
    halves = torch.tensor([0, ROWS // 2, ROWS])
    read_only = memory.cpu().numpy()
    read_only.flags.writeable = False
    return {
        "one leaf": lambda: {"x": memory},
        "many leaves": lambda: {str(row): tensor for row, tensor in enumerate(memory.split(8))},
        "transposed": lambda: {"x": memory.t()},
        "lazy stack": lambda: lazy_stack([TensorDict(x=part) for part in memory.split(64)]),
        "jagged": lambda: {
            key: torch.nested.nested_tensor_from_jagged(half, halves // 2)
            for key, half in zip("ab", memory.chunk(2), strict=True)
        },
        "jagged with holes": lambda: {
            "x": torch.nested.nested_tensor_from_jagged(memory, halves, halves.diff() - 1)
        },
        "read-only array": lambda: {"x": read_only.T},
    }


def measure(device, address, direction, layouts):
    memory = torch.ones(ROWS, COLUMNS).to(device)
    with tdserve.connect(address) as client:
        client.put("peak", {"x": torch.ones(1)}).fetch()
        for layout in layouts:
            value = layouts_of(memory)[layout]()
            extra = extra_bytes_of(lambda value=value: client.put("peak", value))
            if direction == "fetch":
                memory.zero_()
                extra = extra_bytes_of(lambda value=value: client["peak"].fetch(out=value))
                assert memory.cpu().min() == 1
            client.delete("peak")
            print(f"{direction} of {layout}: {extra / MIB:.0f} MiB more")
            assert extra < MAX_EXTRA_BYTES, f"{layout} took {extra // MIB} MiB more"


@pytest.mark.parametrize("direction", ["fetch", "put"])
def test_no_layout_on_the_host_is_staged_whole(cpu_server, direction):
    layouts = ["one leaf", "many leaves", "transposed", "lazy stack", "jagged"]
    if direction == "put":
        layouts += ["jagged with holes", "read-only array"]
    print(run_on("cpu", measure, cpu_server.address, direction, layouts))


def test_a_fetch_into_a_device_is_not_staged_whole(cpu_server):
    print(run_on("sim:0", measure, cpu_server.address, "fetch", ["one leaf", "transposed"]))


def test_a_fetch_into_tensors_leaves_no_reply_to_the_cycle_collector(client):
    """One entry that waits for a collection keeps its whole message, which may hold 1 MiB."""
    remote = client.put("cycles", {"x": torch.ones(4), "more": {"y": torch.ones(4)}})
    out = remote.fetch()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        remote.fetch(out=out)
        gc.collect()
        modules = {str(type(value).__module__) for value in gc.get_referents(*gc.garbage)}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {module for module in modules if module.startswith(("google.", "tdserve."))}
