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
        """The stored name, or a result's random one."""
        return self._handle.view.name

    @property
    def version(self) -> int:
        """The newest version of a name; for an unchanged result, its source's."""
        return self._handle.stat().version

    @property
    def batch_size(self) -> torch.Size:
        return torch.Size(self._handle.stat().batch_size)

    shape = batch_size

    @property
    def batch_dims(self) -> int:
        return len(self.batch_size)

    ndim = batch_dims

    @property
    def names(self) -> list[str | None]:
        return dim_names(self._handle.stat().dim_names)

    @property
    def device(self) -> torch.device:
        """Where the tensors lie on the server."""
        return device_named(self._handle.stat().device)

    @property
    def is_locked(self) -> bool:
        return self._handle.stat().locked

    @property
    def row_ids(self) -> range:
        """The ids of the rows that are there now."""
        info = self._handle.stat()
        if not info.HasField("first_row_id"):
            raise ValueError("a view that picks rows has no ids")
        return range(info.first_row_id, info.first_row_id + next(iter(info.batch_size), 0))

    def __len__(self) -> int:
        return next(iter(self.batch_size), 0)

    def __bool__(self) -> bool:
        raise RuntimeError("a tensordict has no truth value; test len(td) or `name in client`")

    def __contains__(self, key: NestedKey) -> bool:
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
        """Returns a lazy view of the keys."""
        return KeysView(self._handle, include_nested, leaves_only, is_leaf, sort)

    def entry_class(self, key: NestedKey) -> type:
        """Returns the class of what `get(key)` would return, without downloading it."""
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
        """Downloads an entry, or returns `default`, or None, if it is missing.

        The members of a lazy stack and the rows of a jagged tensor are stacked, padded or nested on
        the server. Tensors are put on `device`.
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

        Args:
            device: Where to put the tensors.
            out: A tensordict, tensorclass or dict whose tensors are filled, and which is returned.
                It needs every fetched tensor's key, shape and dtype, or it is refused unchanged. A
                download that fails later leaves it partly written, and the error says so.
            as_padded_tensor: Pad every jagged tensor and lazy stack, giving a dense TensorDict.
            padding_side: As for `get`.
            padding_value: As for `get`.
            return_lengths: Also return a TensorDict with the lengths of each padded leaf's rows.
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

        The same seed draws the same positions from the same number of rows. With `return_ids` it
        also returns a tensor of the rows' ids, for `update_rows`.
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
