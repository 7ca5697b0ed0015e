"""One row's value to and from an outline, which is plain data, and the bytes that it refers to.

TransferQueue pickles what it does not know, and verl counts on that for the pictures in a chat and
for whatever else a data set holds. tdserve never unpickles what another client wrote, so each such
type is spelled out here. In an outline it is a dict whose "~" says which type it is.

Large tensors, arrays and pictures go into the bytes. In the outline they would count against the
server's metadata budget, and against the protocol's 2 GiB for a non-tensor column.
"""

import datetime
import decimal
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)

from tdserve._codec._dtypes import DTYPES
from tdserve._codec._stacks import flattened, regular_part, stack_of

_KIND = "~"
_MAX_INLINE_BYTES = 1024
_PLAIN = (str, bool, float, bytes, type(None))
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
# The types that travel as their `str`, with what reads that back.
_AS_TEXT: dict[type, Callable[[str], Any]] = {
    int: int,  # Only past 64 bits.
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
_FROM_TEXT = {kind.__name__: parse for kind, parse in _AS_TEXT.items()}


def name_of(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"a tensor of {dtype} cannot be stored")
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's elements as flat uint8 on the host, if possible without a copy."""
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError("a nested, sparse or meta tensor cannot be one row's value")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # Even with one element or none, which `contiguous` lets pass.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def elements_of(data: torch.Tensor, dtype_name: str) -> torch.Tensor:
    """Undoes `bytes_of`, but for the shape."""
    dtype = _DTYPES[dtype_name]
    return data.view(dtype) if data.numel() else torch.empty(0, dtype=dtype, device="cpu")


class Packer:
    """Makes outlines, and collects the bytes that they refer to in `parts`."""

    def __init__(self, max_inline_bytes: int = _MAX_INLINE_BYTES) -> None:
        self.parts: list[torch.Tensor] = []
        self.size = 0
        self._max_inline_bytes = max_inline_bytes

    def outline_of(self, value: Any) -> Any:
        """Raises TypeError for a value that has no outline."""
        kind = type(value)
        if kind in _PLAIN or (kind is int and -(2**63) <= value < 2**63):
            return value
        if isinstance(value, list):
            return [self.outline_of(item) for item in value]
        if kind is tuple:
            return tuple(map(self.outline_of, value))
        if isinstance(value, (NonTensorData, NonTensorStack)):
            return self.outline_of(value.tolist())
        if isinstance(value, TensorDictBase):
            return self._outline_of_tensordict(value)
        if isinstance(value, Mapping):
            if all(type(name) is str and name != _KIND for name in value):
                return {name: self.outline_of(item) for name, item in value.items()}
            return {_KIND: "dict", "items": self.outline_of(list(value.items()))}
        if kind in (set, frozenset):
            return {_KIND: kind.__name__, "items": self.outline_of(list(value))}
        if kind in _AS_TEXT:
            return {_KIND: kind.__name__, "text": str(value)}
        return self._outline_of_elements(value)

    def _outline_of_tensordict(self, value: TensorDictBase) -> dict[str, Any]:
        outline: dict[str, Any]
        # Its `items` would cast the members' tensors, and hide the keys that only some have.
        if isinstance(value, LazyStackedTensorDict) and value.tensordicts:
            members = self.outline_of(list(value.tensordicts))
            outline = {_KIND: "lazy_stack", "dim": value.stack_dim, "members": members}
            return outline | {"dim_name": value._td_dim_name}  # `names` may raise.
        entries = [[name, self._outline_of_entry(entry)] for name, entry in value.items()]
        outline = {_KIND: "tensordict", "shape": list(value.batch_size), "entries": entries}
        return outline | {"names": list(value.names)} if any(value.names) else outline

    def _outline_of_entry(self, entry: Any) -> Any:
        """Marks non-tensor data as such, or its tensordict would make tensors of its numbers."""
        if not isinstance(entry, (NonTensorData, NonTensorStack)):
            return self.outline_of(entry)
        shape = regular_part(entry.batch_size)
        items = self.outline_of(flattened(entry.tolist() if shape else entry.data, len(shape)))
        return {_KIND: "non_tensor", "shape": shape, "items": items}

    def _outline_of_elements(self, value: Any) -> dict[str, Any]:
        if isinstance(value, torch.Tensor):
            dtype, data = name_of(value.dtype), self._place(bytes_of(value))
            return {_KIND: "tensor", "dtype": dtype, "shape": list(value.shape), "data": data}
        if isinstance(value, (np.ndarray, np.generic)) and not np.ma.isMaskedArray(value):
            return self._outline_of_array(value)
        pillow = sys.modules.get("PIL.Image")  # Whoever has a picture has imported it.
        if pillow is not None and isinstance(value, pillow.Image):
            return self._outline_of_picture(value)
        raise TypeError(
            f"a {type(value).__qualname__} cannot be stored, because tdserve pickles nothing; "
            "convert it to plain data, such as a dict"
        )

    def _outline_of_array(self, value: Any) -> dict[str, Any]:
        array = np.asarray(value)
        outline = {_KIND: "array", "shape": list(array.shape)}
        if array.dtype.kind in "OT":  # Its bytes are pointers.
            return outline | {"items": self.outline_of(array.ravel().tolist())}
        if array.dtype.kind == "V":
            raise TypeError(f"an array of {array.dtype} cannot be stored")
        return outline | {
            "dtype": array.dtype.str,
            "data": self._place(tensor_of(array.tobytes())),
            "is_scalar": isinstance(value, np.generic),
        }

    def _outline_of_picture(self, picture: Any) -> dict[str, Any]:
        data = self._place(tensor_of(picture.tobytes()))  # This loads the palette too.
        palette = picture.palette and [picture.palette.mode, bytes(picture.getpalette(None))]
        # Of what a file says about its picture, these two change the pixels that a model sees.
        info = {
            name: picture.info[name] for name in ("transparency", "exif") if name in picture.info
        }
        return {
            _KIND: "picture",
            "mode": picture.mode,
            "size": picture.size,
            "data": data,
            "palette": palette,
            "info": self.outline_of(info),
        }

    def _place(self, data: torch.Tensor) -> bytes | list[int]:
        """Returns few bytes themselves, and otherwise where they begin and end."""
        if data.numel() <= self._max_inline_bytes:
            return data.numpy().tobytes()
        self.parts.append(data)
        self.size += data.numel()
        return [self.size - data.numel(), self.size]


def tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def value_of(outline: Any, data: torch.Tensor) -> Any:
    """Undoes `Packer.outline_of`. The value shares no memory with `data`."""
    kind = type(outline)
    if kind is list or kind is tuple:
        return kind(value_of(item, data) for item in outline)
    if kind is not dict:
        return outline
    if _KIND not in outline:
        return {name: value_of(item, data) for name, item in outline.items()}
    name = outline[_KIND]
    if name in _FROM_TEXT:
        return _FROM_TEXT[name](outline["text"])
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](value_of(outline["items"], data))
    if name not in _READERS:
        raise ValueError(f"a stored value is of the unknown kind {name!r}; upgrade tdserve")
    return _READERS[name](outline, data)


def _bytes_at(place: bytes | list[int], data: torch.Tensor) -> torch.Tensor:
    return tensor_of(place) if isinstance(place, bytes) else data[place[0] : place[1]].clone()


def _read_tensor(outline: dict[str, Any], data: torch.Tensor) -> torch.Tensor:
    return elements_of(_bytes_at(outline["data"], data), outline["dtype"]).view(outline["shape"])


def _read_array(outline: dict[str, Any], data: torch.Tensor) -> Any:
    if "items" in outline:
        items = value_of(outline["items"], data)
        return np.fromiter(items, object, len(items)).reshape(outline["shape"])
    # `frombuffer` refuses a dtype with pointers, which any client could have claimed.
    flat = np.frombuffer(_bytes_at(outline["data"], data).numpy().data, outline["dtype"])
    return flat[0] if outline["is_scalar"] else flat.reshape(outline["shape"])


def _read_picture(outline: dict[str, Any], data: torch.Tensor) -> Any:
    pixels = _bytes_at(outline["data"], data).numpy().tobytes()
    pillow = importlib.import_module("PIL.Image")  # tdserve itself does not depend on it.
    picture = pillow.frombytes(outline["mode"], outline["size"], pixels)
    if outline["palette"]:
        mode, colours = outline["palette"]
        picture.putpalette(colours, mode)
    picture.info.update(value_of(outline["info"], data))
    return picture


def _read_tensordict(outline: dict[str, Any], data: torch.Tensor) -> TensorDict:
    tensordict = TensorDict(batch_size=outline["shape"], names=outline.get("names"))
    for name, entry in outline["entries"]:
        tensordict.set(name, value_of(entry, data))
    return tensordict


def _read_lazy_stack(outline: dict[str, Any], data: torch.Tensor) -> LazyStackedTensorDict:
    members = value_of(outline["members"], data)
    return LazyStackedTensorDict(
        *members, stack_dim=outline["dim"], stack_dim_name=outline["dim_name"]
    )


def _read_non_tensor(outline: dict[str, Any], data: torch.Tensor) -> Any:
    return stack_of(iter(value_of(outline["items"], data)), outline["shape"])


_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"dict": dict, "set": set, "frozenset": frozenset}
_READERS: dict[str, Callable[[dict[str, Any], torch.Tensor], Any]] = {
    "tensor": _read_tensor,
    "array": _read_array,
    "picture": _read_picture,
    "tensordict": _read_tensordict,
    "lazy_stack": _read_lazy_stack,
    "non_tensor": _read_non_tensor,
}
