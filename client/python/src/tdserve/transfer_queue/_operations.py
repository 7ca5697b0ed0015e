"""What each key-value function means. Their blocking and async forms both run these."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase

from tdserve._scheduling import offload
from tdserve.transfer_queue._fields import PackedField, pack, pack_field, unpack
from tdserve.transfer_queue._meta import KVBatchMeta
from tdserve.transfer_queue._partitions import Partitions, Tag, offloaded_for_many_rows


def listed(what: str, names: Iterable[str] | str) -> list[str]:
    """Returns one string or many as a list."""
    if not isinstance(names, Iterable):
        raise TypeError(f"expected a {what} or a list of them, got {names!r}")
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a {what} is a string, got {name!r}")
    return names


def _some_keys(keys: Iterable[str] | str) -> list[str]:
    if not (keys := listed("key", keys)):
        raise ValueError("the list of keys is empty")
    return keys


def distinct_keys(keys: Iterable[str]) -> list[str]:
    """Returns the keys of a write. Raises ValueError if there is none, or one comes twice."""
    keys = _some_keys(keys)
    key, count = Counter(keys).most_common(1)[0]
    if count > 1:
        raise ValueError(f"the key {key!r} is given {count} times")
    return keys


def put(
    partitions: Partitions,
    key: str,
    partition: str,
    fields: TensorDictBase | Mapping[str, Any] | None,
    tag: Tag | None,
    data_parser: object,
) -> KVBatchMeta:
    tags = None if tag is None else [tag]
    if fields is None or isinstance(fields, TensorDictBase):
        return batch_put(partitions, [key], partition, fields, tags, data_parser)
    if not isinstance(fields, Mapping):
        raise ValueError(f"fields is a dict or a TensorDict, got a {type(fields).__name__}")
    keys = _checked_for_put([key], tags, data_parser)
    for name, value in fields.items():
        if getattr(value, "is_nested", False):
            raise ValueError(
                f"field {name!r} is a nested tensor, which is a batch: use kv_batch_put"
            )
    packed = offload(lambda: {name: pack_field(name, [one], 1) for name, one in fields.items()})
    return _write(partitions, keys, partition, packed, tags)


def batch_put(
    partitions: Partitions,
    keys: Iterable[str],
    partition: str,
    fields: TensorDictBase | None,
    tags: Sequence[Tag] | None,
    data_parser: object,
) -> KVBatchMeta:
    if fields is None and tags is None:
        raise ValueError("there is nothing to put: give fields, tags or both")
    keys = _checked_for_put(keys, tags, data_parser)
    packed = {} if fields is None else pack_batch(fields, len(keys))
    return _write(partitions, keys, partition, packed, tags)


def pack_batch(fields: TensorDictBase, count: int) -> dict[str, PackedField]:
    if not isinstance(fields, TensorDictBase):
        raise TypeError(f"the fields of a batch are a TensorDict, got a {type(fields).__name__}")
    if fields.batch_size[:1] != (count,):
        raise ValueError(f"{count} keys, but fields has the batch size {list(fields.batch_size)}")
    return offload(lambda: pack(fields))


def _checked_for_put(
    keys: Iterable[str], tags: Sequence[Tag] | None, data_parser: object
) -> list[str]:
    if data_parser is not None:
        raise NotImplementedError(
            "data_parser is not supported, because the server runs no Python: parse before the put"
        )
    keys = distinct_keys(keys)
    if tags is not None and len(tags) != len(keys):
        raise ValueError(f"{len(keys)} keys, but {len(tags)} tags")
    for tag in tags or ():
        if not isinstance(tag, Mapping):
            raise TypeError(f"a key's tag is a dict, got {tag!r}")
    return keys


def _write(
    partitions: Partitions,
    keys: list[str],
    partition: str,
    fields: Mapping[str, PackedField],
    tags: Sequence[Tag] | None,
) -> KVBatchMeta:
    partitions.write(partition, keys, fields, tags)
    stored, names = partitions.describe(partition, keys)
    # A key may be gone again: verl's trainer clears a prompt as soon as its tag says "finished".
    # The put has succeeded all the same, so such a key is described by what was written.
    written = zip(keys, tags or [{}] * len(keys), strict=True)
    now = [stored.get(key, dict(tag)) for key, tag in written]
    return _meta_of(keys, now, partition, sorted({*names, *fields}))


@offloaded_for_many_rows  # It copies each tag.
def _meta_of(keys: list[str], tags: list[Tag], partition: str, names: list[str]) -> KVBatchMeta:
    return KVBatchMeta(keys, tags, partition, names)


def batch_get(
    partitions: Partitions,
    keys: Iterable[str] | str,
    partition: str,
    select_fields: Iterable[str] | str | None,
) -> TensorDict:
    keys = _some_keys(keys)
    wanted = None if select_fields is None else listed("field's name", select_fields)
    if wanted and all(wanted):
        try:
            fields = partitions.read(partition, keys, wanted)
        except KeyError:
            pass  # verl also asks for fields that only some algorithms write, and expects the rest.
        else:
            return offload(lambda: unpack(fields, len(keys)))
    _, common = describe(partitions, keys, partition)
    names = [name for name in common if wanted is None or name in wanted]
    if not names:
        which = "no field" if wanted is None else f"none of the fields {wanted}"
        raise ValueError(f"{which} is ready in all these keys of partition {partition!r}")
    return read(partitions, keys, partition, names)


def describe(
    partitions: Partitions, keys: Iterable[str] | str, partition: str
) -> tuple[list[Tag], list[str]]:
    """Returns each key's tag, and the fields that all have. Raises ValueError for an absent key."""
    keys = _some_keys(keys)
    tags, names = partitions.describe(partition, keys)
    if absent := [key for key in keys if key not in tags]:
        raise ValueError(
            f"{len(absent)} of the keys were not found in partition {partition!r}, "
            f"such as {absent[0]!r}"
        )
    return [tags[key] for key in keys], names


def read(
    partitions: Partitions, keys: list[str], partition: str, names: Sequence[str]
) -> TensorDict:
    try:
        fields = partitions.read(partition, keys, names)
    except KeyError as error:
        raise ValueError(f"a key was not found in partition {partition!r}: {error}") from None
    return offload(lambda: unpack(fields, len(keys)))


def batch_get_by_meta(
    partitions: Partitions, meta: KVBatchMeta, select_fields: Iterable[str] | str | None
) -> TensorDict:
    if meta.partition_id is None:
        raise ValueError("the KVBatchMeta has no partition_id")
    if select_fields is None:
        return batch_get(partitions, meta.keys, meta.partition_id, meta.fields)
    wanted = listed("field's name", select_fields)
    if unknown := [name for name in wanted if name not in (meta.fields or ())]:
        raise ValueError(f"{unknown} are not among the KVBatchMeta's fields, {meta.fields}")
    return batch_get(partitions, meta.keys, meta.partition_id, wanted)


def list_tags(partitions: Partitions, partition: str | None) -> dict[str, dict[str, Tag]]:
    names = partitions.names() if partition is None else [partition]
    return {name: tags for name in names if (tags := partitions.tags(name)) is not None}


def clear(partitions: Partitions, keys: Iterable[str] | str, partition: str) -> None:
    partitions.delete(partition, listed("key", keys))
