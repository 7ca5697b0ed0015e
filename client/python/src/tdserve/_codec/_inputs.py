"""Turns what callers pass into tensordicts, entries and keys.

What already has a form keeps it: tensors, arrays, tensordicts, tensorclasses and the library's
non-tensor data. A dict becomes a tensordict. For all else the form is *inferred* from the content,
and the first rule that fits decides:

1. A number becomes a tensor without dimensions.
2. A list or tuple of numbers, tensors or arrays becomes a tensor. It is jagged if its rows differ
   in one dimension.
3. A list or tuple of tensordicts becomes their stack. It is lazy if they differ.
4. Any other list becomes a non-tensor stack, with a value for each item.
5. Anything else is one non-tensor value.

An inferred form is an accident of the rows at hand, so row writes tell the server which keys have
one, and it reconciles them with what is stored. docs/inputs.md has the same for users.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_non_tensor,
    lazy_stack,
)

from tdserve._codec import _stacks
from tdserve._codec._arrays import VALUE_KINDS, tensor_of_array
from tdserve._codec._effort import is_slow_to_send
from tdserve._codec._lists import entry_of_items, first_item, tensor_of_numbers, with_all_digits
from tdserve._codec._tensorclasses import has_fields, unwrap
from tdserve._proto import service
from tdserve._proto import value as pb
from tdserve._scheduling import offloaded_if

NestedKey: TypeAlias = str | tuple["NestedKey", ...]
Path: TypeAlias = tuple[str, ...]

# A dict whose values are entries or further such dicts, and which has no batch size yet.
_Tree: TypeAlias = dict[NestedKey, Any]

# The paths whose form is inferred, each with the plain value that it was inferred from.
_Inferred: TypeAlias = dict[Path, Any]

_ENTRIES = (torch.Tensor, TensorDictBase, NonTensorData, UnbatchedTensor)
_MISFITS = (RuntimeError, ValueError, KeyError)


def is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(is_key, key)))


def path_of(key: NestedKey) -> Path:
    if isinstance(key, str):
        return (key,)
    if not is_key(key):
        raise KeyError(f"a key is a string or a non-empty tuple of strings, got {key!r}")
    return tuple(name for part in key for name in path_of(part))


def key_message(key: NestedKey) -> pb.Key:
    return pb.Key(parts=path_of(key))


def key_of(path: Sequence[str]) -> NestedKey:
    """Returns a key as the library writes it: a top-level one is a bare string."""
    return path[0] if len(path) == 1 else tuple(path)


def plain(number: Any) -> Any:
    """Returns a NumPy or torch number as Python's, whose arithmetic neither wraps nor rounds."""
    return number.item() if hasattr(number, "item") else number


def at_key(path: Path, problem: object) -> str:
    """Returns the message of a refusal. A value without a key has the empty path."""
    return f"key {key_of(path)!r}: {problem}" if path else str(problem)


@offloaded_if(is_slow_to_send)
def as_entry(value: Any, path: Path = ()) -> Any:
    """Converts a value that is to lie at `path`."""
    entry = _convert(value, path, {})
    return _assemble(entry, torch.Size(), path) if isinstance(entry, dict) else entry


@offloaded_if(is_slow_to_send)
def as_tensordict(data: Any, batch_size: Iterable[int] | int | None = None) -> TensorDictBase:
    root = _convert_root(data, {})
    if isinstance(root, dict):
        return _assemble(root, _sizes_of(() if batch_size is None else batch_size), ())
    if batch_size is not None:
        check_batch_size(batch_size, root.batch_size)
    return root


def check_batch_size(given: Iterable[int] | int, own: torch.Size) -> None:
    """Refuses a `batch_size` argument that contradicts that of a tensordict."""
    if _sizes_of(given) != own:
        raise ValueError("batch_size is for dicts; a tensordict has its own")


def as_rows(data: Any) -> TensorDictBase:
    """As `as_tensordict`; a dict has as many rows as its first tensor or list."""
    return _convert_rows(data, for_append=True)[0]


def _convert_rows(data: Any, *, for_append: bool) -> tuple[TensorDictBase, _Inferred]:
    inferred: _Inferred = {}
    root = _convert_root(data, inferred)
    if for_append and has_fields(data) and not root.batch_size:  # type: ignore[union-attr]
        root = dict(root.items())
    if isinstance(root, dict):
        batch_size = _row_count_of(root) if for_append else torch.Size()
        root = _assemble(root, batch_size, (), frozenset(inferred))
    return root, inferred


@offloaded_if(is_slow_to_send)
def rows_for_server(
    data: Any, *, for_append: bool
) -> tuple[TensorDictBase, list[service.Inferred]]:
    """Converts the rows of an append or an overwrite, and describes the inferred entries.

    An overwrite's dict gets no batch size, since the index says what its shapes mean.
    """
    rows, inferred = _convert_rows(data, for_append=for_append)
    messages = []
    for path, value in inferred.items():
        try:
            message = service.Inferred(key=pb.Key(parts=path))
        except ValueError:  # The key is no valid text, as encoding the rows will say.
            continue
        entry, item = rows.get(path), first_item(value)
        if isinstance(item, (torch.Tensor, np.ndarray)):
            tags = pb.NonTensorValue
            message.item_tag = tags.TAG_TENSOR if isinstance(item, torch.Tensor) else tags.TAG_ARRAY
            message.item_dims = item.ndim
        elif isinstance(entry, TensorDict):
            if for_append and _may_differ_later(item):
                rows.set(path, lazy_stack(entry.unbind(0)))
        elif (wide := _wide_floats(entry, value)) is not None:
            rows.set(path, wide)
            message.narrows_to_float32 = True
        messages.append(message)
    return rows, messages


def _may_differ_later(member: Any) -> bool:
    """Whether a dense stack would fix a length or an optional field for all later appends."""
    return has_fields(member) or member.batch_dims > 0 or any(map(is_non_tensor, member.values()))


def _wide_floats(entry: Any, value: Any) -> torch.Tensor | None:
    """Returns Python floats unrounded, because they may be meant for a float64 or integer entry."""
    if not isinstance(entry, torch.Tensor) or entry.dtype != torch.float32 or not entry.numel():
        return None
    wide = with_all_digits(value)
    return wide.expand(entry.shape) if wide is not None and not wide.dim() else wide


def _sizes_of(batch_size: Any) -> torch.Size:
    sizes = batch_size.tolist() if hasattr(batch_size, "tolist") else batch_size
    try:
        return torch.Size(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
    except TypeError:
        raise TypeError(f"batch_size is a sequence of integers, got {batch_size!r}") from None


def _convert_root(data: Any, inferred: _Inferred) -> TensorDictBase | _Tree:
    data = _local(data)
    if isinstance(data, TensorDictBase):
        if not isinstance(data, NonTensorStack):
            return data
    elif isinstance(data, Mapping):
        return _convert_mapping(data, (), inferred)
    raise TypeError(f"expected a tensordict, a tensorclass or a dict, got {type(data).__name__}")


def _local(value: Any) -> Any:
    """Downloads a handle, which is known by its method `_as_data`."""
    return value._as_data() if hasattr(type(value), "_as_data") else unwrap(value)


def _convert_mapping(data: Mapping[Any, Any], path: Path, inferred: _Inferred) -> _Tree:
    tree = {}
    for key, value in data.items():
        if not is_key(key):
            raise TypeError(f"key {(*path, key)!r}: a key is a string or a tuple of strings")
        is_tensor = isinstance(value, torch.Tensor)
        tree[key] = value if is_tensor else _convert(value, path + path_of(key), inferred)
    return tree


def _convert(value: Any, path: Path, inferred: _Inferred) -> Any:
    """Returns an entry or a tree, and adds to `inferred`."""
    value = _local(value)
    if isinstance(value, _ENTRIES):
        return value
    if isinstance(value, Mapping):
        return _convert_mapping(value, path, inferred)
    try:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in VALUE_KINDS:
                return _stacks.stack_of(iter(value.ravel().tolist()), value.shape)
            return tensor_of_array(value)
        if callable(getattr(value, "numpy", None)):  # Another framework's tensor.
            return tensor_of_array(np.asarray(value.numpy()))
        entry = _infer(value)
    except (TypeError, ValueError) as error:
        raise TypeError(at_key(path, error)) from None
    except RecursionError:
        raise TypeError(at_key(path, "the list holds itself, or is nested too deeply")) from None
    inferred[path] = value
    return entry


def _infer(value: Any) -> Any:
    if isinstance(value, (np.number, np.bool_)):
        return tensor_of_array(np.asarray(value))
    if isinstance(value, (int, float)):
        return tensor_of_numbers(value)
    if isinstance(value, (list, tuple)):
        return entry_of_items(value)
    return NonTensorData(data=value)


def _row_count_of(entry: Any) -> torch.Size:
    """Returns the first size of the first entry that has one, as a batch size."""
    entry = unwrap(entry)
    if not isinstance(entry, dict) and entry.shape:
        return torch.Size(entry.shape[:1])
    children = entry.values() if isinstance(entry, (dict, TensorDictBase)) else ()
    return next(filter(None, map(_row_count_of, children)), torch.Size())


def _assemble(
    tree: _Tree, batch_size: torch.Size, path: Path, for_each_row: frozenset[Path] = frozenset()
) -> TensorDict:
    """A lone number at one of the paths `for_each_row` is repeated to fill the batch."""
    entries = {}
    for key, entry in tree.items():
        if isinstance(entry, dict):
            entry = _assemble(entry, batch_size, path + path_of(key), for_each_row)
        elif for_each_row and _is_lone_number(entry) and path + path_of(key) in for_each_row:
            entry = entry.expand(batch_size).contiguous()
        entries[key] = entry
    try:
        return TensorDict(entries, batch_size=batch_size)
    except _MISFITS:
        _raise_first_misfit(entries, batch_size, path)
        raise


def _raise_first_misfit(entries: _Tree, batch_size: torch.Size, path: Path) -> None:
    """Finds the key that the library has refused, which its message seldom names."""
    tensordict = TensorDict(batch_size=batch_size)
    for key, entry in entries.items():
        try:
            tensordict.set(key, entry)
        except _MISFITS as error:
            problem: object = error
            if isinstance(entry, NonTensorStack):  # The library's advice is about lazy stacks.
                problem = f"its shape {list(entry.shape)} does not start with {list(batch_size)}"
            raise type(error)(at_key(path + path_of(key), problem)) from None


def _is_lone_number(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and not entry.dim()
