"""Rebuilds a tensordict, or one entry, from the messages of a download."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict

from tdserve._codec import _non_tensor, _stacks
from tdserve._codec._buffers import Buffer, allocate
from tdserve._codec._dtypes import DTYPES
from tdserve._codec._effort import is_slow_to_build
from tdserve._codec._reply import PayloadApart, Reply, next_message
from tdserve._errors import Error
from tdserve._proto import value as pb
from tdserve._scheduling import offload, offloaded_if

TORCH_DTYPES = {number: dtype for dtype, number in DTYPES.items()}

_MAX_SHARED_BYTES = 2 << 20
_MAX_LONE_BYTES = 64 << 10


class JaggedMaker:
    """Makes jagged tensors. Those with equal offsets share them, or they could not be added."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, torch.Tensor] = {}

    def make(self, values: torch.Tensor, offsets: torch.Tensor, ragged_dim: int) -> torch.Tensor:
        """`offsets` is on the host."""
        content = offsets.numpy()
        shared = self._offsets.get(content.tobytes())
        if shared is None:
            shared = self._offsets[content.tobytes()] = offsets.to(values.device)
        lengths = np.diff(content) if len(content) > 1 else content
        return torch.nested.nested_tensor_from_jagged(
            values,
            shared,
            jagged_dim=ragged_dim,
            min_seqlen=int(lengths.min()),
            max_seqlen=int(lengths.max()),
        )


class Received:
    """Parts of a payload, in memory of their own."""

    def __init__(self) -> None:
        self._shared: Buffer | None = None  # The whole of a small payload.
        self._buffers: dict[int, Buffer] = {}  # Otherwise one per extent, by its offset.

    @classmethod
    def all_of(cls, reply: Reply) -> "Received":
        received = cls()
        if reply.payload_bytes <= _MAX_SHARED_BYTES:
            received._shared = allocate(reply.payload_bytes)
            reply.read_into(0, received._shared.data)
        else:
            for entry in reply.entries:
                if entry.kind == pb.KIND_JAGGED_TENSOR:
                    received.read(reply, entry.row_offsets)
                received.read(reply, entry.data)
        reply.finish()
        return received

    def read(self, reply: Reply, extent: pb.Extent) -> None:
        if extent.length:
            buffer = self._buffers[extent.offset] = allocate(extent.length)
            reply.read_into(extent.offset, buffer.data)

    def tensor(self, extent: pb.Extent, dtype: torch.dtype) -> torch.Tensor:
        """Returns the elements of an extent that is not empty, with a storage of just those."""
        if self._shared is None:
            return torch.frombuffer(self._buffers[extent.offset], dtype=dtype)
        count = extent.length // dtype.itemsize
        return torch.frombuffer(self._shared, dtype=dtype, count=count, offset=extent.offset)

    def values(self, entry: pb.Entry) -> list[Any]:
        """Returns the values of all instances of a non-tensor entry, in order."""
        if not entry.data.length:
            return []
        try:
            return _non_tensor.decode(self.tensor(entry.data, torch.uint8).numpy().tobytes())
        except ValueError as error:
            at = f"key {entry.key!r}: " if entry.key else ""
            raise Error(f"{at}a stored tensor or array is malformed: {error}") from None


class Builder:
    """Makes the instances of each entry from those of its children."""

    def __init__(
        self, entries: Sequence[pb.Entry], received: Received, device: torch.device | None
    ) -> None:
        self._entries = entries
        self._received = received
        self._device = device
        self._jagged = JaggedMaker()
        self._children = children_by_parent(entries)

    def _is_slow(self, *_: object) -> bool:
        is_for_device = self._device is not None and self._device.type != "cpu"
        return is_for_device or is_slow_to_build(self._entries)

    @offloaded_if(_is_slow)
    def build(self, root: int = 0) -> Any:
        return self._column(root, 1)[0]

    def _column(self, index: int, count: int) -> list[Any]:
        entry = self._entries[index]
        kind = entry.kind
        if kind == pb.KIND_TENSOR:
            return self._tensors(entry, count)
        if kind == pb.KIND_TENSORDICT:
            return self._tensordicts(index, count)
        if kind in (pb.KIND_NON_TENSOR_DATA, pb.KIND_NON_TENSOR_STACK):
            return self._non_tensors(entry, count)
        if kind == pb.KIND_JAGGED_TENSOR:
            return [self._jagged_tensor(entry)]
        if kind == pb.KIND_NONE:
            return [None] * count
        items = [
            item
            for child in self._children.get(index, ())
            for item in self._column(child, self._entries[child].repeat or 1)
        ]
        if kind == pb.KIND_LAZY_STACK:
            return [_lazy_stack(entry, items)]
        if kind == pb.KIND_STRIDED_NESTED_TENSOR:
            return [torch.nested.nested_tensor(items, layout=torch.strided)]
        if kind == pb.KIND_LIST:
            return [items]
        raise unknown_kind(entry)

    def _flat(self, entry: pb.Entry) -> torch.Tensor:
        dtype = dtype_of(entry)
        data = entry.data
        if not data.length:
            return torch.empty(0, dtype=dtype, device=self._device or "cpu")
        flat = self._received.tensor(data, dtype)
        return flat if self._device is None else flat.to(self._device)

    def _tensors(self, entry: pb.Entry, count: int) -> list[torch.Tensor]:
        flat = self._flat(entry)
        if count == 1 and not entry.varying_sizes:
            shape = entry.shape[:]
            return [flat if len(shape) == 1 else flat.view(shape)]
        shapes = shapes_of(entry, count)
        # To autograd, `data` makes each member a tensor of its own, and not a view of the column.
        if not entry.varying_sizes:
            return [part.data for part in flat.view(count, *shapes[0]).unbind()]
        parts = flat.split_with_sizes([math.prod(shape) for shape in shapes])
        if len(entry.shape) == 1:
            return [part.data for part in parts]
        return [part.view(shape).data for part, shape in zip(parts, shapes, strict=True)]

    def _jagged_tensor(self, entry: pb.Entry) -> torch.Tensor:
        offsets = self._received.tensor(entry.row_offsets, torch.int64)
        shape = list(entry.shape)
        ragged_dim = shape.index(-1)
        del shape[ragged_dim]
        values = self._flat(entry).view(int(offsets[-1]), *shape[1:]).movedim(0, ragged_dim - 1)
        return self._jagged.make(values, offsets, ragged_dim)

    def _non_tensors(self, entry: pb.Entry, count: int) -> list[Any]:
        values = iter(self._received.values(entry))
        shapes = shapes_of(entry, count)
        if entry.kind == pb.KIND_NON_TENSOR_STACK:
            return [_stacks.stack_of(values, shape) for shape in shapes]
        if not entry.shape:
            return _stacks.singles(values)
        return [NonTensorData(data=next(values), batch_size=shape) for shape in shapes]

    def _tensordicts(self, index: int, count: int) -> list[TensorDict]:
        entry = self._entries[index]
        names = dim_names(entry.dim_names) or None
        columns = {
            self._entries[child].key: self._column(child, count)
            for child in self._children.get(index, ())
        }
        # The server has checked the shapes, and checking again would take longer than all else.
        make: Any = TensorDict._new_unsafe if self._device is None and not names else TensorDict
        return [
            make(
                {name: column[instance] for name, column in columns.items()},
                batch_size=torch.Size(shape),
                device=self._device,
                names=names,
            )
            for instance, shape in enumerate(shapes_of(entry, count))
        ]


def receive_value(
    response_type: type[Any],
    messages: Iterator[bytes],
    device: torch.device | None = None,
    on_first: Callable[[Any], object] | None = None,
) -> Callable[[], Any]:
    """Reads a download to its end. Returns what makes its value, which can wait for the call's."""
    first = response_type.FromString(next_message(messages))
    if on_first is not None:
        on_first(first)
    tensor = _lone_tensor(first.value, messages) if isinstance(messages, PayloadApart) else None
    if tensor is not None:
        return lambda: tensor if device is None else offload(lambda: tensor.to(device))
    reply = Reply(first.value, messages, response_type)
    return Builder(reply.entries, Received.all_of(reply), device).build


def _lone_tensor(value: pb.ValueChunk, messages: PayloadApart) -> torch.Tensor | None:
    """Reads the commonest small reply, which the general way takes twice as long over."""
    size = value.payload_bytes
    if value.entry_count != 1 or not 0 < size <= _MAX_LONE_BYTES:
        return None
    entry = value.entries[0]
    if entry.kind != pb.KIND_TENSOR or entry.data.length != size:
        return None
    buffer = messages.read_small_payload(size)
    if next(messages, None) is not None:
        raise Error("the server's reply goes on after its payload")
    flat, shape = torch.frombuffer(buffer, dtype=dtype_of(entry)), entry.shape
    return flat if len(shape) == 1 else flat.view(shape[:])


def children_by_parent(entries: Sequence[pb.Entry]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for index in range(1, len(entries)):
        children.setdefault(entries[index].parent, []).append(index)
    return children


def dtype_of(entry: pb.Entry) -> torch.dtype:
    dtype = TORCH_DTYPES.get(entry.dtype)
    if dtype is None:
        raise TypeError(f"key {entry.key!r}: this torch lacks {pb.Dtype.Name(entry.dtype)}")
    return dtype


def unknown_kind(entry: pb.Entry) -> Error:
    return Error(f"the server sent an entry of unknown kind {entry.kind}; upgrade tdserve")


def dim_names(messages: Iterable[pb.DimName]) -> list[Any]:
    return [message.name if message.HasField("name") else None for message in messages]


def shapes_of(entry: pb.Entry, count: int) -> list[list[int]]:
    shape = entry.shape[:]
    if not entry.varying_sizes:
        return [shape] * count
    sizes = iter(entry.varying_sizes)
    return [[next(sizes) if size == -1 else size for size in shape] for _ in range(count)]


def _lazy_stack(entry: pb.Entry, members: list[Any]) -> LazyStackedTensorDict:
    dim = entry.stack_dim
    return LazyStackedTensorDict(
        *members,
        stack_dim=dim,
        stack_dim_name=dim_names(entry.dim_names)[dim] if entry.dim_names else None,
        batch_size=None if members else entry.shape[:dim] + entry.shape[dim + 1 :],
    )
