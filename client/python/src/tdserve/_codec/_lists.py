"""Turns a list or a tuple into the entry that its items allow; see `_inputs` for the rules."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
)

from tdserve._codec import _stacks
from tdserve._codec._arrays import NUMBER_KINDS, tensor_of_array
from tdserve._codec._staging import readable
from tdserve._codec._tensorclasses import unwrap

_Items: TypeAlias = list[Any] | tuple[Any, ...]


class _Reading(NamedTuple):
    """tensordict has torch read a list, and NumPy a tuple. They choose different dtypes."""

    containers: tuple[type, ...]  # What counts as a dimension.
    numbers: tuple[type, ...]
    tensor_of_numbers: Callable[[Any], torch.Tensor]
    promote: Callable[[torch.dtype, torch.dtype], torch.dtype]


def tensor_of_numbers(numbers: Any) -> torch.Tensor:
    """Takes a Python number or a flat list of them."""
    try:
        return torch.tensor(numbers, device="cpu")
    except (ValueError, RuntimeError, OverflowError):
        raise TypeError("an integer that does not fit in 64 bits cannot be sent") from None


def _tensor_as_numpy(numbers: Any) -> torch.Tensor:
    array = np.asarray(numbers)
    return tensor_of_numbers(numbers) if array.dtype == object else tensor_of_array(array)


def _promote_as_numpy(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    try:
        arrays = [torch.empty(0, dtype=dtype, device="cpu").numpy() for dtype in (first, second)]
    except TypeError:  # NumPy lacks one, such as bfloat16.
        return torch.promote_types(first, second)
    return torch.from_numpy(np.concatenate(arrays)).dtype


_LIST = _Reading((list,), (int, float), tensor_of_numbers, torch.promote_types)
_TUPLE = _Reading(
    (list, tuple, range),
    (int, float, complex, np.number, np.bool_),
    _tensor_as_numpy,
    _promote_as_numpy,
)


def entry_of_items(items: _Items) -> Any:
    """Raises TypeError, without a key, for items that cannot be sent."""
    numeric = _tensor_of(items, _TUPLE if isinstance(items, tuple) else _LIST, may_be_jagged=True)
    if numeric is not None:
        return numeric
    stacked = _tensordict_of(items)
    if stacked is not None:
        return unwrap(stacked)
    return NonTensorData(data=items) if isinstance(items, tuple) else _non_tensor_stack_of(items)


def with_all_digits(value: Any) -> torch.Tensor | None:
    """Returns a number or nested lists of numbers as float64, or None if it holds other things."""
    if not _holds_only_python_numbers(value):
        return None
    exactly = partial(torch.tensor, dtype=torch.float64, device="cpu")
    if not isinstance(value, list):
        return exactly(value)
    return _tensor_of(value, _LIST._replace(tensor_of_numbers=exactly), may_be_jagged=True)


def _holds_only_python_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return isinstance(value, (int, float))
    return set(map(type, value)) <= {int, float} or all(map(_holds_only_python_numbers, value))


def first_item(value: Any) -> Any:
    """Returns the first thing in nested lists and tuples that is neither, or None."""
    if not isinstance(value, (list, tuple)):
        return value
    return next((item for item in map(first_item, value) if item is not None), None)


def _tensor_of(item: Any, reading: _Reading, *, may_be_jagged: bool = False) -> torch.Tensor | None:
    """Returns None if `item` holds anything but numbers, or is more ragged than a tensor can be."""
    if isinstance(item, torch.Tensor):
        return None if item.is_nested else readable(item).detach()
    if isinstance(item, np.ndarray):
        return tensor_of_array(item) if item.dtype.kind in NUMBER_KINDS else None
    if not isinstance(item, reading.containers):
        return None
    items: Any = item
    if all(issubclass(kind, reading.numbers) for kind in set(map(type, items))):
        return reading.tensor_of_numbers(items)
    rows = []
    for row in items:
        is_number = isinstance(row, reading.numbers)
        tensor = reading.tensor_of_numbers(row) if is_number else _tensor_of(row, reading)
        if tensor is None:
            return None
        rows.append(tensor)
    return _joined(_alike(items, rows, reading), may_be_jagged)


def _alike(items: _Items, rows: list[torch.Tensor], reading: _Reading) -> list[torch.Tensor]:
    """Gives the rows one dtype and device. An empty list has no say, and gets the others' rank."""
    # torch.tensor([]) is one too, and would turn its neighbours' token ids into floats.
    is_blank = [
        _is_blank(item) or (row.shape == (0,) and row.is_floating_point())
        for item, row in zip(items, rows, strict=True)
    ]
    typed = [row for row, blank in zip(rows, is_blank, strict=True) if not blank] or rows
    try:
        dtype = reduce(reading.promote, dict.fromkeys(row.dtype for row in typed))
    except RuntimeError as error:
        raise TypeError(f"the items have no dtype in common: {error}") from None
    model = typed[0]
    device = model.device if all(row.device == model.device for row in typed) else "cpu"
    return [
        (row.view(*row.shape, *model.shape[row.dim() :]) if blank else row).to(device, dtype)
        for row, blank in zip(rows, is_blank, strict=True)
    ]


def _is_blank(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and all(map(_is_blank, item))


def _joined(rows: Sequence[torch.Tensor], may_be_jagged: bool) -> torch.Tensor | None:
    shapes = {row.shape for row in rows}
    if len(shapes) == 1:
        return torch.stack(list(rows))
    if not may_be_jagged or len(set(map(len, shapes))) > 1:
        return None
    ragged = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(ragged) > 1:
        return None
    (dim,) = ragged
    values = torch.cat(list(rows), dim)
    offsets = torch.tensor([0, *accumulate(row.shape[dim] for row in rows)], device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim + 1)


def _tensordict_of(item: Any) -> Any:
    """Stacks tensordicts, lazily if they differ. Returns None if there is anything else."""
    if not isinstance(item, (list, tuple)):
        return item if is_tensor_collection(item) and not isinstance(item, type) else None
    members = []
    for part in item:
        if (member := _tensordict_of(part)) is None:
            return None
        members.append(member)
    if len({(member.batch_dims, is_non_tensor(member)) for member in members}) != 1:
        return None
    for member in members:
        _check_readable(member)
    try:
        return torch.stack(members)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        stack = NonTensorStack if is_non_tensor(members[0]) else LazyStackedTensorDict
        return stack(*map(unwrap, members), stack_dim=0)


def _check_readable(entry: Any) -> None:
    """torch.stack would read tensors that have no memory."""
    entry = unwrap(entry)
    if getattr(entry, "layout", None) is torch.jagged:
        readable(entry._values)
    elif isinstance(entry, torch.Tensor):
        readable(entry)
    elif isinstance(entry, TensorDictBase) and not is_non_tensor(entry):
        parts = entry.tensordicts if isinstance(entry, LazyStackedTensorDict) else entry.values()
        for part in parts:
            _check_readable(part)


def _non_tensor_stack_of(items: list[Any]) -> Any:
    """Each level of equally long lists is a dimension, and what lies below them are the values."""
    shape, values = [len(items)], items
    while all(isinstance(value, list) for value in values):
        lengths = set(map(len, values))
        if len(lengths) > 1 or 0 in lengths:
            break
        shape += lengths
        values = _stacks.flattened(values, 2)
    return _stacks.stack_of(iter(values), shape)
