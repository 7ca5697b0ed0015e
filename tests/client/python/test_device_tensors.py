"""Tensors that lie on a device in the client. Each job runs in a process that can use one."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tdserve._codec import _staging
from tdserve._codec._encode import DTYPES, Encoded
from tests.support.on_device import run_on, take_sim_counters
from tests.support.values import assert_same, jagged

MIB = 1 << 20


def put_every_layout(device, address):
    torch.manual_seed(0)
    wide = torch.rand(3, 1200, 1000)
    noise = torch.randint(2, (48,), dtype=torch.uint8)
    waves = torch.rand(5, dtype=torch.complex64)

    def entries(move):
        return {
            "rows over a window": move(wide),
            "transposed": move(wide).transpose(0, 2),
            "strided": move(wide)[1, :, ::7],
            "expanded": move(wide)[0, 0].expand(2000, 1000),
            "one of a stride": move(wide)[0, :1, 5],
            "scalar": move(wide)[0, 0, 3],
            "empty": move(wide)[:0],
            "on the host": torch.arange(3),
            "text": "between",
            "conjugate": move(waves).conj(),
            "negative": move(waves).conj().imag,
            "parameter": torch.nn.Parameter(move(wide)[0, 1]),
            **{str(dtype): move(noise).view(dtype)[1:] for dtype in DTYPES},
            "stack": lazy_stack([TensorDict(x=move(noise)[:n]) for n in (3, 0, 5)]),
        }

    with tdserve.connect(address) as client:
        fetched = client.put("layouts", entries(lambda tensor: tensor.to(device))).fetch()
        assert_same(fetched, client.put("layouts", entries(lambda tensor: tensor)).fetch())
        assert_same(fetched["transposed"], wide.transpose(0, 2))

        rows = jagged([1, 2], [3])
        moved = torch.nested.nested_tensor_from_jagged(
            rows.values().to(device), rows.offsets().to(device)
        )
        assert_same(client.put("jagged", {"x": moved})["x"], rows)
        back = client["layouts"].get("strided", device=device)
        assert back.device == torch.device(device)
        assert_same(back.cpu(), wide[1, :, ::7])


def test_every_layout_and_dtype_arrives_as_from_the_host(server, device):
    run_on(device, put_every_layout, server.address)


def count_transfers(device):
    large = TensorDict(x=torch.zeros(64 * MIB, dtype=torch.uint8).to(device))
    small = TensorDict({str(i): torch.zeros(3).to(device) for i in range(1000)})
    take_sim_counters()
    messages = Encoded(large).messages(b"")
    next(messages)
    assert take_sim_counters().to_host_bytes <= 4 * MIB + 1
    assert sum(map(len, messages)) > 62 * MIB
    assert take_sim_counters().to_host_bytes == 60 * MIB
    list(Encoded(small).messages(b""))
    assert take_sim_counters().transfers == 2  # The wait for the caller's stream, and the data.


def test_bytes_leave_the_device_as_they_are_sent_and_small_leaves_together():
    run_on("sim:0", count_transfers)


def fail_half_way(device, address):
    transfer = _staging._transfer

    def transfer_once(window):
        _staging._transfer = lambda _: torch.empty(1 << 40, device=device)
        return transfer(window)

    with tdserve.connect(address) as client:
        client.put("kept", {"x": torch.ones(2)})
        _staging._transfer = transfer_once
        with pytest.raises(torch.OutOfMemoryError, match="sim out of memory"):
            client.put("kept", {"x": torch.zeros(4 * MIB).to(device)})
        assert client["kept"]["x"].tolist() == [1, 1]


def test_a_devices_error_in_mid_upload_reaches_the_caller_and_changes_nothing(cpu_server):
    run_on("sim:0", fail_half_way, cpu_server.address)
