"""What a queue reports about itself."""

from dataclasses import dataclass

from tdserve._codec._inputs import NestedKey, key_of
from tdserve._proto import queue as pb


@dataclass(frozen=True)
class ConsumerCounts:
    """Where one consumer stands, from `QueueCounts.consumers`.

    From `ready` on, the fields describe the pending rows as the consumer's latest take saw them.
    Before its first take, all count as ready.

    Attributes:
        pending: The rows that it has yet to be given, ready or not.
        leased: The rows that its takers hold, or that are kept for a rank.
        failed: The rows that have been set aside.
        waiting_takers: Its takes that are waiting.
        ready: The rows that have the selected columns and meet the condition.
        unmatched: The rows that have the columns, and do not meet the condition.
        complete_groups: The groups among the ready rows, or None unless it takes groups.
        in_incomplete_groups: The ready rows that those groups leave over.
        lacking: How many rows lack a column, for the eight columns that the most lack.

    Example:
        >>> queue = client.queue("jobs", key="id")
        >>> rows = queue.append({"id": [1, 2, 3]})
        >>> work = queue.take(2)
        >>> counts = queue.counts().consumers["default"]
        >>> counts.pending, counts.leased, counts.failed
        (1, 2, 0)
    """

    pending: int
    leased: int
    failed: int
    waiting_takers: int
    ready: int
    unmatched: int
    complete_groups: int | None
    in_incomplete_groups: int
    lacking: dict[NestedKey, int]


@dataclass(frozen=True)
class QueueCounts:
    """The state of a queue at one moment, from `Queue.counts`.

    Attributes:
        rows: How many rows it has.
        consumers: Where each consumer stands.
        columns: How many rows have each column that it has ever had.
        is_finished: Whether `finish` has been called.
        waiting_appends: How many writes wait for room.
        key: The column that tells its rows apart.
        max_rows: Its bound, or None.
        max_deliveries: How often a consumer is given a row before it is set aside.

    Example:
        >>> queue = client.queue("jobs", key="id")
        >>> rows = queue.append({"id": [1, 2], "text": ["a", "b"]})
        >>> queue.counts().columns
        {'id': 2, 'text': 2}
    """

    rows: int
    consumers: dict[str, ConsumerCounts]
    columns: dict[NestedKey, int]
    is_finished: bool
    waiting_appends: int
    key: NestedKey
    max_rows: int | None
    max_deliveries: int


def counts_of(reply: pb.CountQueueResponse) -> QueueCounts:
    settings = reply.settings
    return QueueCounts(
        rows=reply.rows,
        consumers={own.name: _consumer_counts_of(own) for own in reply.consumers},
        columns={key_of(own.entry.key.parts): own.entry.shape[0] for own in reply.columns},
        is_finished=reply.finished,
        waiting_appends=reply.waiting_appends,
        key=key_of(settings.key.parts),
        max_rows=settings.max_rows if settings.HasField("max_rows") else None,
        max_deliveries=settings.max_deliveries,
    )


def _consumer_counts_of(own: pb.CountQueueResponse.Consumer) -> ConsumerCounts:
    return ConsumerCounts(
        pending=own.pending,
        leased=own.leased,
        failed=own.failed,
        waiting_takers=own.waiting_takers,
        ready=own.ready,
        unmatched=own.unmatched,
        complete_groups=own.complete_groups if own.HasField("complete_groups") else None,
        in_incomplete_groups=own.in_incomplete_groups,
        lacking={key_of(lacking.column.parts): lacking.rows for lacking in own.lacking},
    )
