"""The key-value functions, under TransferQueue's names and with its arguments."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase

from tdserve.transfer_queue import _operations
from tdserve.transfer_queue._meta import KVBatchMeta
from tdserve.transfer_queue._session import partitions, run_async


def kv_put(
    key: str,
    partition_id: str,
    fields: TensorDictBase | Mapping[str, Any] | None = None,
    tag: dict[str, Any] | None = None,
    data_parser: None = None,
) -> KVBatchMeta:
    """As `kv_batch_put`, for one key.

    Args:
        key: The row.
        partition_id: Its partition.
        fields: A dict with the row's own values, or a TensorDict with one row.
        tag: Entries to merge into its tag.
        data_parser: Not supported.

    Example:
        >>> tq.kv_put("a", "train", {"input_ids": torch.tensor([1, 2])}, {"score": 0.5}).fields
        ['input_ids']
    """
    return _operations.put(partitions(), key, partition_id, fields, tag, data_parser)


def kv_batch_put(
    keys: Iterable[str],
    partition_id: str,
    fields: TensorDictBase | None = None,
    tags: Sequence[dict[str, Any]] | None = None,
    data_parser: None = None,
) -> KVBatchMeta:
    """Adds or overwrites fields and tags of these keys in one commit, creating what is absent.

    Returns the keys with their whole tags, and all the fields that they now have in common.

    Args:
        keys: The rows, each once.
        partition_id: Their partition.
        fields: A TensorDict with a row for each key. The keys' other fields stay.
        tags: A dict for each key, which is merged into its tag.
        data_parser: Not supported.

    Raises:
        ValueError: There are neither fields nor tags, or not as many as keys.
        TypeError: A value cannot be stored without pickling it.

    Example:
        >>> fields = TensorDict({"reward": torch.tensor([0.5, 1.0])}, batch_size=[2])
        >>> meta = tq.kv_batch_put(["a", "b"], "train", fields, [{"step": 1}, {"step": 2}])
        >>> tq.kv_batch_put(["b"], "train", tags=[{"done": True}]).tags
        [{'step': 2, 'done': True}]
    """
    return _operations.batch_put(partitions(), keys, partition_id, fields, tags, data_parser)


def kv_batch_get(
    keys: Iterable[str] | str, partition_id: str, select_fields: Iterable[str] | str | None = None
) -> TensorDict:
    """Returns the fields that all these keys have, on the host, with a row for each key.

    Rows that are tensors with dimensions come as a nested tensor, even if they are equally long.

    Args:
        keys: One key or several.
        partition_id: Their partition.
        select_fields: Only these. One that some key lacks is left out, which verl relies on.

    Raises:
        ValueError: A key or the partition is absent, or no field is left.

    Example:
        >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1), "text": "yes"})
        >>> tq.kv_batch_get(["a"], "train", ["reward", "values"]).to_dict()
        {'reward': tensor([1])}
    """
    return _operations.batch_get(partitions(), keys, partition_id, select_fields)


def kv_batch_get_by_meta(
    meta: KVBatchMeta, select_fields: Iterable[str] | str | None = None
) -> TensorDict:
    """As `kv_batch_get`, for the keys and fields of `meta`, or for some of its fields.

    Example:
        >>> tq.kv_batch_get_by_meta(tq.kv_put("a", "train", {"reward": torch.tensor(1)}))["reward"]
        tensor([1])
    """
    return _operations.batch_get_by_meta(partitions(), meta, select_fields)


def kv_list(partition_id: str | None = None) -> dict[str, dict[str, dict[str, Any]]]:
    """Returns the tag of each key, oldest first, for one partition or for each.

    Each partition is read at one moment. One that has never been written is left out.

    Example:
        >>> meta = tq.kv_put("a", "train", tag={"status": "pending"})
        >>> tq.kv_list()
        {'train': {'a': {'status': 'pending'}}}
    """
    return _operations.list_tags(partitions(), partition_id)


def kv_clear(keys: Iterable[str] | str, partition_id: str) -> None:
    """Removes keys, with their fields and tags, in one commit. Absent ones are ignored.

    Example:
        >>> meta = tq.kv_put("a", "train", tag={"status": "pending"})
        >>> tq.kv_clear(["a", "b"], "train")
        >>> tq.kv_list()
        {'train': {}}
    """
    _operations.clear(partitions(), keys, partition_id)


async def async_kv_put(
    key: str,
    partition_id: str,
    fields: TensorDictBase | Mapping[str, Any] | None = None,
    tag: dict[str, Any] | None = None,
    data_parser: None = None,
) -> KVBatchMeta:
    """As `kv_put`, without blocking the event loop.

    Example:
        >>> asyncio.run(tq.async_kv_put("a", "train", tag={"status": "running"})).keys
        ['a']
    """
    return await run_async(_operations.put, key, partition_id, fields, tag, data_parser)


async def async_kv_batch_put(
    keys: Iterable[str],
    partition_id: str,
    fields: TensorDictBase | None = None,
    tags: Sequence[dict[str, Any]] | None = None,
    data_parser: None = None,
) -> KVBatchMeta:
    """As `kv_batch_put`, without blocking the event loop.

    Example:
        >>> asyncio.run(tq.async_kv_batch_put(["a", "b"], "train", tags=[{}, {}])).size
        2
    """
    return await run_async(_operations.batch_put, keys, partition_id, fields, tags, data_parser)


async def async_kv_batch_get(
    keys: Iterable[str] | str, partition_id: str, select_fields: Iterable[str] | str | None = None
) -> TensorDict:
    """As `kv_batch_get`, without blocking the event loop.

    Example:
        >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1)})
        >>> asyncio.run(tq.async_kv_batch_get("a", "train"))["reward"]
        tensor([1])
    """
    return await run_async(_operations.batch_get, keys, partition_id, select_fields)


async def async_kv_batch_get_by_meta(
    meta: KVBatchMeta, select_fields: Iterable[str] | str | None = None
) -> TensorDict:
    """As `kv_batch_get_by_meta`, without blocking the event loop.

    Example:
        >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1)})
        >>> asyncio.run(tq.async_kv_batch_get_by_meta(meta))["reward"]
        tensor([1])
    """
    return await run_async(_operations.batch_get_by_meta, meta, select_fields)


async def async_kv_list(partition_id: str | None = None) -> dict[str, dict[str, dict[str, Any]]]:
    """As `kv_list`, without blocking the event loop.

    Example:
        >>> asyncio.run(tq.async_kv_list())
        {}
    """
    return await run_async(_operations.list_tags, partition_id)


async def async_kv_clear(keys: Iterable[str] | str, partition_id: str) -> None:
    """As `kv_clear`, without blocking the event loop.

    Example:
        >>> asyncio.run(tq.async_kv_clear("a", "train"))
    """
    await run_async(_operations.clear, keys, partition_id)
