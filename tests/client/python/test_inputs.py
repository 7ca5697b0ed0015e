"""What users really hold is stored by the rules of docs/inputs.md."""

from collections import UserDict

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass

import tdserve
from tdserve._codec import _non_tensor, _stacks
from tdserve._codec._encode import Encoded
from tdserve._proto import value as pb
from tests.support.on_device import run_on
from tests.support.values import as_lists, assert_same, jagged

MIB = 1 << 20
ASK = {"role": "user", "content": "1 + 1?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}


@tensorclass
class Step:
    reward: torch.Tensor
    error: str | None = None


def column(*values):
    return NonTensorStack(*(NonTensorData(data=value) for value in values))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ([1, 2.5], torch.tensor([1, 2.5])),
        ((1.5, 2), torch.tensor([1.5, 2], dtype=torch.float64)),
        ([[], []], ones(2, 0)),
        (np.uint64(3), torch.tensor(3, dtype=torch.uint64)),
        ([[1, 2], [3]], jagged([1, 2], [3])),
        ([[], [True]], jagged(ones(0, dtype=torch.bool), [True])),
        ([[1], [0.5, 2]], jagged([1.0], [0.5, 2])),
        (((1,), (2, 3)), jagged([1], [2, 3])),
        ([ones(2), ones(3)], jagged(ones(2), ones(3))),
        ([ones(3, 1), ones(3, 2)], jagged(ones(3, 1), ones(3, 2))),
        ([[], [ones(2)]], jagged(ones(0, 2), ones(1, 2))),
        ([np.ones(1, "f4"), np.ones(2, "f4")[::-1]], jagged(ones(1), ones(2))),
        ((ones(2, dtype=torch.bfloat16),) * 3, ones(3, 2, dtype=torch.bfloat16)),
        ((ones(2).requires_grad_() * 1,) * 3, ones(3, 2)),
        ([ones(1, 2), ones(2, 1)], column(ones(1, 2), ones(2, 1))),
        ([[[1], [2, 3]], [[4]]], column([[1], [2, 3]], [[4]])),
        ([ones(2), None], column(ones(2), None)),
        ([np.float32(1), np.int8(2)], column(1.0, 2)),
        ([[ASK], [ASK, CALL], []], column([ASK], [ASK, CALL], [])),
        ([["a"], ["b"]], NonTensorStack(column("a"), column("b"))),
        ([(1, 2), (3, 4)], column((1, 2), (3, 4))),
        (("a", 1), NonTensorData(data=("a", 1))),
        ([TensorDict(x=ones(1))] * 2, TensorDict({"x": ones(2, 1)}, [2])),
        (
            [TensorDict(x=ones(1)), TensorDict(x=ones(2))],
            lazy_stack([TensorDict(x=ones(1)), TensorDict(x=ones(2))]),
        ),
    ],
    ids=lambda _: "",
)
def test_a_plain_value_takes_the_form_that_its_content_allows(put, given, stored):
    remote = put({"put": given})
    remote["set"] = given
    assert_same([remote.get("put"), remote.get("set")], [stored, stored])


def test_a_misfit_of_the_batch_size_names_its_key(put):
    with pytest.raises(RuntimeError, match=r"key \('n', 'short'\)"):
        put({"x": ones(2), "n": {"short": ["a"]}}, batch_size=[2])
    with pytest.raises(RuntimeError, match="key 'ragged'"):
        put({"ragged": [[1], [2, 3]]}, batch_size=[2, 2])


def test_a_list_that_holds_itself_and_a_key_that_is_no_text_are_refused_by_key(client):
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="key 'loop'"):
        client.put("refused", {"loop": loop})
    with pytest.raises(TypeError, match=r"key '\\ud800'"):
        client.append("refused", {"\ud800": [1]})


def test_each_member_gets_its_own_optional_field(put):
    steps = lazy_stack([Step(ones(1)), Step(ones(2), "failed")]).lock_()
    remote = put({"steps": steps}).at("steps")
    assert [remote[row]["error"] for row in range(2)] == [None, "failed"]
    assert "error" not in steps._tensordict.tensordicts[0].keys()  # noqa: SIM118


def test_a_chat_history_keeps_its_turns_and_their_tool_calls(put):
    from torchrl.data.llm import History

    chats = History.from_chats([[ASK], [ASK, CALL]])
    remote = put(chats)
    assert [remote[row]["content"] for row in range(2)] == [["1 + 1?"], ["1 + 1?", ""]]
    assert [remote[1][turn]["tool_calls"] for turn in range(2)] == [None, CALL["tool_calls"]]


def test_a_tensordicts_ragged_text_comes_back_as_a_list_for_each_row(put):
    turns = NonTensorStack(column("a"), column("b", "c"))
    assert put(TensorDict(turns=turns, batch_size=[2]))["turns"] == [["a"], ["b", "c"]]
    members = [TensorDict(turns=["t"] * count) for count in (1, 2)]
    assert put(lazy_stack(members))["turns"] == [["t"], ["t", "t"]]


def test_tuples_tensors_and_arrays_inside_values_come_back_as_they_were(put):
    value = {
        "tuples": ((), (1, [2, ("3",)])),
        "tensors": [ones(2, 3, dtype=torch.bfloat16).t(), ones(0, 2), torch.tensor(1j).conj()],
        "numbers": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(True), np.ones((0, 2))],
        "strings": [np.array(["é", "bc"]), np.array([b"a"]), np.array([["a", None]], object)],
        "like a tensor": {"dtype": "uint8", "shape": [1], "data": b"a"},
    }
    rows = put({"rows": [value, UserDict(pixels=ones(MIB))]})["rows"]
    assert_same(column(*rows), column(value, {"pixels": ones(MIB)}))
    assert rows[0]["numbers"][0].flags.writeable


@pytest.mark.parametrize("tag", [pb.NonTensorValue.TAG_TENSOR, pb.NonTensorValue.TAG_ARRAY])
@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "qint8"},
        {"dtype": "O"},
        {"dtype": "object"},
        {"dtype": 1},
        {"dtype": "bool"},
        {"dtype": "U1", "shape": []},
        {"shape": [5]},
        {"shape": [-2, -2]},
        {"shape": [4.0]},
        {"shape": 4},
        {"shape": [4] + [1] * 32},
        {"shape": [0, 1 << 62, 1 << 62], "data": b""},
        {"data": "text"},
        {"extra": None},
    ],
    ids=str,
)
def test_a_stored_value_that_belies_its_tag_is_an_error(put, monkeypatch, tag, change):
    fields = {"dtype": "uint8", "shape": [4], "data": b"\xff" * 4} | change
    message = pb.NonTensorList.FromString(_non_tensor.encode([fields]))
    message.items[0].tag = tag
    monkeypatch.setattr(_non_tensor, "encode", lambda _: message.SerializeToString())
    remote = put({"forged": "replaced above"})
    with pytest.raises(tdserve.Error, match="'forged': a stored tensor or array is malformed"):
        remote.fetch()


def test_fetched_strings_are_assembled_as_the_library_would_and_are_independent(put, monkeypatch):
    assert _stacks._CAN_ASSEMBLE, "this tensordict makes string columns slow; update _stacks.py"
    remote = put({"uid": ["a", "b", "a"]}, batch_size=[3])
    assembled = remote.fetch()
    monkeypatch.setattr(_stacks, "_CAN_ASSEMBLE", False)
    assert _stacks._state_of(assembled.get("uid")) == _stacks._state_of(remote.fetch().get("uid"))
    assembled[0] = TensorDict(uid="c")
    assert torch.cat([assembled, assembled[1:]])["uid"] == ["c", "b", "a", "b", "a"]


def use_tensors_without_memory(_, address):
    x = torch.randn(5, requires_grad=True)
    (zero,) = torch.autograd.grad(x.sgn().sum(), x)
    freed, shrunk, rows = ones(4), ones(4), jagged([1.0], [2.0, 3.0])
    tail = shrunk[2:]
    for tensor, size in [(freed, 0), (shrunk, 12), (rows.values(), 0)]:
        tensor.untyped_storage().resize_(size)
    with tdserve.connect(address) as client:
        remote = client.put("zero", {"a": zero, "b": zero[1:], "c": [zero], "d": [{"e": zero}]})
        zeros = [0.0] * 5
        stored = [as_lists(remote[key]) for key in "abcd"]
        assert stored == [zeros, zeros[1:], [zeros], [{"e": zeros}]]
        for bad in [freed, shrunk, tail, rows, [freed], [{"e": freed}], [TensorDict(x=freed)]]:
            with pytest.raises(TypeError, match="key 'bad': a tensor with no memory"):
                client.put("zero", {"bad": bad})
        with pytest.raises(TypeError, match="key 'bad': a tensor with no memory"):
            torch.vmap(lambda row: client.put("zero", {"bad": row}))(ones(2, 2))
        for stored, bad in [(ones(4), freed), (ones(5), zero), (jagged([1.0], [2.0, 3.0]), rows)]:
            with pytest.raises(RuntimeError, match="key 'bad': out holds a tensor with no memory"):
                client.put("zero", {"bad": stored}).fetch(out={"bad": bad})
    print("survived")


def test_a_zero_gradient_is_sent_and_a_freed_tensor_is_refused(cpu_server):
    assert run_on("cpu", use_tensors_without_memory, cpu_server.address) == "survived\n"


def test_tied_weights_are_stored_once_and_stay_separate_entries(client):
    weight = torch.rand(512, 512)
    before = client.status().memory[0].used_bytes
    tied = {"wte": weight, "head": {"weight": weight.detach()}}
    remote = client.put("tied", tied, batch_size=[512])
    assert client.status().memory[0].used_bytes - before < 1.5 * weight.nbytes
    remote[0] = {"wte": torch.zeros(512)}
    assert_same([remote["head", "weight"], remote["wte"][0]], [weight, torch.zeros(512)])


def test_only_the_same_large_view_of_the_same_memory_is_tied(put):
    weight, small = torch.rand(512, 512, dtype=torch.complex64), ones(9)
    views = [weight, weight.t(), weight.conj(), weight.view(torch.int64), weight.view(-1)]
    views += [weight[:256], weight[256:], weight.clone(), small, small]
    td = TensorDict({str(position): view for position, view in enumerate(views)})
    td["stack"] = lazy_stack([TensorDict(x=weight), TensorDict(x=weight)])
    assert not any(entry.HasField("same_data_as") for entry in Encoded(td)._entries)
    assert_same(put(td).fetch(), td)


def test_packed_four_bit_floats_keep_their_bits(put):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    td = TensorDict(plain=packed, transposed=packed.t())
    assert_same(put(td).fetch(), td)


def test_numpy_numbers_serve_as_arguments(server):
    with tdserve.connect(server.address, timeout=np.float32(60), retry_for=np.int8(9)) as client:
        remote = client.put(
            "numpy", {"x": ones(2, 3)}, batch_size=np.array([2, 3]), ttl=np.int8(99)
        )
        assert remote.batch_size == (2, 3)
        assert client.put("numpy", {"x": ones(2)}, batch_size=np.int64(2)).batch_size == (2,)
        version = np.uint64(remote.version)
        done = client.append("numpy", {"x": [1]}, max_rows=np.int32(2), expected_version=version)
        with client.wait(
            "numpy", newer_than=version, min_rows=np.int8(2), timeout=np.int8(9)
        ) as got:
            assert len(got) == done.row_count == 2
        assert client.status(with_holders=np.True_).largest_names
        client.delete("numpy", expected_version=np.int64(done.version))
        assert "numpy" not in client
