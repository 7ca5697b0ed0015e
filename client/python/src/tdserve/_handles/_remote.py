"""RemoteTensorDict: its lifetime and its brackets. Its bases hold the other methods."""

from types import EllipsisType
from typing import TYPE_CHECKING, Any, overload

import torch
from tensordict import TensorDict

from tdserve._codec._inputs import NestedKey, is_key
from tdserve._handles._groups import Groups
from tdserve._handles._indexing import steps_of
from tdserve._handles._results import Results
from tdserve._handles._rows import UpdatedRows
from tdserve._handles._writes import Writes

__all__ = ["RemoteTensorDict", "UpdatedRows", "group_by"]  # Pickles name this module for all three.


class RemoteTensorDict(Results, Writes):
    """A handle to a tensordict on a server, with the methods of `tensordict.TensorDict`.

    `get`, `remote[key]`, `fetch`, `to`, `items`, `values`, `pop` and `sample` download data; every
    other read returns metadata or another handle. For the methods of TensorDict that a handle
    lacks, `fetch` first. A handle is one of three things:

    - A name, from a client. It sees the newest version at each call.
    - A result, from `split_keys`, `unflatten_keys`, `flatten_keys`, `group_by`, `snapshot`,
      `clone`, `take` or `Client.wait`. It stays on the server while a handle to it lives. Writing
      to it never affects its source.
    - A read-only view of either, from `at`, `select`, `exclude`, `remote[index]`, `reshape` and the
      like. A bad key, row or size is reported when the view is read.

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

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTensorDict, (self._handle, None, self._written_version)

    def __enter__(self) -> "RemoteTensorDict":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._on_exit is not None:
            self._on_exit(error_type is None)
        elif not self._handle.target.steps:
            self.release()

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and hasattr(TensorDict, name):
                message += f"; fetch() first for a local TensorDict, as in remote.fetch().{name}"
            raise AttributeError(message)

    def release(self) -> None:
        """Frees a result on the server, for all its handles and views. Does nothing for a name.

        It does not wait for the server, but every later read or write raises NameNotFoundError.
        Dropping the last handle to a result frees it too.

        Example:
            >>> pinned = client.put("policy", {"bias": torch.ones(2)}).snapshot()
            >>> pinned.release()
        """
        if self._handle.lease is not None:
            self._handle.lease.release()

    @overload
    def __getitem__(
        self, index: int | slice | list[Any] | range | torch.Tensor | EllipsisType | None
    ) -> "RemoteTensorDict": ...
    @overload
    def __getitem__(self, index: Any) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """Downloads the entry at a key, or returns a view of part of the batch.

        Non-tensor data comes as plain values. A nested tensordict comes as a local copy, so
        `remote["a"]["b"] = x` changes nothing on the server: write `remote["a", "b"] = x`.

        The batch is indexed as in torch: by integers, slices, None, an Ellipsis, lists, tensors and
        masks. That makes no call, unless it takes the batch size to place an Ellipsis or a mask.

        Raises:
            KeyError: There is no such key.
            IndexError: The index is none of those. A position that is out of range raises it only
                when the view is read.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
            >>> remote[[3, 0]]["step"]
            tensor([3, 0])
        """
        if is_key(index):
            return self.get_non_tensor(index)
        steps = steps_of(index, lambda: self.batch_size)
        return self._then(*steps) if steps else self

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
