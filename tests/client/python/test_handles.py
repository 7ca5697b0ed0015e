"""The surface of Client and RemoteTensorDict. The conformance cases cover the operations."""

import gc

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict, default_is_leaf, lazy_stack

import tdserve
from tests.support.processes import Server, eventually
from tests.support.values import assert_same, jagged


def rollouts():
    entries = {"uid": ["b", "a", "b"], "next": {"reward": torch.arange(3.0)}, "note": "text"}
    return TensorDict(entries | {"tokens": jagged([1], [2, 3], [4])}, [3], names=["row"])


def test_names_are_listed_tested_and_deleted(client):
    client.put("listed", {})
    assert "listed" in client
    assert "listed" in client.list()
    client.delete("listed")
    assert "listed" not in client
    for use in [client["listed"].fetch, lambda: client.delete("listed")]:
        with pytest.raises(KeyError, match="listed") as raised:
            use()
        assert isinstance(raised.value, tdserve.Error)


def test_metadata_is_as_in_the_library(server, put):
    remote = put(rollouts(), on_host=True, ttl=60)
    assert (len(remote), remote.batch_size, remote.names) == (3, torch.Size([3]), ["row"])
    assert (remote.device, remote[0].batch_dims, remote.is_locked) == (
        torch.device("cpu"),
        0,
        False,
    )
    assert ("next", "reward") in remote
    assert len(remote.keys(True, True)) == 2
    assert default_is_leaf(remote.entry_class(("next", "reward")))
    assert not default_is_leaf(remote.entry_class("next"))


def test_repr_shows_the_tree(put):
    remote = put(rollouts(), on_host=True)
    assert repr(remote).splitlines() == [
        "RemoteTensorDict(",
        "    name='td0',",
        "    fields={",
        "        uid: NonTensorStack(batch_size=torch.Size([3])),",
        "        next: TensorDict(batch_size=torch.Size([3]), fields={",
        "            reward: Tensor(shape=torch.Size([3]), device=cpu, dtype=torch.float32),",
        "        }),",
        "        note: NonTensorData(batch_size=torch.Size([3])),",
        "        tokens: NestedTensor(shape=torch.Size([3, -1]), device=cpu, dtype=torch.int64),",
        "    },",
        "    batch_size=torch.Size([3]),",
        "    names=['row'],",
        "    device=cpu,",
        f"    version={remote.version})",
    ]
    assert "IndexError" in repr(remote[7])


def test_brackets_unwrap_non_tensor_data_and_raise_for_a_missing_key(put):
    remote = put(rollouts())
    assert (remote["note"], remote["uid"]) == ("text", ["b", "a", "b"])
    assert isinstance(remote.get("note"), NonTensorData)
    assert (remote.get("z"), remote.get("z", 0)) == (None, 0)
    with pytest.raises(KeyError, match=r'"z".*uid.*next.*note.*tokens'):
        remote["z"]
    with pytest.raises(ValueError, match="through the tensor"):
        remote["next", "reward", "z"]
    with pytest.raises(ValueError, match="exclude each other"):
        remote.get("tokens", as_list=True, as_padded_tensor=True)


@pytest.mark.parametrize(
    "index",
    [-1, np.int64(1), torch.tensor(1), slice(1, 10**30), [2, 0], [], range(2), np.array([1, 1])],
    ids=repr,
)
def test_rows_are_picked_as_the_library_picks_them(put, index):
    td = TensorDict({"x": torch.arange(6).view(3, 2)}, [3])
    assert_same(put(td)[index].fetch(), td[index])


def test_other_indices_are_index_errors_and_iteration_ends(put):
    remote = put(rollouts())
    for index in [1.0, True, (..., ...), [[0], [1, 2]], [0.5], 1 << 63, torch.ones(3)]:
        with pytest.raises(IndexError):
            remote[index]
    assert [row["uid"] for row in remote] == ["b", "a", "b"]
    for dtype in [torch.bool, torch.uint8]:
        assert remote[torch.tensor([1, 0, 1], dtype=dtype)]["uid"] == ["b", "b"]


def test_the_keys_view_is_lazy_and_is_leaf_takes_a_class(put):
    remote = put({"a": 1, "s": "text"})
    view = remote.keys(leaves_only=True, is_leaf=lambda cls: issubclass(cls, NonTensorData))
    remote["t"] = "more"
    assert list(view) == ["s", "t"]


def test_a_callable_sees_key_shape_dtype_and_the_servers_device(put):
    remote = put(rollouts())
    seen = []

    def record(key, leaf):
        assert isinstance(leaf, torch.Tensor)
        assert leaf.device == remote.device
        seen.append((key, leaf.shape, leaf.dim(), leaf.size(0), leaf.dtype, leaf.is_nested))
        return torch.is_floating_point(leaf)

    floats, rest = remote.split_keys(record, inplace=True)
    assert seen == [
        (("next", "reward"), (3,), 1, 3, torch.float32, False),
        (("tokens",), (3, -1), 2, 3, torch.int64, True),
    ]
    assert rest is remote
    assert (list(floats.keys()), list(remote.keys())) == (["next"], ["uid", "note", "tokens"])


def test_an_in_place_split_notices_a_write_during_its_callable(put):
    remote = put({"a": 1})
    with pytest.raises(tdserve.VersionConflictError):
        remote.split_keys(lambda *_: remote.set("b", 2) is remote, inplace=True)
    assert list(remote.keys()) == ["a", "b"]


def test_a_with_block_writes_back_unless_it_fails_or_meets_another_write(put):
    remote = put({"a.b": 1, "a.c": 2})
    with remote.unflatten_keys() as nested:
        nested["a", "d"] = nested["a", "b"] + 10
        del nested["a", "c"]
    assert_same(remote.fetch(), TensorDict({"a.b": 1, "a.d": 11}))

    def edit(interfere):
        with remote.unflatten_keys() as nested:
            nested["lost"] = 0
            interfere()

    with pytest.raises(ZeroDivisionError):
        edit(lambda: 1 / 0)
    with pytest.raises(tdserve.VersionConflictError):
        edit(lambda: remote.update({"other": 3}))
    assert list(remote.keys()) == ["a.b", "a.d", "other"]


def test_a_with_block_on_an_in_place_call_keeps_the_result(put):
    result = put({"a.b": 1}).snapshot()
    with result.unflatten_keys(inplace=True) as nested:
        assert nested is result
    assert list(result.keys()) == ["a"]


def test_endless_timeouts_do_not_expire(server):
    with tdserve.connect(server.address, timeout=float("inf"), idle_timeout=1e10) as client:
        assert client.put("endless", {"x": 1})["x"] == 1


def test_a_state_dict_goes_through_unflatten_and_flatten(put):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4))
    params = put(model.state_dict()).unflatten_keys(".")
    assert sorted(params.keys(True, True)) == [("0", "bias"), ("0", "weight")]
    with params.flatten_keys(".") as flat:
        flat["0.bias"] = torch.zeros(4)
    model.load_state_dict(params.flatten_keys(".").fetch().to_dict())
    assert model[0].bias.tolist() == [0] * 4


def test_groups_are_handles_that_can_be_fetched_together(put):
    uids, groups = tdserve.group_by(put(rollouts()), "uid")
    assert uids == ["a", "b"]
    assert (groups.offsets.tolist(), groups.indices.tolist()) == ([0, 1, 3], [1, 0, 2])
    assert groups.rows["uid"] == ["a", "b", "b"]
    assert groups[-1].get("tokens", as_padded_tensor=True).tolist() == [[1], [4]]
    assert_same(groups.fetch(), [group.fetch() for group in groups])

    stack = lazy_stack([TensorDict({"k": ["x", "y"], "v": torch.ones(2, n)}, [2]) for n in (1, 2)])
    values, groups = put(stack).group_by("k")
    assert values == [("x", "y")]
    assert_same(groups.fetch(), [stack])


def test_views_are_read_only_and_locks_can_be_scoped(put):
    remote = put(rollouts())
    with pytest.raises(tdserve.ReadOnlyError):
        remote.at("next")["x"] = torch.ones(3)
    with remote.lock_():
        with remote.unlock_():
            del remote["note"]
        with pytest.raises(RuntimeError, match="locked"):
            del remote["uid"]
    assert not remote.is_locked


def test_a_result_goes_with_its_last_handle_or_when_released(client, put):
    remote = put(rollouts())
    eventually(lambda: client.status().result_count == 0)
    view = remote.snapshot().at("next")
    with remote.snapshot() as pinned:
        assert pinned.version == remote.version
        saved = pinned.save_as("saved")
    remote["next", "reward"] = torch.zeros(3)
    eventually(lambda: client.status().result_count == 1)
    assert view["reward"].tolist() == saved["next", "reward"].tolist() == [0, 1, 2]
    del view
    gc.collect()
    eventually(lambda: client.status().result_count == 0)


def test_an_idle_result_is_renewed_and_the_budget_is_an_error_of_its_own():
    flags = ["--device", "cpu", "--result-ttl", "2s", "--max-bytes", "1KiB"]
    with Server(*flags) as server, tdserve.connect(server.address) as client:
        result = client.put("timer", {"x": 1}, ttl=2.5).snapshot()
        eventually(lambda: "timer" not in client)
        assert result["x"] == 1
        with pytest.raises(tdserve.ResourceExhaustedError, match="--max-bytes"):
            client.put("large", {"x": torch.zeros(1000)})
