"""Turns what callers pass into tensordicts, entries and keys."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_leaf_nontensor,
    is_non_tensor,
    is_tensorclass,
)

from tdserve._codec import _non_tensor
from tdserve._proto import value as pb

NestedKey: TypeAlias = str | tuple["NestedKey", ...]
Path: TypeAlias = tuple[str, ...]


def is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(is_key, key)))


def path_of(key: NestedKey) -> Path:
    if not is_key(key):
        raise KeyError(f"a key is a string or a non-empty tuple of strings, got {key!r}")
    if isinstance(key, str):
        return (key,)
    return tuple(name for part in key for name in path_of(part))


def key_message(key: NestedKey) -> pb.Key:
    return pb.Key(parts=path_of(key))


def key_of(path: Sequence[str]) -> NestedKey:
    """Returns a key as the library writes it: a top-level one is a bare string."""
    return path[0] if len(path) == 1 else tuple(path)


def unwrap(value: Any) -> Any:
    """Returns the tensordict inside a tensorclass, and anything else as it is."""
    if isinstance(value, (torch.Tensor, TensorDictBase, NonTensorData)) or not is_tensorclass(
        value
    ):
        return value
    if is_non_tensor(value):  # MetaData.
        return NonTensorData(data=value.data, batch_size=value.batch_size)
    if isinstance(value, UnbatchedTensor):  # A tensorclass in some releases; refused later.
        return value
    # to_tensordict() would copy the tensors, and fail on a ragged stack.
    inner = value._tensordict.copy()
    stored = set(inner.keys())
    for name in value.__dataclass_fields__:
        if name not in stored:  # Such as None.
            inner.set(name, NonTensorData(data=getattr(value, name), batch_size=inner.batch_size))
    return inner


def as_entry(value: Any, path: Path = ()) -> Any:
    """Converts `value` as TensorDict.set would."""
    value = unwrap(value)
    if isinstance(value, (torch.Tensor, TensorDictBase, NonTensorData)):
        return value
    if isinstance(value, Mapping):
        return _from_mapping(value, (), path)
    if isinstance(value, np.ndarray):
        return _from_array(value, path)
    return TensorDict({"value": value}).get("value")


def as_tensordict(data: Any, batch_size: Sequence[int] | None = None) -> TensorDictBase:
    data = unwrap(data)
    if isinstance(data, TensorDictBase) and not isinstance(data, NonTensorStack):
        if batch_size is None or tuple(batch_size) == data.batch_size:
            return data
        raise ValueError("batch_size is for dicts; a tensordict has its own")
    if isinstance(data, Mapping):
        return _from_mapping(data, batch_size or (), ())
    raise TypeError(f"expected a tensordict, a tensorclass or a dict, got {type(data).__name__}")


def as_rows(data: Any) -> TensorDictBase:
    """As `as_tensordict`; a dict has as many rows as its first tensor or list."""
    rows = as_tensordict(data)
    if not isinstance(data, TensorDictBase) and not rows.batch_dims:
        leaves = rows.values(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor)
        rows.batch_size = next((leaf.shape[:1] for leaf in leaves if leaf.shape), torch.Size())
    return rows


def _from_mapping(data: Mapping[Any, Any], batch_size: Sequence[int], path: Path) -> TensorDict:
    entries = {}
    for key, value in data.items():
        if not is_key(key):
            raise TypeError(f"key {(*path, key)!r}: a key is a string or a tuple of strings")
        entries[key] = as_entry(value, path + path_of(key))
    return TensorDict(entries, batch_size=batch_size)


def _from_array(array: np.ndarray[Any, Any], path: Path) -> Any:
    if array.dtype.kind in "OSTU":
        return _non_tensor.stack_of(iter(array.ravel().tolist()), array.shape)
    if array.dtype.kind not in "biufc" or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"key {key_of(path)!r}: a {type(array).__name__} of {array.dtype} cannot be sent"
        )
    # torch takes neither another byte order, nor strides that are negative or split an element.
    has_plain_strides = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if not (array.dtype.isnative and array.flags.aligned and has_plain_strides):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


class _Writable:
    """Shows a read-only array as writable, or torch would warn of it. An upload only reads it."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}
