"""Replay buffers: appended names whose rows are drawn by priority."""

import itertools
import math
import operator
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from tdserve._appends import Appended, append_rows
from tdserve._codec._inputs import NestedKey, key_of
from tdserve._errors import DeadlineExceededError
from tdserve._handles._handle import Device, Handle
from tdserve._handles._padding import PaddingValue, optional_padding
from tdserve._handles._prefetch import NOT_YET, prefetched
from tdserve._handles._remote import RemoteTensorDict, UpdatedRows
from tdserve._proto import replay as pb
from tdserve._scheduling import offloaded_if
from tdserve._transport._connection import to_ms

if TYPE_CHECKING:
    from typing_extensions import Self

# A prefetching thread waits for this long at a time, so that it can end and hold up no fork.
_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class SampleInfo:
    """What `Replay.sample` has drawn.

    The importance weights are `(probabilities / min_probability) ** -beta`.

    Attributes:
        ids: Each row's id, for `update_priorities`, in the shape of the batch.
        probabilities: That of each row or slice, as float64.
        min_probability: The least of any row or slice that could have been drawn.
        row_count: How many rows the buffer had.

    Example:
        >>> replay = client.replay("buffer", max_rows=10)
        >>> done = replay.append({"step": [0, 1]}, priorities=[0, 5])
        >>> batch, info = replay.sample(2, return_info=True)
        >>> info.ids.tolist(), info.probabilities.tolist(), info.row_count
        ([1, 1], [1.0, 1.0], 2)
    """

    ids: torch.Tensor
    probabilities: torch.Tensor
    min_probability: float
    row_count: int


@dataclass(frozen=True)
class ReplayCounts:
    """The state and the settings of a replay buffer, from `Replay.counts`.

    Attributes:
        rows: How many rows it has.
        inserted: How many have been appended, with those that have gone since.
        sampled: How many have been drawn. Each step of a slice counts.
        episodes: Of how many episodes it has rows.
        max_priority: The largest among its rows.
        waiting_appends: The appends that wait for samples.
        waiting_samples: The samples that wait for appends.
        max_rows: As for `Client.replay`, like those below.
        alpha: The power of the priorities.
        episode: The key of the episodes, or None.
        min_rows: What a sample waits for.
        samples_per_insert: The limiter's ratio, or None.
        slack: How far either side may be ahead of it.

    Example:
        >>> replay = client.replay("buffer", max_rows=2)
        >>> done = replay.append({"step": [0, 1, 2]})
        >>> replay.counts().rows, replay.counts().inserted
        (2, 3)
    """

    rows: int
    inserted: int
    sampled: int
    episodes: int
    max_priority: float
    waiting_appends: int
    waiting_samples: int
    max_rows: int
    alpha: float
    episode: NestedKey | None
    min_rows: int
    samples_per_insert: float | None
    slack: float


class Replay(RemoteTensorDict):
    """A handle to a replay buffer, from `Client.replay`. It is also a handle to that name.

    Its views and results, as from `select` or `snapshot`, are plain handles that sample uniformly.
    The methods below raise TypeError once `put` or `save_as` has replaced the name.

    Example:
        >>> replay = client.replay("buffer", max_rows=1000, alpha=0.6)
        >>> done = replay.append({"reward": torch.rand(100)})
        >>> batch, info = replay.sample(32, return_info=True)
        >>> replay.update_priorities(info.ids, batch["reward"]).skipped_count
        0
    """

    @property
    def _plain_type(self) -> "type[Self]":
        return cast("type[Self]", RemoteTensorDict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self._handle,)

    def __enter__(self) -> "Replay":
        return self

    def append(
        self, data: Any, priorities: Any = None, *, timeout: float | None = None
    ) -> Appended:
        """Waits for the rate limiter, and adds rows as `Client.append` does.

        Args:
            data: The rows.
            priorities: One for each row, or one for all. By default the largest present one.
            timeout: The most seconds to wait for samples. By default there is no limit.

        Raises:
            ValueError: A priority is negative or not finite, or there are too few or too many.
            KeyError: The rows lack the key of the episodes.
            RuntimeError: The rows do not match the stored ones.
            DeadlineExceededError: `timeout` has passed, and nothing was added.

        Example:
            >>> client.replay("buffer", max_rows=10).append({"step": [0, 1]}, priorities=2.5).ids
            range(0, 2)
        """
        numbers = None if priorities is None else _array(priorities, "priorities").ravel().tolist()
        if numbers == [] and len(data):
            raise ValueError("got no priorities; pass None for the default")
        request = pb.AppendToReplayRequest(
            name=self.name, priorities=numbers, timeout_ms=to_ms(timeout)
        )
        return append_rows(self._handle.connection, request, data, pb.AppendToReplayResponse)

    def sample(
        self,
        count: int,
        *,
        slice_len: int | None = None,
        select: Iterable[NestedKey] | None = None,
        timeout: float | None = None,
        return_info: bool = False,
        replacement: bool = True,
        seed: int | None = None,
        return_ids: bool = False,
        device: Device = None,
        as_padded_tensor: bool = False,
        padding_side: str = "right",
        padding_value: PaddingValue = 0.0,
        return_lengths: bool = False,
    ) -> Any:
        """Waits for `min_rows` and the rate limiter, and downloads rows that are drawn by priority.

        The arguments after `return_info` are those of `RemoteTensorDict.sample`.

        Args:
            count: How many rows or slices.
            slice_len: Draw slices of this many consecutive steps of one episode, each by the
                priority of its first. The batch size is then `[count, slice_len]`.
            select: Only these entries.
            timeout: The most seconds to wait for appends. By default there is no limit.
            return_info: Also return a SampleInfo, after all else.

        Raises:
            DeadlineExceededError: `timeout` has passed. It is a TimeoutError that says why.
            ValueError: An argument is out of range, or slices were asked for without episodes.

        Example:
            >>> replay = client.replay("buffer", max_rows=10, episode="traj")
            >>> done = replay.append({"traj": [7, 8, 7], "step": [0, 0, 1]})
            >>> replay.sample(1, slice_len=2)["step"]
            tensor([[0, 1]])
        """
        if isinstance(select, str):
            raise TypeError(f"select is a list of keys, such as [{select!r}]")
        request = pb.SampleReplayRequest(
            view=(self if select is None else self.select(*select))._handle.view,
            count=operator.index(count),
            slice_len=None if slice_len is None else operator.index(slice_len),
            without_replacement=not replacement,
            seed=None if seed is None else operator.index(seed) % 2**64,
            with_info=bool(return_info or return_ids),
            padding=optional_padding(as_padded_tensor, padding_side, padding_value, return_lengths),
            timeout_ms=to_ms(timeout),
        )
        firsts: list[pb.SampleReplayResponse] = []
        value = self._handle.download(request, pb.SampleReplayResponse, device, firsts.append)
        parts = value[: 2 if return_lengths else 1]
        if return_ids:
            parts.append(value[-2])
        if return_info:
            parts.append(
                SampleInfo(value[-2], value[-1], firsts[-1].min_probability, firsts[-1].row_count)
            )
        return tuple(parts) if len(parts) > 1 else parts[0]

    def batches(
        self,
        /,
        size: int,
        *,
        prefetch: int = 2,
        timeout: float | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Samples without end. To go once through the rows instead, use `replay[:].batches`.

        Args:
            size: The `count` of each sample.
            prefetch: How many batches a thread draws ahead, by the priorities of that moment.
            timeout: The most seconds that one `next` waits. A timeout ends the iterator.
            seed: For the first sample. It rises by one with each.
            **options: For `sample`.

        Example:
            >>> replay = client.replay("buffer", max_rows=10)
            >>> done = replay.append({"step": [0, 1]})
            >>> len(next(replay.batches(4)))
            4
        """
        end = math.inf  # Of the caller's wait. The thread's time while nobody waits does not count.

        def source() -> Iterator[Any]:
            for own_seed in itertools.repeat(None) if seed is None else itertools.count(seed):
                while True:
                    patience = min(max(end - time.monotonic(), 0), _PATIENCE_SECONDS)
                    try:
                        yield self.sample(size, timeout=patience, seed=own_seed, **options)
                        break
                    except DeadlineExceededError:
                        if time.monotonic() >= end:
                            raise
                    yield NOT_YET

        def timed(batches: Iterator[Any]) -> Iterator[Any]:
            nonlocal end
            while True:
                end = time.monotonic() + (math.inf if timeout is None else timeout)
                batch = next(batches)
                end = math.inf
                yield batch

        return timed(prefetched(source(), prefetch))

    def update_priorities(self, ids: Any, priorities: Any) -> UpdatedRows:
        """Sets the priorities of rows. Those that have gone are skipped, and counted in the reply.

        Args:
            ids: From `SampleInfo.ids` or `Appended.ids`, in any shape.
            priorities: One for each id, one for each slice of them, or one for all. A row with 0 is
                never drawn.

        Raises:
            ValueError: A priority is negative or not finite. Nothing changes.
            IndexError: No row has ever had one of the ids.

        Example:
            >>> replay = client.replay("buffer", max_rows=10)
            >>> done = replay.append({"step": [0, 1]})
            >>> updated = replay.update_priorities(done.ids, [0.0, 3.0])
            >>> replay.sample(2)["step"]
            tensor([1, 1])
        """
        request = priorities_request(self.name, ids, priorities)
        reply = self._handle.connection.unary(request, pb.UpdatePrioritiesResponse)
        return UpdatedRows(reply.version, reply.skipped_count)

    def counts(self) -> ReplayCounts:
        """Returns the numbers of rows and of waiting calls, and the settings.

        Example:
            >>> client.replay("buffer", max_rows=10).counts().sampled
            0
        """
        request = pb.CountReplayRequest(name=self.name)
        reply = self._handle.connection.unary(request, pb.CountReplayResponse)
        settings = reply.settings
        return ReplayCounts(
            rows=reply.rows,
            inserted=reply.inserted,
            sampled=reply.sampled,
            episodes=reply.episodes,
            max_priority=reply.max_priority,
            waiting_appends=reply.waiting_appends,
            waiting_samples=reply.waiting_samples,
            max_rows=settings.max_rows,
            alpha=settings.alpha,
            episode=key_of(settings.episode.parts) or None,
            min_rows=settings.min_rows,
            samples_per_insert=settings.samples_per_insert or None,
            slack=settings.slack,
        )

    def clear(self) -> None:
        """Removes all rows and entries, and starts the counts again. No id is given out twice.

        Example:
            >>> replay = client.replay("buffer", max_rows=10)
            >>> done = replay.append({"step": [0, 1]})
            >>> replay.clear()
            >>> len(replay)
            0
        """
        self._handle.connection.unary(pb.ClearReplayRequest(name=self.name), pb.ClearReplayResponse)


def open_replay(handle: Handle, settings: pb.ReplaySettings, durable: bool | None) -> Replay:
    replay = Replay(handle)
    if settings.ByteSize() or durable is not None:
        request = pb.OpenReplayRequest(name=handle.name, settings=settings, durable=durable)
        handle.connection.unary(request, pb.OpenReplayResponse)
    else:  # With nothing to create or to check, a read-only token is enough.
        replay.counts()
    return replay


def priorities_request(name: str, ids: Any, priorities: Any) -> pb.UpdatePrioritiesRequest:
    ids, priorities = _array(ids, "ids"), _array(priorities, "priorities")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"ids are integers, got {ids.dtype}")
    if ids.ndim == 2 and priorities.size == len(ids):
        priorities = priorities.ravel().repeat(ids.shape[1])
    elif ids.squeeze().ndim == 2 == priorities.squeeze().ndim and ids.shape != priorities.shape[:2]:
        raise ValueError(
            f"the ids have the shape {ids.shape}, and the priorities {priorities.shape}"
        )
    return pb.UpdatePrioritiesRequest(
        name=name, ids=ids.ravel().tolist(), priorities=priorities.ravel().tolist()
    )


@offloaded_if(lambda numbers, _: isinstance(numbers, torch.Tensor) and not numbers.is_cpu)
def _array(numbers: Any, what: str) -> Any:
    if isinstance(numbers, torch.Tensor):  # NumPy lacks bfloat16.
        return (numbers.double() if numbers.is_floating_point() else numbers).numpy(force=True)
    array = np.asarray(numbers)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} are numbers, got {array.dtype}")
    return array
