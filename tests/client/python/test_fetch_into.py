"""fetch(out=...) checks everything first, and then writes the bytes as they arrive."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass
from torch.testing._internal.two_tensor import TwoTensor

import tdserve
from tests.support.on_device import run_on, take_sim_counters
from tests.support.processes import Server
from tests.support.proxy import LossyProxy
from tests.support.values import assert_same, jagged

MIB = 1 << 20
LARGE = 16 * MIB  # Elements of four bytes: far more than the client and gRPC ever buffer.

pytestmark = pytest.mark.usefixtures("transport")


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def fill_every_layout(device, address):
    waves = torch.rand(5, dtype=torch.complex64)
    stored = {
        "rows over a window": counting(2, 1200, 1000),
        "transposed": counting(2, 1200, 1000),
        "odd bytes": torch.arange(3, dtype=torch.uint8),
        "strided": counting(1_500_000),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": zeros(0, 3),
        "conjugate": waves,
        "on the host": counting(3),
    }
    out = {key: torch.zeros_like(tensor).to(device) for key, tensor in stored.items()}
    gaps = zeros(1_500_000, 2).to(device)
    out["transposed"] = zeros(1000, 1200, 2).to(device).transpose(0, 2)
    out["strided"] = gaps[:, 1]
    out["conjugate"] = out["conjugate"].conj()
    out["on the host"] = zeros(3)
    with tdserve.connect(address) as client:
        client.put("layouts", stored).fetch(out=out)
    assert_same([tensor.resolve_conj().cpu() for tensor in out.values()], list(stored.values()))
    assert not gaps.cpu()[:, 0].any()


def test_it_fills_every_layout_on_every_device(server, device):
    run_on(device, fill_every_layout, server.address)


def count_transfers(device, address):
    out = {str(i): torch.zeros(3).to(device) for i in range(1000)}
    with tdserve.connect(address) as client:
        remote = client.put("small", {key: torch.full([3], float(key)) for key in out})
        take_sim_counters()
        remote.fetch(out=out)
    counters = take_sim_counters()
    assert (counters.to_device_bytes, counters.syncs) == (16_000, 2)  # The data, and a last wait.
    assert [tensor.cpu()[2] for tensor in out.values()] == list(range(1000))


def test_small_leaves_reach_a_device_together(cpu_server):
    run_on("sim:0", count_transfers, cpu_server.address)


@pytest.mark.parametrize("stored_dim", [None, 0, 1])
@pytest.mark.parametrize("out_dim", [None, 0, 1])
def test_dense_tensordicts_and_lazy_stacks_fill_each_other(put, stored_dim, out_dim):
    def stacked(td, dim):
        return td if dim is None else lazy_stack([part.clone() for part in td.unbind(dim)], dim)

    content = TensorDict(x=counting(3, 2, 300_000), n={"y": counting(3, 2)}, batch_size=[3, 2])
    out = stacked(torch.zeros_like(content), out_dim)
    put(stacked(content, stored_dim)).fetch(out=out)
    assert_same([out["x"], out["n", "y"]], [content["x"], content["n", "y"]])


def test_members_that_fill_one_tensor_are_promoted_and_must_have_one_shape(put):
    remote = put(lazy_stack([TensorDict(x=counting(2)), TensorDict(x=torch.full([2], 0.5))]))
    assert remote.fetch(out={"x": torch.zeros(2, 2)})["x"].tolist() == [[0, 1], [0.5, 0.5]]
    ragged = put(lazy_stack([TensorDict(x=counting(2)), TensorDict(x=counting(3))]))
    with pytest.raises(RuntimeError, match="'x': the members differ in shape"):
        ragged.fetch(out={"x": zeros(2, 2)})


def test_jagged_rows_fill_a_jagged_tensor_or_the_members_of_a_stack(put):
    rows = [counting(length, 3).t() for length in (2, 0, 4)]

    def ragged_last(rows):
        return jagged(*(row.t() for row in rows)).transpose(1, 2)

    remote = put({"x": ragged_last(rows), "uid": NonTensorStack("a", "b", "c")}, batch_size=[3])
    blank = [torch.zeros_like(row) for row in rows]
    assert_same(remote.fetch(out={"x": ragged_last(blank)})["x"].unbind(), rows)
    out = remote.fetch(out=lazy_stack([TensorDict(x=row) for row in blank]))
    assert_same(blank, rows)
    assert out["uid"] == ["a", "b", "c"]


def test_a_padded_fetch_fills_out_and_returns_the_lengths(put):
    remote = put({"x": jagged([1], [2, 3]), "uid": "a"}, batch_size=[2])
    out = {"x": torch.zeros(2, 2, dtype=torch.int64)}
    filled, lengths = remote.fetch(out=out, as_padded_tensor=True, return_lengths=True)
    assert filled is out
    assert (out["x"].tolist(), out["uid"]) == ([[1, 0], [2, 3]], "a")
    assert_same(lengths, TensorDict(x=torch.tensor([1, 2])))


def test_it_fills_a_tensorclass_a_subclass_and_tensors_made_for_inference(put):
    @tensorclass
    class Model:
        wrapped: torch.Tensor
        frozen: torch.Tensor
        frozen_transposed: torch.Tensor
        label: str

    with torch.inference_mode():
        frozen, transposed = zeros(2), zeros(1100, 1000).t()
    out = Model(TwoTensor(zeros(2), zeros(2)), frozen, transposed, "old")
    put(Model(counting(2), counting(2), counting(1000, 1100), "new")).fetch(out=out)
    assert_same([out.wrapped.a, out.wrapped.b, frozen], [counting(2)] * 3)
    assert_same([transposed, out.label], [counting(1000, 1100), "new"])


def test_autograd_notices_the_write(put):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    put({"weight": torch.zeros(2)}).fetch(out={"weight": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("stored", "held", "problem"),
    [
        (counting(2), None, "not in out"),
        (counting(2), zeros(3), r"out holds torch.int32 of shape \[3\]"),
        (counting(2), torch.zeros(2), "out holds torch.float32"),
        (counting(2), zeros(2).to_sparse(), "sparse"),
        (jagged([1], [2, 3]), jagged([0, 0], [0]), r"expected torch.int64 of shape \[\[1\], \[2"),
        ("text", zeros(2), "cannot take non-tensor data"),
    ],
    ids=["key", "shape", "dtype", "layout", "row lengths", "kind"],
)
def test_a_misfit_at_the_end_of_a_large_download_changes_nothing(put, stored, held, problem):
    remote = put({"label": "new", "first": counting(2 * MIB), "last": stored})
    out = {"label": "old", "first": zeros(2 * MIB), "last": held}
    with pytest.raises((KeyError, RuntimeError), match=f"'last'.*{problem}") as refusal:
        remote.fetch(out=out)
    assert "partly" not in str(refusal.value)
    assert (out["label"], out["first"].any()) == ("old", False)


def test_non_tensor_data_that_does_not_fit_the_batch_changes_nothing(put):
    remote = put({"x": counting(3), "uid": NonTensorStack("a", "b")})
    out = TensorDict(x=zeros(3), batch_size=[3])
    with pytest.raises(RuntimeError, match="'uid': out has batch size"):
        remote.fetch(out=out)
    assert not out["x"].any()


@pytest.fixture
def own_server(socket_file):
    with Server("--device=cpu", "--shared-listen", socket_file) as running:
        yield running


@pytest.fixture
def proxy(own_server, transport):
    with LossyProxy(own_server) as running:
        yield running


@pytest.fixture
def unproxied(own_server):
    with tdserve.connect(own_server.address, transport="grpc") as connected:
        yield connected


@pytest.fixture
def publish(unproxied):
    """Stores a version of "cut" whose tensors all hold `value`."""

    def store(value, keys=("head", "body"), size=LARGE):
        sizes = {"head": 1, "body": size}
        tensors = {key: zeros(sizes[key]) + value for key in keys}
        unproxied.put("cut", {"label": str(value), **tensors})

    store(1)
    return store


@pytest.fixture
def out(proxy):
    """The proxy cuts the connection once this is partly written."""
    out = {"label": "0", "head": zeros(1), "body": zeros(LARGE)}
    proxy.lose_when = lambda: bool(out["body"][0])
    return out


def test_a_cut_download_is_retried_and_leaves_one_version(proxy, publish, out):
    proxy.after_loss = lambda: publish(2)
    with tdserve.connect(proxy.address) as lossy:
        lossy["cut"].fetch(out=out)
    assert (proxy.losses, out["label"], out["head"].item()) == (1, "2", 2)
    assert (out["body"] == 2).all()


def test_a_download_that_fails_for_good_says_that_out_is_partly_written(proxy, publish, out):
    with (
        tdserve.connect(proxy.address, retry_for=0) as lossy,
        pytest.raises(tdserve.UnavailableError, match="out is partly written"),
    ):
        lossy["cut"].fetch(out=out)
    assert (out["label"], out["body"][0], out["body"][-1]) == ("0", 1, 0)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"size": 5}, RuntimeError, "'body': out holds"),
        ({"keys": ["body"]}, tdserve.VersionConflictError, "'head', which the newest version"),
    ],
    ids=["another shape", "fewer keys"],
)
def test_a_retry_that_cannot_overwrite_everything_fails(proxy, publish, out, change, error, cause):
    proxy.after_loss = lambda: publish(2, **change)
    with (
        tdserve.connect(proxy.address) as lossy,
        pytest.raises(error, match=f"{cause}.*out is partly written"),
    ):
        lossy["cut"].fetch(out=out)


def test_a_download_that_is_cut_before_any_write_changes_nothing(proxy, publish, out):
    with tdserve.connect(proxy.address, retry_for=0) as lossy:
        assert "cut" in lossy
        proxy.lose_when = lambda: True
        # The first loss may be that of a late ping, after which gRPC would connect again.
        proxy.after_loss = lambda: setattr(proxy, "lose_when", lambda: True)
        with pytest.raises(tdserve.UnavailableError) as failure:
            lossy["cut"].fetch(out=out)
    assert "partly" not in str(failure.value)
    assert not out["head"].any()


def test_late_jagged_rows_are_filled_from_one_version_although_a_writer_never_rests(
    unproxied, proxy
):
    with tdserve.connect(proxy.address) as client:

        def write():
            value = unproxied["busy"].version
            unproxied["busy"].update(
                {"first": torch.tensor(value), "last": jagged([value], [0, 0])}
            )

        unproxied.put("busy", {"first": 0, "body": counting(2 * MIB), "last": jagged([0], [0, 0])})
        proxy.lose_when = write  # Returns None, so that nothing is lost.
        out = {"first": torch.tensor(-1), "body": zeros(2 * MIB), "last": jagged([-2], [0, 0])}
        client["busy"].fetch(out=out)
        proxy.lose_when = None
    assert out["first"] == out["last"].values()[0]
    assert_same(out["body"], counting(2 * MIB))


def test_a_meta_tensor_is_refused_before_anything_is_written(put):
    out = {"a": torch.zeros(2), "z": torch.zeros(2, device="meta")}
    with pytest.raises(RuntimeError, match=r"'z'.*meta tensor"):
        put({"a": torch.ones(2), "z": torch.ones(2)}).fetch(out=out)
    assert not out["a"].any()


def test_options_cast_and_skip_what_out_lacks(put, transport):
    weight = torch.rand(1500, 1000)
    remote = put({"skipped": {"x": weight + 1}, "w": weight, "also": weight + 2})
    out = {"w": torch.zeros_like(weight, dtype=torch.bfloat16)}
    with pytest.raises(KeyError, match="'skipped'"):
        remote.fetch(out=out, cast=True)
    with pytest.raises(RuntimeError, match=r"'w'.*bfloat16.*float32"):
        remote.fetch(out=out, allow_extra=True)
    with pytest.raises(RuntimeError, match=r"'w'.*int64"):
        remote.fetch(out={"w": weight.long()}, cast=True, allow_extra=True)
    with pytest.raises(KeyError, match="none of the tensors' keys"):
        remote.fetch(out={"module.w": weight}, allow_extra=True)
    with pytest.raises(ValueError, match="need out"):
        remote.fetch(cast=True)
    assert not out["w"].any()
    remote.fetch(out=out, cast=True, allow_extra=True)
    assert out.keys() == {"w"}
    assert torch.equal(out["w"], weight.bfloat16())
