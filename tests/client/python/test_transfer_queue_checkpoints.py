"""The checkpoints of tdserve.transfer_queue."""

import json
import zipfile

import pytest
import torch

import tdserve.transfer_queue as tq
from tdserve._codec import _non_tensor
from tests.support import transfer_queue as support
from tests.support.transfer_queue import (
    VALUES,
    after,
    batch,
    exactly,
    rows_of,
)

kv, own_namespace = support.kv, support.own_namespace  # Fixtures.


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
