"""The groups of a group_by."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, overload

import torch
from tensordict import TensorDictBase

from tdserve._codec._decode import JaggedMaker
from tdserve._codec._outputs import row_range
from tdserve._handles._handle import Device
from tdserve._handles._padding import PaddingValue
from tdserve._scheduling import offloaded_if

if TYPE_CHECKING:
    from tdserve._handles._remote import RemoteTensorDict


class Groups(Sequence["RemoteTensorDict"]):
    """The groups that `group_by` made: a sequence with one read-only view for each.

    The server keeps all the rows, group after group, as one result.

    Attributes:
        rows: A handle to that result.
        offsets: Where it is cut. Group i is `rows[offsets[i]:offsets[i + 1]]`.

    Example:
        >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
        >>> uids, groups = remote.group_by("uid")
        >>> groups.rows["uid"], groups.offsets
        (tensor([5, 7, 7]), tensor([0, 1, 3]))
    """

    def __init__(
        self, rows: "RemoteTensorDict", offsets: torch.Tensor, indices: "RemoteTensorDict"
    ) -> None:
        self.rows = rows
        self.offsets = offsets
        self._indices = indices

    @cached_property
    def indices(self) -> torch.Tensor:
        """For each row of `rows`, its position in the source. It is downloaded when first read.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> groups.indices
            tensor([1, 0, 2])
        """
        indices: torch.Tensor = self._indices["indices"]
        return indices

    def __len__(self) -> int:
        """Returns the number of groups. Makes no call.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> len(groups)
            2
        """
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> "RemoteTensorDict": ...
    @overload
    def __getitem__(self, index: slice) -> tuple["RemoteTensorDict", ...]: ...
    def __getitem__(self, index: int | slice) -> "RemoteTensorDict | tuple[RemoteTensorDict, ...]":
        """Returns a view of one group, or a tuple of views for a slice. Makes no call.

        Raises:
            IndexError: There is no such group.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> groups[1]["uid"]
            tensor([7, 7])
        """
        if isinstance(index, slice):
            return tuple(self[group] for group in range(len(self))[index])
        group = range(len(self))[index]
        return self.rows[int(self.offsets[group]) : int(self.offsets[group + 1])]

    def fetch(
        self,
        *,
        device: Device = None,
        as_padded_tensor: bool = False,
        padding_side: str = "right",
        padding_value: PaddingValue = 0.0,
        return_lengths: bool = False,
    ) -> tuple[Any, ...]:
        """Downloads all groups in one stream, and returns one tensordict for each, on `device`.

        The other arguments are those of `RemoteTensorDict.fetch`. Every group is padded to the
        longest row of all. With `return_lengths` it returns two tuples: the groups, and the lengths
        of each.

        Raises:
            NameNotFoundError: The groups have been released.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> [group["uid"] for group in groups.fetch()]
            [tensor([5]), tensor([7, 7])]
        """
        fetched = self.rows.fetch(
            device=device,
            as_padded_tensor=as_padded_tensor,
            padding_side=padding_side,
            padding_value=padding_value,
            return_lengths=return_lengths,
        )
        if not return_lengths:
            return self._cut(fetched)
        rows, lengths = fetched
        lengths.batch_size = rows.batch_size[:1]
        return self._cut(rows), self._cut(lengths)

    @offloaded_if(lambda *_: True)  # It visits every entry of every group.
    def _cut(self, rows: TensorDictBase) -> tuple[TensorDictBase, ...]:
        cuts = pairwise(self.offsets.tolist())
        return tuple(row_range(rows, start, stop, JaggedMaker()) for start, stop in cuts)

    def release(self) -> None:
        """Frees the groups on the server, without waiting for their handles to be dropped.

        Example:
            >>> remote = client.put("batch", {"uid": torch.tensor([7, 5, 7])}, batch_size=[3])
            >>> uids, groups = remote.group_by("uid")
            >>> groups.release()
        """
        self.rows.release()
        self._indices.release()

    def __repr__(self) -> str:
        return f"Groups({len(self)} groups of {int(self.offsets[-1])} rows in all)"
