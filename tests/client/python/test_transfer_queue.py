"""tdserve.transfer_queue, against what TransferQueue documents and what verl relies on.

tests/training/check_verl.py runs verl itself.
"""

import asyncio
import os
import pickle
import random

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack

import tdserve
import tdserve.transfer_queue as tq
from tests.support import transfer_queue as support
from tests.support.processes import (
    WITH_METRICS,
    Server,
    eventually_equal,
)
from tests.support.transfer_queue import (
    NAMESPACE,
    VALUES,
    batch,
    exactly,
    jagged,
    rows_of,
    stack,
)

kv, own_namespace = support.kv, support.own_namespace  # Fixtures.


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
