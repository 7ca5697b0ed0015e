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
    """What `RemoteTensorDict.update_rows` has done.

    Attributes:
        version: The name's version after the call.
        skipped_count: How many of the ids were skipped because their rows had been dropped.

    Example:
        >>> done = client.append("replay", {"priority": torch.zeros(3)}, max_rows=2)
        >>> client["replay"].update_rows(done.ids, {"priority": torch.ones(3)}).skipped_count
        1
    """

    version: int
    skipped_count: int


class RemoteTensorDict(Reader):
    """A handle to a tensordict on a server, with the methods of `tensordict.TensorDict`.

    `get`, `remote[key]`, `fetch` and `sample` download data; every other read returns metadata or
    another handle. A handle is one of three things:

    - A name, from a client. It sees the newest version at each call.
    - A result, from `split_keys`, `unflatten_keys`, `flatten_keys`, `group_by`, `snapshot`, `take`
      or `Client.wait`. It stays on the server while a handle to it lives. Writing to it never
      affects its source.
    - A read-only view of either, from `at`, `select`, `exclude` or `remote[rows]`. Making one costs
      no call, so a bad key or row is reported when it is read.

    Any method or property that makes a call raises NameNotFoundError if the name or result has
    gone, and may raise the errors that `Client` lists.

    Every write is atomic, and raises ReadOnlyError through a view. A write that is given an
    `expected_version` raises VersionConflictError unless the name has that version. Handles can be
    used from many threads.

    Example:
        >>> remote = client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
        >>> remote["reward"] = torch.ones(4)
        >>> remote[2:].select("step").fetch().to_dict()
        {'step': tensor([2, 3])}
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
        """The version that `put` or `save_as` made, if one returned this handle; otherwise None.

        It makes no call. `version` asks for the newest, which may already be another writer's.

        Example:
            >>> mine = client.put("config", {"seed": 1})
            >>> theirs = client.put("config", {"seed": 2})
            >>> mine.written_version < mine.version == theirs.written_version
            True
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
        """Frees a result on the server, for all its handles and views. Does nothing for a name.

        It does not wait for the server. Dropping the last handle to a result frees it too.

        Example:
            >>> pinned = client.put("policy", {"bias": torch.ones(2)}).snapshot()
            >>> pinned.release()
        """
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
        """Downloads the entry at a key, or returns a view of some rows.

        Non-tensor data comes as plain values. Rows are picked along the first batch dimension, by
        an integer, a slice, or a one-dimensional list, tensor or mask.

        Raises:
            KeyError: There is no such key.
            IndexError: The index is none of those. A row that is out of range raises it only when
                the view is read.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
            >>> remote[[3, 0]]["step"]
            tensor([3, 0])
        """
        if not is_key(index):
            return self._then(row_step(index))
        entry = self.get(index)
        if entry is None:
            raise KeyError(f"key {index!r} not found in tensordict {self.name!r}")
        return content_of(entry)

    def __iter__(self) -> Iterator["RemoteTensorDict"]:
        """Yields a view of each row. Reading each costs a call, so `fetch` first to read them all.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(2)}, batch_size=[2])
            >>> [row["step"] for row in remote]
            [tensor(0), tensor(1)]
        """
        return (self[row] for row in range(len(self)))

    def at(self, key: NestedKey) -> "RemoteTensorDict":
        """Returns a view of the nested tensordict at `key`. Makes no call.

        Reading the view raises KeyError if the key is missing, and TypeError if it holds a tensor.

        Example:
            >>> remote = client.put("batch", {"next": {"reward": 1, "done": False}})
            >>> list(remote.at("next").keys())
            ['reward', 'done']
        """
        return self._then(pb.Step(at=key_message(key)))

    def select(self, *keys: NestedKey, strict: bool = True) -> "RemoteTensorDict":
        """Returns a view that has only these keys. Makes no call.

        Reading the view raises KeyError if one is missing, unless `strict` is False.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).select("reward").keys())
            ['reward']
        """
        select = pb.Step.Select(keys=map(key_message, keys), allow_missing=not strict)
        return self._then(pb.Step(select=select))

    def exclude(self, *keys: NestedKey) -> "RemoteTensorDict":
        """Returns a view without these keys, which need not exist. Makes no call.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).exclude("reward").keys())
            ['obs']
        """
        return self._then(pb.Step(exclude=pb.Step.Exclude(keys=map(key_message, keys))))

    def _then(self, step: pb.Step) -> "RemoteTensorDict":
        return RemoteTensorDict(self._handle.then(step))

    # Operations whose outcome stays on the server.

    def snapshot(self) -> "RemoteTensorDict":
        """Returns the present content as a result, which later writes to the source do not change.

        Leaving a `with` block on the result releases it.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> with remote.snapshot() as pinned:
            ...     remote["seed"] = 2
            ...     pinned["seed"]
            tensor(1)
        """
        return RemoteTensorDict(self._handle.snapshot())

    def save_as(
        self, name: str, *, expected_version: int | None = None, ttl: float | None = None
    ) -> "RemoteTensorDict":
        """Stores the present content under `name`, sharing its storage, and returns a handle to it.

        It replaces what `name` held. `expected_version` and `ttl` apply to `name`, as in `put`.

        Raises:
            ValueError: The name is not allowed, or belongs on another of the client's servers.
            RuntimeError: `name` is locked.

        Example:
            >>> best = client.put("policy", {"bias": torch.ones(2)}).save_as("best")
            >>> client.list()
            ['best', 'policy']
        """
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
        """Returns one result for each key set, and a last one with the entries that are left.

        The results share the source's storage. Each set sees only what the earlier ones left.

        Args:
            *key_sets: Each is a list of keys, a dict from keys to their new keys, or a function
                `fn(key, tensor)` that says whether to take a tensor. A function runs in this
                process, on a tensor that has the leaf's shape, dtype and device but no data.
            inplace: Remove the entries from this tensordict, which is then the last handle.
            default: Without `strict`, the value to give a missing key. None skips the key.
            strict: Whether a missing key is an error.
            reproduce_struct: Give every part all the nested tensordicts, even empty ones.
            expected_version: The version that this tensordict must have.

        Raises:
            KeyError: A key is missing, and `strict` is set.
            RuntimeError: `inplace` is set, and the tensordict is locked.

        Example:
            >>> inputs, rest = client.put("batch", {"obs": 0, "reward": 1}).split_keys(["obs"])
            >>> list(inputs.keys()), list(rest.keys())
            (['obs'], ['reward'])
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
        """Returns a result in which the entry "a.b" lies at ("a", "b"). No tensor is copied.

        With `inplace` it changes and returns this tensordict instead. Otherwise the result can be
        used in a `with` block, whose changes are written back to this tensordict in one write when
        the block ends.

        Raises:
            KeyError: A new key already exists, or would lie under a tensor.
            ValueError: `separator` is empty.
            RuntimeError: `inplace` is set, and the tensordict is locked.
            VersionConflictError: Someone else wrote to this tensordict during the `with` block.

        Example:
            >>> remote = client.put("batch", {"next.reward": 1})
            >>> with remote.unflatten_keys() as nested:
            ...     nested["next", "done"] = True
            >>> list(remote.keys())
            ['next.reward', 'next.done']
        """
        return self._rename(False, separator, inplace, expected_version)

    def flatten_keys(
        self, separator: str = ".", inplace: bool = False, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """Returns a result in which the entry ("a", "b") lies at "a.b".

        `inplace` and `with` blocks work as for `unflatten_keys`.

        Raises:
            KeyError: Two entries would get the same key.
            RuntimeError: `inplace` is set, and the tensordict is locked.
            VersionConflictError: Someone else wrote to this tensordict during the `with` block.

        Example:
            >>> list(client.put("batch", {"next": {"reward": 1}}).flatten_keys().keys())
            ['next.reward']
        """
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
        """Returns the sorted distinct values of an entry, and a view of the rows that have each.

        The values are a tensor, or a list for non-tensor data. The rows stay on the server, and
        keep their order within each group.

        Raises:
            KeyError: There is no such key.
            ValueError: There is no batch dimension.
            TypeError: The entry is a tensordict, or holds values that cannot be sorted together.
            RuntimeError: The entry is complex or ragged, or its rows are empty.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> uids, [len(group) for group in groups]
            (tensor([5, 7]), [1, 2])
        """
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
        """Adds or replaces one entry, and returns this handle.

        Raises:
            RuntimeError: `item` does not fit the batch size, or the tensordict is locked.
            KeyError: The key would lie under a tensor.
            TypeError: `item` cannot be sent.

        Example:
            >>> remote = client.put("batch", {}, batch_size=[2])
            >>> remote.set(("next", "reward"), torch.ones(2))["next", "reward"]
            tensor([1., 1.])
        """
        request = pb.SetRequest(
            name=self._handle.writable_name(),
            key=key_message(key),
            expected_version=expected_version,
        )
        path = path_of(key)
        self._handle.connection.upload(request, Encoded(as_entry(item, path), path), pb.SetResponse)
        return self

    def __setitem__(self, index: Any, item: Any) -> None:
        """Calls `set` if `index` is a key, and otherwise `set_rows`.

        Example:
            >>> remote = client.put("batch", {}, batch_size=[2])
            >>> remote["reward"] = torch.zeros(2)
            >>> remote[1:] = {"reward": torch.ones(1)}
            >>> remote["reward"]
            tensor([0., 1.])
        """
        if is_key(index):
            self.set(index, item)
        else:
            self.set_rows(index, item)

    def set_rows(
        self, rows: Any, values: Any, *, expected_version: int | None = None
    ) -> "RemoteTensorDict":
        """Overwrites, in some rows, the entries that `values` has. Returns this handle.

        `rows` is any index that `remote[rows]` takes. Each entry must be stored already, with the
        same dtype and shape. Only a jagged row may change its length.

        Raises:
            IndexError: A row is out of range.
            KeyError: An entry is not stored.
            RuntimeError: An entry has another dtype or shape.

        Example:
            >>> remote = client.put("batch", {"reward": torch.zeros(3)}, batch_size=[3])
            >>> remote.set_rows([0, 2], {"reward": torch.ones(2)})["reward"]
            tensor([1., 0., 1.])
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
        """Overwrites rows as `set_rows` does, but finds them by id instead of by position.

        `append`, `sample` and `row_ids` give ids. Unlike positions, they stay valid while older
        rows are dropped. A row that has itself been dropped is skipped, and counted in the reply.

        Raises:
            IndexError: No row has ever had one of the ids.
            TypeError: `ids` is not a sequence of integers.
            KeyError: An entry is not stored.
            RuntimeError: An entry has another dtype or shape.

        Example:
            >>> added = client.append("replay", {"priority": torch.zeros(3)}, max_rows=2)
            >>> updated = client["replay"].update_rows([2], {"priority": torch.ones(1)})
            >>> client["replay"]["priority"]
            tensor([0., 1.])
        """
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
        """Waits for `count` rows, removes the oldest `count`, and returns a handle to them.

        No two calls get the same row.

        Args:
            count: How many rows to take.
            timeout: The most seconds to wait. By default there is no limit.
            save_as: A name under which to store the rows. Without one they are a result, and so are
                lost if this process dies.

        Raises:
            DeadlineExceededError: `timeout` has passed, and nothing was taken. It is a
                TimeoutError.
            ValueError: `count` is not positive, or `save_as` belongs on another server.
            RuntimeError: There is no batch dimension, or the tensordict is locked.

        Example:
            >>> done = client.append("rollouts", {"step": torch.arange(3)})
            >>> client["rollouts"].take(2, timeout=30)["step"], len(client["rollouts"])
            (tensor([0, 1]), 1)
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
        """Sets every entry of a tensordict or dict in one write, and returns this handle.

        Nested tensordicts are merged, not replaced.

        Raises:
            RuntimeError: An entry does not fit the batch size, or the tensordict is locked.
            TypeError: A value cannot be sent.

        Example:
            >>> remote = client.put("batch", {"next": {"reward": 1}})
            >>> list(remote.update({"next": {"done": True}}).at("next").keys())
            ['reward', 'done']
        """
        name = self._handle.writable_name()
        request = pb.UpdateRequest(name=name, expected_version=expected_version)
        value = Encoded(as_tensordict(input_dict_or_td))
        self._handle.connection.upload(request, value, pb.UpdateResponse)
        return self

    def del_(self, key: NestedKey, *, expected_version: int | None = None) -> "RemoteTensorDict":
        """Removes one entry, and returns this handle.

        Raises:
            KeyError: There is no such key.
            RuntimeError: The tensordict is locked.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).del_("obs").keys())
            ['reward']
        """
        request = pb.DeleteKeyRequest(
            name=self._handle.writable_name(),
            key=key_message(key),
            expected_version=expected_version,
        )
        self._handle.connection.unary(request, pb.DeleteKeyResponse)
        return self

    def __delitem__(self, key: NestedKey) -> None:
        """Calls `del_`.

        Example:
            >>> remote = client.put("batch", {"obs": 0})
            >>> del remote["obs"]
            >>> "obs" in remote
            False
        """
        self.del_(key)

    def lock_(self) -> "RemoteTensorDict":
        """Locks the tensordict for every client, and returns a handle to it.

        While it is locked, `put`, `append`, `take` and calls that set or remove entries raise
        RuntimeError. Rows can still be overwritten. Leaving a `with` block on the returned handle
        restores the earlier state.

        Example:
            >>> remote = client.put("batch", {})
            >>> with remote.lock_():
            ...     remote.is_locked
            True
            >>> remote.is_locked
            False
        """
        return self._set_lock(True)

    def unlock_(self) -> "RemoteTensorDict":
        """Unlocks the tensordict, whoever locked it, and returns a handle to it.

        Leaving a `with` block on the returned handle restores the earlier state.

        Example:
            >>> client.put("batch", {}).lock_().unlock_().is_locked
            False
        """
        return self._set_lock(False)

    def _set_lock(self, locked: bool) -> "RemoteTensorDict":
        request = pb.SetLockRequest(name=self._handle.writable_name(), locked=locked)
        was_locked = self._handle.connection.unary(request, pb.SetLockResponse).was_locked
        return RemoteTensorDict(self._handle, lambda _: self._set_lock(was_locked))


def group_by(
    tensordict: RemoteTensorDict, key: NestedKey
) -> tuple[torch.Tensor | list[Any], Groups]:
    """Calls `tensordict.group_by(key)`. See `RemoteTensorDict.group_by` for what it raises.

    Example:
        >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
        >>> uids, groups = tdserve.group_by(remote, "uid")
        >>> uids
        tensor([5, 7])
    """
    return tensordict.group_by(key)


def _do_nothing(_: bool) -> None:
    pass


def _write_back(source: Handle, request: pb.WriteBackRequest, succeeded: bool) -> None:
    if succeeded:
        source.connection.unary(request, pb.WriteBackResponse)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
