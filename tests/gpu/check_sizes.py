"""Sizes at which 32-bit indices, staging and time-outs would show."""

import contextlib
import os
import resource
import shutil

import torch

import tdserve
from tests.gpu.scaled import GIB, LONG_TIMEOUT, MIB, timed
from tests.support.on_device import run_on
from tests.support.processes import run


def random_bytes(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**63), 2**63 - 1, (size // 8,), generator=generator).view(torch.uint8)


def test_a_leaf_of_more_than_2_to_the_31_elements(scaled):
    width = 1000
    rows = scaled.size(2**31) // width + 4096
    wide = random_bytes(rows * width).view(rows, width)
    uid = torch.arange(rows) % 3
    # Odd lengths, so that a gather goes byte by byte.
    offsets = torch.arange(rows + 1) * width
    offsets[1:-1:2] += 1
    ragged = torch.nested.nested_tensor_from_jagged(wide.view(-1), offsets)
    picked = [rows - 1, 0, rows - 2, rows // 2, 1, rows - 3]
    print(f"{wide.numel():,} elements")
    with scaled.serving() as (_, client):
        with timed("put", 2 * wide.nbytes):
            remote = client.put("td", {"x": wide, "ragged": ragged, "uid": uid}, batch_size=[rows])
        with timed("get", wide.nbytes):
            assert torch.equal(remote["x"], wide)
        assert torch.equal(remote[picked]["x"], wide[picked])
        assert torch.equal(remote[1::2]["x"], wide[1::2])

        padded = remote.get("ragged", as_padded_tensor=True)
        assert torch.equal(padded[::2, :width], wide[::2])
        assert torch.equal(padded[1:-1:2, : width - 1], wide[1:-1:2, 1:])
        del padded

        with timed("group_by", 2 * wide.nbytes):
            last = remote.group_by("uid")[1][2]
        assert torch.equal(last["x"], wide[2::3])
        row = 2 + 3 * (len(last) - 1)
        assert torch.equal(last[-1]["ragged"], wide.view(-1)[offsets[row] : offsets[row + 1]])

        remote.set_rows([rows - 1], {"x": wide[:1]})
        assert torch.equal(remote[rows - 2 :]["x"], wide[[rows - 2, 0]])


def move_weights(device, address, size):
    def layer(index):
        return (torch.arange(words, device=device) + index * words).view(torch.bfloat16)

    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    words = size // 64 // 8
    weights = {f"layers.{index}": layer(index) for index in range(64)}
    with tdserve.connect(address) as client:
        client.put("warm", {"x": weights["layers.0"]})
        before = peak_bytes()
        with timed("Python put", size):
            remote = client.put("weights", weights)
        print(f"the put took {(peak_bytes() - before) / MIB:.0f} MiB more of the host's memory")
        assert peak_bytes() - before < 256 * MIB
        weights.clear()
        with timed("Python fetch", size):
            fetched = remote.fetch(device=device)
        client.delete("weights")
        with timed("publish", size):
            client.publish("weights", fetched)
        for tensor in fetched.values():
            tensor.zero_()
        with timed("load", size):
            client.load("weights", fetched)
    for index in range(64):
        tensor = fetched[f"layers.{index}"]
        assert tensor.device == torch.device(device)
        assert torch.equal(tensor.view(torch.int64), layer(index).view(torch.int64))


def test_weights_on_the_device_in_python(scaled):
    size = scaled.size(14 * 10**9)
    with scaled.serving() as (server, _):
        print(run_on(scaled.device, move_weights, server.address, size, timeout=LONG_TIMEOUT))


def test_weights_on_the_device_in_cpp(scaled):
    kind = scaled.device.partition(":")[0]
    env = os.environ | {"TDSERVE_TEST_WEIGHT_BYTES": str(scaled.size(14 * 10**9))}
    if kind == "cuda":
        env["TDSERVE_TEST_DEVICE"] = scaled.device
    done = run("tdserve_tests", f"--gtest_filter=Weights.*/{kind}", env=env, timeout=LONG_TIMEOUT)
    assert "[  PASSED  ] 1 test." in done.stdout
    print(*(line for line in done.stdout.splitlines() if " OK " in line))


def test_a_checkpoint_and_restore_of_50_gib(scaled, tmp_path):
    names, size = 50, scaled.size(GIB)
    free = shutil.disk_usage(tmp_path).free
    assert free > (names + 1) * size, f"only {free / GIB:.0f} GiB of disk are free; set TMPDIR"
    block = random_bytes(size).view(torch.int64)

    def content(index):
        block[::4096] = index
        return block

    with scaled.serving("--data-dir", tmp_path, "--checkpoint-interval=0") as (_, client):
        with timed("put", names * size):
            for index in range(names):
                client.put(str(index), {"x": content(index)})
        with timed("checkpoint", names * size):
            client.checkpoint()
    for path in tmp_path.iterdir():  # Or the restore would come from the page cache.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with contextlib.ExitStack() as stack:
        with timed("start and restore", names * size):
            _, client = stack.enter_context(scaled.serving("--data-dir", tmp_path))
        assert len(client.list()) == names
        for index in range(names):
            assert torch.equal(client[str(index)]["x"], content(index))
