"""The partitions of one namespace, each of which is a queue with no consumers.

A row has these columns:

    "key"              its key
    ("tags", NAME)     each tag. Being a column, it is merged by the server, so writers never race.
    ("fields", NAME)   the outline of each field; see `_fields`
    ("bytes", NAME)    that field's bytes

Selecting "tags" or "fields" fails for a row that has no column under it, so every row also has one
with the empty name under each.
"""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, lazy_stack

from tdserve._client import Client
from tdserve._codec._stacks import singles, stack_of
from tdserve._errors import NameNotFoundError
from tdserve._handles._remote import RemoteTensorDict
from tdserve._queues._conditions import col
from tdserve._queues._queue import Queue
from tdserve._scheduling import offloaded_if
from tdserve.transfer_queue._fields import PackedField
from tdserve.transfer_queue._values import Packer, value_of

Tag: TypeAlias = dict[str, Any]

_KEY, _TAGS, _FIELDS, _BYTES = "key", "tags", "fields", "bytes"
_PLACEHOLDER = ""
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")
# A lone None in a write stands for no column, so a tag that is None is written as this.
_NONE = {"~": "none"}
_MAX_ROWS_ON_LOOP = 64  # For fewer, a hop to a thread would cost about as much as the work.

# For a function whose first argument has an item for each row.
offloaded_for_many_rows = offloaded_if(lambda rows, *_: len(rows) > _MAX_ROWS_ON_LOOP)


class Partitions:
    """Reads and writes through `client`.

    Many threads or tasks may use it. Its handles refer to queues by name, and so stay valid when
    another process deletes a queue and makes it again.

    Attributes:
        claim_name: Where the run that owns the namespace keeps its id; see `_session`.
        run_id: The run that this process takes part in, which is the first that it has seen.
    """

    def __init__(self, client: Client, namespace: str) -> None:
        self.client = client
        self.namespace = namespace
        self.claim_name = f"{namespace}.run"  # It has no "/", so it is no namespace's partition.
        self.run_id: str | None = None
        self._queues: dict[str, Queue] = {}

    def claimed_by(self) -> str | None:
        """Returns the id of the run that owns the namespace now, if one does."""
        try:
            return str(self.client[self.claim_name].fetch()["id"])
        except NameNotFoundError:
            return None

    def name_of(self, partition: str) -> str:
        if not isinstance(partition, str):
            raise TypeError(f"partition_id is a string, got {partition!r}")
        return f"{self.namespace}/{partition}"

    def names(self) -> list[str]:
        prefix = self.name_of("")
        return [name.removeprefix(prefix) for name in self.client if name.startswith(prefix)]

    def write(
        self,
        partition: str,
        keys: list[str],
        fields: Mapping[str, PackedField],
        tags: Sequence[Tag] | None,
    ) -> None:
        """Creates or changes the rows in one commit, so a tag never shows before its fields."""
        columns = _columns_of(keys, fields, tags)
        try:
            self._queue(partition).update(keys, columns, create=True)
        except NameNotFoundError:
            # verl's agents are still generating when its trainer closes. If they made the partition
            # again, nobody would delete it, and its keys would keep the next run from beginning.
            if self.run_id is not None and self.claimed_by() != self.run_id:
                raise RuntimeError(
                    f"this process's run in the namespace {self.namespace!r} has ended, or the "
                    "server has lost it; call close() before joining another"
                ) from None
            self._open(partition, key=_KEY, consumers=[]).update(keys, columns, create=True)

    def write_to_present(
        self, partition: str, keys: list[str], fields: Mapping[str, PackedField]
    ) -> int:
        """As `write`, but skips the keys that are absent, and returns how many those are."""
        columns = _columns_of(keys, fields, None)
        try:
            return self._queue(partition).update(keys, columns).skipped_count
        except NameNotFoundError:
            return len(keys)

    def read(self, partition: str, keys: list[str], names: Sequence[str]) -> dict[str, PackedField]:
        """Reads at one moment. Raises KeyError unless all the rows are there with these fields."""
        select = [(group, name) for name in names for group in (_FIELDS, _BYTES)]
        rows = _fetched(self._queue(partition).rows(keys, select=select))
        return {
            name: PackedField.of_columns(rows.get((_FIELDS, name)), rows.get((_BYTES, name)))
            for name in names
        }

    def describe(self, partition: str, keys: list[str]) -> tuple[dict[str, Tag], list[str]]:
        """Returns the tags of the keys that are there, and the fields that all of those have."""
        try:
            result = self._present_rows(partition, keys, [_TAGS, _FIELDS])
        except NameNotFoundError:
            return {}, []
        try:
            paths: list[Any] = list(result.keys(include_nested=True))
            tags = result.exclude(_FIELDS).fetch()
        finally:
            result.release()
        names = [path[1] for path in paths if isinstance(path, tuple) and path[0] == _FIELDS]
        return _tags_by_key(tags), sorted(set(names) - {_PLACEHOLDER})

    def field_names(self, partition: str, keys: list[str]) -> dict[str, tuple[str, ...]]:
        """Returns the fields of each of the keys that are there."""
        rows = _fetched(self._present_rows(partition, keys, [_FIELDS]))
        return {key: tuple(fields) for key, fields in _by_key(rows, _FIELDS).items()}

    def tags(self, partition: str) -> dict[str, Tag] | None:
        """Returns every row's tags as of one moment, oldest first, or None for no partition."""
        try:
            rows = _fetched(self._queue(partition).rows(select=[_TAGS]))
        except NameNotFoundError:
            return None
        return _tags_by_key(rows)

    def count(self, partition: str) -> int:
        try:
            return self._queue(partition).counts().rows
        except NameNotFoundError:
            return 0

    def delete(self, partition: str, keys: list[str]) -> None:
        with contextlib.suppress(NameNotFoundError):
            self._queue(partition).delete(keys)

    def delete_all(self) -> None:
        for partition in self.names():
            with contextlib.suppress(NameNotFoundError):
                self.client.delete(self.name_of(partition))

    def _present_rows(self, partition: str, keys: list[str], select: list[str]) -> RemoteTensorDict:
        queue = self._queue(partition)
        try:
            return queue.rows(keys, select=select)
        except KeyError:  # This way skips absent keys, but makes the server test every row.
            return queue.where(col(_KEY).isin(keys), select=select)

    def _queue(self, partition: str) -> Queue:
        """Never creates one, so that a read leaves no trace and needs only a read-only token."""
        return self._queues.get(self.name_of(partition)) or self._open(partition)

    def _open(self, partition: str, **settings: Any) -> Queue:
        name = self.name_of(partition)
        queue = self.client.queue(name, **settings)
        if self.run_id is None and (run_id := self.claimed_by()) is not None:
            self.run_id = run_id
        self._queues[name] = queue
        return queue


def _fetched(result: RemoteTensorDict) -> Any:
    try:
        return result.fetch()
    finally:
        result.release()


@offloaded_for_many_rows
def _columns_of(
    keys: list[str], fields: Mapping[str, PackedField], tags: Sequence[Tag] | None
) -> TensorDict:
    count = len(keys)
    placeholder = {_PLACEHOLDER: NonTensorData(data=True, batch_size=[count])}
    outlines, data = dict(placeholder), {}
    for name, field in fields.items():
        outlines[checked_name("field", name)], data[name] = field.columns()
    columns = {_TAGS: _tag_columns(tags or [{}] * count), _FIELDS: outlines, _BYTES: data}
    return TensorDict(columns, batch_size=[count])


def _tag_columns(tags: Sequence[Tag]) -> Any:
    rows = [
        {_PLACEHOLDER: True}
        | {checked_name("tag", name): _cell_of(name, tag[name]) for name in tag}
        for tag in tags
    ]
    if all(row.keys() == rows[0].keys() for row in rows):
        return {name: stack_of((row[name] for row in rows), [len(rows)]) for name in rows[0]}
    return lazy_stack(
        [TensorDict(dict(zip(row, singles(row.values()), strict=True))) for row in rows]
    )


def checked_name(what: str, name: Any) -> str:
    """Returns the name of a field or tag, or raises if no column can have it."""
    if not isinstance(name, str):
        raise TypeError(f"the name of a {what} is a string, got {name!r}")
    if name == _PLACEHOLDER:
        raise ValueError(f"the name of a {what} cannot be empty")
    return name


def _cell_of(name: str, value: Any) -> Any:
    try:
        return _NONE if value is None else Packer(sys.maxsize).outline_of(value)
    except TypeError as error:
        raise TypeError(f"tag {name!r}: {error}") from None
    except RecursionError:
        raise TypeError(f"tag {name!r}: it holds itself, or nests too deeply") from None


@offloaded_for_many_rows
def _tags_by_key(rows: TensorDict) -> dict[str, Tag]:
    return {
        key: {
            name: None if cell == _NONE else value_of(cell, _NO_BYTES)
            for name, cell in cells.items()
        }
        for key, cells in _by_key(rows, _TAGS).items()
    }


def _by_key(rows: TensorDict, group: str) -> dict[str, dict[str, Any]]:
    """Returns each row's cells in the non-tensor columns under `group`."""
    if not len(rows):
        return {}
    columns = rows.get(group)
    if isinstance(columns, LazyStackedTensorDict):  # The rows differ in which they have.
        cells = [{name: cell.data for name, cell in row.items()} for row in columns.tensordicts]
    else:
        values = {name: column.tolist() for name, column in columns.items()}
        cells = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    for row in cells:
        del row[_PLACEHOLDER]
    return dict(zip(rows.get(_KEY).tolist(), cells, strict=True))
