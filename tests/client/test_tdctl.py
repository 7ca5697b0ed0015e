"""tdctl, with files that Python's safetensors writes and reads."""

import json
import os
import pty
import signal
import subprocess
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.processes import TIMEOUT


def assert_bit_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor)))


@pytest.fixture
def put_file(cpu_server, tmp_path):
    def put(name, tensors, *flags):
        save_file(tensors, tmp_path / "in.safetensors")
        cpu_server.tdctl("put", name, tmp_path / "in.safetensors", *flags)

    return put


def test_a_model_is_unflattened_listed_and_split_by_block(server, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    weights = torch.nn.TransformerEncoder(layer, 2).bfloat16().state_dict()
    save_file(weights, tmp_path / "model.safetensors")

    server.tdctl("put", "model", tmp_path / "model.safetensors")
    server.tdctl("unflatten-keys", "model", "--inplace")
    assert server.tdctl("keys", "model", "--at", "layers").stdout == "0\n1\n"
    server.tdctl("split-keys", "model", "--part", "block1=layers/1", "--rest", "rest")
    server.tdctl("get", "block1", tmp_path / "block1.safetensors")

    block = {name: tensor for name, tensor in weights.items() if name.startswith("layers.1.")}
    assert len(block) == 12
    assert_bit_identical(load_file(tmp_path / "block1.safetensors"), block)
    assert server.tdctl("keys", "rest", "--at", "layers").stdout == "0\n"
    assert json.loads(server.tdctl("status", "--json").stdout)["result_count"] == 0


def test_every_dtype_of_the_format_round_trips(cpu_server, put_file, tmp_path):
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
    names += ["float16", "bfloat16", "float32", "float64", "complex64"]
    names += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
    tensors = {name: torch.arange(3.0).to(getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 2)}
    put_file("dtypes", tensors)
    cpu_server.tdctl("get", "dtypes", tmp_path / "out.safetensors")
    assert_bit_identical(load_file(tmp_path / "out.safetensors"), tensors)


def test_show_draws_the_tree(cpu_server, put_file):
    tensors = {"a.x": torch.zeros(2, 3), "a.y.z": torch.zeros(2).long(), "b.w": torch.zeros(2)}
    put_file("tree", tensors, "--batch-dims", "1")
    cpu_server.tdctl("unflatten-keys", "tree", "--save-as", "nested")
    head, *lines = cpu_server.tdctl("show", "nested").stdout.splitlines()
    assert head.startswith("nested: tensordict [2], 48 B on cpu, version ")
    assert lines == [
        "├─ a        tensordict  [2]",
        "│  ├─ x     float32     [2, 3]",
        "│  └─ y     tensordict  [2]",
        "│     └─ z  int64       [2]",
        "└─ b        tensordict  [2]",
        "   └─ w     float32     [2]",
    ]
    cpu_server.tdctl("flatten-keys", "nested", "--separator", ":", "--inplace")
    entries = json.loads(cpu_server.tdctl("--json", "show", "nested").stdout)["entries"]
    assert entries[1] == {"key": ["a:y:z"], "kind": "tensor", "shape": [2], "dtype": "int64"}


def test_group_by_reports_and_saves_the_groups(cpu_server, put_file, tmp_path):
    put_file("rows", {"uid": torch.tensor([2, 0, 2]), "r": torch.arange(3.0)}, "--batch-dims", "1")
    groups = cpu_server.tdctl("--json", "group-by", "rows", "uid", "--save-as", "grouped").stdout
    assert json.loads(groups) == [
        {"value": 0, "count": 1, "start": 0},
        {"value": 2, "count": 2, "start": 1},
    ]
    cpu_server.tdctl("get", "grouped", "--select", "r", "--rows", "1:3", tmp_path / "group")
    assert_bit_identical(load_file(tmp_path / "group"), {"r": torch.tensor([0.0, 2.0])})


def test_awkward_keys_are_printed_in_a_form_that_can_be_typed_back(cpu_server, put_file):
    names = ["", "[x]", "a,b", "a/b", "esc\x1b[2J", "é"]
    put_file("odd\x1b", {name: torch.zeros(1) for name in names})
    printed = cpu_server.tdctl("keys", "odd\x1b").stdout.splitlines()
    for name, key in zip(sorted(names), printed, strict=True):
        selected = cpu_server.tdctl("--json", "keys", "odd\x1b", "--select", key).stdout
        assert json.loads(selected) == [[name]]
    for command in [["ls"], ["show", "odd\x1b"], ["keys", "odd\x1b"], ["rm", "absent\x1b"]]:
        done = cpu_server.tdctl(*command, check=False)
        assert "\x1b" not in done.stdout + done.stderr


def test_bad_input_names_the_cause_and_changes_nothing(cpu_server, put_file, tmp_path):
    put_file("kept", {"x": torch.zeros(2, 9)}, "--batch-dims", "1")
    before = cpu_server.tdctl("ls").stdout
    whole = tmp_path / "in.safetensors"
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-5])
    for arguments, message in [
        (["put", "kept", tmp_path / "cut"], "cut: the file is cut off"),
        (["put", "kept", tmp_path / "absent"], "No such file"),
        (["put", "kept", whole, "--batch-dims", "3"], "--batch-dims 3"),
        (["get", "absent", tmp_path / "out"], 'tensordict "absent": no such tensordict'),
        (["get", "kept", tmp_path / "out", "--rows", "2"], "row 2 is out of range for 2 rows"),
        (["get", "kept", tmp_path / "out", "--rows", "x"], "--rows expects"),
        (["split-keys", "kept", "--part", "new=y"], 'key "y" not found'),
        (["split-keys", "kept", "--part", "~new=x", "--inplace"], "reserved"),
        (["unflatten-keys", "kept"], "--save-as NAME or --inplace"),
        (["rm", "absent"], '"absent"'),
    ]:
        done = cpu_server.tdctl(*arguments, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr
    assert cpu_server.tdctl("ls").stdout == before
    assert not (tmp_path / "out").exists()
    cpu_server.tdctl("rm", "kept")
    assert "kept" not in cpu_server.tdctl("ls").stdout


def test_a_long_transfer_draws_a_progress_bar_on_a_terminal_only(cpu_server, put_file, tmp_path):
    put_file("big", {"x": torch.zeros(1 << 22)})
    assert cpu_server.tdctl("get", "big", tmp_path / "out").stderr == ""

    screen, terminal = pty.openpty()
    command = ["tdctl", "--address", cpu_server.address, "get", "big", tmp_path / "out"]
    cpu_server.process.send_signal(signal.SIGSTOP)  # Makes the transfer a long one.
    threading.Timer(5, cpu_server.process.send_signal, [signal.SIGCONT]).start()
    subprocess.run(command, stderr=terminal, timeout=TIMEOUT, check=True)
    os.close(terminal)  # Or the read would wait for ever if nothing was drawn.
    drawn = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert "get [#    " in drawn
    assert "6%  1.0 MiB of 16.0 MiB" in drawn
    assert drawn.endswith("\r\x1b[K")


def test_rows_are_appended_awaited_sampled_and_taken(cpu_server, tmp_path):
    save_file({"x": torch.arange(3)}, tmp_path / "rows")
    cpu_server.tdctl("append", "queue", tmp_path / "rows", "--max-rows", "5")
    appended = cpu_server.tdctl("append", "queue", tmp_path / "rows").stdout
    assert appended == "added 3 rows from id 3; there are now 5\n"
    assert "[5]" in cpu_server.tdctl("wait", "queue", "--min-rows", "5").stdout
    never = cpu_server.tdctl("wait", "queue", "--min-rows", "6", check=False)
    assert "cannot wait for 6 rows: max_rows is 5" in never.stderr
    cpu_server.tdctl("take", "queue", "2", "--save-as", "work")
    late = cpu_server.tdctl("wait", "queue", "--min-rows", "5", "--timeout", "10ms", check=False)
    assert "timed out after 10ms" in late.stderr
    assert "it has 3 of 5 rows" in late.stderr
    cpu_server.tdctl("sample", "work", "2", tmp_path / "out", "--without-replacement")
    assert sorted(load_file(tmp_path / "out")["x"].tolist()) == [1, 2]


def test_an_in_place_split_saves_its_parts_and_leaves_the_rest(cpu_server, put_file):
    put_file("whole", {"a": torch.ones(1), "b": torch.ones(1), "c": torch.ones(1)})
    cpu_server.tdctl("split-keys", "whole", "--part", "ca=c", "--part", "ca=a", "--inplace")
    assert [cpu_server.tdctl("keys", name).stdout for name in ["ca", "whole"]] == ["c\na\n", "b\n"]
