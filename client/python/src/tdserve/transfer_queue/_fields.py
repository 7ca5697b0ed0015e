"""A batch's fields to and from the two columns that each has in a queue.

A queue's column keeps its first dtype and rank for good. A TransferQueue field is free in each
row: a tensor here and None there, or bfloat16 now and float32 after an overwrite. So a field is
stored as a column of outlines, which say what each row is, and a ragged column of the rows' bytes.
Neither ever changes its form, so no write has to ask the server what is there.

The outline of a tensor is a string, "float32 4 17" or, with one dimension, only "float32". That of
any other value is a list with one item, which comes from `_values`.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    lazy_stack,
)

from tdserve._codec._decode import JaggedMaker
from tdserve._codec._stacks import stack_of
from tdserve.transfer_queue._values import Packer, bytes_of, elements_of, name_of, value_of

_SCALAR = "scalar"  # In place of the sizes of a tensor that has no dimensions.
# verl declares a 3-D field of this name ragged in its last dimension without looking, so it must be
# so even if all the rows at hand are equally long.
_RAGGED_IN_LAST_DIM = "position_ids"


@dataclass(frozen=True)
class PackedField:
    """One field of some rows. The bytes of row `i` are `data[offsets[i] : offsets[i + 1]]`."""

    outlines: list[Any]
    data: torch.Tensor
    offsets: list[int]

    @classmethod
    def of_columns(cls, outlines: NonTensorStack, data: Any) -> "PackedField":
        if data.is_nested:
            return cls(outlines.tolist(), data.values(), data.offsets().tolist())
        rows, length = data.shape
        return cls(outlines.tolist(), data.reshape(-1), [row * length for row in range(rows + 1)])

    def columns(self) -> tuple[NonTensorStack, torch.Tensor]:
        count = len(self.outlines)
        outlines = stack_of(iter(self.outlines), [count])
        # A dense tensor takes a hundredth of the time to make, and the server accepts either.
        if len({end - start for start, end in itertools.pairwise(self.offsets)}) == 1:
            return outlines, self.data.view(count, self.offsets[1])
        offsets = torch.tensor(self.offsets, device="cpu")
        return outlines, JaggedMaker().make(self.data, offsets, 1)


def pack(fields: TensorDictBase) -> dict[str, PackedField]:
    """Raises TypeError, with the field's name, for a value that cannot be stored."""
    entries = _rows_by_field(fields) if isinstance(fields, LazyStackedTensorDict) else fields
    return {name: pack_field(name, entry, len(fields)) for name, entry in entries.items()}


def _rows_by_field(fields: LazyStackedTensorDict) -> dict[str, list[Any]]:
    """Its own `items` would cast the rows to one dtype, and hide the fields that only some have."""
    rows = [dict(row.items()) for row in fields.unbind(0)]
    for row in rows:
        if differing := row.keys() ^ rows[0].keys():
            raise ValueError(f"only some of the rows have the fields {sorted(differing)}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def pack_field(name: str, entry: Any, count: int) -> PackedField:
    """`entry` is one of a tensordict with `count` rows, or a list of the rows' values."""
    try:
        if isinstance(entry, torch.Tensor):
            return _pack_tensor(entry)
        if isinstance(entry, NonTensorData):
            return _pack_rows([entry.data] * count)
        if isinstance(entry, NonTensorStack):
            return _pack_rows(entry.tolist())
        return _pack_rows(entry if isinstance(entry, list) else entry.unbind(0))
    except TypeError as error:
        raise TypeError(f"field {name!r}: {error}") from None
    except RecursionError:
        raise TypeError(f"field {name!r}: a value holds itself, or nests too deeply") from None


def _pack_tensor(tensor: Any) -> PackedField:
    """The usual forms are packed whole, without a step for each row."""
    count, item_bytes = tensor.size(0), tensor.dtype.itemsize
    if not tensor.is_nested:
        data = bytes_of(tensor)
        offsets = [row * (data.numel() // count) for row in range(count + 1)]
        return PackedField([_outline_of(tensor.dtype, tensor.shape[1:])] * count, data, offsets)
    if tensor.layout != torch.jagged or tensor.dim() != 2 or tensor.lengths() is not None:
        return _pack_rows(tensor.unbind())
    starts = tensor.offsets().tolist()
    data = bytes_of(tensor.values()[starts[0] : starts[-1]])
    offsets = [(start - starts[0]) * item_bytes for start in starts]
    return PackedField([name_of(tensor.dtype)] * count, data, offsets)


def _pack_rows(rows: Sequence[Any]) -> PackedField:
    outlines: list[Any] = []
    parts, offsets = [], [0]
    for row in rows:
        if isinstance(row, torch.Tensor):
            parts.append(bytes_of(row))
            outlines.append(_outline_of(row.dtype, row.shape))
            offsets.append(offsets[-1] + parts[-1].numel())
        else:
            packer = Packer()
            outlines.append([packer.outline_of(row)])
            parts += packer.parts
            offsets.append(offsets[-1] + packer.size)
    data = torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device="cpu")
    return PackedField(outlines, data, offsets)


def _outline_of(dtype: torch.dtype, shape: Sequence[int]) -> str:
    if len(shape) == 1:
        return name_of(dtype)
    return f"{name_of(dtype)} {' '.join(map(str, shape)) or _SCALAR}"


def unpack(fields: Mapping[str, PackedField], count: int) -> TensorDict:
    """Gives each field the form that TransferQueue would, whichever it was written in."""
    jagged = JaggedMaker()
    entries: Any = {name: _unpack_field(name, fields[name], jagged) for name in sorted(fields)}
    # In tensordict 0.10 the constructor erases the dimension names of all entries but the last.
    return TensorDict._new_unsafe(entries, batch_size=torch.Size([count]))


def _unpack_field(name: str, field: PackedField, jagged: JaggedMaker) -> Any:
    first = field.outlines[0]
    if isinstance(first, str) and all(outline == first for outline in field.outlines):
        dtype_name, _, sizes = first.partition(" ")
        elements = elements_of(field.data, dtype_name)
        if sizes == _SCALAR:
            return elements
        if not sizes:
            offsets = torch.tensor(field.offsets, device="cpu") // elements.dtype.itemsize
            return jagged.make(elements, offsets, 1)
    rows = [
        _unpack_row(outline, field.data[start:end])
        for outline, (start, end) in zip(
            field.outlines, itertools.pairwise(field.offsets), strict=True
        )
    ]
    if all(isinstance(row, TensorDictBase) and row.shape == rows[0].shape for row in rows):
        return lazy_stack(rows)
    are_tensors = all(isinstance(row, torch.Tensor) for row in rows)
    if are_tensors and len({(row.dtype, row.dim()) for row in rows}) == 1:
        return _nest(rows, jagged, -1 if name == _RAGGED_IN_LAST_DIM else 0)
    # A view would drag all the other rows along when it is copied or pickled.
    return stack_of((row.clone() if torch.is_tensor(row) else row for row in rows), [len(rows)])


def _unpack_row(outline: Any, data: torch.Tensor) -> Any:
    if not isinstance(outline, str):
        return value_of(outline[0], data)
    dtype_name, *sizes = outline.split()
    # After rows of another dtype, its bytes may not be aligned for its own.
    elements = elements_of(data.clone() if data.storage_offset() % 16 else data, dtype_name)
    return elements.view([] if sizes == [_SCALAR] else [*map(int, sizes)] or [len(elements)])


def _nest(rows: list[torch.Tensor], jagged: JaggedMaker, default_dim: int) -> torch.Tensor:
    """Joins tensors of one dtype and rank. If none differs, `default_dim` counts as ragged."""
    sizes_by_dim = list(zip(*(row.shape for row in rows), strict=True))
    differing = [dim for dim, sizes in enumerate(sizes_by_dim) if len(set(sizes)) > 1]
    if len(differing) > 1:
        return torch.nested.nested_tensor(rows, layout=torch.strided)
    dim = differing[0] if differing else default_dim % len(sizes_by_dim)
    offsets = torch.tensor([0, *itertools.accumulate(sizes_by_dim[dim])], device="cpu")
    return jagged.make(torch.cat(rows, dim), offsets, dim + 1)
