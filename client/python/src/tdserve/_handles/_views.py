"""The methods of RemoteTensorDict that return views of its entries or its batch."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from tdserve._codec._inputs import NestedKey, key_message
from tdserve._handles._handle import Handle
from tdserve._handles._indexing import pick_along
from tdserve._handles._metadata import Metadata
from tdserve._proto import service as pb

if TYPE_CHECKING:
    from typing_extensions import Self


class Views(Metadata):
    def at(self, key: NestedKey) -> Self:
        """Returns a view of the nested tensordict at `key`. Makes no call.

        Reading the view raises KeyError if the key is missing, and TypeError if it holds a tensor.

        Example:
            >>> remote = client.put("batch", {"next": {"reward": 1, "done": False}})
            >>> list(remote.at("next").keys())
            ['reward', 'done']
        """
        return self._then(pb.Step(at=key_message(key)))

    def select(
        self,
        *keys: NestedKey,
        inplace: bool = False,
        strict: bool = True,
        expected_version: int | None = None,
    ) -> Self:
        """Returns a view that has only these keys. Makes no call.

        Reading the view raises KeyError if one is missing, unless `strict` is False.

        With `inplace` it removes the other entries instead, in one write, and returns this handle.
        Only that write takes an `expected_version`.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).select("reward").keys())
            ['reward']
        """
        select = pb.Step.Select(keys=map(key_message, keys), allow_missing=not strict)
        if inplace:
            self._handle.edit_keys(pb.EditKeysRequest(select=select), expected_version)
            return self
        _refuse_for_view(expected_version)
        return self._then(pb.Step(select=select))

    def exclude(
        self, *keys: NestedKey, inplace: bool = False, expected_version: int | None = None
    ) -> Self:
        """Returns a view without these keys, which need not exist. Makes no call.

        With `inplace` it removes those entries instead, in one write, and returns this handle. Only
        that write takes an `expected_version`.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).exclude("reward").keys())
            ['obs']
        """
        exclude = pb.Step.Exclude(keys=map(key_message, keys))
        if inplace:
            self._handle.edit_keys(pb.EditKeysRequest(exclude=exclude), expected_version)
            return self
        _refuse_for_view(expected_version)
        return self._then(pb.Step(exclude=exclude))

    def reshape(self, *shape: Any, size: Iterable[int] | None = None) -> Self:
        """Returns a view with another batch size, and no dimension names. Makes no call.

        The sizes come one by one or as a sequence, and one of them may be -1. `view` is another
        name for this method. Reading the view raises RuntimeError if the sizes do not fit.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(4)}, batch_size=[4])
            >>> remote.reshape(2, -1)["step"].tolist()
            [[0, 1], [2, 3]]
        """
        if shape and size is not None:
            raise TypeError("give the sizes either by position or as `size`")
        if size is None:
            size = shape[0] if len(shape) == 1 and _is_sequence(shape[0]) else shape
        return self._then(pb.Step(reshape=pb.Step.Reshape(sizes=map(operator.index, size))))

    view = reshape

    def flatten(self, start_dim: int | None = None, end_dim: int | None = None) -> Self:
        """Returns a view in which these batch dimensions, by default all, are one. Makes no call.

        Example:
            >>> client.put("batch", {}, batch_size=[2, 3, 4]).flatten(0, 1).batch_size
            torch.Size([6, 4])
        """
        flatten = pb.Step.Flatten(
            start_dim=0 if start_dim is None else operator.index(start_dim),
            end_dim=-1 if end_dim is None else operator.index(end_dim),
        )
        return self._then(pb.Step(flatten=flatten))

    def unflatten(self, dim: int, unflattened_size: Iterable[int]) -> Self:
        """Returns a view in which one batch dimension is several. Makes no call.

        Example:
            >>> client.put("batch", {}, batch_size=[6, 4]).unflatten(0, (2, -1)).batch_size
            torch.Size([2, 3, 4])
        """
        sizes = map(operator.index, unflattened_size)
        return self._then(
            pb.Step(unflatten=pb.Step.Unflatten(dim=operator.index(dim), sizes=sizes))
        )

    def squeeze(self, dim: int | None = None) -> Self:
        """Returns a view without the batch dimensions of size 1, or just `dim`. Makes no call.

        Example:
            >>> client.put("batch", {}, batch_size=[1, 4, 1]).squeeze(0).batch_size
            torch.Size([4, 1])
        """
        squeeze = pb.Step.Squeeze(dim=None if dim is None else operator.index(dim))
        return self._then(pb.Step(squeeze=squeeze))

    def unsqueeze(self, dim: int) -> Self:
        """Returns a view with a new batch dimension of size 1 at `dim`. Makes no call.

        Example:
            >>> client.put("batch", {}, batch_size=[4]).unsqueeze(-1).batch_size
            torch.Size([4, 1])
        """
        return self._then(pb.Step(unsqueeze=operator.index(dim)))

    def narrow(self, key: NestedKey, dim: int, start: int, length: int) -> Self:
        """Returns a view in which the tensor at `key` is cut as by `torch.narrow`. Makes no call.

        The other entries stay. Chain it to cut a box, or several tensors: only the boxes travel.

        Reading the view raises IndexError if the tensor has no such positions, ValueError for a
        batch dimension, and TypeError unless the entry is a dense tensor outside any lazy stack.

        Example:
            >>> remote = client.put("layer", {"w": torch.arange(12).view(3, 4)})
            >>> remote.narrow("w", 0, 1, 2).narrow("w", 1, 2, 2)["w"].tolist()
            [[6, 7], [10, 11]]
        """
        dim, start, length = map(operator.index, (dim, start, length))
        cut = pb.Step.Narrow.Range(key=key_message(key), dim=dim, start=start, length=length)
        steps = self._handle.target.steps
        if not steps or not steps[-1].HasField("narrow"):
            return self._then(pb.Step(narrow=pb.Step.Narrow(ranges=[cut])))
        handle = self._handle.then()  # A copy. A chain is one step, since a view may have only 64.
        handle.target.steps[-1].narrow.ranges.append(cut)
        return self._plain_type(handle)

    def __iter__(self) -> Iterator[Self]:
        """Yields a view of each row, all of the version that the iteration began with.

        Reading each costs a call, so `fetch` first to read them all.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(2)}, batch_size=[2])
            >>> [row["step"] for row in remote]
            [tensor(0), tensor(1)]
        """
        pinned = self._plain_type(self._handle.snapshot())
        return (pinned._then(pick_along(0, row)) for row in range(len(pinned)))

    def unbind(self, dim: int) -> tuple[Self, ...]:
        """Returns a view of each position along a batch dimension, without that dimension.

        The views are of one snapshot, so later writes do not change them.

        Raises:
            IndexError: There is no such dimension.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(2)}, batch_size=[2])
            >>> [row["step"] for row in remote.unbind(0)]
            [tensor(0), tensor(1)]
        """
        pinned, dim, size = self._pin_dimension(dim)
        return tuple(self._plain_type(pinned.then(pick_along(dim, at))) for at in range(size))

    def split(self, split_size: int | Iterable[int], dim: int = 0) -> tuple[Self, ...]:
        """Cuts a batch dimension into parts of one size, or of the listed sizes.

        With one size, the last part may be shorter. The parts are views of one snapshot, so later
        writes do not change them.

        Raises:
            IndexError: There is no such dimension.
            ValueError: `split_size` is not positive.
            RuntimeError: The listed sizes do not add up to the dimension's.

        Example:
            >>> remote = client.put("batch", {"step": torch.arange(3)}, batch_size=[3])
            >>> [part["step"] for part in remote.split(2)]
            [tensor([0, 1]), tensor([2])]
        """
        pinned, dim, size = self._pin_dimension(dim)
        return self._cut(pinned, dim, _part_sizes(split_size, size))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Cuts a batch dimension into at most `chunks` parts of one size, as `split` does.

        Raises:
            IndexError: There is no such dimension.
            ValueError: `chunks` is not positive.

        Example:
            >>> [len(part) for part in client.put("batch", {}, batch_size=[5]).chunk(2)]
            [3, 2]
        """
        chunks = operator.index(chunks)
        if chunks < 1:
            raise ValueError(f"chunks must be positive, got {chunks}")
        pinned, dim, size = self._pin_dimension(dim)
        sizes = _part_sizes(-(-size // chunks), size) if size else [0] * chunks
        return self._cut(pinned, dim, sizes)

    def _then(self, *steps: pb.Step) -> Self:
        return self._plain_type(self._handle.then(*steps))

    def _pin_dimension(self, dim: int) -> tuple[Handle, int, int]:
        """Returns a snapshot, `dim` as counted from the front, and its size."""
        dim = operator.index(dim)
        pinned = self._handle.snapshot()
        batch_size = list(pinned.stat().batch_size)
        if not -len(batch_size) <= dim < len(batch_size):
            raise IndexError(f"dimension {dim} is out of range for the batch size {batch_size}")
        if batch_size[dim] < 0:
            raise RuntimeError(f"the members of the lazy stack differ in dimension {dim}")
        return pinned, dim % len(batch_size), batch_size[dim]

    def _cut(self, pinned: Handle, dim: int, sizes: list[int]) -> tuple[Self, ...]:
        cuts = pairwise(accumulate(sizes, initial=0))
        return tuple(self._plain_type(pinned.then(pick_along(dim, slice(*cut)))) for cut in cuts)


def _part_sizes(split_size: Any, total: int) -> list[int]:
    if _is_sequence(split_size):
        sizes = [operator.index(size) for size in split_size]
        if sum(sizes) != total or min(sizes, default=0) < 0:
            raise RuntimeError(f"a dimension of size {total} cannot be split into {sizes}")
        return sizes
    size = operator.index(split_size)
    if size < 0 or (size == 0 and total):
        raise ValueError(f"split_size must be positive, got {size}")
    return [min(size, total - start) for start in range(0, total, size)] if total else [0]


def _is_sequence(value: Any) -> bool:
    """A tensor without dimensions is iterable by its type, and still one number."""
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _refuse_for_view(expected_version: int | None) -> None:
    if expected_version is not None:
        raise ValueError("expected_version needs inplace; a view is read at the newest version")
