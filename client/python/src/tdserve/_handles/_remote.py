"""RemoteTensorDict: views, operations that give other handles, and writes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import torch
from tensordict import NonTensorStack

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import NestedKey, as_entry, as_tensordict, is_key, key_message, path_of
from tdserve._codec._outputs import content_of
from tdserve._handles import _key_sets
from tdserve._handles._groups import Groups
from tdserve._handles._handle import Handle, row_step
from tdserve._handles._reader import Reader
from tdserve._proto import service as pb
from tdserve._transport._connection import to_ms


@dataclass(frozen=True)
class UpdatedRows:
    version: int
    skipped_count: int  # Ids whose rows had been dropped.


class RemoteTensorDict(Reader):
    """A handle to a tensordict on a server, with the methods of `tensordict.TensorDict`.

    `get`, `remote[key]`, `fetch` and `sample` download data; every other read returns metadata or
    another handle. A handle is one of three things:

    - A name, from a client. It sees the newest version at each call.
    - A result, from `split_keys`, `unflatten_keys`, `flatten_keys`, `group_by` or `snapshot`. It
      stays on the server while a handle to it lives. Writing to it never affects its source.
    - A read-only view of either, from `at`, `select`, `exclude` or `remote[rows]`. Making one costs
      no call, so a bad key or row is reported when it is read.

    Every write is atomic and takes an `expected_version`, with which it raises
    VersionConflictError unless the name has that version. Handles can be used from many threads.
    """

    def __init__(
        self,
        handle: Handle,
        on_exit: Callable[[bool], object] | None = None,
        written_version: int | None = None,
    ) -> None:
        super().__init__(handle)
        self._written_version = written_version
        self._on_exit = on_exit  # Told whether the `with` block succeeded.

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTensorDict, (self._handle, None, self._written_version)

    @property
    def written_version(self) -> int | None:
        """The version that the `put` or `save_as` which returned this handle made; otherwise None.

        It makes no call. `version` asks for the newest, which may already be another writer's.

        Example:
            >>> mine = client.put("weights", state_dict).written_version
            >>> client.wait("weights", newer_than=mine)  # Returns once someone else has written.
        """
        return self._written_version

    def __enter__(self) -> "RemoteTensorDict":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._on_exit is not None:
            self._on_exit(error_type is None)
        elif not self._handle.view.steps:
            self.release()

    def release(self) -> None:
        """Frees a result now, for all its handles and views. Does nothing for a name."""
        if self._handle.lease is not None:
            self._handle.lease.release()

    # Views.

    @overload
    def __getitem__(
        self, index: int | slice | list[Any] | range | torch.Tensor
    ) -> "RemoteTensorDict": ...
    @overload
    def __getitem__(self, index: Any) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """Downloads the entry at a key, or returns a view of some rows."""
        if not is_key(index):
            return self._then(row_step(index))
        entry = self.get(index)
        if entry is None:
            raise KeyError(f"key {index!r} not found in tensordict {self.name!r}")
        return content_of(entry)

    def __iter__(self) -> Iterator["RemoteTensorDict"]:
        return (self[row] for row in range(len(self)))

    def at(self, key: NestedKey) -> "RemoteTensorDict":
        """Returns a view of a nested tensordict."""
        return self._then(pb.Step(at=key_message(key)))

    def select(self, *keys: NestedKey, strict: bool = True) -> "RemoteTensorDict":
        select = pb.Step.Select(keys=map(key_message, keys), allow_missing=not strict)
        return self._then(pb.Step(select=select))

    def exclude(self, *keys: NestedKey) -> "RemoteTensorDict":
        return self._then(pb.Step(exclude=pb.Step.Exclude(keys=map(key_message, keys))))

    def _then(self, step: pb.Step) -> "RemoteTensorDict":
        return RemoteTensorDict(self._handle.then(step))

    # Operations whose outcome stays on the server.

    def snapshot(self) -> "RemoteTensorDict":
        """Pins the present content. Leaving a `with` block on it releases it."""
        return RemoteTensorDict(self._handle.snapshot())

    def save_as(
        self, name: str, *, expected_version: int | None = None, ttl: float | None = None
    ) -> "RemoteTensorDict":
        """Gives the present content a lasting name, sharing its storage. Options are `put`'s."""
        request = pb.SaveAsRequest(
            view=self._handle.view, name=name, expected_version=expected_version, ttl_ms=to_ms(ttl)
        )
        self._handle.check_can_save_as(name)
        reply = self._handle.connection.unary(request, pb.SaveAsResponse)
        return RemoteTensorDict(self._handle.to_name(name), written_version=reply.version)

    def split_keys(
        self,
        *key_sets: _key_sets.KeySet,
        inplace: bool = False,
        default: Any = None,
        strict: bool = True,
        reproduce_struct: bool = False,
        expected_version: int | None = None,
    ) -> tuple["RemoteTensorDict", ...]:
        """Returns a handle per key set, and one to the remainder.

        A callable runs here, once per leaf of one version, on a tensor that has the leaf's shape,
        dtype and device but no data.
        """
        source = self._handle
        info, entries = pb.TensorDictInfo(), list[pb.EntryInfo]()
        if any(map(_key_sets.is_predicate, key_sets)):
            source = source if inplace else source.snapshot()
            info, entries = source.describe()
            expected_version = info.version if expected_version is None else expected_version
        request = pb.SplitKeysRequest(
            view=source.view,
            key_sets=_key_sets.to_messages(key_sets, entries, info.device),
            allow_missing=not strict,
            default_value=None if strict or default is None else Encoded(as_entry(default)).whole(),
            reproduce_struct=reproduce_struct,
            inplace=inplace,
            expected_version=expected_version,
        )
        results = source.connection.unary(request, pb.SplitKeysResponse).parts
        parts = tuple(RemoteTensorDict(source.to_result(result)) for result in results)
        return (*parts, self) if inplace else parts

    def unflatten_keys(
        self, separator: str = ".", inplace: bool = False, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """Nests the entries whose names hold `separator`.

        As a context manager, it writes the block's changes back atomically. That raises
        VersionConflictError if someone else wrote meanwhile.
        """
        return self._rename(False, separator, inplace, expected_version)

    def flatten_keys(
        self, separator: str = ".", inplace: bool = False, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """The reverse of `unflatten_keys`, and a context manager like it."""
        return self._rename(True, separator, inplace, expected_version)

    def _rename(
        self, flatten: bool, separator: str, inplace: bool, expected_version: int | None
    ) -> "RemoteTensorDict":
        source = self._handle
        request = (pb.FlattenKeysRequest if flatten else pb.UnflattenKeysRequest)(
            view=source.view,
            separator=separator,
            inplace=inplace,
            expected_version=expected_version,
        )
        response_type: Any = pb.FlattenKeysResponse if flatten else pb.UnflattenKeysResponse
        result = source.connection.unary(request, response_type).result
        if inplace:
            self._on_exit = self._on_exit or _do_nothing  # A `with` block must not release it.
            return self
        write_back = pb.WriteBackRequest(
            source=source.view,
            source_version=result.version,
            result_name=result.name,
            flattened=flatten,
            separator=separator,
        )
        return RemoteTensorDict(source.to_result(result), partial(_write_back, source, write_back))

    def group_by(self, key: NestedKey) -> tuple[torch.Tensor | list[Any], Groups]:
        """Returns the sorted distinct values of an entry, and a handle to each one's rows."""
        request = pb.GroupByRequest(view=self._handle.view, key=key_message(key))
        results: list[Handle] = []

        def keep(first: pb.GroupByResponse) -> None:
            results[:] = map(self._handle.to_result, (first.rows, first.indices))

        values, offsets = self._handle.download(request, pb.GroupByResponse, None, keep)
        rows, indices = map(RemoteTensorDict, results)
        if isinstance(values, NonTensorStack):
            values = [_hashable(value) for value in values.tolist()]
        return values, Groups(rows, offsets, indices)

    # Writes.

    def set(
        self, key: NestedKey, item: Any, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """Adds or replaces an entry."""
        request = pb.SetRequest(
            name=self._handle.writable_name(),
            key=key_message(key),
            expected_version=expected_version,
        )
        path = path_of(key)
        self._handle.connection.upload(request, Encoded(as_entry(item, path), path), pb.SetResponse)
        return self

    def __setitem__(self, index: Any, item: Any) -> None:
        if is_key(index):
            self.set(index, item)
        else:
            self.set_rows(index, item)

    def set_rows(
        self, rows: Any, values: Any, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """`remote[rows] = values`: overwrites, in those rows, the entries that `values` has.

        They must be stored, with the same dtypes and shapes; only a jagged row may change length.
        """
        name = self._handle.writable_name()
        request = pb.SetRowsRequest(
            name=name, rows=row_step(rows), expected_version=expected_version
        )
        self._handle.connection.upload(request, Encoded(as_tensordict(values)), pb.SetRowsResponse)
        return self

    def update_rows(
        self, ids: Any, values: Any, *, expected_version: int | None = None
    ) -> UpdatedRows:
        """As `set_rows`, by the ids that `append` and `sample` give. Dropped rows are skipped."""
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not isinstance(ids, list) or any(isinstance(row_id, bool) for row_id in ids):
            raise TypeError("ids are a sequence of integers; for a mask, use set_rows")
        request = pb.UpdateRowsRequest(
            name=self._handle.writable_name(),
            ids=ids,
            expected_version=expected_version,
        )
        value = Encoded(as_tensordict(values))
        reply = self._handle.connection.upload(request, value, pb.UpdateRowsResponse)
        return UpdatedRows(reply.version, reply.skipped_count)

    def take(
        self, count: int, *, timeout: float | None = None, save_as: str | None = None
    ) -> "RemoteTensorDict":
        """Waits for `count` rows, and removes and returns the first. No two calls get the same row.

        The rows are a result, and so are lost if this process dies, unless `save_as` names them.
        Raises TimeoutError after `timeout` seconds.
        """
        source = self._handle
        request = pb.TakeRequest(name=source.writable_name(), count=count, save_as=save_as)
        if save_as is not None:
            source.check_can_save_as(save_as)
        reply = source.connection.wait(request, timeout, pb.TakeResponse)
        if not reply.HasField("result"):
            return RemoteTensorDict(source.to_name(request.save_as))
        source.connection.channel().acknowledge(reply.result.name)
        return RemoteTensorDict(source.to_result(reply.result))

    def update(
        self, input_dict_or_td: Any, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """Sets every entry of a tensordict or dict, merging nested ones."""
        name = self._handle.writable_name()
        request = pb.UpdateRequest(name=name, expected_version=expected_version)
        value = Encoded(as_tensordict(input_dict_or_td))
        self._handle.connection.upload(request, value, pb.UpdateResponse)
        return self

    def del_(self, key: NestedKey, *, expected_version: int | None = None) -> "RemoteTensorDict":
        request = pb.DeleteKeyRequest(
            name=self._handle.writable_name(),
            key=key_message(key),
            expected_version=expected_version,
        )
        self._handle.connection.unary(request, pb.DeleteKeyResponse)
        return self

    def __delitem__(self, key: NestedKey) -> None:
        self.del_(key)

    def lock_(self) -> "RemoteTensorDict":
        """Blocks key changes, put, append and take; in a `with` block, until it ends."""
        return self._set_lock(True)

    def unlock_(self) -> "RemoteTensorDict":
        return self._set_lock(False)

    def _set_lock(self, locked: bool) -> "RemoteTensorDict":
        request = pb.SetLockRequest(name=self._handle.writable_name(), locked=locked)
        was_locked = self._handle.connection.unary(request, pb.SetLockResponse).was_locked
        return RemoteTensorDict(self._handle, lambda _: self._set_lock(was_locked))


def group_by(
    tensordict: RemoteTensorDict, key: NestedKey
) -> tuple[torch.Tensor | list[Any], Groups]:
    """`tensordict.group_by`, for a handle."""
    return tensordict.group_by(key)


def _do_nothing(_: bool) -> None:
    pass


def _write_back(source: Handle, request: pb.WriteBackRequest, succeeded: bool) -> None:
    if succeeded:
        source.connection.unary(request, pb.WriteBackResponse)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
