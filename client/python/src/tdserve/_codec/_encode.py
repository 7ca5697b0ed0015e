"""Turns a tensordict, or one entry, into the messages of an upload."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDictBase,
    UnbatchedTensor,
)

from tdserve._codec import _framing, _non_tensor, _stacks
from tdserve._codec._dtypes import DTYPES, number_of
from tdserve._codec._effort import is_slow_to_send
from tdserve._codec._inputs import Path, at_key
from tdserve._codec._staging import (
    Piece,
    identity_of,
    on_host,
    piece_of,
    readable,
    wait_for_devices,
)
from tdserve._codec._tensorclasses import unwrap
from tdserve._proto import value as pb
from tdserve._scheduling import offloaded_if

__all__ = ["DTYPES", "Encoded"]

_CHUNK_BYTES = 2 << 20
_ENTRIES_PER_MESSAGE = 4096
_MAX_RUN = 16384
# Smaller tensors are sent again, which costs little and suits servers that know no tied weights.
_MIN_TIED_BYTES = 1 << 20
_ZEROS = memoryview(bytes(16))


class Encoded:
    """A value's entries and payload. The payload refers to the tensors, wherever they lie."""

    @offloaded_if(is_slow_to_send)
    def __init__(self, value: Any, path: Path = ()) -> None:
        self._entries: list[pb.Entry] = []
        self._pieces: list[Piece] = []
        self.size = 0  # Of the payload.
        self._large_tensors: dict[Hashable, int] = {}  # The position of each, by its memory.
        self._stack_depth = 0  # The number of lazy stacks around the entry that is being added.
        self._add(pb.Entry(), [value], path)
        wait_for_devices(piece for piece in self._pieces if not isinstance(piece, memoryview))

    @property
    def entry_count(self) -> int:
        return len(self._entries)

    @property
    def fits_one_message(self) -> bool:
        return self.size <= _CHUNK_BYTES and len(self._entries) <= _ENTRIES_PER_MESSAGE

    def whole(self) -> pb.ValueChunk:
        return pb.ValueChunk(
            entry_count=len(self._entries),
            payload_bytes=self.size,
            entries=self._entries,
            payload=b"".join(on_host(self._pieces)),
        )

    def payload(self) -> Iterator[memoryview]:
        return on_host(self._pieces)

    def outlines(self, first_fields: bytes) -> Iterator[bytes]:
        """Yields requests with the entries and no payload, the first with `first_fields`."""
        for chunk_fields in self._chunks_of_entries():
            yield _framing.frame(first_fields, chunk_fields, [])
            first_fields = b""

    def _chunks_of_entries(self) -> Iterator[bytes]:
        chunk = pb.ValueChunk(entry_count=len(self._entries), payload_bytes=self.size)
        for start in range(0, len(self._entries), _ENTRIES_PER_MESSAGE):
            chunk.entries.extend(self._entries[start : start + _ENTRIES_PER_MESSAGE])
            yield chunk.SerializeToString()
            chunk = pb.ValueChunk()

    def messages(self, first_fields: bytes) -> Iterator[bytes]:
        """Yields serialised requests, the first with `first_fields`."""
        *earlier, chunk_fields = self._chunks_of_entries()
        for fields in earlier:
            yield _framing.frame(first_fields, fields, [])
            first_fields = b""
        payload: list[memoryview] = []
        room = _CHUNK_BYTES
        for piece in on_host(self._pieces):
            while len(piece) > room:
                yield _framing.frame(first_fields, chunk_fields, [*payload, piece[:room]])
                piece = piece[room:]
                first_fields, chunk_fields, payload, room = b"", b"", [], _CHUNK_BYTES
            payload.append(piece)
            room -= len(piece)
        yield _framing.frame(first_fields, chunk_fields, payload)

    def _add(self, entry: pb.Entry, column: Sequence[Any], path: Path) -> None:
        """Appends the entry that stands for all of `column`, and those below it."""
        self._entries.append(entry)
        first = column[0]
        if isinstance(first, TensorDictBase) and not isinstance(first, NonTensorStack):
            self._add_tensordicts(entry, column, path)
            return
        try:
            if any(isinstance(value, UnbatchedTensor) for value in column):
                raise TypeError("an UnbatchedTensor cannot be sent: every entry follows the batch")
            if not isinstance(first, torch.Tensor):
                self._add_non_tensors(entry, column)
            elif first.is_nested:
                self._add_jagged(entry, first)
            else:
                entry.kind = pb.KIND_TENSOR
                self._add_data(entry, column)
                _set_shape(entry, [tensor.shape for tensor in column])
        except (TypeError, ValueError) as error:  # The latter from a lazy module's parameter.
            raise TypeError(at_key(path, error)) from None

    def _add_tensordicts(self, entry: pb.Entry, column: Sequence[Any], path: Path) -> None:
        index = len(self._entries) - 1
        first = column[0]
        # tensordict 0.14 cannot tell the names of a stack without members.
        names = first.names if getattr(first, "tensordicts", True) else []
        if any(name is not None for name in names):
            entry.dim_names.extend(pb.DimName(name=name) for name in names)
        if isinstance(first, LazyStackedTensorDict):
            entry.kind = pb.KIND_LAZY_STACK
            entry.shape.extend(first.batch_size)
            entry.stack_dim = first.stack_dim
            self._stack_depth += 1
            for _, alike in groupby(map(unwrap, first.tensordicts), _signature):
                members = list(alike)
                for start in range(0, len(members), _MAX_RUN):
                    run = members[start : start + _MAX_RUN]
                    self._add(pb.Entry(parent=index, repeat=len(run)), run, path)
            self._stack_depth -= 1
            return
        entry.kind = pb.KIND_TENSORDICT
        _set_shape(entry, [td.batch_size for td in column])
        for items in zip(*(td.items() for td in column), strict=True):
            name = items[0][0]
            below = [unwrap(value) for _, value in items]
            try:
                child = pb.Entry(parent=index, key=name)
            except ValueError:
                raise TypeError(at_key((*path, name), "a key must be valid Unicode")) from None
            self._add(child, below, (*path, name))

    def _add_non_tensors(self, entry: pb.Entry, column: Sequence[Any]) -> None:
        if isinstance(column[0], NonTensorStack):
            shapes = [_stacks.regular_part(stack.batch_size) for stack in column]
            if len(shapes[0]) <= column[0].stack_dim:
                raise TypeError("ragged non-tensor data must be stacked along its first dimension")
            entry.kind = pb.KIND_NON_TENSOR_STACK
            values = _stacks.flattened([stack.tolist() for stack in column], 1 + len(shapes[0]))
        elif isinstance(column[0], NonTensorData):
            entry.kind = pb.KIND_NON_TENSOR_DATA
            shapes = [shared.batch_size for shared in column]
            values = [shared.data for shared in column]
        else:
            raise TypeError(f"a {type(column[0]).__qualname__} cannot be sent")
        _set_shape(entry, shapes)
        self._append(entry.data, [memoryview(_non_tensor.encode(values))])

    def _add_jagged(self, entry: pb.Entry, jagged: Any) -> None:
        if jagged.layout != torch.jagged:
            raise TypeError("a strided nested tensor cannot be sent; use layout=torch.jagged")
        entry.kind = pb.KIND_JAGGED_TENSOR
        entry.shape.extend(size if isinstance(size, int) else -1 for size in jagged.shape)
        packed = readable(jagged._values).detach().movedim(list(entry.shape).index(-1) - 1, 0)
        offsets = readable(jagged.offsets()).to("cpu", torch.int64)
        if jagged.lengths() is None:
            parts = [packed[offsets[0] : offsets[-1]]]
            offsets = offsets - offsets[0]
        else:  # The rows leave holes. Gathering them here would copy them all at once.
            lengths = readable(jagged.lengths()).to("cpu", torch.int64)
            rows = zip(offsets[:-1].tolist(), lengths.tolist(), strict=True)
            parts = [packed[start : start + length] for start, length in rows] or [packed[:0]]
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        self._append(entry.row_offsets, [piece_of(offsets)])
        self._add_data(entry, parts)

    def _add_data(self, entry: pb.Entry, tensors: Sequence[torch.Tensor]) -> None:
        entry.dtype = number_of(tensors[0].dtype)
        pieces = [piece_of(tensor) for tensor in tensors]
        if pieces[0].nbytes < _MIN_TIED_BYTES or not self._tie(entry, tensors[0]):
            self._append(entry.data, pieces)

    def _tie(self, entry: pb.Entry, tensor: torch.Tensor) -> bool:
        """Points the newest entry at an earlier one that is the same view of the same memory."""
        if entry.kind != pb.KIND_TENSOR or self._stack_depth:
            return False
        position = len(self._entries) - 1
        first = self._large_tensors.setdefault(identity_of(tensor), position)
        if first != position:
            entry.same_data_as = first
        return first != position

    def _append(self, extent: pb.Extent, pieces: Sequence[Piece]) -> None:
        length = sum(piece.nbytes for piece in pieces)
        if length == 0:
            return
        padding = -self.size % 16
        if padding:
            self._pieces.append(_ZEROS[:padding])
        self._pieces += pieces
        extent.offset = self.size + padding
        extent.length = length
        self.size += padding + length


def _set_shape(entry: pb.Entry, shapes: Sequence[Sequence[int]]) -> None:
    if len(shapes) == 1:
        entry.shape.extend(shapes[0])
        return
    merged = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
    varying = [dim for dim, size in enumerate(merged) if size == -1]
    entry.shape.extend(merged)
    entry.varying_sizes.extend(shape[dim] for shape in shapes for dim in varying)


def _signature(value: Any) -> Hashable:
    """Returns something that is equal for values that can travel as one column."""
    if isinstance(value, torch.Tensor):
        return object() if value.is_nested else (value.dtype, value.dim())
    if isinstance(value, NonTensorData):
        return NonTensorData, len(value.batch_size)
    if isinstance(value, NonTensorStack) and -1 not in value.batch_size:
        return NonTensorStack, len(value.batch_size)
    if isinstance(value, LazyStackedTensorDict) or not isinstance(value, TensorDictBase):
        return object()
    return tuple(value.names), *((name, _signature(unwrap(item))) for name, item in value.items())
