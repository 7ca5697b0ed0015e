"""What verl passes between processes in place of a batch's data."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass
class KVBatchMeta:
    """Names some rows of a partition, and carries their tags. It makes no calls.

    It keeps copies of the tags and the `extra_info` that it is given.

    Attributes:
        keys: The rows, each once.
        tags: A dict for each key.
        partition_id: Where they lie.
        fields: The fields that are meant, or None for all.
        extra_info: Anything about the whole batch. It is never stored.

    Example:
        >>> len(tq.KVBatchMeta(keys=["a", "b"], tags=[{}, {}], partition_id="train"))
        2
    """

    keys: list[str] = field(default_factory=list)
    tags: list[dict[str, Any]] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.tags) != len(self.keys):
            raise ValueError(f"{len(self.keys)} keys, but {len(self.tags)} tags")
        for what, names in (("key", self.keys), ("field", self.fields or [])):
            if len(set(names)) < len(names):
                raise ValueError(f"a {what} is given twice")
        self.tags = [copy.deepcopy(tag) for tag in self.tags]
        self.extra_info = copy.deepcopy(self.extra_info)

    @property
    def size(self) -> int:
        """The number of keys.

        Example:
            >>> tq.KVBatchMeta(["a"], [{}]).size
            1
        """
        return len(self.keys)

    def __len__(self) -> int:
        """Returns the number of keys.

        Example:
            >>> len(tq.KVBatchMeta())
            0
        """
        return len(self.keys)

    def select_keys(self, keys_to_select: Sequence[str]) -> "KVBatchMeta":
        """Returns a batch of these keys, in this order. An unknown one raises RuntimeError.

        Example:
            >>> tq.KVBatchMeta(["a", "b"], [{"n": 1}, {"n": 2}]).select_keys(["b"]).tags
            [{'n': 2}]
        """
        tags = dict(zip(self.keys, self.tags, strict=True))
        if unknown := [key for key in keys_to_select if key not in tags]:
            raise RuntimeError(f"the key {unknown[0]!r} is not in this batch")
        keys = list(keys_to_select)
        return dataclasses.replace(self, keys=keys, tags=[tags[key] for key in keys])

    def reorder(self, indexes: Sequence[int]) -> None:
        """Moves the row at `indexes[i]` to position `i`.

        Example:
            >>> batch = tq.KVBatchMeta(["a", "b", "c"], [{}, {}, {}])
            >>> batch.reorder([2, 0, 1])
            >>> batch.keys
            ['c', 'a', 'b']
        """
        if sorted(map(int, indexes)) != list(range(len(self))):
            raise ValueError(f"indexes must have each of the {len(self)} positions once")
        self.keys = [self.keys[index] for index in indexes]
        self.tags = [self.tags[index] for index in indexes]

    def chunk(self, chunks: int) -> list["KVBatchMeta"]:
        """Splits it into that many batches. The first ones may have one more row.

        Example:
            >>> [part.keys for part in tq.KVBatchMeta(["a", "b", "c"], [{}, {}, {}]).chunk(2)]
            [['a', 'b'], ['c']]
        """
        return [
            dataclasses.replace(self, keys=self.keys[part], tags=self.tags[part])
            for part in _even_slices(len(self), chunks)
        ]

    @classmethod
    def concat(cls, data: Sequence["KVBatchMeta"]) -> "KVBatchMeta":
        """Joins batches. Raises ValueError if their partitions, fields or `extra_info` conflict.

        Example:
            >>> parts = [tq.KVBatchMeta(["a"], [{}]), tq.KVBatchMeta(["b"], [{}])]
            >>> tq.KVBatchMeta.concat(parts).keys
            ['a', 'b']
        """
        parts = [part for part in data if part]
        if not parts:
            return cls()
        first = parts[0]
        for part in parts:
            if part.partition_id != first.partition_id:
                raise ValueError(
                    f"the partitions differ: {first.partition_id!r} and {part.partition_id!r}"
                )
            if part.fields is not None:
                _check_same_fields(first.fields or [], part.fields)
        return cls(
            [key for part in parts for key in part.keys],
            [tag for part in parts for tag in part.tags],
            first.partition_id,
            first.fields,
            _merged(part.extra_info or {} for part in parts),
        )


@dataclass
class BatchMeta:
    """The form in which verl deals a batch out to its workers; see `TransferQueueClient`.

    Attributes:
        global_indexes: The rows. TransferQueue numbers them, but here they are their keys.
        partition_ids: Each row's partition.
        field_names: The fields to read, sorted.
        extra_info: Anything about the whole batch. It is never stored.
        custom_meta: Each row's tag, as it was when the rows were looked up.

    Example:
        >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1)})
        >>> tq.get_client().kv_retrieve_meta(["a"], "train").field_names
        ['reward']
    """

    global_indexes: list[str] = field(default_factory=list)
    partition_ids: list[str] = field(default_factory=list)
    field_names: list[str] = field(default_factory=list, kw_only=True)
    extra_info: dict[str, Any] = field(default_factory=dict, kw_only=True)
    custom_meta: list[dict[str, Any]] = field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        self.custom_meta = [dict(tag) for tag in self.custom_meta or [{}] * len(self)]
        if not len(self) == len(self.partition_ids) == len(self.custom_meta):
            raise ValueError("global_indexes, partition_ids and custom_meta differ in length")
        self.field_names = sorted(set(self.field_names))
        self.extra_info = dict(self.extra_info or {})

    @property
    def size(self) -> int:
        """The number of rows.

        Example:
            >>> tq.BatchMeta(["a"], ["train"]).size
            1
        """
        return len(self.global_indexes)

    def __len__(self) -> int:
        """Returns the number of rows.

        Example:
            >>> len(tq.BatchMeta())
            0
        """
        return len(self.global_indexes)

    def select_fields(self, field_names: Iterable[str]) -> "BatchMeta":
        """Returns the same rows, with those of these fields that it has.

        Example:
            >>> tq.BatchMeta(field_names=["x", "y"]).select_fields(["y", "z"]).field_names
            ['y']
        """
        return dataclasses.replace(self, field_names=list({*field_names} & {*self.field_names}))

    def chunk(self, chunks: int) -> list["BatchMeta"]:
        """Splits it into that many batches. The first ones may have one more row.

        Example:
            >>> [part.size for part in tq.BatchMeta(["a", "b", "c"], ["train"] * 3).chunk(2)]
            [2, 1]
        """
        return [
            dataclasses.replace(
                self,
                global_indexes=self.global_indexes[part],
                partition_ids=self.partition_ids[part],
                custom_meta=self.custom_meta[part],
            )
            for part in _even_slices(len(self), chunks)
        ]

    @classmethod
    def concat(cls, data: Sequence["BatchMeta"]) -> "BatchMeta":
        """Joins batches. Raises ValueError if their fields or `extra_info` conflict.

        Example:
            >>> tq.BatchMeta.concat([tq.BatchMeta(["a"], ["train"]), tq.BatchMeta()]).size
            1
        """
        parts = [part for part in data if part]
        for part in parts:
            _check_same_fields(parts[0].field_names, part.field_names)
        return cls(
            [key for part in parts for key in part.global_indexes],
            [partition for part in parts for partition in part.partition_ids],
            field_names=parts[0].field_names if parts else [],
            extra_info=_merged(part.extra_info for part in parts),
            custom_meta=[tag for part in parts for tag in part.custom_meta],
        )


def _even_slices(count: int, chunks: int) -> list[slice]:
    if chunks < 1:
        raise ValueError(f"chunks must be positive, got {chunks}")
    size, longer = divmod(count, chunks)
    starts = (part * size + min(part, longer) for part in range(chunks + 1))
    return [slice(start, end) for start, end in itertools.pairwise(starts)]


def _check_same_fields(first: list[str], other: list[str]) -> None:
    if differing := set(first) ^ set(other):
        raise ValueError(f"only some of the batches have the fields {sorted(differing)}")


def _merged(infos: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for info in infos:
        for name, value in info.items():
            if not _equal(merged.setdefault(name, value), value):
                raise ValueError(f"the batches differ in extra_info[{name!r}]")
    return merged


def _equal(one: Any, other: Any) -> bool:
    """Unlike `==`, it works on tensors and arrays at any depth."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(one[name], other[name]) for name in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_equal, one, other))
    return bool(one == other)
