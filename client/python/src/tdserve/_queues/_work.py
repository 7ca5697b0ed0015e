"""Leased rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from tdserve._errors import Error, LeaseLostError
from tdserve._handles._handle import Handle
from tdserve._handles._remote import RemoteTensorDict
from tdserve._proto import queue as pb
from tdserve._queues import _requests

if TYPE_CHECKING:
    from typing_extensions import Self


class Work(RemoteTensorDict):
    """Rows that `Queue.take` has leased. It is a result, and is read as any other is.

    The client renews the lease for as long as this, or a view of it, lives. Leaving a `with` block
    acknowledges the rows, unless the lease was ended inside it; an exception calls `release`
    instead. Dropping it gives the rows back too. It is read-only: `ack` writes columns.

    A read raises LeaseLostError if the lease was not renewed in time.

    Example:
        >>> queue = client.queue("jobs", key="id")
        >>> rows = queue.append({"id": [1, 2]})
        >>> with queue.take(2) as work:
        ...     work["id"]
        tensor([1, 2])
        >>> queue.counts().rows
        0
    """

    def __init__(self, handle: Handle, queue: str) -> None:
        # The rows are a copy, so a write would be lost, and they would still be acknowledged.
        why = "work is read-only; pass new columns to ack(values), or change a snapshot() of it"
        super().__init__(dataclasses.replace(handle, why_read_only=why))
        self._queue = queue
        self._has_ended = False

    @property
    def _plain_type(self) -> "type[Self]":
        return cast("type[Self]", RemoteTensorDict)

    def __enter__(self) -> "Work":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and not self._has_ended:
                self.ack()
        finally:
            self.release()

    def ack(self, values: Any = None) -> None:
        """Says that this consumer is done with the rows, and writes `values` to them in one commit.

        Args:
            values: Columns, as for `Queue.update`, with a row for each of the work's in its order.

        Raises:
            LeaseLostError: The lease has ended. Nothing is written.
            RuntimeError: A column has another dtype or shape. The lease goes on.

        Example:
            >>> queue = client.queue("rollouts", key="uid", consumers=["reward", "train"])
            >>> rows = queue.append({"uid": ["a", "b"]})
            >>> queue.take(2, consumer="reward").ack({"reward": [0.5, 1.0]})
            >>> queue.rows(["b"])["reward"]
            tensor([1.])
        """
        if values is None:
            self._end(pb.EndWorkRequest.ENDING_ACKNOWLEDGE)
            return
        request = pb.AckWorkRequest(name=self._queue, lease=self.name)
        with self._ending():
            _requests.write(self._handle.connection, request, values, pb.AckWorkResponse)

    def reject(self) -> None:
        """Sets the rows aside, for `Queue.failed` and `Queue.retry`.

        Raises:
            LeaseLostError: The lease has ended.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1]})
            >>> queue.take(1).reject()
            >>> queue.failed()["id"]
            tensor([1])
        """
        self._end(pb.EndWorkRequest.ENDING_REJECT)

    def release(self) -> None:
        """Offers the rows again, unless the lease has ended, and frees the result.

        Rows that have been given out `max_deliveries` times are set aside instead. It raises
        nothing: if the server cannot be told, the lease runs out.

        Example:
            >>> queue = client.queue("jobs", key="id")
            >>> rows = queue.append({"id": [1]})
            >>> queue.take(1).release()
            >>> queue.take(1, timeout=0)["id"]
            tensor([1])
        """
        try:
            if not self._has_ended:
                with contextlib.suppress(Error):
                    self._end(pb.EndWorkRequest.ENDING_RELEASE)
        finally:
            self._has_ended = True
            super().release()

    def _end(self, ending: "pb.EndWorkRequest.Ending") -> None:
        request = pb.EndWorkRequest(name=self._queue, lease=self.name, ending=ending)
        with self._ending():
            self._handle.connection.unary(request, pb.EndWorkResponse)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        if self._has_ended:
            raise LeaseLostError("this work has already been acknowledged, given back or lost")
        try:
            yield
        except LeaseLostError:
            self._has_ended = True
            raise
        self._has_ended = True
