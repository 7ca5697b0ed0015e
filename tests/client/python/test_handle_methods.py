"""What the handle's methods promise beyond the library's results: versions, copies and refusals."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tdserve._transport._connection import Connection
from tests.support.processes import ROOT
from tests.support.values import assert_same, jagged


def steps(count=4):
    return TensorDict({"i": torch.arange(count), "next": {"r": torch.ones(count)}}, [count])


def test_other_names_of_the_library_say_to_fetch_and_the_manual_lists_the_rest(put):
    remote = put(steps())
    manual = (ROOT / "docs/handle.md").read_text()
    for name in dir(TensorDict):
        if name.startswith("_"):
            continue
        if hasattr(tdserve.RemoteTensorDict, name):
            assert f"`{name}`" in manual or f"`{name}(" in manual, name
            continue
        with pytest.raises(AttributeError, match=rf"remote\.fetch\(\)\.{name}$"):
            getattr(remote, name)
    with pytest.raises(AttributeError, match=r"no attribute 'fetsh'$"):
        remote.fetsh()


@pytest.mark.parametrize(
    "cut",
    [iter, lambda td: td.unbind(0), lambda td: td.split(1), lambda td: td[:].chunk(4)],
    ids=["iter", "unbind", "split", "chunk"],
)
def test_parts_see_one_version(client, put, cut):
    remote = put({"i": torch.arange(4)}, batch_size=[4])
    seen = []
    for part in cut(remote):
        seen.append(int(part["i"]))
        remote[:] = {"i": torch.full([4], 8)}
        client.append(remote.name, {"i": torch.tensor([9])}, max_rows=4)
    assert seen == [0, 1, 2, 3]


def test_clones_and_empties_are_writable_and_leave_their_source_alone(put):
    remote = put(steps()).lock_()
    for result in [remote.clone(), remote[:].copy(), remote.empty(), remote.empty(recurse=True)]:
        assert result.set("i", torch.zeros(4))["i"].tolist() == [0] * 4
    assert_same(remote.fetch(), steps())
    assert_same(remote.empty(batch_size=[2, 3]), steps().empty(batch_size=[2, 3]))
    remote.unlock_()


@pytest.mark.parametrize("key", ["i", "next"])
def test_only_one_caller_pops_an_entry(put, key):
    with ThreadPoolExecutor(4) as threads:
        for _ in range(10):
            remote = put(steps())
            popped = threads.map(remote.pop, [key] * 4, [None] * 4)
            assert_same([entry for entry in popped if entry is not None], [steps()[key]])
            assert_same(remote.fetch(), steps().exclude(key))


def test_a_pop_that_fails_removes_nothing(client, put):
    stack = lazy_stack([TensorDict({"x": torch.ones(n)}) for n in (1, 2)])
    remote = put(stack)
    with pytest.raises(RuntimeError):
        remote.pop("x")
    assert_same(remote.fetch(), stack)
    with pytest.raises(tdserve.NameNotFoundError):
        client["absent"].pop("x", None)


def test_in_place_edits_check_the_version_and_refuse_views(put):
    remote = put(steps())
    for edit in [
        lambda td, **options: td.select("i", inplace=True, **options),
        lambda td, **options: td.exclude("i", inplace=True, **options),
        lambda td, **options: td.rename_key_("i", "j", **options),
        lambda td, **options: td.set("i", torch.ones(4), inplace=True, **options),
        lambda td, **options: td.set_non_tensor("i", 1, **options),
    ]:
        with pytest.raises(tdserve.VersionConflictError):
            edit(remote, expected_version=0)
        with pytest.raises(tdserve.ReadOnlyError):
            edit(remote[:2])
    with pytest.raises(ValueError, match="needs inplace"):
        remote.select("i", expected_version=remote.version)
    assert_same(remote.fetch(), steps())


def test_writes_in_place_cast_and_broadcast_even_when_locked(put):
    local = TensorDict({"x": torch.zeros(2, 3), "n": {"y": torch.zeros(2)}}, [2])
    remote, source = put(local), TensorDict({"n": {"y": torch.tensor([1, 2])}}, [2])
    with remote.lock_(), local.lock_():
        for td, other in [(local, source), (remote, put(source))]:
            td.set("x", torch.tensor([[1], [2]]), inplace=True).update(other, inplace=True)
            with pytest.raises(ValueError, match="'x'"):
                td.set("x", torch.ones(2, 2), inplace=True)
            with pytest.raises(RuntimeError, match="lock"):
                td.set("new", torch.ones(2), inplace=True)
    assert_same(remote.fetch(), local)


def test_update_takes_keywords_and_a_choice_of_keys(put):
    remote = put({"a": 0}).update({"a": 1, "b": 2}, keys_to_update=["b", "c"], c=3, d=4)
    assert_same(remote.fetch(), TensorDict(a=0, b=2, c=3))
    with pytest.raises(TypeError, match="update_batch_size"):
        remote.update({}, update_batch_size=True)


def test_writes_pick_whole_rows(put):
    remote = put({"x": torch.zeros(2, 2)}, batch_size=[2, 2])
    remote[0, :] = {"x": torch.ones(2)}
    remote[1, ...] = {"x": torch.full([2], 2.0)}
    for index in [(0, 0), (slice(None), 0), (..., 0), None, [[0]], torch.eye(2).bool()]:
        with pytest.raises(IndexError, match="first batch dimension"):
            remote[index] = {"x": torch.zeros(2)}
    assert remote["x"].tolist() == [[1, 1], [2, 2]]


def test_rows_are_picked_first_and_by_the_plain_step(put):
    remote = put({}, batch_size=[2, 2, 2])
    for index, first in [((None, 1, 0), "row"), (([1], 0), "rows"), (([1], 0, [0]), "rows")]:
        assert remote[index]._handle.view.steps[0].WhichOneof("step") == first


def test_keys_compare_and_combine_as_the_librarys(put):
    local = steps().keys()
    remote = put(steps())
    assert remote.keys() == remote.keys() == local == remote.keys(sort=True)
    assert remote.keys() != remote.keys(include_nested=True)
    assert remote.keys() != ["i", "next"]
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "sub"]:
        combine = getattr(operator, name)
        for other in [{"i"}, {"i", "next"}, {"i", "next", "z"}, {"z": 0}.keys()]:
            assert combine(remote.keys(), other) == combine(local, other), name
            assert combine(other, remote.keys()) == combine(other, local), name


def test_every_use_after_release_fails(put):
    remote = put(steps())
    uses = [len, list, lambda td: td["i"], lambda td: list(td.keys()), remote.update]
    for use in uses * 10:
        with remote.snapshot() as pinned:
            view = pinned[:]
        for released in [view, pinned]:
            with pytest.raises(tdserve.NameNotFoundError, match="released"):
                use(released)
    assert "released" in repr(pinned)


def test_numpy_numbers_work_as_arguments(put):
    remote, two = put(steps()), np.int8(2)
    assert_same(
        remote.sample(two, seed=two, return_ids=np.True_), remote.sample(2, seed=2, return_ids=True)
    )
    assert remote.reshape(two, two).unsqueeze(two).squeeze(two).size(np.int64(1)) == 2
    assert [len(remote.split(two)), len(remote.chunk(two)), len(remote.split(np.ones(4, int)))] == [
        2,
        2,
        4,
    ]
    remote.update_rows(
        [np.int32(remote.row_ids[2])], {"i": [7]}, expected_version=np.uint64(remote.version)
    )
    assert remote.save_as("numpy", ttl=np.int8(100))[two]["i"] == 7
    assert len(remote.take(two, timeout=np.int8(100))) == 2


def tokens():
    rows = {"ids": jagged([5], [7, 8]), "masks": {"loss": jagged([True], [True, True])}}
    return TensorDict(rows | {"uid": torch.tensor([0, 1])}, [2])


def test_each_key_pads_with_its_own_value_wherever_there_is_padding(put):
    remote = put(tokens())
    options = {"as_padded_tensor": True, "padding_side": "left", "padding_value": {"ids": 9}}
    out = remote.fetch(as_padded_tensor=True)
    drawn = remote.sample(2, replacement=False, **options)
    for batch in [
        remote.fetch(**options),
        remote.fetch(out=out, **options),
        drawn[drawn["uid"].argsort()],
        torch.cat(remote.group_by("uid")[1].fetch(**options)),
    ]:
        assert batch["ids"].tolist() == [[9, 5], [7, 8]]
        assert batch["masks", "loss"].tolist() == [[False, True], [True, True]]
    assert remote.get("ids", **options).tolist() == [[9, 5], [7, 8]]
    assert remote.get(("masks", "loss"), **options).tolist() == [[False, True], [True, True]]
    for value in [{"masks": 1}, {("masks", "loss"): True}, {"masks": {"loss": 1}}]:
        assert remote.fetch(as_padded_tensor=True, padding_value=value)["masks", "loss"].all()
    with pytest.raises(KeyError, match="idz"):
        remote.fetch(as_padded_tensor=True, padding_value={"idz": 1})
    with pytest.raises(TypeError, match="'ids'"):
        remote.fetch(as_padded_tensor=True, padding_value={"ids": None})


def test_samples_and_groups_return_lengths(put):
    remote = put(tokens())
    options = {"as_padded_tensor": True, "return_lengths": True}
    batch, lengths, ids = remote.sample(5, seed=1, return_ids=True, **options)
    rows = ids - remote.row_ids[0]
    assert batch["uid"].tolist() == rows.tolist() == (lengths["ids"] - 1).tolist()
    assert_same(remote.sample(5, seed=1, **options), [batch, lengths])
    assert_same(remote.sample(5, seed=1, return_ids=True, as_padded_tensor=True), [batch, ids])
    groups, lengths = remote.group_by("uid")[1].fetch(**options)
    assert [group["ids"].tolist() for group in groups] == [[[5, 0]], [[7, 8]]]
    assert [one["ids"].tolist() for one in lengths] == [[1], [2]]
    with pytest.raises(ValueError, match="as_padded_tensor"):
        remote.sample(1, return_lengths=True)


def test_padded_episodes_keep_their_time_dimension(put):
    episodes = [
        TensorDict({"r": torch.ones(n, 1), "n": torch.full([n], n)}, [n], names=["time"])
        for n in (5, 3)
    ]
    remote = put(lazy_stack(episodes))
    drawn = remote.sample(2, replacement=False, as_padded_tensor=True)
    for padded in [remote.fetch(as_padded_tensor=True), drawn]:
        assert (padded.batch_size, padded.names) == ((2, 5), [None, "time"])


WRITES = {
    "set": lambda td, data: td[:].snapshot().set("copy", data),
    "update": lambda td, data: td.update(data),
    "update in place": lambda td, data: td.update(data, inplace=True),
    "set_rows": lambda td, data: td.set_rows([3, 2, 1, 0], data),
    "update_rows": lambda td, data: td.update_rows(td.row_ids[::-1], data) and td,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_handle_is_data_and_stays_on_its_server(put, cpu_server, write, monkeypatch):
    data = steps(8)[4:]
    expected = write(put(steps()), data).fetch()
    with tdserve.connect(cpu_server.address) as other:
        elsewhere = other.put("elsewhere", data)
        assert_same(write(put(steps()), elsewhere).fetch(), expected)
    target, source = put(steps()), put(steps(8))
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "upload", lambda *_: pytest.fail("the data left the server"))
        written = write(target, source.snapshot()[4:])
    assert_same(written.fetch(), expected)


def test_a_handle_inside_a_dict_is_downloaded(put):
    assert_same(put({}).update({"copy": put(steps())})["copy"], steps())


def test_narrow_cuts_boxes_of_any_number_of_tensors_and_leaves_its_handle_alone(put):
    tensors = {f"w{i}": torch.arange(24).view(2, 3, 4) + i for i in range(40)}
    first = put(tensors, batch_size=[2]).narrow("w0", 1, 1, 2)
    view = first
    for key in tensors:
        view = view.narrow(key, -1, -3, 2).narrow(key, 1, 0, 1)
    expected = {key: tensor[:, :1, 1:3] for key, tensor in tensors.items()}
    expected["w0"] = tensors["w0"][:, 1:2, 1:3]
    assert_same(view.fetch(), TensorDict(expected, batch_size=[2]))
    assert_same(first["w0"], tensors["w0"][:, 1:])
    with pytest.raises(IndexError, match="of size 2 has no 3 positions from 0 on"):
        first.narrow("w0", 1, 0, 3).fetch()
    with pytest.raises(ValueError, match="belongs to the batch"):
        first.narrow("w0", 0, 0, 1).fetch()
