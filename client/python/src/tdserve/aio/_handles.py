"""The async forms of handles, their keys and their groups."""

import functools
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, overload

import torch

import tdserve as blocking
from tdserve._codec._inputs import NestedKey, is_key
from tdserve.aio._forms import (
    AsyncContext,
    AsyncForm,
    Awaited,
    Iteration,
    Known,
    Returning,
    Unread,
    awaitable,
    immediate,
    iterated,
    refused,
)
from tdserve.aio._runner import run

_P = ParamSpec("_P")
_Remote = blocking.RemoteTensorDict
_Handle = Returning["RemoteTensorDict"]
_Handles = Returning[tuple["RemoteTensorDict", ...]]


class KeysView(AsyncForm, of=blocking.KeysView):
    """The keys of a remote tensordict. Each use asks the server; awaiting it gives a list.

    Example:
        >>> remote = await client.put("batch", {"obs": 0, "reward": 1})
        >>> await remote.keys()
        ['obs', 'reward']
        >>> [key async for key in remote.keys(sort=True)], await remote.keys().contains("obs")
        (['obs', 'reward'], True)
    """

    contains = awaitable(blocking.KeysView.__contains__)
    length = awaitable(blocking.KeysView.__len__)
    isdisjoint = awaitable(blocking.KeysView.isdisjoint)
    __aiter__ = iterated(blocking.KeysView.__iter__)
    __contains__ = refused("`in`", "await keys.contains(key)")
    __iter__ = refused("`for`", "await keys` or `async for")
    __len__ = refused("`len`", "await keys.length()")

    def __await__(self) -> Generator[Any, None, list[NestedKey]]:
        # `list` alone would ask for the length first, in a call of its own.
        return run(lambda: list(iter(self._blocking))).__await__()

    def __repr__(self) -> str:
        return f"<the keys of {self._blocking._handle.name!r}, to be awaited>"


class _Picking(Protocol):
    @overload
    def __call__(
        self, *keys: NestedKey, inplace: Literal[False] = False, strict: bool = True
    ) -> "RemoteTensorDict": ...
    @overload
    def __call__(
        self,
        *keys: NestedKey,
        inplace: Literal[True],
        strict: bool = True,
        expected_version: int | None = None,
    ) -> Coroutine[Any, Any, "RemoteTensorDict"]: ...


def _picking(method: Any) -> _Picking:
    """For `select` and `exclude`, which return a view unless they are told to write."""
    view, write = immediate(method), awaitable(method)

    @functools.wraps(view)
    def form(self: AsyncForm, *keys: NestedKey, inplace: bool = False, **options: Any) -> Any:
        return (write if inplace else view)(self, *keys, inplace=inplace, **options)

    form.__doc__ = (view.__doc__ or "").replace("With `inplace` it", "With `inplace`, awaited, it")
    return form  # type: ignore[return-value]


def _splitting(
    method: Callable[Concatenate[Any, _P], Any],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, tuple["RemoteTensorDict", ...]]]:
    """For `split_keys`. In place, its results are the only copy of what it has removed."""
    copying, moving = awaitable(method), awaitable(method, is_irreplaceable=True)

    @functools.wraps(copying)
    async def form(self: AsyncForm, /, *args: Any, **options: Any) -> Any:
        return await (moving if options.get("inplace") else copying)(self, *args, **options)

    return form


def _restore_lock(locked: Any) -> None:
    locked.__exit__(BaseException)


class RemoteTensorDict(AsyncContext, of=_Remote):
    """As `tdserve.RemoteTensorDict`, but whatever asks the server is awaited, even a property.

    Making a view is not, as with `at`, `select`, `reshape` or `remote[index]`. Operators that
    cannot be awaited have methods: `length`, `contains`, `set`, `set_rows` and `del_`.

    Example:
        >>> remote = await client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
        >>> await remote[2:]["step"], await remote.batch_size
        (tensor([2, 3]), torch.Size([4]))
        >>> async with await remote.snapshot() as pinned:
        ...     print([await row["step"] async for row in pinned[:2]])
        [tensor(0), tensor(1)]
    """

    name = Known[str](_Remote.name)
    written_version = Known[int | None](_Remote.written_version)

    version = Awaited[int](_Remote.version)
    batch_size = Awaited[torch.Size](_Remote.batch_size)
    shape = Awaited[torch.Size](_Remote.shape)
    batch_dims = Awaited[int](_Remote.batch_dims)
    ndim = Awaited[int](_Remote.ndim)
    names = Awaited[list[str | None]](_Remote.names)
    device = Awaited[torch.device](_Remote.device)
    is_locked = Awaited[bool](_Remote.is_locked)
    is_durable = Awaited[bool](_Remote.is_durable)
    is_queue = Awaited[bool](_Remote.is_queue)
    is_replay = Awaited[bool](_Remote.is_replay)
    is_weights = Awaited[bool](_Remote.is_weights)
    metadata = Awaited[dict[str, str]](_Remote.metadata)
    row_ids = Awaited[range](_Remote.row_ids)

    dim = awaitable(_Remote.dim)
    ndimension = awaitable(_Remote.ndimension)
    numel = awaitable(_Remote.numel)
    is_empty = awaitable(_Remote.is_empty)
    entry_class = awaitable(_Remote.entry_class)
    length = awaitable(_Remote.__len__)
    contains = awaitable(_Remote.__contains__)
    keys = Returning[KeysView].immediate(_Remote.keys)
    if TYPE_CHECKING:  # A checker would see only the first of the overloads.

        async def size(self, dim: int | None = None) -> Any: ...

    else:
        size = awaitable(_Remote.size)

    at = _Handle.immediate(_Remote.at)
    select = _picking(_Remote.select)
    exclude = _picking(_Remote.exclude)
    reshape = _Handle.immediate(_Remote.reshape)
    view = _Handle.immediate(_Remote.reshape)
    flatten = _Handle.immediate(_Remote.flatten)
    unflatten = _Handle.immediate(_Remote.unflatten)
    squeeze = _Handle.immediate(_Remote.squeeze)
    unsqueeze = _Handle.immediate(_Remote.unsqueeze)
    narrow = _Handle.immediate(_Remote.narrow)
    unbind = _Handles.awaitable(_Remote.unbind)
    split = _Handles.awaitable(_Remote.split)
    chunk = _Handles.awaitable(_Remote.chunk)

    get = awaitable(_Remote.get)
    get_non_tensor = awaitable(_Remote.get_non_tensor)
    fetch = awaitable(_Remote.fetch)
    to = awaitable(_Remote.to)
    cpu = awaitable(_Remote.cpu)
    items = awaitable(_Remote.items)
    values = awaitable(_Remote.values)
    sample = awaitable(_Remote.sample)
    batches = iterated(_Remote.batches)

    snapshot = _Handle.awaitable(_Remote.snapshot)
    clone = _Handle.awaitable(_Remote.clone)
    copy = _Handle.awaitable(_Remote.copy)
    empty = awaitable(_Remote.empty)
    save_as = _Handle.awaitable(_Remote.save_as)
    split_keys = _splitting(_Remote.split_keys)
    unflatten_keys = _Handle.awaitable(_Remote.unflatten_keys)
    flatten_keys = _Handle.awaitable(_Remote.flatten_keys)
    group_by = Returning[tuple[Any, "Groups"]].awaitable(_Remote.group_by)
    release = awaitable(_Remote.release)

    set = _Handle.awaitable(_Remote.set)
    set_non_tensor = _Handle.awaitable(_Remote.set_non_tensor)
    update = _Handle.awaitable(_Remote.update)
    rename_key_ = _Handle.awaitable(_Remote.rename_key_)
    del_ = _Handle.awaitable(_Remote.del_)
    set_rows = _Handle.awaitable(_Remote.set_rows)
    update_rows = awaitable(_Remote.update_rows)
    lock_ = _Handle.awaitable(_Remote.lock_, undo=_restore_lock)
    unlock_ = _Handle.awaitable(_Remote.unlock_, undo=_restore_lock)
    pop = awaitable(_Remote.pop, is_irreplaceable=True)
    take = _Handle.awaitable(_Remote.take, is_irreplaceable=True)

    __contains__ = refused("`in`", "await remote.contains(key)")
    __delitem__ = refused("`del`", "await remote.del_(key)")
    __iter__ = refused("`for`", "async for")
    __len__ = refused("`len`", "await remote.length()")
    __setitem__ = refused("an assignment", "await remote.set(key, item)` or `set_rows")
    __bool__ = refused("a test of truth", "await remote.length()` or `await client.contains(name)")

    _view_at = immediate(
        _Remote.__getitem__, "this index needs the batch size; use `await remote.index(...)`"
    )

    def __aiter__(self) -> Iteration["RemoteTensorDict"]:
        """Yields a view of each row, all of the version that the iteration began with."""
        return Iteration(partial(iter, self._blocking), self._wrap)

    @overload
    def __getitem__(self, index: str) -> Unread[Any]: ...
    @overload
    def __getitem__(
        self, index: int | slice | list[Any] | range | torch.Tensor | EllipsisType | None
    ) -> "RemoteTensorDict": ...
    @overload
    def __getitem__(self, index: Any) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """With a key, it is awaited and downloads the entry. Otherwise it returns a view at once.

        Raises:
            TypeError: It takes the batch size to place an Ellipsis or a mask. Use `index`.

        Example:
            >>> remote = await client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
            >>> await remote[[3, 0]]["step"]
            tensor([3, 0])
        """
        if is_key(index):
            return Unread(f"the entry {index!r}", partial(self.index, index))
        return self._view_at(index)

    async def index(self, index: Any) -> Any:
        """Returns what the blocking `remote[index]` does, for any key or index.

        Example:
            >>> remote = await client.put("batch", {}, batch_size=[4, 8])
            >>> await (await remote.index((..., 0))).batch_size
            torch.Size([4])
        """
        return self._wrap(await run(self._blocking.__getitem__, index))

    async def describe(self) -> str:
        """Returns the tree of entries that a blocking handle prints. `repr` here makes no call.

        Example:
            >>> remote = await client.put("batch", {"obs": torch.zeros(3)})
            >>> "obs: Tensor(shape=torch.Size([3])" in await remote.describe()
            True
        """
        return await run(repr, self._blocking)

    def __repr__(self) -> str:
        return f"aio.{type(self).__name__}(name={self.name!r})"

    if not TYPE_CHECKING:  # Or a type checker would accept any name.
        __getattr__ = _Remote.__getattr__

    def _as_data(self) -> Any:
        """The conversion of inputs calls this for a handle that lies inside other data."""
        return self._blocking._as_data()


class Replay(RemoteTensorDict, of=blocking.Replay):
    """As `tdserve.Replay`, with awaitable calls.

    Example:
        >>> replay = await client.replay("buffer", max_rows=1000)
        >>> done = await replay.append({"reward": torch.rand(100)})
        >>> async for batch in replay.batches(32):
        ...     break
        >>> len(batch)
        32
    """

    append = awaitable(blocking.Replay.append)
    sample = awaitable(blocking.Replay.sample)
    batches = iterated(blocking.Replay.batches)
    update_priorities = awaitable(blocking.Replay.update_priorities)
    counts = awaitable(blocking.Replay.counts)
    clear = awaitable(blocking.Replay.clear)


class Groups(AsyncForm, Sequence[RemoteTensorDict], of=blocking.Groups):
    """As `tdserve.Groups`: a sequence of views, whose length and items need no call.

    Attributes:
        rows: A handle to all the rows, group after group.
        offsets: Where those are cut.

    Example:
        >>> remote = await client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
        >>> uids, groups = await remote.group_by("uid")
        >>> [await group["uid"] for group in groups], await groups.indices
        ([tensor([5]), tensor([7, 7])], tensor([1, 0, 2]))
    """

    rows = Known[RemoteTensorDict]()
    offsets = Known[torch.Tensor]()
    indices = Awaited[torch.Tensor](blocking.Groups.indices)
    fetch = awaitable(blocking.Groups.fetch)
    release = awaitable(blocking.Groups.release)

    def __len__(self) -> int:
        return len(self._blocking)

    @overload
    def __getitem__(self, index: int) -> RemoteTensorDict: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[RemoteTensorDict, ...]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._wrap(self._blocking[index])

    def __iter__(self) -> Iterator[RemoteTensorDict]:
        return map(self._wrap, self._blocking)

    def __repr__(self) -> str:
        return f"aio.{self._blocking!r}"
