"""Where each piece of each entry of a version lies, and the geometry of boxes."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Box(NamedTuple):
    """A range in each dimension of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, offsets: Sequence[int], sizes: Sequence[int]) -> "Box":
        return cls(tuple(map(int, offsets)), tuple(map(int, sizes)))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def cut_dim(self) -> int:
        """The first dimension that can be cut. There must be more than one element."""
        return next(dim for dim, size in enumerate(self.sizes) if size > 1)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self._ends(), other._ends())
        return Box(starts, tuple(max(end - at, 0) for at, end in zip(starts, ends, strict=True)))

    def _ends(self) -> Iterator[int]:
        return map(sum, zip(self.offsets, self.sizes, strict=True))

    def narrowed(self, dim: int, start: int, length: int) -> "Box":
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] += start
        sizes[dim] = length
        return Box(tuple(offsets), tuple(sizes))

    def cut(self, max_elements: int) -> Iterator["Box"]:
        """Yields boxes of at most that size, which together are this one."""
        if self.numel <= max_elements:
            yield self
            return
        dim = self.cut_dim
        rows = self.sizes[dim]
        step = max(max_elements // (self.numel // rows), 1)
        for start in range(0, rows, step):
            yield from self.narrowed(dim, start, min(step, rows - start)).cut(max_elements)

    def ranges_in(self, outer: "Box") -> Iterator[tuple[int, int, int]]:
        """Yields the arguments of each `narrow` that makes this of a tensor that holds `outer`."""
        for dim, size in enumerate(self.sizes):
            if size != outer.sizes[dim]:
                yield dim, self.offsets[dim] - outer.offsets[dim], size

    def view_of(self, tensor: torch.Tensor, outer: "Box") -> torch.Tensor:
        for arguments in self.ranges_in(outer):
            tensor = tensor.narrow(*arguments)
        return tensor

    def is_contiguous_in(self, outer: "Box") -> bool:
        inner = slice(self.cut_dim + 1, None) if self.numel > 1 else slice(0)
        return self.sizes[inner] == outer.sizes[inner]


class Piece(NamedTuple):
    """A box of a tensor, or a value that is no tensor, as one entry of one part."""

    part: str
    entry: str
    box: Box


class Entry(NamedTuple):
    path: tuple[str | int, ...]  # In the nested state dict.
    dtype: torch.dtype | None  # None for a value that is no tensor.
    shape: tuple[int, ...]
    pieces: list[Piece]  # They do not overlap. Tied tensors have the same.

    def is_whole(self) -> bool:
        whole, boxes = Box((0,) * len(self.shape), self.shape), [own.box for own in self.pieces]
        lie_within = all(box.overlap(whole) == box for box in boxes)
        return lie_within and sum(box.numel for box in boxes) == whole.numel


class Layout(NamedTuple):
    entries: dict[str, Entry]

    @property
    def parts(self) -> list[str]:
        return sorted({piece.part for entry in self.entries.values() for piece in entry.pieces})

    def form(self) -> bytes:
        """Is equal for versions with the same keys, dtypes and shapes, however they are sharded."""
        forms = sorted((key, str(entry.dtype), entry.shape) for key, entry in self.entries.items())
        return hashlib.sha256(repr(forms).encode()).digest()

    def to_json(self) -> dict[str, Any]:
        numbers = {part: number for number, part in enumerate(self.parts)}
        entries = [
            {
                "key": key,
                "path": path,
                "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
                "shape": shape,
                "pieces": [
                    {"part": numbers[part], "entry": entry, **box._asdict()}
                    for part, entry, box in pieces
                ],
            }
            for key, (path, dtype, shape, pieces) in self.entries.items()
        ]
        return {"parts": list(numbers), "entries": entries}

    @classmethod
    def from_json(cls, content: Any) -> "Layout":
        parts, entries = content["parts"], {}
        for item in content["entries"]:
            dtype = item["dtype"] and vars(torch).get(item["dtype"])
            if item["dtype"] and not isinstance(dtype, torch.dtype):
                raise TypeError(f"key {item['key']!r}: this torch has no dtype {item['dtype']!r}")
            pieces = [
                Piece(parts[at["part"]], at["entry"], Box.of(at["offsets"], at["sizes"]))
                for at in item["pieces"]
            ]
            entry = Entry(tuple(item["path"]), dtype, tuple(item["shape"]), pieces)
            if not entry.is_whole():
                raise ValueError(f"key {item['key']!r}: its pieces do not make up its shape")
            entries[item["key"]] = entry
        return cls(entries)
