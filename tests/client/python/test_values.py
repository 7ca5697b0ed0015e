"""What can travel comes back exactly, and what cannot is refused by key."""

import enum
import warnings

import numpy as np
import pytest
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
    tensorclass,
)

from tests.support.processes import run
from tests.support.values import assert_same, jagged

DTYPES = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"]
DTYPES += [f"float8_{bits}" for bits in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]]

pytestmark = pytest.mark.usefixtures("transport")


def every_kind():
    """What tests/client/interop.cc builds."""
    across = [TensorDict({"a": torch.tensor([1, 2])}, [2]), TensorDict({"b": ["p", "q"]}, [2])]
    dtypes = {name: torch.tensor([1.0, 4]).to(getattr(torch, name)) for name in DTYPES}
    dtypes["float4_e2m1fn_x2"] = dtypes["uint8"].view(torch.float4_e2m1fn_x2)
    dtypes = dict(sorted(dtypes.items()))
    entries = {
        "empty": torch.empty(2, 0),
        "jagged": jagged([1], [2, 3]),
        "jagged later": torch.nested.nested_tensor_from_jagged(
            torch.arange(6).view(2, 3), torch.tensor([0, 1, 3]), jagged_dim=2
        ),
        "shared": NonTensorData(data={"z": [None, True, -1, 2.5], "a": b"\xff"}, batch_size=[2]),
        "strings": NonTensorStack("é", ""),
        "subtree": TensorDict({}, [2, 5]),
        "stack": lazy_stack([TensorDict(x=torch.tensor(x)) for x in ([1], [2, 3])]),
        "stack across": LazyStackedTensorDict(*across, stack_dim=1),
        "dtypes": TensorDict(dtypes, [2]),
    }
    return TensorDict(entries, [2], names=["row"])


def test_python_and_cpp_read_every_kind_of_entry_from_each_other(server, client):
    client.put("from Python", every_kind())
    run("tdserve_interop", server.address, "--with-float4")
    assert_same(client["from C++"].fetch(), every_kind())


def test_views_conjugates_and_gradients_keep_their_values(put):
    grid = torch.arange(6.0).view(2, 3)
    td = TensorDict(
        transposed=grid.t(),
        sliced=grid[:, ::2],
        column=grid[:1, 1],
        expanded=torch.tensor(7).expand(2, 2),
        conjugate=torch.tensor([1 + 2j]).conj(),
        negated=torch.tensor([1 + 2j]).conj().imag,
        narrow_dtype=grid.bfloat16()[:, 1],
        gradient=grid.clone().requires_grad_() * 2,
        parameter=torch.nn.Parameter(grid),
        scalar=torch.tensor(3, dtype=torch.int16),
    )
    assert_same(put(td).fetch(), td)


def test_large_and_numerous_leaves_cross_message_boundaries(put):
    torch.manual_seed(0)
    td = TensorDict({f"small{i}": torch.rand(i % 7) for i in range(5000)})
    for size in [(2 << 20) - 1, 2 << 20, (5 << 20) + 3]:
        td[f"large{size}"] = torch.randint(256, [size], dtype=torch.uint8)
    assert_same(put(td).fetch(), td)


def test_lazy_stacks_keep_each_members_keys_order_and_shapes(put):
    def episode(steps):
        return TensorDict({"x": torch.rand(steps, 2), "u": "u", "n": {"s": ["a"] * steps}}, [steps])

    members = [episode(2), episode(3), TensorDict({"y": torch.ones(1)}, [1]), episode(1)]
    assert_same(put(lazy_stack(members)).fetch(), lazy_stack(members))
    empty = LazyStackedTensorDict(stack_dim=0, batch_size=[2])
    assert_same(put(empty).fetch(), empty)


def test_a_tensorclass_a_dict_and_numpy_arrays_are_accepted(put):
    @tensorclass
    class Step:
        obs: torch.Tensor
        label: str
        extra: torch.Tensor | None = None

    fetched = put(Step(obs=torch.ones(2), label="a", batch_size=[2])).fetch()
    assert set(fetched.keys()) == {"obs", "label", "extra"}
    assert (fetched["label"], fetched["extra"], fetched.batch_size) == ("a", None, (2,))

    frozen = np.broadcast_to(np.float32(1), [2])
    data = {"rev": np.arange(2)[::-1], "big": np.arange(2, dtype=">i4"), ("n", "frozen"): frozen}
    data |= {"uid": np.array(["a", "b"]), "note": "text"}
    expected = {"rev": torch.tensor([1, 0]), "big": torch.arange(2).int()}
    expected |= {("n", "frozen"): torch.ones(2), "uid": ["a", "b"], "note": "text"}
    assert_same(put(data, batch_size=[2]).fetch(), TensorDict(expected, [2]))


def test_metadata_travels_as_one_value_and_put_leaves_the_callers_tensors_resizable(put):
    tensor = torch.zeros(2)
    assert put(TensorDict(m=MetaData("hi"), x=tensor, batch_size=[2]))["m"] == "hi"
    assert tensor.resize_(100).shape == (100,)


def test_a_jagged_tensor_with_holes_sends_only_its_rows(put):
    holes = torch.nested.nested_tensor_from_jagged(
        torch.arange(7), torch.tensor([1, 4, 7]), lengths=torch.tensor([2, 1])
    )
    assert_same(put({"x": holes})["x"], jagged([1, 2], [4]))


class Color(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: np.array(["2020-01-01"], dtype="datetime64[D]"),
        lambda: NonTensorData(data=[{1: 2}]),
        lambda: NonTensorData(data=1 << 64),
        lambda: NonTensorData(data="\ud800"),
        lambda: NonTensorData(data=Color.RED),
        lambda: NonTensorData(data={"t": torch.eye(2).to_sparse()}),
        lambda: NonTensorData(data=[jagged([1], [2, 3])]),
        lambda: NonTensorData(data=np.array(["2020-01-01"], dtype="datetime64[D]")),
        lambda: 1 << 100,
        lambda: [1, 1 << 100],
        lambda: [[1], [2, 1 << 100]],
        lambda: (1, 1 << 100),
        lambda: [torch.ones(1), torch.ones(2, device="meta")],
        lambda: [torch.ones(1).to(torch.float8_e5m2), torch.ones(1)],
        lambda: [TensorDict(), None],
        lambda: np.ones(1, np.clongdouble),
        torch.nn.UninitializedParameter,
        lambda: UnbatchedTensor(torch.ones(2)),
    ],
)
def test_a_value_that_cannot_travel_is_a_type_error_that_names_its_key(client, make):
    remote = client.put("kept", {"x": 1})
    with pytest.raises(TypeError, match=r"key \('n', 'bad'\)"):
        client.put("kept", {"fine": torch.ones(1), "n": {"bad": make()}})
    with pytest.raises(TypeError, match=r"key \('n', 'bad'\)"):
        remote["n", "bad"] = make()
    assert list(remote.keys()) == ["x"]


def test_numpy_arrays_of_any_layout_arrive_without_a_warning(put):
    grid = np.arange(12).reshape(3, 4)
    arrays = {
        "transposed": grid.T,
        "reversed": grid[::-1],
        "broadcast": np.broadcast_to(grid[0], (2, 4)),
        "read-only": np.frombuffer(grid.tobytes(), grid.dtype),
        "big-endian": grid.astype(">i4"),
        "field": np.array([(1, 2), (3, 4)], "i1,i4")["f1"],
        "empty": grid[:0, ::-1],
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # As torch gives for read-only memory.
        fetched = put(arrays).fetch()
    for key, array in arrays.items():
        assert fetched[key].tolist() == array.tolist()


def test_fetched_tensors_are_writable_and_belong_to_the_caller(put):
    remote = put({"a": torch.zeros(2), "b": torch.zeros(2)})
    first = remote.fetch()
    first["a"].add_(1)
    assert first["a"].untyped_storage().nbytes() == 8
    assert (first["b"].tolist(), remote["a"].tolist()) == ([0, 0], [0, 0])


def test_jagged_leaves_of_one_fetch_can_be_multiplied(put):
    td = {"logprobs": jagged([1.0], [2.0, 3.0]), "mask": jagged([1], [0, 1]), "uid": [0, 0]}
    remote = put(td, batch_size=[2])
    for fetched in [remote.fetch(), remote.group_by("uid")[1].fetch()[0]]:
        assert_same(fetched["logprobs"] * fetched["mask"], jagged([1.0], [0.0, 3.0]))


def test_fetch_puts_tensors_on_the_callers_device(put):
    remote = put({"n": {"x": torch.ones(2)}, "empty": torch.ones(0)})
    fetched = remote.fetch(device="meta")
    assert fetched.device == fetched["n", "x"].device == fetched["empty"].device
    assert remote.get(("n", "x"), device="meta").is_meta


def test_fetch_fills_out_or_refuses_it_unchanged(put):
    remote = put({"a": torch.ones(2), "n": {"b": torch.ones(2, 2)}, "j": jagged([1], [2, 3])})
    a, b = torch.nn.Parameter(torch.zeros(2)), torch.zeros(2, 2).t()
    out = TensorDict({"a": a, "n": {"b": b}, "j": jagged([0], [0, 0])})
    with pytest.raises(KeyError, match="'j'"):
        remote.fetch(out=out.exclude("j"))
    with pytest.raises(RuntimeError, match=r"\('n', 'b'\): out holds torch.float64"):
        remote.fetch(out={"a": a, "n": {"b": b.double()}})
    with pytest.raises(RuntimeError, match="expanded"):
        remote.fetch(out={"a": a, "n": {"b": torch.zeros(()).expand(2, 2)}})
    assert a.tolist() == [0, 0]
    assert remote.fetch(out=out) is out
    assert (a.tolist(), b.tolist()) == ([1, 1], [[1, 1], [1, 1]])
    assert_same(out["j"], jagged([1], [2, 3]))
    assert put({"s": "text"}).fetch(out={}) == {"s": "text"}


def test_fetch_pads_every_ragged_leaf_and_gives_the_lengths(put):
    remote = put({"x": jagged([1], [2, 3]), "r": torch.ones(2)}, batch_size=[2])
    padded, lengths = remote.fetch(as_padded_tensor=True, padding_side="left", return_lengths=True)
    assert_same(padded, TensorDict({"x": torch.tensor([[0, 1], [2, 3]]), "r": torch.ones(2)}, [2]))
    assert_same(lengths, TensorDict(x=torch.tensor([1, 2])))


def test_a_large_downloads_memory_is_used_again_only_once_every_view_of_it_has_gone(put):
    remote = put({"ones": torch.ones(3 << 20), "twos": torch.full([3 << 20], 2.0)})
    view = remote["ones"][5:].numpy()[5:]
    address = view.ctypes.data - 40
    twos = remote["twos"]
    assert (view == 1).all()
    del view
    again = remote["twos"]
    assert again.data_ptr() == address
    assert torch.equal(again, twos)


@pytest.mark.parametrize("lengths", [(2, 2), (2, 3)])
def test_fetched_members_are_independent_to_autograd(put, lengths):
    stack = put(lazy_stack([TensorDict(a=torch.ones(n)) for n in lengths])).fetch()
    weight = torch.ones(1, requires_grad=True)
    loss = (stack[0]["a"] * weight).sum()
    stack[1]["a"].mul_(weight)
    loss.backward()
    assert weight.grad == 2


def test_non_tensor_data_comes_back_with_its_dimension_names(put):
    assert put(TensorDict({"u": "text"}, [2], names=["t"])).fetch().get("u").names == ["t"]
