"""tdserve.transfer_queue, against what TransferQueue documents and what verl relies on.

tests/training/check_verl.py runs verl itself.
"""

import asyncio
import contextlib
import datetime
import decimal
import doctest
import inspect
import itertools
import json
import os
import pickle
import random
import re
import shlex
import sys
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, lazy_stack

import tdserve
import tdserve.transfer_queue as tq
from tdserve._codec import _non_tensor
from tdserve.transfer_queue import _session
from tdserve.transfer_queue._partitions import Partitions
from tests.support.processes import (
    TIMEOUT,
    WITH_METRICS,
    Server,
    code_blocks,
    eventually_equal,
    run,
)

NAMESPACE = "TDSERVE_TRANSFER_QUEUE_NAMESPACE"
KV_FUNCTIONS = [name for name in tq.__all__ if name.startswith("kv_")]
RUNS = itertools.count()


@pytest.fixture(autouse=True)
def own_namespace(cpu_server, monkeypatch):
    monkeypatch.setenv("TDSERVE_ADDRESS", cpu_server.address)
    monkeypatch.setenv(NAMESPACE, f"run{next(RUNS)}")
    yield
    tq.close()


@pytest.fixture(params=["blocking", "async"])
def kv(request):
    """The key-value functions in one of their forms."""
    if request.param == "blocking":
        return tq

    def waiting_for(name):
        return lambda *args, **kwargs: asyncio.run(getattr(tq, f"async_{name}")(*args, **kwargs))

    return types.SimpleNamespace(**{name: waiting_for(name) for name in KV_FUNCTIONS})


def jagged(rows, **options):
    return torch.nested.as_nested_tensor(
        [torch.as_tensor(row, **options) for row in rows], layout=torch.jagged
    )


def stack(*values):
    return NonTensorStack(*(NonTensorData(data=value) for value in values))


def batch(count, **fields):
    return TensorDict(fields, batch_size=[count])


def rows_of(data, name):
    entry = data.get(name)
    return entry.tolist() if isinstance(entry, NonTensorStack) else list(entry.unbind(0))


def exactly(value):
    """Returns something that is equal only for values of the same types, shapes and contents."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, exactly(value.tolist())
    if isinstance(value, (NonTensorData, NonTensorStack)):
        return NonTensorStack, exactly(value.tolist())
    if isinstance(value, (dict, TensorDictBase)):
        return type(value), [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [exactly(item) for item in value]
    return type(value), value


# Putting and getting.


def test_a_put_returns_the_whole_tags_and_all_common_fields(kv):
    first = kv.kv_put("a", "train", {"tokens": torch.arange(3), "text": "x"}, {"step": 1})
    assert first == tq.KVBatchMeta(["a"], [{"step": 1}], "train", ["text", "tokens"])
    second = kv.kv_batch_put(["b", "a"], "train", batch(2, score=torch.ones(2)), [{}, {"ok": True}])
    assert second == tq.KVBatchMeta(["b", "a"], [{}, {"step": 1, "ok": True}], "train", ["score"])
    assert kv.kv_put("a", "train", tag={}).fields == ["score", "text", "tokens"]


def test_rows_come_in_the_order_of_the_keys(kv):
    fields = batch(3, tokens=jagged([[1], [2, 3], [4, 5, 6]]), uid=stack("x", "y", "z"))
    kv.kv_batch_put(["a", "b", "c"], "train", fields)
    data = kv.kv_batch_get(["c", "a", "c"], "train")
    assert data.batch_size == (3,)
    assert data["tokens"].to_padded_tensor(0).tolist() == [[4, 5, 6], [1, 0, 0], [4, 5, 6]]
    assert data.pop("uid").tolist() == ["z", "x", "z"]
    assert list(kv.kv_batch_get("b", "train", "uid").keys()) == ["uid"]


def test_fields_that_some_key_lacks_are_left_out(kv):
    kv.kv_put("a", "train", {"x": torch.ones(1), "y": 1, "z": 2})
    kv.kv_put("b", "train", {"x": torch.ones(2), "z": 3})
    assert list(kv.kv_batch_get(["a", "b"], "train").keys()) == ["x", "z"]
    assert list(kv.kv_batch_get(["a", "b"], "train", ["values", "y", "x"]).keys()) == ["x"]
    assert list(kv.kv_batch_get(["a"], "train", ["y", "x"]).keys()) == ["x", "y"]


def test_a_get_says_what_is_missing(kv):
    kv.kv_put("a", "train", {"x": 1})
    kv.kv_put("prompt", "train", tag={"status": "pending"})
    for arguments, message in [
        ((["a"], "val"), "1 of the keys were not found in partition 'val'"),
        ((["a", "b"], "train", "x"), "not found in partition 'train', such as 'b'"),
        ((["a", "prompt"], "train"), "no field is ready"),
        ((["a"], "train", ["y"]), r"none of the fields \['y'\] is ready"),
        (([], "train"), "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            kv.kv_batch_get(*arguments)
    assert list(kv.kv_list()) == ["train"]


def test_a_get_by_meta_keeps_to_its_fields(kv):
    meta = kv.kv_put("a", "train", {"x": 1, "y": 2})
    kv.kv_put("a", "train", {"z": 3})
    assert list(kv.kv_batch_get_by_meta(meta).keys()) == ["x", "y"]
    assert list(kv.kv_batch_get_by_meta(meta, "y").keys()) == ["y"]
    with pytest.raises(ValueError, match=r"\['z'\] are not among"):
        kv.kv_batch_get_by_meta(meta, ["x", "z"])
    with pytest.raises(ValueError, match="no partition_id"):
        kv.kv_batch_get_by_meta(tq.KVBatchMeta(["a"], [{}]))


def holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        ("kv_put", ("a", "p"), ValueError, "nothing to put"),
        ("kv_put", ("a", "p", [1]), ValueError, "dict or a TensorDict"),
        ("kv_put", ("a", "p", {"x": jagged([[1]])}), ValueError, "use kv_batch_put"),
        ("kv_put", ("a", "p", {"x": [object()]}), TypeError, "field 'x': a object .* pickles"),
        ("kv_put", ("a", "p", {"x": holding_itself()}), TypeError, "field 'x': .* holds itself"),
        ("kv_put", ("a", "p", {"x": torch.eye(2).to_sparse()}), TypeError, "field 'x': .* sparse"),
        ("kv_put", ("a", "p", {"": 1}), ValueError, "name of a field cannot be empty"),
        ("kv_put", ("a", "p", {"x": 1}, {"t": len}), TypeError, "tag 't'"),
        ("kv_put", ("a", "p", {"x": 1}, {1: 1}), TypeError, "name of a tag is a string"),
        ("kv_put", ("a", "p", {"x": 1}, None, len), NotImplementedError, "data_parser"),
        ("kv_put", (1, "p", {"x": 1}), TypeError, "a key is a string"),
        ("kv_put", ("a", None, {"x": 1}), TypeError, "partition_id is a string"),
        ("kv_batch_put", (["a"], "p", batch(2)), ValueError, r"1 keys, .* size \[2\]"),
        ("kv_batch_put", (["a"], "p", {"x": [1]}), TypeError, "are a TensorDict"),
        ("kv_batch_put", (["a"], "p", None, [{}, {}]), ValueError, "1 keys, but 2 tags"),
        ("kv_batch_put", (["a"], "p", None, [None]), TypeError, "tag is a dict"),
        ("kv_batch_put", (["a", "a"], "p", None, [{}, {}]), ValueError, "'a' is given 2 times"),
        ("kv_batch_put", ([], "p", None, []), ValueError, "empty"),
    ],
)
def test_a_bad_put_is_refused_and_changes_nothing(function, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(tq, function)(*arguments)
    assert tq.kv_list() == {}


# The forms of fields.


def test_tensors_with_dimensions_come_back_jagged_and_others_dense(server, monkeypatch):
    monkeypatch.setenv("TDSERVE_ADDRESS", server.address)
    for key, length in [("a", 2), ("b", 2), ("c", 3), ("d", 0)]:  # As verl's agent loop writes.
        fields = batch(1, ids=torch.arange(length)[None], mask=torch.ones(1, length))
        tq.kv_batch_put([key], "train", fields.set("turns", torch.tensor([length])))
    for keys, lengths in [("ab", [2, 2]), ("dca", [0, 3, 2]), ("d", [0])]:
        data = tq.kv_batch_get(list(keys), "train")
        assert data["ids"].offsets().diff().tolist() == data["turns"].tolist() == lengths
        assert data["ids"].is_contiguous()
        assert (data["ids"] * data["mask"]).values().tolist() == data["ids"].values().tolist()


@pytest.mark.parametrize(
    ("name", "shapes", "expected"),
    [
        ("position_ids", [(4, 5), (4, 7)], [2, 4, None]),
        ("position_ids", [(4, 5), (4, 5)], [2, 4, None]),
        ("routed_experts", [(5, 3, 2), (7, 3, 2)], [2, None, 3, 2]),
        ("routed_experts", [(5, 3, 2), (5, 3, 2)], [2, None, 3, 2]),
    ],
)
def test_rows_of_several_dimensions_are_ragged_where_verl_expects(name, shapes, expected):
    rows = [torch.randint(100, shape, generator=torch.manual_seed(0)) for shape in shapes]
    for key, row in zip("ab", rows, strict=True):
        tq.kv_put(key, "train", {name: row})
    data = tq.kv_batch_get(["a", "b"], "train")
    assert [size if isinstance(size, int) else None for size in data[name].shape] == expected
    tq.kv_batch_put(["c", "d"], "train", data)
    assert exactly(rows_of(tq.kv_batch_get(["c", "d"], "train"), name)) == exactly(rows)


def test_any_layout_of_a_batch_can_be_put():
    values = torch.arange(12.0, requires_grad=True)
    from_jagged = torch.nested.nested_tensor_from_jagged
    fields = batch(
        2,
        strided=values.view(6, 2).T,
        expanded=torch.ones(1).expand(2),
        offset=from_jagged(values, torch.tensor([3, 5, 9])),
        with_holes=from_jagged(values, torch.tensor([0, 6, 12]), torch.tensor([2, 3])),
        pictures=torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(4, 5)]),
        inner=batch(2, x=torch.arange(2), numbers=stack(1, 2)),
    )
    tq.kv_batch_put(["a", "b"], "train", fields.set("shared", NonTensorData(7, batch_size=[2])))
    data = tq.kv_batch_get(["a", "b"], "train")
    assert rows_of(data, "shared") == [7, 7]
    assert [row.tolist() for row in data["offset"]] == [[3, 4], [5, 6, 7, 8]]
    for name in fields.exclude("shared", "offset").keys():  # noqa: SIM118
        assert exactly(rows_of(data, name)) == exactly(rows_of(fields, name)), name


def test_the_rows_of_a_lazy_batch_keep_their_own_dtypes_and_shapes():
    rows = [
        {"n": torch.tensor(2**40 + 1), "ids": torch.arange(1), "text": "a"},
        {"n": torch.tensor(0.5), "ids": torch.arange(2), "text": "b"},
    ]
    tq.kv_batch_put(["a", "b"], "train", lazy_stack([TensorDict(row) for row in rows]))
    data = tq.kv_batch_get(["a", "b"], "train")
    for name in rows[0]:
        assert exactly(rows_of(data, name)) == exactly([row[name] for row in rows])


def test_a_lazy_batch_whose_rows_differ_in_fields_is_refused():
    with pytest.raises(ValueError, match=r"only some of the rows have the fields \['y'\]"):
        tq.kv_batch_put(["a", "b"], "p", lazy_stack([TensorDict(x=1), TensorDict(x=1, y=2)]))
    assert tq.kv_list() == {}


def test_a_tensordict_in_a_value_keeps_its_names_and_its_members():
    members = [batch(1, x=torch.tensor([2**40 + 1])), batch(1, x=torch.ones(1), y=torch.ones(1))]
    named = TensorDict({"x": torch.ones(2)}, [2], names=["time"])
    values = {"lazy": lazy_stack(members, 1), "named": named}
    values["lazy"].names = ["time", "agent"]
    tq.kv_put("a", "train", values, values)
    data = tq.kv_batch_get("a", "train")
    for found in tq.kv_list()["train"]["a"], {name: data[name][0] for name in values}:
        assert (found["named"].names, found["lazy"].names) == (["time"], ["time", "agent"])
        assert exactly(found["lazy"].unbind(1)) == exactly(tuple(members))


def test_tensordicts_of_different_batch_sizes_can_be_read_together():
    rows = [TensorDict(x=torch.ones(2)), batch(3, x=torch.ones(3))]
    for key, row in zip("ab", rows, strict=True):
        tq.kv_put(key, "train", {"inner": row})
    assert exactly(rows_of(tq.kv_batch_get(["a", "b"], "train"), "inner")) == exactly(rows)


VALUES = [
    None,
    "",
    "float32",
    [],
    {},
    [None],
    2**70,
    0.1,
    b"\0",
    (1, [2]),
    [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
    {"reward_extra_info": {"acc": np.float32(0.5), "ok": np.True_}, "max_global_steps": None},
    {"pixel_values": torch.arange(600.0).view(20, 30), "grid": torch.tensor([[1, 4, 5]])},
    [np.arange(300), torch.ones(0, 2), torch.ones(700, dtype=torch.bfloat16)],
    {1: "a", (2, 3): {"~": "none"}},
    {"~": "none"},
    {1, 2},
    np.str_("text"),
    np.str_(""),
    np.array([["a", "bc"]]),
    np.zeros((0, 2)),
    np.array([{"a": np.int8(1)}, None]),
    np.datetime64("2020-01-02"),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    datetime.date(2020, 1, 2),
    datetime.time(3, 4),
    1j,
    decimal.Decimal("1.10"),
    torch.tensor([True]),
    torch.tensor(1.5, dtype=torch.float64),
    torch.arange(6, dtype=torch.int16).view(2, 3),
]


def test_one_field_or_tag_may_hold_anything_in_each_row():
    keys = [str(number) for number in range(len(VALUES))]
    tags = [{"value": value} for value in VALUES]
    tq.kv_batch_put(keys, "together", batch(len(keys), value=stack(*VALUES)), tags)
    for key, tag in zip(keys, tags, strict=True):
        tq.kv_put(key, "apart", tag, tag)
    for partition in ["together", "apart"]:
        assert exactly(rows_of(tq.kv_batch_get(keys, partition), "value")) == exactly(VALUES)
        assert exactly(list(tq.kv_list()[partition].values())) == exactly(tags)


def test_large_tensors_in_a_value_do_not_count_as_metadata(monkeypatch):
    with Server("--device=cpu", "--max-metadata-bytes=2MiB") as small:
        monkeypatch.setenv("TDSERVE_ADDRESS", small.address)
        pixels = torch.arange(2.0**20)
        tq.kv_put("a", "train", {"multi_modal_inputs": {"pixel_values": pixels}})
        (row,) = rows_of(tq.kv_batch_get("a", "train"), "multi_modal_inputs")
        assert torch.equal(row["pixel_values"], pixels)


def test_random_writes_agree_with_dicts():
    """Overwrites change a field's kind, dtype and rank, and the rows of a write differ in tags."""
    choose = random.Random(0)
    fields, tags = {}, {}

    def some(names):
        return choose.sample(names, choose.randint(1, 3))

    for _ in range(60):
        keys = some("abcde")
        if choose.random() < 0.15:
            tq.kv_clear(keys, "p")
            for key in keys:
                fields.pop(key, None), tags.pop(key, None)
            continue
        columns = {
            name: choose.choices(VALUES + VALUES[-3:] * 8, k=len(keys)) for name in some("xyz")
        }
        new_tags = [{name: choose.choice(VALUES) for name in some("xtu")[1:]} for _ in keys]
        stacks = {name: stack(*column) for name, column in columns.items()}
        tq.kv_batch_put(keys, "p", batch(len(keys), **stacks), new_tags)
        for row, key in enumerate(keys):
            fields.setdefault(key, {}).update({name: columns[name][row] for name in columns})
            tags.setdefault(key, {}).update(new_tags[row])

        listed = tq.kv_list()["p"]
        assert list(listed) == list(tags)
        for key, tag in listed.items():
            assert exactly(sorted(tag.items())) == exactly(sorted(tags[key].items()))
        data = tq.kv_batch_get(keys, "p")
        assert set(data.keys()) == set.intersection(*(set(fields[key]) for key in keys))
        for name in data.keys():  # noqa: SIM118
            assert exactly(rows_of(data, name)) == exactly([fields[key][name] for key in keys])


# Listing and clearing.


def test_a_list_has_one_partition_or_all_and_only_this_namespace(kv, cpu_server):
    assert kv.kv_list() == kv.kv_list("train") == {}
    with tdserve.connect(cpu_server.address) as client:
        client.put(os.environ[NAMESPACE] + "x/train", {})
    kv.kv_batch_put(["b", "a"], "train", tags=[{"is_prompt": True}, {"seq_len": 3}])
    kv.kv_put("a", "val/0", {"x": 1})
    train = {"b": {"is_prompt": True}, "a": {"seq_len": 3}}
    assert kv.kv_list() == {"train": train, "val/0": {"a": {}}}
    assert kv.kv_list("train") == {"train": train}


def test_a_cleared_key_starts_afresh(kv):
    kv.kv_clear("a", "train")
    kv.kv_batch_put(["a", "b"], "train", batch(2, x=torch.ones(2)), [{"old": 1}] * 2)
    kv.kv_clear(["a", "absent"], "train")
    kv.kv_clear([], "train")
    assert kv.kv_put("a", "train", tag={"new": 1}) == tq.KVBatchMeta(
        ["a"], [{"new": 1}], "train", []
    )
    kv.kv_clear(["a", "b"], "train")
    assert kv.kv_list() == {"train": {}}


def test_a_list_downloads_no_fields(monkeypatch):
    with Server("--device=cpu", WITH_METRICS) as measured:
        monkeypatch.setenv("TDSERVE_ADDRESS", measured.address)
        tq.kv_put("a", "train", {"tokens": torch.zeros(1 << 18), "text": "x" * (1 << 20)}, {"t": 1})
        assert tq.kv_list() == {"train": {"a": {"t": 1}}}
        assert 0 < measured.sent_bytes() < 10_000


def test_calls_leave_nothing_on_the_server(kv, monkeypatch):
    with Server("--device=cpu") as own, tdserve.connect(own.address) as client:
        monkeypatch.setenv("TDSERVE_ADDRESS", own.address)
        kv.kv_put("a", "train", {"x": torch.ones(3)}, {"t": 1})
        kv.kv_batch_get("a", "train", ["x", "absent"])
        kv.kv_list()
        with pytest.raises(ValueError, match="not found"):
            kv.kv_batch_get(["a", "b"], "train")
        eventually_equal(lambda: client.status().result_count, 0)


def test_partitions_are_spread_over_several_servers(kv, cpu_server, monkeypatch):
    with Server("--device=cpu") as second, tdserve.connect(second.address) as client:
        monkeypatch.setenv("TDSERVE_ADDRESS", f"{cpu_server.address},{second.address}")
        tq.init({})
        for number in range(32):
            kv.kv_put("a", f"p{number}", {"x": number}, {"t": number})
        assert 1 < len(client.list()) < 32
        assert kv.kv_list() == {f"p{number}": {"a": {"t": number}} for number in range(32)}
        assert [kv.kv_batch_get("a", f"p{number}")["x"][0] for number in range(32)] == [*range(32)]
        tq.close()
        assert client.list() == []


# Many writers.


def test_writers_of_one_key_lose_none_of_each_others_tags_or_fields():
    def write(writer):
        for step in range(10):
            tq.kv_put("shared", "new", {f"f{writer}": torch.arange(step + 1)}, {f"t{writer}": step})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert tq.kv_list() == {"new": {"shared": {f"t{writer}": 9 for writer in range(4)}}}
    data = tq.kv_batch_get("shared", "new")
    assert [len(data[f"f{writer}"][0]) for writer in range(4)] == [10] * 4


def test_a_reader_sees_whole_puts_while_others_overwrite_and_clear():
    """Each put gives all the keys, in both fields and the tag, one number and a length from it."""
    keys = ["a", "b", "c"]

    def write(first):
        for number in range(first, 60, 2):
            tokens = torch.full([3, 1 + number % 5], number)
            fields = batch(3, tokens=tokens, text=stack(*[str(number)] * 3))
            tq.kv_batch_put(keys, "p", fields, [{"number": number}] * 3)
            if number % 7 == 0:
                tq.kv_clear(keys, "p")

    def check():
        tags = list(tq.kv_list().get("p", {}).values())
        assert tags == tags[:1] * 3
        try:
            data = tq.kv_batch_get(keys, "p")
        except ValueError as error:
            assert "not found" in str(error)  # noqa: PT017
            return None
        (number,) = set(map(int, data["text"]))
        assert [row.tolist() for row in data["tokens"]] == [[number] * (1 + number % 5)] * 3
        return number

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, first) for first in range(2)]
        while not all(writer.done() for writer in writers):
            check()
    assert [writer.result() for writer in writers] == [None, None]
    assert check() in (58, 59)


def after(monkeypatch, method, action):
    """Lets another party act right after the next call of a method of Partitions."""
    original = getattr(Partitions, method)

    def followed(*arguments):
        monkeypatch.setattr(Partitions, method, original)
        result = original(*arguments)
        action()
        return result

    monkeypatch.setattr(Partitions, method, followed)


def test_a_put_succeeds_although_its_key_is_cleared_at_once(kv, monkeypatch):
    kv.kv_put("b", "train", tag={"step": 1})
    after(monkeypatch, "write", lambda: tq.kv_clear("a", "train"))
    meta = kv.kv_batch_put(["a", "b"], "train", tags=[{"status": "finished"}, {}])
    assert meta.tags == [{"status": "finished"}, {"step": 1}]
    assert list(kv.kv_list()["train"]) == ["b"]


def test_a_clear_between_look_up_and_fetch_is_an_error_and_not_a_short_batch(kv, monkeypatch):
    kv.kv_batch_put(["a", "b"], "train", batch(2, x=torch.ones(2)))
    after(monkeypatch, "describe", lambda: tq.kv_clear("a", "train"))
    with pytest.raises(ValueError, match=r'not found in partition .*"a"'):
        kv.kv_batch_get(["a", "b"], "train")


def test_async_calls_hold_neither_the_loop_nor_threads_while_the_server_is_stopped(cpu_server):
    async def main():
        await tq.async_kv_put("a", "train", {"x": 1})
        client = tq.get_client()
        rows = client.kv_retrieve_meta("a", "train")  # A blocking call works inside a loop too.
        threads = threading.active_count()
        with cpu_server.frozen():
            calls = asyncio.gather(
                *(tq.async_kv_put(f"k{i}", "other", tag={"x": i}) for i in range(100)),
                tq.async_kv_batch_get("a", "train"),
                tq.async_kv_list(),
                tq.async_kv_clear("b", "train"),
                client.async_kv_retrieve_meta("a", "train"),
                client.async_get_data(rows),
                client.async_put(batch(1, y=torch.ones(1)), rows),
            )
            done, _ = await asyncio.wait([calls], timeout=0.2)
            assert not done
            assert threading.active_count() <= threads + 4  # For packing, releases and gRPC.
        await calls

    asyncio.run(main())
    assert len(tq.kv_list()["other"]) == 100


def test_a_cancelled_put_is_whole_or_absent(monkeypatch):
    """Each put is cancelled a few more turns of the loop after its start, until one ends first."""
    keys = [str(row) for row in range(70)]  # So many that their tags are packed in a thread.

    async def has_ended(turns):
        fields = batch(70, x=torch.full([70, 9], turns))
        put = asyncio.create_task(tq.async_kv_batch_put(keys, "p", fields, [{"t": turns}] * 70))
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        put.cancel()
        await asyncio.wait([put])
        return not put.cancelled() and put.result().keys == keys

    async def main():
        turns = 0
        while not await has_ended(turns):
            turns += 1 + turns // 4
            assert len(seen := list((await tq.async_kv_list()).get("p", {}).values())) in (0, 70)
            assert seen == seen[:1] * 70
        return turns

    with Server("--device=cpu") as own, tdserve.connect(own.address) as client:
        monkeypatch.setenv("TDSERVE_ADDRESS", own.address)
        assert asyncio.run(main()) > 0
        eventually_equal(lambda: client.status().result_count, 0)
        (number,) = tq.kv_batch_get(keys, "p")["x"].values().unique().tolist()
        assert tq.kv_list() == {"p": {key: {"t": number} for key in keys}}


def test_event_loops_in_several_threads_share_the_module():
    barrier = threading.Barrier(3, timeout=TIMEOUT)

    async def write(key):
        await tq.async_kv_put(key, "train", tag={"status": "running"})
        barrier.wait()
        await tq.async_kv_put(key, "train", tag={"status": "finished"})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda key: asyncio.run(write(key)), "abc"))
    assert tq.kv_list() == {"train": {key: {"status": "finished"} for key in "abc"}}


# The low-level client, and the metadata.


def test_a_batch_goes_through_workers_as_in_verls_tqbridge():
    keys = ["a", "b", "c"]
    tq.kv_batch_put(keys, "train", batch(3, x=torch.arange(3), y=torch.ones(3)), [{"t": 1}] * 3)
    client = tq.get_client()

    async def work(part):
        data = await client.async_get_data(part)
        assert (list(data.keys()), part.extra_info) == (["x"], {"scale": 10})
        return await client.async_put(data=batch(part.size, z=data["x"] * 10), metadata=part)

    async def main():
        meta = await client.async_kv_retrieve_meta(keys=keys, partition_id="train", create=False)
        meta = meta.select_fields(["x", "absent"])
        meta.extra_info = {"scale": 10}
        parts = [await work(part) for part in pickle.loads(pickle.dumps(meta.chunk(chunks=2)))]
        meta = tq.BatchMeta.concat([*parts, tq.BatchMeta()])
        assert (meta.field_names, meta.partition_ids) == (["x", "z"], ["train"] * 3)
        return await client.async_kv_retrieve_keys(meta.global_indexes, "train")

    assert asyncio.run(main()) == keys
    assert tq.kv_batch_get(keys, "train")["z"].tolist() == [0, 10, 20]
    assert tq.kv_list()["train"]["c"] == {"t": 1}


def test_a_workers_put_does_not_bring_back_a_cleared_row():
    tq.kv_batch_put(["a", "b"], "train", tags=[{"t": 1}] * 2)
    rows = tq.get_client().kv_retrieve_meta(["a", "b"], "train")
    tq.kv_clear("a", "train")
    with pytest.raises(ValueError, match="1 of the 2 rows are no longer in partition 'train'"):
        tq.get_client().put(batch(2, x=torch.arange(2)), rows)
    assert tq.kv_list() == {"train": {"b": {"t": 1}}}
    assert tq.kv_batch_get("b", "train")["x"].tolist() == [1]


def test_the_client_refuses_to_write_a_key_twice():
    with pytest.raises(ValueError, match="'a' is given 2 times"):
        tq.get_client().kv_retrieve_meta(["a", "a"], "train", create=True)
    with pytest.raises(ValueError, match="'a' is given 2 times"):
        tq.get_client().put(batch(2, x=torch.ones(2)), tq.BatchMeta(["a", "a"], ["train"] * 2))
    assert tq.kv_list() == {}


def test_what_verl_does_not_use_is_refused_by_name():
    with pytest.raises(AttributeError, match="no 'StreamingDataset': it has only"):
        _ = tq.StreamingDataset
    with pytest.raises(AttributeError, match="no 'get_meta': it has only"):
        _ = tq.get_client().get_meta
    with pytest.raises(NotImplementedError, match="kv_batch_put"):
        tq.get_client().put(batch(1), partition_id="train")
    with pytest.raises(ValueError, match="all of one partition"):
        tq.get_client().put(batch(2), tq.BatchMeta(["a", "a"], ["train", "val"]))


def test_metadata_is_split_and_joined_without_sharing():
    tag, info = {"seq_len": [1]}, {"weights": {"w": torch.ones(2)}}
    whole = tq.KVBatchMeta(list("abcde"), [tag] * 5, "train", ["x"], info)
    whole.tags[0]["seq_len"].append(2)
    assert whole.tags[1] == tag == {"seq_len": [1]}
    assert [part.size for part in whole.chunk(7)] == [1, 1, 1, 1, 1, 0, 0]
    parts = whole.chunk(3)
    assert [part.keys for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
    assert exactly(vars(tq.KVBatchMeta.concat(parts))) == exactly(vars(whole))
    parts[1].extra_info["weights"]["w"] += 1
    with pytest.raises(ValueError, match=r"differ in extra_info\['weights'\]"):
        tq.KVBatchMeta.concat(parts)
    whole.reorder([4, 3, 2, 1, 0])
    assert (whole.keys[-1], whole.tags[-1]) == ("a", {"seq_len": [1, 2]})


def test_inconsistent_metadata_is_refused():
    meta = tq.KVBatchMeta(["a", "b"], [{}, {}], "train", ["x"])
    for call, message in [
        (lambda: tq.KVBatchMeta(["a"], []), "1 keys, but 0 tags"),
        (lambda: tq.KVBatchMeta(["a", "a"], [{}, {}]), "a key is given twice"),
        (lambda: tq.KVBatchMeta(fields=["x", "x"]), "a field is given twice"),
        (lambda: meta.reorder([0, 0]), "each of the 2 positions once"),
        (lambda: meta.chunk(0), "must be positive"),
        (lambda: meta.concat([meta, tq.KVBatchMeta(["c"], [{}], "val")]), "partitions differ"),
        (lambda: meta.concat([meta, tq.KVBatchMeta(["c"], [{}], "train", [])]), r"fields \['x'\]"),
        (lambda: tq.BatchMeta(["a"], []), "differ in length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="'c' is not in this batch"):
        meta.select_keys(["c"])


# Checkpoints.


def everything():
    def fields_of(key, partition):
        data = tq.get_client().get_data(tq.get_client().kv_retrieve_meta(key, partition))
        return {name: rows_of(data, name) for name in data.keys()}  # noqa: SIM118

    return [
        (partition, key, exactly(sorted(tag.items())), exactly(fields_of(key, partition)))
        for partition, tags in tq.kv_list().items()
        for key, tag in tags.items()
    ]


def test_a_checkpoint_replaces_all_partitions_with_what_they_held(tmp_path, monkeypatch):
    monkeypatch.setattr("tdserve.transfer_queue._checkpoints._KEYS_PER_BATCH", 8)
    tq.kv_put("old", "train", tag={})
    tq.save_checkpoint(tmp_path / "new" / "step")
    for number, value in enumerate(VALUES):
        fields = {"value": value, f"f{number % 2}": torch.arange(number)} if number % 9 else None
        tq.kv_put(f"k{number}", "../val" if number < 3 else "train", fields, {"t": value})
    saved = everything()
    tq.save_checkpoint(tmp_path / "new" / "step", metadata={"global_steps": 3})
    tq.kv_clear("k5", "train")
    tq.kv_put("k6", "train", {"later": 1}, {"later": 1})
    tq.kv_put("a", "later", tag={})
    tq.load_checkpoint(str(tmp_path / "new" / "step"))
    assert everything() == saved
    assert [file.name for file in tmp_path.rglob("*.*")] == ["partitions.zip"]


@pytest.mark.parametrize(("place", "deepest"), [("fields", 29), ("tag", 30)])
def test_the_deepest_value_that_can_be_put_can_be_saved(tmp_path, place, deepest):
    value = 1
    for _ in range(deepest):
        value = {"inner": value}
    with pytest.raises(TypeError, match=r"'x'.* cannot nest more than"):
        tq.kv_put("a", "train", **{place: {"x": [value]}})
    tq.kv_put("a", "train", **{place: {"x": value}})
    saved = everything()
    tq.save_checkpoint(tmp_path)
    tq.load_checkpoint(tmp_path)
    assert everything() == saved


def test_a_key_that_is_cleared_during_a_save_is_left_out(tmp_path, monkeypatch):
    tq.kv_batch_put(["a", "b"], "train", batch(2, x=torch.arange(2)))
    after(monkeypatch, "field_names", lambda: tq.kv_clear("a", "train"))
    tq.save_checkpoint(tmp_path)
    tq.load_checkpoint(tmp_path)
    assert tq.kv_list() == {"train": {"b": {}}}
    assert tq.kv_batch_get("b", "train")["x"].tolist() == [1]


@pytest.mark.parametrize("others", [[], ["q"]])
def test_a_clear_during_a_save_does_not_split_a_group(tmp_path, monkeypatch, others):
    for prompt in ["p", *others]:
        tq.kv_put(prompt, "train", {"prompt": prompt}, {"status": "finished"})
        tq.kv_put(f"{prompt}_0", "train", {"response": prompt})
    after(monkeypatch, "read", lambda: tq.kv_clear(["p", "p_0"], "train"))
    tq.save_checkpoint(tmp_path)
    left = everything()
    assert len(left) == 2 * len(others)
    tq.load_checkpoint(tmp_path)
    assert everything() == left


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    tq.kv_put("a", "train", {"x": 1})
    tq.save_checkpoint(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    after(monkeypatch, "read", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tq.save_checkpoint(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_bad_checkpoint_is_refused_and_changes_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="TransferQueue itself"):
        tq.load_checkpoint(tmp_path)
    tq.kv_put("a", "train", {"x": "precious"})
    tq.save_checkpoint(tmp_path)
    tq.kv_put("b", "train", tag={})
    file = tmp_path / "partitions.zip"
    whole = file.read_bytes()
    for damaged in [whole[:-30], whole.replace(b"precious", b"specious")]:
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            tq.load_checkpoint(tmp_path)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", '{"version": 2}')
    with pytest.raises(ValueError, match="has the format 2"):
        tq.load_checkpoint(tmp_path)
    assert list(tq.kv_list()["train"]) == ["a", "b"]


def manifest_of(partition="train", keys=("a",), fields=("x",)):
    batches = [{"keys": keys, "fields": fields}] if keys else []
    return json.dumps({"version": 1, "partitions": [{"id": partition, "batches": batches}]})


@pytest.mark.parametrize(
    ("member", "content"),
    [
        ("0/tags", None),
        ("0/tags", _non_tensor.encode(["a", ["t"]])),
        ("0/tags", _non_tensor.encode(["a", [""], 1])),
        ("0/0/0.bytes", None),
        ("0/0/0.bytes", b"abc"),
        ("0/0/0.outlines", _non_tensor.encode([[0, 8, 16], "int64", "int64"])),
        ("manifest.json", '{"version": 1}'),
        ("manifest.json", manifest_of(partition=1)),
        ("manifest.json", manifest_of(keys=[])),
        ("manifest.json", manifest_of(fields=[""])),
    ],
)
def test_a_sound_archive_whose_parts_do_not_fit_changes_nothing(tmp_path, member, content):
    tq.kv_put("a", "train", {"x": torch.arange(2)}, {"t": 1})
    tq.save_checkpoint(tmp_path)
    with zipfile.ZipFile(tmp_path / "partitions.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {member: content}
    with zipfile.ZipFile(tmp_path / "partitions.zip", "w") as archive:
        for name in filter(members.get, members):
            archive.writestr(name, members[name])
    tq.kv_put("b", "train", tag={})
    before = everything()
    with pytest.raises(ValueError, match="is damaged"):
        tq.load_checkpoint(tmp_path)
    assert everything() == before


def test_a_compressed_checkpoint_is_not_expanded(tmp_path):
    with zipfile.ZipFile(tmp_path / "partitions.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", '{"version": 1, "partitions": []}' + " " * 10**6)
    with pytest.raises(ValueError, match=r"manifest\.json is compressed"):
        tq.load_checkpoint(tmp_path)


def test_no_damaged_byte_makes_a_load_lose_rows(tmp_path):
    tq.kv_put("a", "train", {"x": torch.arange(2)}, {"t": 1})
    tq.save_checkpoint(tmp_path)
    saved, file = everything(), tmp_path / "partitions.zip"
    whole = file.read_bytes()
    for at in range(0, len(whole), 3):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            tq.load_checkpoint(tmp_path)  # Some bytes, such as those of dates, do not matter.
        except ValueError as error:
            assert "is damaged" in str(error)  # noqa: PT017
        else:
            assert everything() == saved
    assert everything() == saved


# Runs, and their settings.


def test_only_the_process_that_began_a_run_deletes_it():
    tq.init()
    tq.kv_put("a", "train", tag={})
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    tq.kv_clear("a", "train")

    conf = {"backend": {"storage_backend": "SimpleStorage"}, "metrics": {"enabled": True}}
    with pytest.warns(UserWarning, match="--metrics-listen"):
        assert tq.init(conf) is conf
    tq.kv_put("a", "train", tag={})
    tq.init(conf)
    tq.close()
    assert tq.kv_list() == {}


def test_a_run_does_not_begin_on_the_keys_of_another(monkeypatch):
    monkeypatch.setenv(NAMESPACE, "it's mine")
    tq.kv_put("a", "train", tag={})
    with pytest.raises(RuntimeError, match="belongs to another run") as refusal:
        tq.init({})
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    run(*shlex.split(str(refusal.value).rpartition("with: ")[2]))
    tq.init({})
    assert tq.kv_put("b", "train", tag={}).keys == ["b"]  # Although the queue is a new one.


def test_a_run_does_not_begin_while_another_has_yet_to_write():
    """The other process stands for a job that is killed while it loads its models."""
    run(sys.executable, "-c", "import tdserve.transfer_queue as tq; tq.init({})")
    for _ in range(2):  # The refused process does not own the run, so its close removes nothing.
        with pytest.raises(RuntimeError, match="belongs to another run") as refusal:
            tq.init({})
        tq.close()
    run(*shlex.split(str(refusal.value).rpartition("with: ")[2]))
    for _ in range(2):
        assert tq.init({}) == {}
        tq.close()


@pytest.fixture
def process(monkeypatch):
    """Switches between the module's states in several processes, each known by a name."""
    sessions, current = {}, None

    def switch_to(name):
        nonlocal current
        sessions[current], current = _session._current, name
        _session._current = sessions.pop(name, None)

    yield switch_to
    for name in list(sessions):
        tq.close()
        switch_to(name)


def test_a_replaced_run_does_not_delete_its_successor(process):
    process("hung trainer")
    tq.init({})
    run("tdctl", "rm", f"{os.environ[NAMESPACE]}.run")
    process("new trainer")
    tq.init({})
    tq.kv_put("a", "train", tag={})
    process("hung trainer")
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    tq.kv_clear("a", "train")
    with pytest.raises(RuntimeError, match="belongs to another run"):
        tq.init({})


def test_a_rollout_that_ends_after_its_run_does_not_block_the_next(kv, process):
    process("trainer")
    tq.init({})
    tq.kv_put("p", "train", tag={"status": "pending"})
    process("agent")
    kv.kv_put("p", "train", tag={"status": "running"})
    process("trainer")
    tq.close()
    process("agent")
    with pytest.raises(RuntimeError, match="has ended"):
        kv.kv_put("p", "train", tag={"status": "finished"})
    process("trainer")
    assert tq.init({}) == tq.kv_list() == {}


def test_a_run_that_has_filled_the_server_can_close(monkeypatch):
    with Server("--device=cpu", "--max-metadata-bytes=2MiB") as small:
        monkeypatch.setenv("TDSERVE_ADDRESS", small.address)
        tq.init({})
        keys = map(str, itertools.count())
        for size in 1 << 17, 1 << 13, 1 << 9, 1:
            with contextlib.suppress(tdserve.ResourceExhaustedError):
                while True:
                    tq.kv_put(next(keys), "train", {"text": "x" * size})
        tq.close()
        with tdserve.connect(small.address) as client:
            assert client.list() == []


def test_a_namespace_cannot_lie_inside_another(monkeypatch):
    monkeypatch.setenv(NAMESPACE, "a/b")
    with pytest.raises(ValueError, match=NAMESPACE):
        tq.init()


def test_credentials_come_from_the_environment(kv, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text(f"read-write {'w' * 16}\nread-only {'r' * 16}\n")
    with Server("--device=cpu", "--auth-tokens", tmp_path / "tokens") as guarded:
        monkeypatch.setenv("TDSERVE_ADDRESS", guarded.address)
        monkeypatch.setenv("TDSERVE_TOKEN", "w" * 16)
        kv.kv_put("a", "train", {"x": torch.tensor(1)})
        tq.close()
        monkeypatch.setenv("TDSERVE_TOKEN", "r" * 16)
        assert kv.kv_list() == {"train": {"a": {}}}
        assert kv.kv_batch_get("a", "train")["x"].tolist() == [1]
        with pytest.raises(tdserve.AccessDeniedError):
            kv.kv_clear("a", "train")


# The manual.


def test_the_manuals_example_runs_in_a_process_that_is_set_up_as_it_says(tmp_path):
    (tmp_path / "transfer_queue.py").write_text("raise SystemExit('the other one was imported')")
    setup = re.search("export PYTHONPATH=.*", code_blocks("docs/verl.md", "sh")[0])[0]
    example = code_blocks("docs/verl.md", "python")[0]
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}"}
    script = f'{setup}; "$0" -c "$1"'
    printed = run("bash", "-ec", script, sys.executable, example, env=env).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_public_name_has_a_true_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = {"tq": tq} | {name: getattr(tq, name) for name in tq.__all__}
    for owner in filter(inspect.isclass, list(public.values())):
        attributes = inspect.get_annotations(owner)
        names = [name for name in vars(owner) if name[0] != "_" and name not in attributes]
        public |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in names}
    for name, value in public.items():
        monkeypatch.setenv(NAMESPACE, f"run{next(RUNS)}")
        names = {"tq": tq, "torch": torch, "asyncio": asyncio, "TensorDict": TensorDict}
        example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
        assert (failed, attempted > 0) == (0, True), name
        tq.close()


def test_the_two_forms_take_the_same_arguments():
    for name in KV_FUNCTIONS:
        assert inspect.signature(getattr(tq, name)) == inspect.signature(
            getattr(tq, f"async_{name}")
        )
