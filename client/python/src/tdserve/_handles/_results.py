"""The methods of RemoteTensorDict whose outcome stays on the server."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from tensordict import NonTensorStack

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import NestedKey, as_entry, key_message
from tdserve._handles import _key_sets
from tdserve._handles._downloads import Downloads
from tdserve._handles._groups import Groups
from tdserve._handles._handle import Device, Handle
from tdserve._proto import service as pb
from tdserve._scheduling import uninterrupted
from tdserve._transport._connection import to_ms

if TYPE_CHECKING:
    from typing_extensions import Self

    from tdserve._handles._remote import RemoteTensorDict


class Results(Downloads):
    def snapshot(self) -> Self:
        """Returns the present content as a result, which later writes to the source do not change.

        Leaving a `with` block on the result releases it.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> with remote.snapshot() as pinned:
            ...     remote["seed"] = 2
            ...     pinned["seed"]
            tensor(1)
        """
        return self._plain_type(self._handle.snapshot())

    def clone(self, recurse: bool = True) -> Self:
        """Returns a writable copy as a result, as `snapshot` does.

        Tensors are copied only when one side overwrites them, so `recurse` changes nothing.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> remote.clone().set("seed", 2)["seed"], remote["seed"]
            (tensor(2), tensor(1))
        """
        return self.snapshot()

    def copy(self) -> Self:
        """Returns a writable copy as a result, as `clone` does.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> list(remote.copy().del_("seed").keys()), list(remote.keys())
            ([], ['seed'])
        """
        return self.snapshot()

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: Sequence[int] | None = None,
        device: Device = None,
        names: Sequence[str | None] | None = None,
    ) -> Any:
        """Returns a result with this batch size and these dimension names, and no entries.

        With `recurse` it lacks only the tensors. With a `batch_size`, a `device` or `names` of its
        own, it is a local tensordict instead of a result.

        Example:
            >>> empty = client.put("batch", {"obs": torch.zeros(4)}, batch_size=[4]).empty()
            >>> list(empty.keys()), empty.batch_size
            ([], torch.Size([4]))
        """
        if recurse:
            pinned = self._handle.pinned()
            tensors = [entry.key for entry in pinned.describe()[1] if entry.dtype]
            view = pinned.then(pb.Step(exclude=pb.Step.Exclude(keys=tensors)))
        else:
            view = self._handle.then(pb.Step(select=pb.Step.Select()))
        options = {"batch_size": batch_size, "device": device, "names": names}
        if given := {name: value for name, value in options.items() if value is not None}:
            return self._plain_type(view).fetch().empty(recurse, **given)
        return self._plain_type(view.snapshot())

    def save_as(
        self,
        name: str,
        *,
        expected_version: int | None = None,
        ttl: float | None = None,
        durable: bool = True,
    ) -> Self:
        """Stores the present content under `name`, sharing its storage, and returns a handle to it.

        It replaces what `name` held. The other arguments apply to `name`, as in `put`.

        Raises:
            ValueError: The name is not allowed, or belongs on another of the client's servers.
            RuntimeError: `name` is locked.

        Example:
            >>> best = client.put("policy", {"bias": torch.ones(2)}).save_as("best")
            >>> client.list()
            ['best', 'policy']
        """
        request = pb.SaveAsRequest(
            view=self._handle.view,
            name=name,
            expected_version=expected_version,
            ttl_ms=to_ms(ttl),
            durable=None if durable else False,
        )
        self._handle.check_can_save_as(name)
        reply = self._handle.connection.unary(request, pb.SaveAsResponse)
        return self._plain_type(self._handle.to_name(name), written_version=reply.version)

    def split_keys(
        self,
        *key_sets: _key_sets.KeySet,
        inplace: bool = False,
        default: Any = None,
        strict: bool = True,
        reproduce_struct: bool = False,
        expected_version: int | None = None,
    ) -> tuple[Self, ...]:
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
            reproduce_struct=bool(reproduce_struct),
            inplace=bool(inplace),
            expected_version=expected_version,
        )
        results = source.connection.unary(request, pb.SplitKeysResponse).parts
        parts = tuple(self._plain_type(source.to_result(result)) for result in results)
        return (*parts, self) if inplace else parts

    def unflatten_keys(
        self, separator: str = ".", inplace: bool = False, *, expected_version: int | None = None
    ) -> Self:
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
        request = pb.UnflattenKeysRequest(
            view=self._handle.view,
            separator=separator,
            inplace=bool(inplace),
            expected_version=expected_version,
        )
        reply = self._handle.connection.unary(request, pb.UnflattenKeysResponse)
        return self._with_moved_keys(reply, pb.WriteBackRequest(separator=separator))

    def flatten_keys(
        self, separator: str = ".", inplace: bool = False, *, expected_version: int | None = None
    ) -> Self:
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
        request = pb.FlattenKeysRequest(
            view=self._handle.view,
            separator=separator,
            inplace=bool(inplace),
            expected_version=expected_version,
        )
        reply = self._handle.connection.unary(request, pb.FlattenKeysResponse)
        write_back = pb.WriteBackRequest(separator=separator, flattened=True)
        return self._with_moved_keys(reply, write_back)

    def _with_moved_keys(
        self,
        reply: pb.UnflattenKeysResponse | pb.FlattenKeysResponse,
        write_back: pb.WriteBackRequest,
    ) -> Self:
        if not reply.HasField("result"):  # In place.
            self._on_exit = self._on_exit or _do_nothing  # A `with` block must not release it.
            return self
        result = self._handle.to_result(reply.result)
        write_back.source_version = reply.result.version
        return self._plain_type(result, partial(_write_back, self._handle, result, write_back))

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

        with uninterrupted():  # Only the reply tells which results the server has made.
            values, offsets = self._handle.download(request, pb.GroupByResponse, None, keep)
        rows, indices = map(cast("type[RemoteTensorDict]", self._plain_type), results)
        if isinstance(values, NonTensorStack):
            values = [_hashable(value) for value in values.tolist()]
        return values, Groups(rows, offsets, indices)


def _do_nothing(_: bool) -> None:
    pass


def _write_back(
    source: Handle, result: Handle, request: pb.WriteBackRequest, succeeded: bool
) -> None:
    if succeeded:
        request.source.CopyFrom(source.view)
        request.result_name = result.view.name
        source.connection.unary(request, pb.WriteBackResponse)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
