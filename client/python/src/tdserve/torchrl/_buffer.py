"""A TorchRL replay buffer whose rows, priorities and sampling are on a server."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from tdserve._client import Client
from tdserve._codec._inputs import NestedKey
from tdserve._errors import DeadlineExceededError
from tdserve._proto import replay as pb
from tdserve._replay import Replay, priorities_request
from tdserve._transport._unawaited import UnawaitedCalls
from tdserve.torchrl._parts import RemoteSampler, RemoteStorage, RemoteWriter

_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "max": lambda rows: rows.amax(1),
    "min": lambda rows: rows.amin(1),
    "mean": lambda rows: rows.mean(1),
    "median": lambda rows: rows.median(1).values,
}


class _Threads:
    """What one process has running for a buffer that prefetches."""

    def __init__(self, replay: Replay) -> None:
        self.pid = os.getpid()
        self.drawing = threading.Lock()
        self.batches: Iterator[Any] | None = None
        self.updates = UnawaitedCalls(replay._handle.connection, pb.UpdatePrioritiesResponse)


class ReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """Stands in for TorchRL's `TensorDictPrioritizedReplayBuffer`, or with `alpha=0` a uniform one.

    It can be pickled into workers, which then all use the one buffer on the server. An "index" is
    a row's id, so a late priority never lands on the row that has replaced it.

    Args:
        client: Of the server.
        name: The buffer's name there. It, `max_rows`, `alpha`, `episode`, `min_rows`,
            `samples_per_insert`, `slack` and `durable` are as for `Client.replay`.
        beta: The power of the importance weights. Anneal it as `buffer.sampler.beta`.
        eps: Added to every priority.
        priority_key: The entry that `extend` and `update_tensordict_priority` take priorities from.
        reduction: How several in one row become one: "max", "min", "mean" or "median".
        batch_size: The default for `sample`.
        slice_len: Sample `batch_size` slices of this many steps, as `[batch_size, slice_len]`.
        prefetch: How many batches of `batch_size` a thread draws ahead. With it, an update of
            priorities does not wait for its reply, and raises the failure of the one before.
        timeout: The most seconds that `sample` and `extend` wait for each other.
        device: Where samples are put.
        transform: As in TorchRL. It runs in this process.
        generator: If given, it seeds each sample.

    Example:
        >>> from tensordict import TensorDict
        >>> buffer = tdserve.torchrl.ReplayBuffer(client, "buffer", max_rows=100, batch_size=4)
        >>> index = buffer.extend(TensorDict(reward=torch.rand(10), batch_size=[10]))
        >>> sorted(buffer.sample().keys())
        ['index', 'priority_weight', 'reward']
    """

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        max_rows: int | None = None,
        alpha: float | None = None,
        episode: NestedKey | None = None,
        min_rows: int | None = None,
        samples_per_insert: float | None = None,
        slack: float | None = None,
        durable: bool | None = None,
        beta: float = 1.0,
        eps: float = 1e-8,
        priority_key: NestedKey = "td_error",
        reduction: str = "max",
        batch_size: int | None = None,
        slice_len: int | None = None,
        prefetch: int | None = None,
        timeout: float | None = None,
        device: torch.device | str | None = None,
        transform: Any = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if reduction not in _REDUCTIONS:
            raise ValueError(
                f"reduction must be one of {', '.join(_REDUCTIONS)}, got {reduction!r}"
            )
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs a batch_size")
        self.replay: Replay = client.replay(
            name,
            max_rows=max_rows,
            alpha=alpha,
            episode=episode,
            min_rows=min_rows,
            samples_per_insert=samples_per_insert,
            slack=slack,
            durable=durable,
        )
        settings = self.replay.counts()
        self._has_episodes = settings.episode is not None
        self._client = client
        self._eps = eps
        self._reduction = reduction
        self._slice_len = slice_len
        self._ahead = prefetch or 0
        self._timeout = timeout
        self._is_limited = settings.min_rows > 1 or settings.samples_per_insert is not None
        self._own_threads = _Threads(self.replay)
        super().__init__(
            storage=RemoteStorage(
                self.replay, settings.max_rows, None if device is None else torch.device(device)
            ),
            sampler=RemoteSampler(self.replay, beta),
            writer=RemoteWriter(self.replay, timeout),
            collate_fn=_unchanged,
            priority_key=priority_key,
            batch_size=batch_size,
            transform=transform,
            generator=generator,
        )
        self.shared = True  # Among processes, as collectors ask for.
        # A call that waits for the rate limiter must not keep out the one that it waits for.
        self._replay_lock = contextlib.nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        options = {
            "beta": self._sampler.beta,
            "eps": self._eps,
            "priority_key": self.priority_key,
            "reduction": self._reduction,
            "batch_size": self._batch_size,
            "slice_len": self._slice_len,
            "prefetch": self._ahead,
            "timeout": self._timeout,
            "device": self._storage.device,
            "transform": self._transform,
            "generator": self._rng,
        }
        return functools.partial(type(self), **options), (self._client, self.replay.name)

    def share(self, shared: bool = True) -> "ReplayBuffer":
        """Changes nothing: every copy of this buffer uses the same rows."""
        if not hasattr(self, "_write_lock"):  # The base class's constructor makes its counters so.
            super().share(False)
        return self

    def set_sampler(self, *_: Any, **__: Any) -> NoReturn:
        """Raises, as do `set_storage` and `set_writer`: the server does their work."""
        raise TypeError(
            "this buffer's storage, sampler and writer are the server's; for slices, pass slice_len"
        )

    set_storage = set_writer = set_sampler

    def add(self, data: TensorDictBase) -> Any:
        """Adds one row, and returns its id."""
        data = self._transform.inv(data)
        if data is None:
            return torch.zeros((0, 1), dtype=torch.long)
        index = self._writer.add(data, self._priorities_in(data.unsqueeze(0), 1))
        self._set_index_in_td(data, index)
        return index

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Any:
        """Adds rows, with any priorities that they have at `priority_key`. Returns their ids."""
        if not isinstance(tensordicts, TensorDictBase):
            raise ValueError(f"expected a tensordict, got {type(tensordicts).__name__}")
        rows = self._transform.inv(tensordicts)
        if rows is None:
            return torch.zeros((0, 1), dtype=torch.long)
        if self._has_episodes:  # A collector of several environments gives [environments, time].
            rows = rows.reshape(-1)
        priorities = None if update_priority is False else self._priorities_in(rows, len(rows))
        index = self._writer.extend(rows, priorities)
        self._set_index_in_td(rows, index)
        return index

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of rows by their ids. Rows that have gone, and -1, are skipped."""
        index, priority = torch.as_tensor(index), self._with_eps(torch.as_tensor(priority))
        if index.numel() and index.min() < 0:
            priority = priority.reshape(-1).expand(index.numel())[index.reshape(-1) >= 0]
            index = index[index >= 0]
        self._send_priorities(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of sampled rows to what they have at `priority_key`."""
        index = data.get("index")
        while index.dim() > (1 if self._slice_len is None else 2):
            index = index[..., 0]
        priorities = self._priorities_in(data, index.numel())
        if priorities is None:
            self.mark_update(index)
        else:
            self._send_priorities(index, priorities)

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes all rows, for every process."""
        self._threads().batches = None
        if empty_write_count:
            self.replay.clear()
        elif count := len(self):
            self.replay.take(count, timeout=0).release()

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Returns whether the buffer had its `min_rows` in time. Other processes may add them."""
        start = time.monotonic()
        while not self.can_sample(min_items or 1):
            is_late = timeout is not None and time.monotonic() - start >= timeout
            if is_late or (cancel_event is not None and cancel_event.is_set()):
                return False
            time.sleep(0.02)
        return True

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        try:
            data, drawn = self._draw(batch_size)
        except DeadlineExceededError as error:
            if self._is_limited or self._timeout is not None:
                raise
            raise RuntimeError(f"cannot sample: {error}") from None
        weights = (drawn.probabilities / drawn.min_probability).pow_(-self._sampler.beta).float()
        if len(self._transform):
            data = self._transform(data)
        return data, {"priority_weight": weights, "index": drawn.ids}

    def _draw(self, batch_size: int) -> Any:
        options: dict[str, Any] = {
            "slice_len": self._slice_len,
            # Like TorchRL's, a buffer without a limiter does not wait for rows unless told to.
            "timeout": self._timeout if self._is_limited else self._timeout or 0,
            "device": self._storage.device,
            "return_info": True,
        }
        is_ahead = self._ahead and batch_size == self._batch_size
        if self._rng is not None and not (is_ahead and self._threads().batches):
            options["seed"] = int(
                torch.randint(2**62, (), generator=self._rng, device=self._rng.device)
            )
        if not is_ahead:
            return self.replay.sample(batch_size, **options)
        threads = self._threads()
        with threads.drawing:
            batches = threads.batches or self.replay.batches(
                batch_size, prefetch=self._ahead, **options
            )
            threads.batches = None  # A failure ends it.
            drawn = next(batches)
            threads.batches = batches
        return drawn

    def _send_priorities(self, index: torch.Tensor, priorities: torch.Tensor) -> None:
        if self._ahead:
            self._threads().updates.send(priorities_request(self.replay.name, index, priorities))
        else:  # Nothing is drawn ahead, so the next sample must see them.
            self.replay.update_priorities(index, priorities)

    def _threads(self) -> _Threads:
        if self._own_threads.pid != os.getpid():  # A fork copies no thread.
            self._own_threads = _Threads(self.replay)
        return self._own_threads

    def _priorities_in(self, data: TensorDictBase, count: int) -> torch.Tensor | None:
        priorities = data.get(self.priority_key, None)
        if priorities is None or not count:
            return None
        if priorities.numel() != count:
            priorities = _REDUCTIONS[self._reduction](priorities.reshape(count, -1))
        return self._with_eps(priorities)

    def _with_eps(self, priorities: torch.Tensor) -> torch.Tensor:
        return priorities.detach().double() + self._eps


def _unchanged(batch: Any) -> Any:
    return batch
