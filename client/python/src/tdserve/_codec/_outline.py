"""A download as its entries describe it: keys, shapes, and where each tensor lies in the payload.

Each node has a `shape`, and `unbind` cuts it as the library would cut the value that it stands for.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from tdserve._codec._arrays import Array
from tdserve._codec._decode import Received, children_by_parent, dtype_of, shapes_of, unknown_kind
from tdserve._proto import value as pb

Shape: TypeAlias = Sequence[int]
Node: TypeAlias = "Dense | Jagged | NonTensor | Branch | Stack"


@dataclass(slots=True)
class Dense:
    """A row-major block of the payload, or a view of one that fixes or reorders dimensions."""

    offset: int  # Of the block, in bytes.
    dtype: torch.dtype
    block_shape: Shape
    dims: Sequence[int]  # For each of the view's dimensions, the block's.
    fixed: dict[int, int]  # The index in each of the block's other dimensions.

    @property
    def shape(self) -> Shape:
        return [self.block_shape[dim] for dim in self.dims]

    def unbind(self, dim: int) -> list[Node]:
        cut = self.dims[dim]
        dims = [other for other in self.dims if other != cut]
        indices = range(self.block_shape[cut])
        if cut != 0 or self.fixed:
            return [
                Dense(self.offset, self.dtype, self.block_shape, dims, {**self.fixed, cut: index})
                for index in indices
            ]
        shape, dims = self.block_shape[1:], [other - 1 for other in dims]
        step = math.prod(shape) * self.dtype.itemsize
        return [Dense(self.offset + index * step, self.dtype, shape, dims, {}) for index in indices]


@dataclass(slots=True)
class Jagged:
    values: Dense  # As `values()` of the tensor.
    offsets: torch.Tensor
    shape: Shape  # With -1 for the ragged dimension.

    def rows(self) -> list[Dense]:
        values, inner = self.values, self.values.block_shape[1:]
        step = math.prod(inner) * values.dtype.itemsize
        return [
            Dense(
                values.offset + start * step, values.dtype, [end - start, *inner], values.dims, {}
            )
            for start, end in pairwise(self.offsets.tolist())
        ]

    def unbind(self, dim: int) -> list[Node]:
        if dim != 0:
            raise RuntimeError("a jagged tensor fills only a lazy stack along its first dimension")
        return [*self.rows()]


@dataclass(slots=True)
class NonTensor:
    shape: Shape
    entry: int  # The position of the entry that carries the values.
    # Which of that entry's values it has: one for the whole batch, or an array of its shape.
    positions: "int | np.integer[Any] | Array"

    @property
    def is_shared(self) -> bool:
        return not isinstance(self.positions, np.ndarray)

    def unbind(self, dim: int) -> list[Node]:
        shape = _without(self.shape, dim)
        if not isinstance(self.positions, np.ndarray):
            return [NonTensor(shape, self.entry, self.positions)] * self.shape[dim]
        return [NonTensor(shape, self.entry, part) for part in np.moveaxis(self.positions, dim, 0)]


@dataclass(slots=True)
class Branch:
    """A dense tensordict."""

    shape: Shape
    entries: dict[str, Node]

    def unbind(self, dim: int) -> list[Node]:
        shape = _without(self.shape, dim)
        columns = {name: entry.unbind(dim) for name, entry in self.entries.items()}
        return [
            Branch(shape, {name: column[index] for name, column in columns.items()})
            for index in range(self.shape[dim])
        ]


@dataclass(slots=True)
class Stack:
    """A lazy stack, or what its members have under one key."""

    shape: Shape  # With -1 where the members differ.
    dim: int
    members: list[Node]

    @classmethod
    def of(cls, members: list[Node], dim: int) -> "Stack":
        sizes = zip(*(member.shape for member in members), strict=False)
        shape = [size[0] if len(set(size)) == 1 else -1 for size in sizes]
        return cls([*shape[:dim], len(members), *shape[dim:]], dim, members)

    @property
    def entries(self) -> dict[str, Node]:
        """Those that all members have. The members must be tensordicts."""
        tables = [member.entries for member in self.members if isinstance(member, Branch | Stack)]
        return {
            name: Stack.of([table[name] for table in tables], self.dim)
            for name in (tables[0] if tables else ())
            if all(name in table for table in tables)
        }

    @property
    def partial_keys(self) -> set[str]:
        """Those that only some members have. The members must be tensordicts."""
        names: set[str] = set()
        for member in self.members:
            assert isinstance(member, Branch | Stack)
            names.update(member.entries, member.partial_keys if isinstance(member, Stack) else ())
        return names - self.entries.keys()

    def unbind(self, dim: int) -> list[Node]:
        if dim == self.dim:
            return self.members
        columns = [member.unbind(dim - (dim > self.dim)) for member in self.members]
        shape, stack_dim = _without(self.shape, dim), self.dim - (dim < self.dim)
        return [
            Stack(shape, stack_dim, [column[index] for column in columns])
            for index in range(self.shape[dim])
        ]


def outline_of(entries: Sequence[pb.Entry], root: int, row_offsets: Received) -> Node:
    """Describes the entry at `root`. `row_offsets` holds those of every jagged tensor."""
    return _Outliner(entries, children_by_parent(entries), row_offsets).column(root, 1)[0]


@dataclass(slots=True)
class _Outliner:
    """Not a recursive closure: that cycle would keep a reply's first message until a collection."""

    entries: Sequence[pb.Entry]
    children: Mapping[int, Sequence[int]]
    row_offsets: Received

    def column(self, index: int, count: int) -> list[Node]:
        entries, column = self.entries, self.column
        entry = entries[index]
        below = self.children.get(index, ())
        if entry.kind == pb.KIND_TENSOR:
            return _dense_column(entry, count)
        if entry.kind == pb.KIND_JAGGED_TENSOR:
            return [_jagged(entry, self.row_offsets.tensor(entry.row_offsets, torch.int64))]
        if entry.kind in (pb.KIND_NON_TENSOR_DATA, pb.KIND_NON_TENSOR_STACK):
            return _non_tensor_column(entry, index, count)
        if entry.kind == pb.KIND_TENSORDICT:
            columns = {entries[child].key: column(child, count) for child in below}
            return [
                Branch(shape, {name: nodes[instance] for name, nodes in columns.items()})
                for instance, shape in enumerate(shapes_of(entry, count))
            ]
        if entry.kind == pb.KIND_LAZY_STACK:
            runs = [column(child, entries[child].repeat or 1) for child in below]
            return [Stack(entry.shape[:], entry.stack_dim, [node for run in runs for node in run])]
        raise unknown_kind(entry)


def _dense_column(entry: pb.Entry, count: int) -> list[Node]:
    offset, dtype = entry.data.offset, dtype_of(entry)
    nodes: list[Node] = []
    for shape in shapes_of(entry, count):
        nodes.append(Dense(offset, dtype, shape, range(len(shape)), {}))
        offset += math.prod(shape) * dtype.itemsize
    return nodes


def _non_tensor_column(entry: pb.Entry, index: int, count: int) -> list[Node]:
    shapes = shapes_of(entry, count)
    if entry.kind == pb.KIND_NON_TENSOR_DATA:
        return [NonTensor(shape, index, position) for position, shape in enumerate(shapes)]
    bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [
        NonTensor(shape, index, np.arange(start, end).reshape(shape))
        for shape, (start, end) in zip(shapes, bounds, strict=True)
    ]


def _jagged(entry: pb.Entry, offsets: torch.Tensor) -> Jagged:
    shape = entry.shape[:]
    ragged_dim = shape.index(-1)
    block_shape = [int(offsets[-1]), *_without(shape, ragged_dim)[1:]]
    dims = list(range(1, len(block_shape)))
    dims.insert(ragged_dim - 1, 0)  # The ragged dimension travels first.
    return Jagged(Dense(entry.data.offset, dtype_of(entry), block_shape, dims, {}), offsets, shape)


def _without(shape: Shape, dim: int) -> Shape:
    return [*shape[:dim], *shape[dim + 1 :]]
