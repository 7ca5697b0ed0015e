"""The part of TransferQueue's low-level client through which verl's workers read and write."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict, TensorDictBase

from tdserve.transfer_queue import _operations, _session
from tdserve.transfer_queue._meta import BatchMeta
from tdserve.transfer_queue._partitions import Partitions


class TransferQueueClient:
    """Reads and writes the rows that a `BatchMeta` names. Get it from `get_client`.

    It has only what verl's `tqbridge` calls, and the blocking forms of that.

    Example:
        >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1)})
        >>> rows = tq.get_client().kv_retrieve_meta(["a"], "train")
        >>> tq.get_client().get_data(rows)["reward"]
        tensor([1])
    """

    def kv_retrieve_meta(
        self, keys: Iterable[str] | str, partition_id: str, create: bool = False
    ) -> BatchMeta:
        """Looks up keys, with their tags and the fields that they all have.

        An absent key raises ValueError, unless `create` is set, which makes an empty row for it.

        Example:
            >>> tq.get_client().kv_retrieve_meta(["a", "b"], "train", create=True).size
            2
        """
        return _retrieve(_session.partitions(), keys, partition_id, create)

    async def async_kv_retrieve_meta(
        self, keys: Iterable[str] | str, partition_id: str, create: bool = False
    ) -> BatchMeta:
        """As `kv_retrieve_meta`, without blocking the event loop.

        Example:
            >>> asyncio.run(tq.get_client().async_kv_retrieve_meta("a", "train", create=True)).size
            1
        """
        return await _session.run_async(_retrieve, keys, partition_id, create)

    def kv_retrieve_keys(self, global_indexes: Iterable[str] | str, partition_id: str) -> list[str]:
        """Returns the keys that the `global_indexes` of a `BatchMeta` stand for. Makes no call.

        Example:
            >>> rows = tq.get_client().kv_retrieve_meta(["a"], "train", create=True)
            >>> tq.get_client().kv_retrieve_keys(rows.global_indexes, "train")
            ['a']
        """
        return _operations.listed("global index", global_indexes)

    async def async_kv_retrieve_keys(
        self, global_indexes: Iterable[str] | str, partition_id: str
    ) -> list[str]:
        """As `kv_retrieve_keys`.

        Example:
            >>> rows = tq.get_client().kv_retrieve_meta(["a"], "train", create=True)
            >>> asyncio.run(tq.get_client().async_kv_retrieve_keys(rows.global_indexes, "train"))
            ['a']
        """
        return self.kv_retrieve_keys(global_indexes, partition_id)

    def get_data(self, metadata: BatchMeta) -> TensorDict:
        """Returns the fields of these rows, as `kv_batch_get` does. Without any, it has no rows.

        Example:
            >>> tq.get_client().get_data(tq.BatchMeta()).batch_size
            torch.Size([0])
        """
        return _get(_session.partitions(), metadata)

    async def async_get_data(self, metadata: BatchMeta) -> TensorDict:
        """As `get_data`, without blocking the event loop.

        Example:
            >>> asyncio.run(tq.get_client().async_get_data(tq.BatchMeta())).batch_size
            torch.Size([0])
        """
        return await _session.run_async(_get, metadata)

    def put(
        self, data: TensorDictBase, metadata: BatchMeta | None = None, **others: Any
    ) -> BatchMeta:
        """Writes fields to these rows, and returns the rows with those fields added.

        It writes no tags. Rows without keys, which TransferQueue makes if it is given a
        `partition_id` in place of `metadata`, are not supported.

        Raises:
            ValueError: Some rows have been cleared. They stay so, and the others are written.

        Example:
            >>> rows = tq.get_client().kv_retrieve_meta(["a"], "train", create=True)
            >>> tq.get_client().put(TensorDict({"reward": torch.ones(1)}, [1]), rows).field_names
            ['reward']
        """
        return _put(_session.partitions(), data, metadata, others)

    async def async_put(
        self, data: TensorDictBase, metadata: BatchMeta | None = None, **others: Any
    ) -> BatchMeta:
        """As `put`, without blocking the event loop.

        Example:
            >>> rows = tq.get_client().kv_retrieve_meta(["a"], "train", create=True)
            >>> data = TensorDict({"reward": torch.ones(1)}, [1])
            >>> asyncio.run(tq.get_client().async_put(data, rows)).field_names
            ['reward']
        """
        return await _session.run_async(_put, data, metadata, others)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"tdserve's TransferQueueClient has no {name!r}: it has only what verl calls. Use "
                "the kv_ functions, or tdserve's own queues for consumers and samplers"
            )


def get_client() -> TransferQueueClient:
    """Returns the low-level client, which uses this process's connection.

    Example:
        >>> tq.get_client().kv_retrieve_meta("a", "train", create=True).partition_ids
        ['train']
    """
    return TransferQueueClient()


def _retrieve(
    partitions: Partitions, keys: Iterable[str] | str, partition: str, create: bool
) -> BatchMeta:
    keys = _operations.listed("key", keys)
    if create:
        partitions.write(partition, _operations.distinct_keys(keys), {}, None)
    tags, names = _operations.describe(partitions, keys, partition)
    return BatchMeta(keys, [partition] * len(keys), field_names=names, custom_meta=tags)


def _get(partitions: Partitions, meta: BatchMeta) -> TensorDict:
    if not meta or not meta.field_names:
        return TensorDict(batch_size=[0])
    return _operations.read(partitions, meta.global_indexes, _partition_of(meta), meta.field_names)


def _put(
    partitions: Partitions, data: TensorDictBase, meta: BatchMeta | None, others: dict[str, Any]
) -> BatchMeta:
    if meta is None or any(value is not None for value in others.values()):
        raise NotImplementedError("put takes only data and a BatchMeta; for new rows, kv_batch_put")
    partition = _partition_of(meta)
    keys = _operations.distinct_keys(meta.global_indexes)
    fields = _operations.pack_batch(data, len(meta))
    # A cleared row must not come back: without its tag, verl would never clear it again.
    if gone := partitions.write_to_present(partition, keys, fields):
        raise ValueError(
            f"{gone} of the {len(meta)} rows are no longer in partition {partition!r}; "
            "only the others were written"
        )
    return dataclasses.replace(meta, field_names=[*meta.field_names, *fields])


def _partition_of(meta: BatchMeta) -> str:
    partitions = sorted(set(meta.partition_ids))
    if len(partitions) != 1:
        raise ValueError(f"a BatchMeta needs rows, all of one partition, but it has {partitions}")
    return partitions[0]
