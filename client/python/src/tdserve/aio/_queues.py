"""The async forms of queues and their work."""

import tdserve as blocking
from tdserve._proto import queue as pb
from tdserve.aio._forms import AsyncForm, Known, Returning, awaitable
from tdserve.aio._handles import RemoteTensorDict

_Rows = Returning[RemoteTensorDict]


class Work(RemoteTensorDict, of=blocking.Work):
    """As `tdserve.Work`. Leaving an `async with` block acknowledges the rows, or gives them back.

    A thread renews the lease, so it lasts even while the event loop is held up.

    Example:
        >>> queue = await client.queue("jobs", key="id")
        >>> rows = await queue.append({"id": [1, 2]})
        >>> async with await queue.take(2) as work:
        ...     print(await work["id"])
        tensor([1, 2])
        >>> (await queue.counts()).rows
        0
    """

    ack = awaitable(blocking.Work.ack)
    reject = awaitable(blocking.Work.reject)
    release = awaitable(blocking.Work.release)


def _hand_back(work: blocking.Work) -> None:
    """Nobody has seen the rows, so this delivery does not count towards `max_deliveries`."""
    work._end(pb.EndWorkRequest.ENDING_UNDELIVERED)


class Queue(AsyncForm, of=blocking.Queue):
    """As `tdserve.Queue`, with awaitable calls. A `take` that is cancelled has taken nothing.

    Example:
        >>> queue = await client.queue("jobs", key="id")
        >>> work, rows = await asyncio.gather(queue.take(1), queue.append({"id": [7]}))
        >>> await work["id"]
        tensor([7])
    """

    name = Known[str](blocking.Queue.name)
    append = awaitable(blocking.Queue.append)
    update = awaitable(blocking.Queue.update)
    take = Returning[Work].awaitable(blocking.Queue.take, undo=_hand_back)
    rows = _Rows.awaitable(blocking.Queue.rows)
    where = _Rows.awaitable(blocking.Queue.where)
    failed = _Rows.awaitable(blocking.Queue.failed)
    retry = awaitable(blocking.Queue.retry)
    delete = awaitable(blocking.Queue.delete)
    counts = awaitable(blocking.Queue.counts)
    finish = awaitable(blocking.Queue.finish)

    def __repr__(self) -> str:
        return f"aio.{self._blocking!r}"
