"""The storage, sampler and writer that TorchRL expects a buffer to have."""

from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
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
    """An index is a row's id. As in a ring, any other stands for the row that has replaced it."""

    def __init__(self, replay: Replay, max_rows: int, device: torch.device | None) -> None:
        super().__init__(max_rows, compilable=True)  # Which keeps it free of shared memory.
        self._replay = replay
        self.device = device

    def __len__(self) -> int:
        return self._replay.counts().rows

    def get(self, index: Any) -> Any:
        with self._replay.snapshot() as pinned:
            return pinned[self._positions(index, pinned.row_ids)].fetch(device=self.device)

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        ids = self._replay.row_ids
        picked = torch.arange(ids.start, ids.stop)[self._positions(cursor, ids)]
        rows = data.exclude(*_BOOKKEEPING)
        self._replay.update_rows(picked.reshape(-1), rows if picked.dim() else rows.unsqueeze(0))

    def contains(self, item: Any) -> Any:
        ids = self._replay.row_ids
        return (item >= ids.start) & (item < ids.stop)

    def _positions(self, index: Any, ids: range) -> Any:
        if isinstance(index, slice) or index is Ellipsis:
            return index
        index = torch.as_tensor(index)
        if index.dtype == torch.bool:
            return index
        if len(ids) == self.max_size:
            return torch.where(index < 0, index, (index - ids.start) % self.max_size)
        return torch.where(index < ids.start, index, index - ids.start)


class RemoteSampler(_OnServer, Sampler):  # type: ignore[misc]
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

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

    def add(self, data: TensorDictBase, priorities: Any = None) -> int:
        return int(self.extend(data.unsqueeze(0), priorities))

    def extend(self, data: TensorDictBase, priorities: Any = None) -> torch.Tensor:
        rows = data.exclude(*_BOOKKEEPING)
        if rows.names[0] is not None:  # Drawn rows are no longer in the order of "time".
            rows.names = [None, *rows.names[1:]]
        ids = self._replay.append(rows, priorities, timeout=self._timeout).ids
        return torch.arange(ids.start, ids.stop)
