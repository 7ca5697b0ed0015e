"""The groups of a group_by."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, overload

import torch
from tensordict import TensorDictBase

from tdserve._codec._decode import JaggedMaker
from tdserve._codec._outputs import row_range
from tdserve._handles._handle import Device

if TYPE_CHECKING:
    from tdserve._handles._remote import RemoteTensorDict


class Groups(Sequence["RemoteTensorDict"]):
    """Consecutive row ranges of one gather that stays on the server.

    Attributes:
        rows: A handle to all rows, group after group.
        offsets: Group i is `rows[offsets[i]:offsets[i + 1]]`.
    """

    def __init__(
        self, rows: "RemoteTensorDict", offsets: torch.Tensor, indices: "RemoteTensorDict"
    ) -> None:
        self.rows = rows
        self.offsets = offsets
        self._indices = indices

    @cached_property
    def indices(self) -> torch.Tensor:
        """The source row of each of `rows`; downloaded when first read."""
        indices: torch.Tensor = self._indices["indices"]
        return indices

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> "RemoteTensorDict": ...
    @overload
    def __getitem__(self, index: slice) -> tuple["RemoteTensorDict", ...]: ...
    def __getitem__(self, index: int | slice) -> "RemoteTensorDict | tuple[RemoteTensorDict, ...]":
        if isinstance(index, slice):
            return tuple(self[group] for group in range(len(self))[index])
        group = range(len(self))[index]
        return self.rows[int(self.offsets[group]) : int(self.offsets[group + 1])]

    def fetch(self, *, device: Device = None) -> tuple[TensorDictBase, ...]:
        """Downloads all groups in one stream."""
        rows = self.rows.fetch(device=device)
        cuts = pairwise(self.offsets.tolist())
        return tuple(row_range(rows, start, stop, JaggedMaker()) for start, stop in cuts)

    def release(self) -> None:
        """Frees the gather now, without waiting for its handles to be dropped."""
        self.rows.release()
        self._indices.release()

    def __repr__(self) -> str:
        return f"Groups({len(self)} groups of {int(self.offsets[-1])} rows in all)"
