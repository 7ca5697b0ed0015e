"""The storage, sampler and writer that TorchRL expects a buffer to have."""

from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torchrl.data import Storage, Writer
from torchrl.data.replay_buffers.samplers import Sampler

from tdserve._replay import Replay

# What sampling and extending add to the caller's tensordict, which may then come back.
_BOOKKEEPING = ("index", "priority_weight")


class _OnServer:
    """The server holds all their state."""

    def _saved_by_the_server(self, *_: Any) -> NoReturn:
        raise NotImplementedError("the server holds this buffer; save it with client.checkpoint()")

    state_dict = load_state_dict = dumps = loads = _saved_by_the_server

    def _empty(self, empty_write_count: bool = True) -> None:
        """ReplayBuffer.empty clears all three in one call."""


class RemoteStorage(_OnServer, Storage):  # type: ignore[misc]
    """A tensor of integers has ids. Any other index counts from the oldest row."""

    def __init__(self, replay: Replay, max_rows: int, device: torch.device | None) -> None:
        super().__init__(max_rows, compilable=True)  # Which keeps it free of shared memory.
        self._replay = replay
        self.device = device

    def __len__(self) -> int:
        return self._replay.counts().rows

    def get(self, index: Any) -> Any:
        with self._replay.snapshot() as pinned:
            present = pinned.row_ids
            ids = _ids_of(index, present)
            if ids.numel() and not present.start <= ids.min() <= ids.max() < present.stop:
                raise IndexError(f"a tensor indexes by id, and only the ids in {present} are there")
            rows = pinned[ids - present.start].fetch(device=self.device)
        return rows.set("index", expand_as_right(ids.to(self.device), rows))

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        ids, rows = _ids_of(cursor, self._replay.row_ids), data.exclude(*_BOOKKEEPING)
        self._replay.update_rows(ids.reshape(-1), rows if ids.dim() else rows.unsqueeze(0))

    def contains(self, item: Any) -> Any:
        ids = self._replay.row_ids
        return (item >= ids.start) & (item < ids.stop)


class RemoteSampler(_OnServer, Sampler):  # type: ignore[misc]
    def __init__(self, replay: Replay, beta: float) -> None:
        self._replay = replay
        self.beta = beta  # Where TorchRL's schedulers look for it.

    def sample(self, storage: Storage, batch_size: int) -> NoReturn:
        raise NotImplementedError("the server draws and gathers in one call; sample the buffer")

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        counts = self._replay.counts()
        return counts.rows >= counts.min_rows

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        self._replay.update_priorities(index, self._replay.counts().max_priority or 1)


class RemoteWriter(_OnServer, Writer):  # type: ignore[misc]
    def __init__(self, replay: Replay, timeout: float | None) -> None:
        super().__init__()
        self._replay = replay
        self._timeout = timeout

    @property
    def _write_count(self) -> int:
        return self._replay.counts().inserted

    def add(self, data: TensorDictBase, priorities: Any = None) -> torch.Tensor:
        return self.extend(data.unsqueeze(0), priorities)[0]

    def extend(self, data: TensorDictBase, priorities: Any = None) -> torch.Tensor:
        rows = data.exclude(*_BOOKKEEPING)
        if (
            isinstance(rows, LazyStackedTensorDict) and rows.stack_dim > 0
        ):  # Over time, as collected.
            rows = rows.contiguous()
        if rows.names[0] is not None:  # Drawn rows are no longer in the order of "time".
            rows.names = [None, *rows.names[1:]]
        ids = self._replay.append(rows, priorities, timeout=self._timeout).ids
        return torch.arange(ids.start, ids.stop)


def _ids_of(index: Any, present: range) -> torch.Tensor:
    if isinstance(index, np.ndarray):  # As TorchRL passes a tensor on.
        index = torch.from_numpy(index)
    if isinstance(index, torch.Tensor) and index.dtype != torch.bool:
        return index
    if isinstance(index, slice):
        picked = present[index]
        return torch.arange(len(picked)) * picked.step + picked.start
    if isinstance(index, int):
        return torch.tensor(present[index])
    return torch.arange(present.start, present.stop)[index]
