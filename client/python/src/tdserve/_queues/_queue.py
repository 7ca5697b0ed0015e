"""A handle to a queue."""

from collections.abc import Iterable, Sequence
from typing import Any

from tdserve import _notebook
from tdserve._codec._inputs import NestedKey, key_message, plain
from tdserve._handles._handle import Handle
from tdserve._handles._remote import RemoteTensorDict, UpdatedRows
from tdserve._proto import queue as pb
from tdserve._proto import service
from tdserve._queues import _requests
from tdserve._queues._conditions import Condition, message_of
from tdserve._queues._counts import QueueCounts, counts_of
from tdserve._queues._work import Work
from tdserve._transport._connection import Connection, to_ms

_LONGEST_MS = 10**11  # Stands for an infinite time, where leaving it out would mean a default.


class Queue:
    """Rows with keys, which each consumer is given until it acknowledges them. See `Client.queue`.

    A row's columns may arrive at different times. Any method raises NameNotFoundError if the queue
    has been deleted, and may raise the errors that `Client` lists. A `consumer` may be left out if
    the queue has only one; an unknown one raises ValueError. A queue can be pickled, and used from
    many threads.

    Example:
        >>> queue = client.queue("rollouts", key="uid", consumers=["reward", "train"])
        >>> rows = queue.append({"uid": ["a", "b"], "tokens": [[1, 2], [3]]})
        >>> with queue.take(2, consumer="reward", select=["tokens"]) as work:
        ...     work.ack({"reward": [0.5, 1.0]})
        >>> with queue.take(2, consumer="train", select=["tokens", "reward"]) as work:
        ...     work["reward"]
        tensor([0.5000, 1.0000])
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    @property
    def name(self) -> str:
        """The name on the server.

        Example:
            >>> client.queue("jobs", key="id").name
            'jobs'
        """
        return self._name

    def append(self, data: Any, *, timeout: float | None = None) -> int:
        """Adds rows, and returns how many the queue has now. At `max_rows` it waits for room.

        Args:
            data: As for `Client.append`. It needs the key, and may have any other columns. A column
                may be dense in one append and ragged in the next.
            timeout: The most seconds to wait for room. By default there is no limit.

        Raises:
            KeyError: The key is missing, or one of its values is present or given twice.
            RuntimeError: A column has another dtype or shape, or the queue is finished.
            DeadlineExceededError: `timeout` has passed, and nothing was added.

        Example:
            >>> client.queue("jobs", key="id").append({"id": [1, 2], "policy": 7})
            2
        """
        request = pb.AppendToQueueRequest(name=self._name, timeout_ms=to_ms(timeout))
        return _requests.write(self._connection, request, data, pb.AppendToQueueResponse).row_count

    def update(
        self, keys: Any, values: Any, *, create: bool = False, timeout: float | None = None
    ) -> UpdatedRows:
        """Adds or overwrites columns of the rows with these keys. Keys that have gone are skipped.

        Args:
            keys: A list, a tensor or an array of values of the queue's key.
            values: A tensordict, a dict or a handle, with a row for each key in each entry. A lone
                number or string counts for each row.
            create: Make new rows for the keys that are absent.
            timeout: As for `append`. Only new rows wait.

        Raises:
            KeyError: A key is given twice.
            RuntimeError: A column has another dtype or shape.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1, 2]})
            >>> queue.update([2, 3], {"score": [0.5, 0.7]}).skipped_count
            1
        """
        request = pb.UpdateQueueRequest(
            name=self._name,
            keys=_requests.row_keys(keys),
            create=bool(create),
            timeout_ms=to_ms(timeout),
        )
        reply = _requests.write(self._connection, request, values, pb.UpdateQueueResponse)
        return UpdatedRows(reply.version, reply.skipped_count)

    def take(
        self,
        count: int,
        *,
        consumer: str | None = None,
        select: Iterable[NestedKey] | None = None,
        where: Condition | None = None,
        group_by: NestedKey | None = None,
        group_size: int | None = None,
        group_timeout: float | None = None,
        part: tuple[int, int] | None = None,
        step: int | None = None,
        balance_by: NestedKey | None = None,
        lease: float = 30.0,
        max_hold: float | None = None,
        timeout: float | None = None,
    ) -> Work:
        """Waits until `count` rows or groups are ready, and leases the oldest.

        Args:
            count: How many rows or, with `group_by`, groups. After `finish` there may be fewer.
            consumer: For whom.
            select: The columns that a row needs, which the work has beside the key and `group_by`.
                By default a row needs none, and the work has those that all its rows have.
            where: A condition that a row must also meet.
            group_by: Take whole groups: `group_size` rows with one value in this column.
            group_size: The rows in a group.
            group_timeout: Let an incomplete group go once a row has been ready this many seconds.
            part: `(rank, size)`: take one rank's share of a batch of `count`.
            step: With `part`, a number that tells the batch from the others that these ranks take.
            balance_by: With `part`, a column whose numbers or lengths are evened out among ranks.
            lease: The rows are offered again this many seconds after this process dies. From 0.1.
            max_hold: The lease ends after this many seconds even if it lives. By default an hour.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            DeadlineExceededError: `timeout` has passed. It is a TimeoutError that says what was
                missing.
            EndOfQueueError: The queue is finished, and no row that is left could become ready.
            TypeError: `where` or `group_by` names a column that has no number or string per row.
            ValueError: An argument is out of range, or lacks another that it needs.

        Example:
            >>> queue = client.queue("rollouts", key="uid")
            >>> rows = queue.append({"uid": [1, 2, 3], "prompt": ["p", "q", "q"]})
            >>> queue.take(1, group_by="prompt", group_size=2, timeout=30)["uid"]
            tensor([2, 3])
        """
        if (part is None) != (step is None):
            raise ValueError("part and step go together: step tells one batch from the next")
        request = pb.TakeWorkRequest(
            name=self._name,
            count=plain(count),
            consumer=consumer,
            select=_requests.columns(select),
            where=None if where is None else message_of(where),
            group_by=None if group_by is None else key_message(group_by),
            group_size=plain(group_size),
            group_timeout_ms=to_ms(group_timeout),
            balance_by=None if balance_by is None else key_message(balance_by),
            lease_ms=_finite_ms(lease),
            max_hold_ms=None if max_hold is None else _finite_ms(max_hold),
        )
        if part is not None:
            rank, size = map(plain, part)
            request.part.CopyFrom(pb.TakeWorkRequest.Part(rank=rank, size=size, step=plain(step)))
        reply = self._connection.wait(request, plain(timeout), pb.TakeWorkResponse)
        return Work(self._to_result(reply.result), self._name)

    def rows(
        self,
        keys: Any = None,
        *,
        select: Iterable[NestedKey] | None = None,
        limit: int | None = None,
    ) -> RemoteTensorDict:
        """Copies rows into a result, without taking them.

        Args:
            keys: The rows, in this order. By default all, oldest first.
            select: The columns to copy beside the key. By default those that all the rows have.
            limit: Copy only the first rows, up to this many.

        Raises:
            KeyError: A key is absent, or a row lacks a selected column.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1, 2], "text": ["a", "b"]})
            >>> queue.rows([2, 1])["text"]
            ['b', 'a']
        """
        request = pb.ReadQueueRequest(keys=None if keys is None else _requests.row_keys(keys))
        return self._read(request, select, limit)

    def where(
        self,
        condition: Condition,
        *,
        select: Iterable[NestedKey] | None = None,
        limit: int | None = None,
    ) -> RemoteTensorDict:
        """As `rows`, for those that meet a condition, oldest first. The server tests every row.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1, 2, 3]})
            >>> queue.where(tdserve.col("id") > 1)["id"]
            tensor([2, 3])
        """
        return self._read(pb.ReadQueueRequest(where=message_of(condition)), select, limit)

    def failed(
        self,
        *,
        consumer: str | None = None,
        select: Iterable[NestedKey] | None = None,
        limit: int | None = None,
    ) -> RemoteTensorDict:
        """As `rows`, for those that have been set aside for a consumer, oldest first.

        Example:
            >>> queue = client.queue("jobs", key="id", max_deliveries=1)
            >>> rows = queue.append({"id": [1, 2]})
            >>> queue.take(1).release()
            >>> queue.failed()["id"]
            tensor([1])
        """
        return self._read(pb.ReadQueueRequest(failed_by=consumer or ""), select, limit)

    def retry(self, keys: Any = None, *, consumer: str | None = None) -> int:
        """Offers a consumer those of these rows again that have failed, or all. Returns how many.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1, 2]})
            >>> queue.take(1).reject()
            >>> queue.retry([1, 2])
            1
        """
        request = pb.RetryFailedRequest(
            name=self._name,
            consumer=consumer,
            keys=None if keys is None else _requests.row_keys(keys),
        )
        return self._connection.unary(request, pb.RetryFailedResponse).count

    def delete(self, rows: Any) -> int:
        """Removes the rows with these keys, or that meet a condition, and returns how many.

        Leased rows go too. Keys that are absent are ignored.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1, 2, 3]})
            >>> queue.delete(tdserve.col("id") < 3), queue.delete([3, 4])
            (2, 1)
        """
        request = (
            pb.DeleteFromQueueRequest(name=self._name, where=message_of(rows))
            if isinstance(rows, Condition)
            else pb.DeleteFromQueueRequest(name=self._name, keys=_requests.row_keys(rows))
        )
        return self._connection.unary(request, pb.DeleteFromQueueResponse).count

    def counts(self) -> QueueCounts:
        """Returns the number of rows, the settings, and where each consumer stands.

        Example:
            >>> client.queue("jobs", key="id").counts().consumers["default"].pending
            0
        """
        request = pb.CountQueueRequest(name=self._name)
        return counts_of(self._connection.unary(request, pb.CountQueueResponse))

    def finish(self) -> None:
        """Refuses all further rows. Takers drain what is left, and then get EndOfQueueError.

        Columns can still be added. It cannot be undone.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1]})
            >>> queue.finish()
            >>> len(queue.take(64))
            1
        """
        self._connection.unary(pb.FinishQueueRequest(name=self._name), pb.FinishQueueResponse)

    def __repr__(self) -> str:
        return f"Queue({self._name!r})"

    def _repr_html_(self) -> str:
        return _notebook.queue_html(self._connection, self._name)

    def _read(
        self, request: pb.ReadQueueRequest, select: Iterable[NestedKey] | None, limit: int | None
    ) -> RemoteTensorDict:
        request.MergeFrom(
            pb.ReadQueueRequest(
                name=self._name, select=_requests.columns(select), limit=plain(limit)
            )
        )
        reply = self._connection.unary(request, pb.ReadQueueResponse)
        return RemoteTensorDict(self._to_result(reply.result))

    def _to_result(self, result: service.Result) -> Handle:
        return Handle(self._connection, service.View()).to_result(result)


def open_queue(
    connection: Connection,
    name: str,
    key: NestedKey | None,
    consumers: Sequence[str] | None,
    max_rows: int | None,
    max_deliveries: int | None,
    durable: bool | None,
) -> Queue:
    if isinstance(consumers, str):
        raise TypeError(f"consumers is a list of names, such as [{consumers!r}]")
    settings = pb.QueueSettings(
        key=None if key is None else key_message(key),
        consumers=None if consumers is None else pb.QueueSettings.Consumers(names=consumers),
        max_rows=plain(max_rows),
        max_deliveries=plain(max_deliveries),
    )
    queue = Queue(connection, name)
    if settings.ByteSize() or durable is not None:
        request = pb.OpenQueueRequest(name=name, settings=settings, durable=durable)
        connection.unary(request, pb.OpenQueueResponse)
    else:  # With nothing to create or to check, a read-only token is enough.
        queue.counts()
    return queue


def _finite_ms(seconds: float) -> int:
    ms = to_ms(seconds)
    return _LONGEST_MS if ms is None else ms
