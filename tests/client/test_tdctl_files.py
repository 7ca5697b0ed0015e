"""The files that tdctl takes, and the commands that look at and remove several things."""

import json
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, save, save_file

import tdserve
from tests.support.processes import TIMEOUT, Server


@pytest.fixture
def local(cpu_server):
    with tdserve.connect(cpu_server.address) as client:
        yield client


@pytest.fixture
def index(tmp_path):
    """Saves two shards, and returns a function that writes their index."""
    save_file({"b": torch.ones(2), "c": torch.ones(3)}, tmp_path / "1.safetensors", {"by": "me"})
    save_file({"a": torch.zeros(1)}, tmp_path / "2.safetensors", {"format": "pt"})

    def write(encoding="utf-8", **changes):
        shards = {"b": "1.safetensors", "c": "1.safetensors", "a": "2.safetensors"} | changes
        path = tmp_path / "model.safetensors.index.json"
        text = json.dumps({"metadata": {"total_size": 24}, "weight_map": shards}, indent=2)
        path.write_text(text, encoding=encoding, newline="\r\n")
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_sharded_model_becomes_one_name(cpu_server, local, index, encoding):
    cpu_server.tdctl("put", "sharded", index(encoding))
    assert list(local["sharded"].keys()) == ["a", "b", "c"]
    assert local["sharded"].metadata == {"by": "me"}
    assert local["sharded"]["c"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": "3.safetensors"}, "3.safetensors: cannot open"),
        ({"z": "2.safetensors"}, 'tensor "z" is not in its shard'),
        ({"a": "../2.safetensors"}, "no file in the index's folder"),
        ({"a": "/2.safetensors"}, "no file in the index's folder"),
        ({"a": 2}, "no file in the index's folder"),
    ],
)
def test_a_wrong_index_is_refused_by_its_fault(cpu_server, local, index, changes, message):
    assert message in cpu_server.tdctl("put", "wrong", index(**changes), check=False).stderr
    assert "wrong" not in local


def test_metadata_stays_with_the_name_and_comes_back_in_the_header(tmp_path):
    metadata = {"format": "mlx", "rank": "8"}
    save_file({"w.a": torch.ones(2)}, tmp_path / "in", metadata)
    with Server("--device", "cpu", "--data-dir", tmp_path / "data") as server:
        server.tdctl("put", "adapter", tmp_path / "in", "--batch-dims", "1")
        server.tdctl("put", "bare", tmp_path / "in", "--no-metadata")
        server.tdctl("append", "adapter", tmp_path / "in")
        server.tdctl("unflatten-keys", "adapter", "--inplace")
    with Server("--device", "cpu", "--data-dir", tmp_path / "data") as server:
        server.tdctl("get", "adapter", tmp_path / "out")
        server.tdctl("put", "copy", tmp_path / "out")
        with tdserve.connect(server.address) as client:
            assert [client[name].metadata for name in client] == [metadata, {}, metadata]
            assert client.put("adapter", {}).metadata == {}
            with pytest.raises(tdserve.ResourceExhaustedError, match=r"limit is 2\.0 MiB"):
                client.put("adapter", {}, metadata={"long": "x" * 2**21})
    with safe_open(tmp_path / "out", "pt") as saved:
        assert (saved.keys(), saved.metadata().items() >= metadata.items()) == (["w.a"], True)


def test_four_bit_and_exponent_only_numbers_round_trip(cpu_server, local, tmp_path):
    bits = torch.arange(6, dtype=torch.uint8).view(2, 3)
    dtypes = {"f4": torch.float4_e2m1fn_x2, "scale": torch.float8_e8m0fnu}
    save_file({name: bits.clone().view(dtype) for name, dtype in dtypes.items()}, tmp_path / "in")
    cpu_server.tdctl("put", "mx", tmp_path / "in")
    cpu_server.tdctl("get", "mx", tmp_path / "out")
    for tensors in [local["mx"].fetch(), load_file(tmp_path / "out")]:
        for name, dtype in dtypes.items():
            assert tensors[name].dtype == dtype
            assert torch.equal(tensors[name].view(torch.uint8), bits)


def test_a_dash_is_standard_input_or_output(cpu_server, tmp_path):
    def piped(*words, data=b""):
        command = ["tdctl", "--address", cpu_server.address, *words]
        return subprocess.run(
            command, input=data, capture_output=True, timeout=TIMEOUT, check=False, cwd=tmp_path
        )

    data = save({"x": torch.arange(2**19)})
    assert piped("put", "piped", "-", data=data).returncode == 0
    assert torch.equal(load(piped("get", "piped", "-").stdout)["x"], torch.arange(2**19))
    cut = piped("put", "piped", "-", data=data[:-1])
    assert b"standard input: the file is cut off" in cut.stderr
    assert list(tmp_path.iterdir()) == []


def test_head_prints_the_first_rows(cpu_server, local):
    rows = {"ids": [[1], [2, 3], []], "next": {"r": [0.1, 1, 2]}, "say": ["a\x1b", "b", "c"]}
    local.put("head", rows | {"wide": torch.zeros(3, 1000).long()}, batch_size=[3])
    assert cpu_server.tdctl("head", "head", "-n", "2", "--exclude", "wide").stdout.splitlines() == [
        "ROW  KEY     VALUE",
        "0    ids     [1]",
        "     next/r  0.1",
        r'     say     "a\x1b"',
        "1    ids     [2, 3]",
        "     next/r  1",
        '     say     "b"',
    ]
    assert cpu_server.tdctl("head", "head", "--select", "wide").stdout.endswith("0, ...\n")
    one = cpu_server.tdctl("--json", "head", "head", "--rows", "1").stdout
    assert json.loads(one) == [{"ids": [2, 3], "next": {"r": 1}, "say": "b", "wide": [0] * 1000}]
    local.put("head", {"weight": torch.zeros(2**23)})
    assert "at most 16.0 MiB" in cpu_server.tdctl("head", "head", check=False).stderr


def test_rm_removes_every_name_that_it_can(cpu_server, local):
    names = ["one", "[two,three]", "four"]
    for name in names:
        local.put(name, {})
    assert json.loads(cpu_server.tdctl("rm", *names[:2], "--json").stdout) == {"removed": names[:2]}
    failed = cpu_server.tdctl("rm", "one", "four", check=False)
    assert (failed.returncode, '"one"' in failed.stderr) == (1, True)
    assert not any(name in local for name in names)


def test_ls_and_show_give_the_expiry_and_the_bound(cpu_server, local):
    local.put("bounded", {"x": torch.zeros(1)}, batch_size=[1], ttl=3600)
    local.append("bounded", {"x": torch.zeros(1)}, max_rows=7)
    header, *lines = map(str.split, cpu_server.tdctl("ls").stdout.splitlines())
    (line,) = [line for line in lines if line[0] == "bounded"]
    assert (header[-2:], line[-2]) == (["MAX_ROWS", "EXPIRES_IN"], "7")
    assert line[-1].startswith(("1h", "5"))
    assert ", keeps at most 7 rows, expires in " in cpu_server.tdctl("show", "bounded").stdout
    assert json.loads(cpu_server.tdctl("--json", "show", "bounded").stdout)["max_rows"] == 7
