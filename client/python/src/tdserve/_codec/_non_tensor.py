"""Non-tensor data to and from its messages. Nothing is pickled.

Tuples, tensors and arrays travel as lists and maps with a tag. The server does not look at what a
tag claims, and any client may have written it, so decoding checks it all.
"""

import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from tdserve._codec._arrays import Array
from tdserve._codec._dtypes import DTYPES, number_of
from tdserve._codec._staging import on_host, piece_of
from tdserve._proto import value as pb

_MAX_LEVELS = 30
_MAX_DIMS = 32
_TENSOR_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_ARRAY_DTYPES = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|[SU][1-9][0-9]{0,7}|object"
)


def encode(values: Iterable[object]) -> bytes:
    """Raises TypeError for a value that is not plain data."""
    message = pb.NonTensorList()
    add = message.items.add
    for value in values:
        if type(value) is str and value.isascii():  # Nearly all are, and it takes half the time.
            add().string_value = value
        else:
            _encode(value, add(), 0)
    return message.SerializeToString()


def _encode(value: Any, message: pb.NonTensorValue, level: int) -> None:
    if level > _MAX_LEVELS:
        raise TypeError(f"non-tensor data cannot nest more than {_MAX_LEVELS} deep")
    if isinstance(value, (np.bool_, np.number, np.character)):
        value = value.item()
    # A subclass, such as an enum, would come back as something else.
    kind = type(value)
    try:
        if kind is str:
            message.string_value = value
        elif kind is bool:
            message.bool_value = value
        elif kind is int:
            message.int_value = value
        elif kind is float:
            message.double_value = value
        elif kind is bytes:
            message.bytes_value = value
        elif value is not None:
            _encode_container(value, message, level)
    except ValueError as error:  # An int past 64 bits, or a lone surrogate.
        raise TypeError(f"the value cannot be sent: {error}") from None


def _encode_container(value: Any, message: pb.NonTensorValue, level: int) -> None:
    if isinstance(value, list) or type(value) is tuple:
        if type(value) is tuple:
            message.tag = pb.NonTensorValue.TAG_TUPLE
        message.list_value.SetInParent()
        for item in value:
            _encode(item, message.list_value.items.add(), level + 1)
    elif isinstance(value, Mapping) and not isinstance(value, TensorDictBase):
        message.map_value.SetInParent()
        for name, item in value.items():
            if type(name) not in (str, np.str_):
                raise TypeError(f"a non-tensor dict's keys must be str, got {name!r}")
            message.map_value.keys.append(str(name))
            _encode(item, message.map_value.values.add(), level + 1)
    elif isinstance(value, torch.Tensor):
        message.tag = pb.NonTensorValue.TAG_TENSOR
        _encode_container(_fields_of_tensor(value), message, level)
    elif isinstance(value, np.ndarray):
        message.tag = pb.NonTensorValue.TAG_ARRAY
        _encode_container(_fields_of_array(value), message, level)
    elif isinstance(value, (NonTensorData, NonTensorStack)):
        _encode(value.tolist(), message, level)
    else:
        raise TypeError(
            f"a {type(value).__qualname__} cannot be sent as non-tensor data, which is None, bool, "
            "int, float, str, bytes, tensors, arrays, and lists, tuples and dicts of these"
        )


def _fields_of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.is_nested:
        raise TypeError("a nested tensor cannot be sent inside non-tensor data")
    number_of(tensor.dtype)
    name = str(tensor.dtype).removeprefix("torch.")
    return _fields(name, tensor.shape, b"".join(on_host([piece_of(tensor)])))


def _fields_of_array(array: Array) -> dict[str, Any]:
    dtype = array.dtype
    name = {"O": "object", "T": "object", "S": dtype.str[1:], "U": dtype.str[1:]}.get(
        dtype.kind, dtype.name
    )
    if not _ARRAY_DTYPES.fullmatch(name) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"a {type(array).__name__} of {dtype} cannot be sent")
    if name == "object":  # Its bytes are pointers, so its elements travel as a list.
        return _fields(name, array.shape, array.ravel().tolist())
    return _fields(name, array.shape, array.astype(dtype.newbyteorder("<"), copy=False).tobytes())


def _fields(dtype: str, shape: tuple[int, ...], data: Any) -> dict[str, Any]:
    if len(shape) > _MAX_DIMS:
        raise TypeError(f"a tensor or array with more than {_MAX_DIMS} dimensions cannot be sent")
    return {"dtype": dtype, "shape": list(shape), "data": data}


def decode(data: bytes) -> list[Any]:
    """Raises ValueError for a tensor or an array whose parts do not fit each other."""
    # Nearly all columns are text, which this reads in half the time that asking for its kind takes.
    return [item.string_value or _decode(item) for item in pb.NonTensorList.FromString(data).items]


def _decode(message: pb.NonTensorValue) -> Any:
    field = message.WhichOneof("value")
    if field == "list_value":
        items = [_decode(item) for item in message.list_value.items]
        return tuple(items) if message.tag == pb.NonTensorValue.TAG_TUPLE else items
    if field == "map_value":
        names, values = message.map_value.keys, message.map_value.values
        fields = dict(zip(names, map(_decode, values), strict=True))
        if message.tag == pb.NonTensorValue.TAG_TENSOR:
            return _tensor_of(*_parts_of(fields))
        return _array_of(*_parts_of(fields)) if message.tag == message.TAG_ARRAY else fields
    return None if field is None else getattr(message, field)


def _parts_of(fields: dict[str, Any]) -> tuple[str, list[int], Any]:
    if fields.keys() != {"dtype", "shape", "data"} or type(fields["dtype"]) is not str:
        raise ValueError("it needs the name of a dtype, a shape and data")
    shape = fields["shape"]
    is_list = type(shape) is list and len(shape) <= _MAX_DIMS
    if not is_list or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("its shape is no list of sizes")
    if math.prod(filter(None, shape)) > sys.maxsize // 16:  # Even if another size is 0.
        raise ValueError(f"its shape {shape} is too large")
    return fields["dtype"], shape, fields["data"]


def _tensor_of(name: str, shape: list[int], data: Any) -> torch.Tensor:
    if name not in _TENSOR_DTYPES:
        raise ValueError(f"this torch has no dtype {name!r} that can travel")
    dtype = _TENSOR_DTYPES[name]
    elements = _checked_bytes(name, math.prod(shape) * dtype.itemsize, data)
    if not elements:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(elements, dtype=dtype).view(shape)


def _array_of(name: str, shape: list[int], data: Any) -> Array:
    if not _ARRAY_DTYPES.fullmatch(name):
        raise ValueError(f"an array cannot have the dtype {name!r}")
    count = math.prod(shape)
    if name == "object":
        if type(data) is not list or len(data) != count:
            raise ValueError(f"its data is no list of {count} values")
        return np.fromiter(data, object, count).reshape(shape)
    dtype = np.dtype(name).newbyteorder("<")
    elements = _checked_bytes(name, count * dtype.itemsize, data)
    if dtype.kind == "U" and np.frombuffer(elements, "<u4").max(initial=0) > sys.maxunicode:
        raise ValueError("its data is no text")
    return np.frombuffer(elements, dtype).reshape(shape)


def _checked_bytes(dtype_name: str, size: int, data: Any) -> bytearray:
    if type(data) is not bytes or len(data) != size:
        raise ValueError(f"its data is not {size} bytes")
    if dtype_name == "bool" and data.translate(None, b"\0\1"):
        raise ValueError("it has a bool that is neither 0 nor 1")
    return bytearray(data)
