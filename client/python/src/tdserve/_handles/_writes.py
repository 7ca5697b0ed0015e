"""The methods of RemoteTensorDict that change its entries or its lock."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensordict import NonTensorData, TensorDictBase

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import NestedKey, as_entry, as_tensordict, key_message, path_of
from tdserve._errors import NameNotFoundError, VersionConflictError
from tdserve._handles._downloads import NO_DEFAULT, Downloads
from tdserve._handles._in_place import fitted_to, layouts_of
from tdserve._handles._keys import BRANCH_KINDS
from tdserve._handles._rows import Rows
from tdserve._handles._views import Views
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb
from tdserve._scheduling import offload, uninterrupted

if TYPE_CHECKING:
    from typing_extensions import Self

# Options of TensorDict.update that would otherwise be taken for entries.
_LOCAL_OPTIONS = ("is_leaf", "update_batch_size", "ignore_lock")


class Writes(Downloads, Views, Rows):
    def set(
        self,
        key: NestedKey,
        item: Any,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        expected_version: int | None = None,
    ) -> Self:
        """Adds or replaces one entry, and returns this handle.

        `item` may be a handle, whose content does not leave the server if it lies on this one.
        `inplace` and `non_blocking` are as for `update`.

        Raises:
            RuntimeError: `item` does not fit the batch size, or the tensordict is locked.
            KeyError: The key would lie under a tensor.
            TypeError: `item` cannot be sent.

        Example:
            >>> remote = client.put("batch", {}, batch_size=[2])
            >>> remote.set(("next", "reward"), torch.ones(2))["next", "reward"]
            tensor([1., 1.])
        """
        path = path_of(key)
        if inplace:
            return self.update({path: item}, inplace=True, expected_version=expected_version)
        request = pb.SetRequest(
            name=self._handle.writable_name(),
            key=key_message(key),
            expected_version=expected_version,
            source=self._source_of(item),
        )
        if request.HasField("source"):
            self._handle.connection.unary(request, pb.SetResponse)
        else:
            value = Encoded(as_entry(item, path), path)
            self._handle.connection.upload(request, value, pb.SetResponse)
        return self

    def set_non_tensor(
        self, key: NestedKey, value: Any, *, expected_version: int | None = None
    ) -> Self:
        """Stores `value` as one plain value for the whole batch, and returns this handle.

        Unlike `set`, it does not make a tensor of a number or a list.

        Raises:
            RuntimeError: The tensordict is locked.
            TypeError: `value` cannot be sent.

        Example:
            >>> client.put("config", {}).set_non_tensor("betas", [0.9, 0.99])["betas"]
            [0.9, 0.99]
        """
        return self.set(key, NonTensorData(data=value), expected_version=expected_version)

    def update(
        self,
        /,
        input_dict_or_td: Any = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        expected_version: int | None = None,
        **entries: Any,
    ) -> Self:
        """Sets every entry of a tensordict or dict in one write, and returns this handle.

        Nested tensordicts are merged, not replaced.

        Args:
            input_dict_or_td: The entries. It may be a handle, whose content does not leave the
                server if it lies on this one.
            clone: Changes nothing, since the server's copy is always its own.
            inplace: Cast and broadcast each tensor to the dtype and shape of the one it replaces.
                If it adds no key, this also works on a locked tensordict with a batch dimension.
            non_blocking: Changes nothing: the write is complete when the call returns.
            keys_to_update: Set only the entries at these keys.
            expected_version: The version that this tensordict must have.
            **entries: More entries.

        Raises:
            RuntimeError: An entry does not fit the batch size, or the tensordict is locked.
            ValueError: With `inplace`, a tensor cannot be broadcast to the stored shape.
            TypeError: A value cannot be sent.

        Example:
            >>> remote = client.put("batch", {"next": {"reward": 1}})
            >>> list(remote.update({"next": {"done": True}}).at("next").keys())
            ['reward', 'done']
        """
        name = self._handle.writable_name()
        for option in _LOCAL_OPTIONS:
            if entries.pop(option, None):
                raise TypeError(f"a handle's update has no option {option}; fetch() first")
        values: Any = {} if input_dict_or_td is None else input_dict_or_td
        if self._source_of(values) is None or entries:
            values = as_tensordict(values)
        if entries:
            values = values.copy().update(as_tensordict(entries))
        if keys_to_update is not None:
            values = values.select(*keys_to_update, strict=False)
        if inplace:
            info, stored = self._handle.describe()
            values = _fitted(values, stored, len(info.batch_size))
            paths = {tuple(entry.key.parts) for entry in stored}
            adds_keys = any(path_of(key) not in paths for key in values.keys(include_nested=True))
            if info.locked and info.batch_size and not adds_keys:  # A lock lets rows be written.
                return self.set_rows(slice(None), values, expected_version=expected_version)
        request = pb.UpdateRequest(
            name=name, expected_version=expected_version, source=self._source_of(values)
        )
        if request.HasField("source"):
            self._handle.connection.unary(request, pb.UpdateResponse)
        else:
            self._handle.connection.upload(request, Encoded(values), pb.UpdateResponse)
        return self

    def rename_key_(
        self,
        old_key: NestedKey,
        new_key: NestedKey,
        safe: bool = False,
        *,
        expected_version: int | None = None,
    ) -> Self:
        """Moves an entry to another key, without copying it, and returns this handle.

        Raises:
            KeyError: There is no `old_key`, or `safe` is set and `new_key` exists.
            RuntimeError: The tensordict is locked.

        Example:
            >>> list(client.put("batch", {"r": 1}).rename_key_("r", ("next", "r")).keys(True))
            [('next', 'r'), 'next']
        """
        rename = pb.EditKeysRequest.Rename(
            old_key=key_message(old_key), new_key=key_message(new_key), safe=bool(safe)
        )
        self._handle.edit_keys(pb.EditKeysRequest(rename=rename), expected_version)
        return self

    def pop(self, key: NestedKey, default: Any = NO_DEFAULT) -> Any:
        """Removes one entry and downloads it. Of several callers at once, only one gets it.

        The entry is removed first, so it is lost if the download fails.

        Raises:
            KeyError: There is no such key, and no `default`.
            RuntimeError: The tensordict is locked, or the members of a lazy stack differ in the
                entry's shape. Nothing is removed.

        Example:
            >>> remote = client.put("batch", {"obs": 0, "reward": 1})
            >>> remote.pop("reward"), remote.pop("reward", None), list(remote.keys())
            (tensor(1), None, ['obs'])
        """
        self._handle.writable_name()
        path = path_of(key)
        try:
            removed = self._remove(path)
        except KeyError as error:
            if default is NO_DEFAULT or isinstance(error, NameNotFoundError):
                raise
            return default
        with uninterrupted(math.inf):  # This is the only copy.
            return removed.get(path)

    def _remove(self, key: NestedKey) -> Self:
        """Removes an entry in one write, and returns a result that holds it."""
        entry = self._handle.describe_entry(key)
        if entry.kind == value_pb.KIND_TENSOR and -1 in entry.shape:
            self.get(key)  # Raises, while the entry is still there, that it cannot be stacked.
        if entry.kind not in BRANCH_KINDS:
            request = pb.SplitKeysRequest(
                view=self._handle.view,
                key_sets=[pb.KeySet(keys=[key_message(key)])],
                reproduce_struct=True,  # Or empty tensordicts would go too.
                inplace=True,
            )
            (part,) = self._handle.connection.unary(request, pb.SplitKeysResponse).parts
            return self._plain_type(self._handle.to_result(part))
        # Such a split would leave a nested tensordict behind, empty.
        while True:
            pinned = self._plain_type(self.select(key)._handle.snapshot())
            with contextlib.suppress(VersionConflictError):
                self.del_(key, expected_version=pinned.version)
                return pinned

    def del_(self, key: NestedKey, *, expected_version: int | None = None) -> Self:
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

    def lock_(self) -> Self:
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

    def unlock_(self) -> Self:
        """Unlocks the tensordict, whoever locked it, and returns a handle to it.

        Leaving a `with` block on the returned handle restores the earlier state.

        Example:
            >>> client.put("batch", {}).lock_().unlock_().is_locked
            False
        """
        return self._set_lock(False)

    def _set_lock(self, locked: bool) -> Self:
        request = pb.SetLockRequest(name=self._handle.writable_name(), locked=locked)
        was_locked = self._handle.connection.unary(request, pb.SetLockResponse).was_locked
        return self._plain_type(self._handle, lambda _: self._set_lock(was_locked))


def _fitted(values: Any, stored: Sequence[pb.EntryInfo], batch_dims: int) -> Any:
    """Returns a tensordict or a handle as it is to be written in place of the stored entries."""
    layouts = layouts_of(stored)
    if not isinstance(values, TensorDictBase):
        own = layouts_of(values._handle.describe()[1])
        if all(layouts.get(path, layout) == layout for path, layout in own.items()):
            return values
        values = values.fetch()  # The server does not cast.
    return offload(lambda: fitted_to(layouts, values, batch_dims))
