"""The key sets of split_keys. Callables run here; the server never runs users' code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from tdserve._codec._decode import TORCH_DTYPES
from tdserve._codec._inputs import NestedKey, Path, key_message, path_of
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb

KeySet: TypeAlias = (
    Iterable[NestedKey] | Mapping[Any, NestedKey] | Callable[[Path, torch.Tensor], object]
)


class _Leaf(torch.Tensor):
    """What a callable sees: a meta tensor that reports the stored leaf's shape and device."""

    _stored_shape: torch.Size
    _stored_device: torch.device
    _is_jagged: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "shape":
            return self._stored_shape
        if name == "size":
            return lambda dim=None: self._stored_shape if dim is None else self._stored_shape[dim]
        if name == "device":
            return self._stored_device
        if name in ("is_cpu", "is_cuda", "is_meta"):
            return self._stored_device.type == name.removeprefix("is_")
        if name == "is_nested":
            return self._is_jagged
        return super().__getattribute__(name)


def device_named(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:  # A backend that this process has never heard of.
        return torch.device("privateuseone", int(name.rpartition(":")[2]))


def _leaf(entry: pb.EntryInfo, device: torch.device) -> torch.Tensor:
    sizes = [max(size, 0) for size in entry.shape]
    leaf = torch.empty(sizes, dtype=TORCH_DTYPES[entry.dtype], device="meta").as_subclass(_Leaf)
    leaf._stored_shape = torch.Size(entry.shape)
    leaf._stored_device = device
    leaf._is_jagged = entry.kind == value_pb.KIND_JAGGED_TENSOR
    return leaf


def is_predicate(key_set: KeySet) -> bool:
    return not isinstance(key_set, Iterable)


def to_messages(
    key_sets: Iterable[KeySet], entries: Sequence[pb.EntryInfo], device: str
) -> list[pb.KeySet]:
    """`entries` and `device` describe the tensordict, and matter only if a set is a callable."""
    tensor_kinds = (value_pb.KIND_TENSOR, value_pb.KIND_JAGGED_TENSOR)
    left = {tuple(entry.key.parts): entry for entry in entries if entry.kind in tensor_kinds}
    messages = []
    for key_set in key_sets:
        if isinstance(key_set, Iterable):
            paths = [path_of(key) for key in key_set]
        else:
            on = device_named(device)
            paths = [path for path, entry in left.items() if key_set(path, _leaf(entry, on))]
        targets = key_set.values() if isinstance(key_set, Mapping) else ()
        messages.append(
            pb.KeySet(keys=map(key_message, paths), renamed_to=map(key_message, targets))
        )
        taken = set(paths)
        left = {
            path: entry
            for path, entry in left.items()
            if taken.isdisjoint(path[: depth + 1] for depth in range(len(path)))
        }
    return messages
