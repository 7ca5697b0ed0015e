"""The methods of RemoteTensorDict that describe a tensordict without downloading its data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, overload

import torch

from tdserve import _notebook
from tdserve._codec._decode import dim_names
from tdserve._codec._inputs import NestedKey
from tdserve._errors import CALL_FAILURES
from tdserve._handles import _repr
from tdserve._handles._handle import Handle
from tdserve._handles._key_sets import device_named
from tdserve._handles._keys import BRANCH_KINDS, CLASSES, KeysView
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection

if TYPE_CHECKING:
    from typing_extensions import Self


class Metadata:
    """The base of the classes that each give RemoteTensorDict one group of its methods."""

    def __init__(
        self,
        handle: Handle,
        on_exit: Callable[[bool], object] | None = None,
        written_version: int | None = None,
    ) -> None:
        self._handle = handle
        self._written_version = written_version
        self._on_exit = on_exit  # Told whether the `with` block succeeded.

    @property
    def _plain_type(self) -> "type[Self]":
        """The class of the views and results that are made from this."""
        return type(self)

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

    @property
    def name(self) -> str:
        """The name on the server. A result has a random one that starts with "~". Makes no call.

        Example:
            >>> client["replay"].select("reward").name
            'replay'
        """
        return self._handle.name

    @property
    def version(self) -> int:
        """The newest version of the name. It rises with each write, and never repeats.

        A result has its source's version until it is written to.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> before = remote.version
            >>> remote.set("seed", 2).version > before
            True
        """
        return self._handle.stat().version

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all entries share. `shape` is another name for it.

        Example:
            >>> client.put("batch", {"obs": torch.zeros(4, 3)}, batch_size=[4]).batch_size
            torch.Size([4])
        """
        return torch.Size(self._handle.stat().batch_size)

    shape = batch_size

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions. `ndim` is another name for it.

        Example:
            >>> client.put("batch", {"obs": torch.zeros(4, 3)}, batch_size=[4]).batch_dims
            1
        """
        return len(self.batch_size)

    ndim = batch_dims

    def dim(self) -> int:
        """Returns the number of batch dimensions. `ndimension` is another name for it.

        Example:
            >>> client.put("batch", {}, batch_size=[4, 8]).dim()
            2
        """
        return self.batch_dims

    ndimension = dim

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """Returns the batch size, or the size of one batch dimension.

        Raises:
            IndexError: There is no such dimension.

        Example:
            >>> client.put("batch", {}, batch_size=[4, 8]).size(-1)
            8
        """
        return self.batch_size if dim is None else self.batch_size[dim]

    def numel(self) -> int:
        """Returns the number of elements in the batch. As in the library, that is at least 1.

        Example:
            >>> client.put("batch", {}, batch_size=[4, 8]).numel()
            32
        """
        return max(1, self.batch_size.numel())

    def is_empty(self) -> bool:
        """Returns whether there are neither tensors nor non-tensor data, at any depth.

        Example:
            >>> client.put("batch", {"next": {}}).is_empty()
            True
        """
        return all(entry.kind in BRANCH_KINDS for entry in self._handle.describe()[1])

    @property
    def names(self) -> list[str | None]:
        """The name of each batch dimension, or None for one that has no name.

        Example:
            >>> from tensordict import TensorDict
            >>> client.put("batch", TensorDict(batch_size=[4, 8], names=[None, "time"])).names
            [None, 'time']
        """
        return dim_names(self._handle.stat().dim_names)

    @property
    def device(self) -> torch.device:
        """The device on which the server keeps the tensors.

        Example:
            >>> client.put("batch", {"obs": torch.zeros(3)}, on_host=True).device
            device(type='cpu')
        """
        return device_named(self._handle.stat().device)

    @property
    def is_locked(self) -> bool:
        """Whether the tensordict is locked; see `lock_`.

        Example:
            >>> client.put("batch", {}).lock_().is_locked
            True
        """
        return self._handle.stat().locked

    @property
    def is_durable(self) -> bool:
        """False for a result, and for a name that was made with `durable=False`.

        Example:
            >>> client.put("scratch", {}, durable=False).is_durable
            False
        """
        info = self._handle.stat()
        return info.durable or not info.HasField("durable")

    @property
    def is_queue(self) -> bool:
        """Whether the name is a queue, which `Client.queue` opens.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> client["jobs"].is_queue
            True
        """
        return self._handle.stat().is_queue

    @property
    def is_replay(self) -> bool:
        """Whether the name is a replay buffer, which `Client.replay` opens.

        Example:
            >>> client.replay("buffer", max_rows=10).is_replay
            True
        """
        return self._handle.stat().is_replay

    @property
    def is_weights(self) -> bool:
        """Whether the name holds published weights, which `Client.load` reads.

        Example:
            >>> version = client.publish("policy", {"w": torch.ones(2)})
            >>> client["policy"].is_weights
            True
        """
        return self._handle.stat().is_weights

    @property
    def metadata(self) -> dict[str, str]:
        """The text that the name was put with, such as a file's header. A result has none.

        Example:
            >>> client.put("adapter", {}, metadata={"rank": "8"}).metadata
            {'rank': '8'}
        """
        name = self._handle.to_name(self._handle.view.name)
        return dict(name.then(pb.Step(select=pb.Step.Select())).describe()[0].metadata)

    @property
    def row_ids(self) -> range:
        """The ids of the present rows. A row keeps its id when older rows are dropped.

        Raises:
            ValueError: This is a view that picks rows.

        Example:
            >>> done = client.append("replay", {"step": torch.arange(5)}, max_rows=3)
            >>> client["replay"].row_ids
            range(2, 5)
        """
        info = self._handle.stat()
        if not info.HasField("first_row_id"):
            raise ValueError("a view that picks rows has no ids")
        return range(info.first_row_id, info.first_row_id + next(iter(info.batch_size), 0))

    def __len__(self) -> int:
        """Returns the size of the first batch dimension, or 0 if there is none.

        Example:
            >>> len(client.put("batch", {"obs": torch.zeros(4, 3)}, batch_size=[4]))
            4
        """
        return next(iter(self.batch_size), 0)

    def __bool__(self) -> bool:
        raise RuntimeError("a tensordict has no truth value; test len(td) or `name in client`")

    def __contains__(self, key: NestedKey) -> bool:
        """Asks the server whether there is an entry at `key`, which may be nested.

        Raises:
            TypeError: `key` is not a string or a non-empty tuple of strings.

        Example:
            >>> ("next", "reward") in client.put("batch", {"next": {"reward": 1}})
            True
        """
        return key in self.keys(include_nested=True)

    def __repr__(self) -> str:
        try:
            request = pb.DescribeRequest(view=self._handle.view)
            replies = self._handle.connection.glance(request, pb.DescribeResponse)
        except CALL_FAILURES as error:
            return f"RemoteTensorDict(name={self.name!r}, error={error!r})"
        return _repr.tree(replies[0].info, [entry for one in replies for entry in one.entries])

    def _repr_html_(self) -> str:
        return _notebook.handle_html(self._handle, type(self).__name__)

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Callable[[type], bool] | None = None,
        *,
        sort: bool = False,
    ) -> KeysView:
        """Returns a view of the keys, which asks the server each time it is used.

        Args:
            include_nested: Also list nested entries, as tuples.
            leaves_only: List only the entries that `is_leaf` accepts.
            is_leaf: A function of an entry's class. By default it accepts tensors;
                `tensordict.is_leaf_nontensor` accepts non-tensor data too.
            sort: Sort the keys, instead of keeping the order in which they were added.

        Example:
            >>> remote = client.put("batch", {"obs": 0, "next": {"reward": 1}})
            >>> list(remote.keys(include_nested=True, leaves_only=True))
            ['obs', ('next', 'reward')]
        """
        return KeysView(self._handle, include_nested, leaves_only, is_leaf, sort)

    def entry_class(self, key: NestedKey) -> type:
        """Returns the class of what `get(key)` would return, without downloading it.

        Raises:
            KeyError: There is no such key.

        Example:
            >>> client.put("batch", {"obs": torch.zeros(3)}).entry_class("obs")
            <class 'torch.Tensor'>
        """
        return CLASSES[self._handle.describe_entry(key).kind]

    def _source_of(self, data: object) -> pb.View | None:
        return source_of(data, self._handle.connection)


def source_of(data: object, connection: Connection) -> pb.View | None:
    """Returns the view of a handle to that server. Hold `data` for as long as that is used."""
    address = connection.settings.address
    if isinstance(data, Metadata) and data._handle.connection.settings.address == address:
        return data._handle.view
    return None
