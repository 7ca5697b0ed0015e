"""The half of RemoteTensorDict that returns metadata and downloads data."""

from collections.abc import Callable
from typing import Any

import torch

from tdserve._codec._decode import dim_names
from tdserve._codec._inputs import NestedKey, key_message, path_of
from tdserve._errors import Error
from tdserve._handles import _repr
from tdserve._handles._handle import Device, Handle
from tdserve._handles._key_sets import device_named
from tdserve._handles._keys import CLASSES, KeysView
from tdserve._proto import service as pb

_NO_DEFAULT: Any = object()


class Reader:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def name(self) -> str:
        """The name on the server. A result has a random one that starts with "~". Makes no call.

        Example:
            >>> client["replay"].select("reward").name
            'replay'
        """
        return self._handle.view.name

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
            return _repr.tree(*self._handle.describe())
        except (Error, LookupError, RuntimeError, TypeError, ValueError) as error:
            return f"RemoteTensorDict(name={self.name!r}, error={error!r})"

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
        only = self._handle.then(pb.Step(select=pb.Step.Select(keys=[key_message(key)])))
        return CLASSES[only.describe()[1][len(path_of(key)) - 1].kind]

    def get(
        self,
        key: NestedKey,
        default: Any = _NO_DEFAULT,
        *,
        as_list: bool = False,
        as_padded_tensor: bool = False,
        as_nested_tensor: bool = False,
        layout: torch.layout | None = None,
        padding_side: str = "right",
        padding_value: float = 0.0,
        device: Device = None,
    ) -> Any:
        """Downloads one entry. If the key is missing, it returns `default`, or else None.

        The three `as_` options say how the server joins the members of a lazy stack, or the rows of
        a jagged tensor. They exclude each other, and other entries ignore them. Without one,
        members are stacked and a jagged tensor comes as it is.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What to return for a missing key.
            as_list: Return a list of tensors.
            as_padded_tensor: Return one tensor, padded to the largest size in each dimension.
            as_nested_tensor: Return a nested tensor.
            layout: The nested tensor's layout: torch.jagged, the default, or torch.strided.
            padding_side: "right" or "left".
            padding_value: What to pad with.
            device: Where to put the tensors. By default they are on the host.

        Raises:
            ValueError: Two options were given, or the key leads through a tensor and there is no
                `default`.
            RuntimeError: The members cannot be joined in that way, or an option's value is wrong.

        Example:
            >>> rows = [torch.tensor([1]), torch.tensor([2, 3])]
            >>> tokens = torch.nested.nested_tensor(rows, layout=torch.jagged)
            >>> remote = client.put("batch", {"tokens": tokens})
            >>> remote.get("tokens", as_padded_tensor=True).tolist()
            [[1, 0], [2, 3]]
            >>> remote.get("absent", "nothing")
            'nothing'
        """
        if sum(map(bool, (as_list, as_padded_tensor, as_nested_tensor))) > 1:
            raise ValueError("as_list, as_padded_tensor and as_nested_tensor exclude each other")
        request = pb.GetRequest(
            view=self._handle.view, key=key_message(key), has_default=default is not _NO_DEFAULT
        )
        if as_list:
            request.form = pb.FORM_LIST
        elif as_padded_tensor:
            request.form = pb.FORM_PADDED_TENSOR
            request.padding.CopyFrom(_padding(padding_side, padding_value))
        elif as_nested_tensor:
            if layout not in (None, torch.jagged, torch.strided):
                raise RuntimeError(f"layout must be torch.jagged or torch.strided, got {layout}")
            strided = layout == torch.strided
            request.form = pb.FORM_STRIDED_NESTED_TENSOR if strided else pb.FORM_JAGGED_TENSOR
        value = self._handle.download(request, pb.GetResponse, device)
        return default if value is None and default is not _NO_DEFAULT else value

    def fetch(
        self,
        *,
        device: Device = None,
        out: Any = None,
        as_padded_tensor: bool = False,
        padding_side: str = "right",
        padding_value: float = 0.0,
        return_lengths: bool = False,
    ) -> Any:
        """Downloads everything, from one version, as a TensorDict or a lazy stack.

        With `out`, the bytes are written into your tensors as they arrive, through a few buffers of
        4 MiB. Every key, shape and dtype is checked first, so an `out` that does not fit is left
        unchanged. If the download fails after writing began, `out` holds a mix of old and new
        bytes, and the error's message says "out is partly written".

        Args:
            device: Where to put the tensors. By default they are on the host.
            out: A tensordict, tensorclass or dict to fill and return. It needs a tensor of the same
                shape and dtype, on any device, for each fetched one.
            as_padded_tensor: Pad every jagged tensor and lazy stack, giving a dense TensorDict.
            padding_side: "right" or "left".
            padding_value: What to pad with.
            return_lengths: Also return a TensorDict with the lengths of each padded leaf's rows.

        Raises:
            KeyError: `out` lacks a key.
            RuntimeError: An entry of `out` has another shape or dtype, or cannot be written.
            ValueError: Both `device` and `out` were given, or `return_lengths` without padding.
            VersionConflictError: A retry found that a key which it had written to `out` is gone.

        Example:
            >>> remote = client.put("policy", {"bias": torch.ones(2)})
            >>> remote.fetch()["bias"]
            tensor([1., 1.])
            >>> remote.fetch(out={"bias": torch.zeros(2)})
            {'bias': tensor([1., 1.])}
        """
        if out is not None and device is not None:
            raise ValueError("device and out exclude each other")
        if return_lengths and not as_padded_tensor:
            raise ValueError("return_lengths needs as_padded_tensor")
        padding = _padding(padding_side, padding_value) if as_padded_tensor else None
        if out is not None:
            fetched, lengths = out, self._handle.download_into(out, padding)
        else:
            request = pb.FetchRequest(view=self._handle.view, padding=padding)
            value = self._handle.download(request, pb.FetchResponse, device)
            fetched, lengths = value if as_padded_tensor else (value, None)
        return (fetched, lengths) if return_lengths else fetched

    def sample(
        self,
        count: int,
        *,
        replacement: bool = True,
        seed: int | None = None,
        return_ids: bool = False,
        device: Device = None,
    ) -> Any:
        """Downloads `count` rows, drawn uniformly and gathered on the server's device.

        Args:
            count: How many rows to draw.
            replacement: Whether a row may be drawn more than once.
            seed: The same seed draws the same positions from the same number of rows.
            return_ids: Also return a tensor of the rows' ids, for `update_rows`.
            device: Where to put the tensors. By default they are on the host.

        Raises:
            ValueError: There are no rows, or fewer than `count` without `replacement`.
            RuntimeError: There is no batch dimension.

        Example:
            >>> done = client.append("replay", {"step": torch.arange(100)})
            >>> batch, ids = client["replay"].sample(8, return_ids=True)
            >>> len(batch), torch.equal(batch["step"], ids)
            (8, True)
        """
        request = pb.SampleRequest(
            view=self._handle.view,
            count=count,
            without_replacement=not replacement,
            seed=None if seed is None else seed % 2**64,
            with_ids=return_ids,
        )
        value = self._handle.download(request, pb.SampleResponse, device)
        return tuple(value) if return_ids else value


def _padding(side: str, value: float) -> pb.Padding:
    if side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', got {side!r}")
    return pb.Padding(left=side == "left", value=float(value))
