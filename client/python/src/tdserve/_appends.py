"""Adds rows to a name or to a replay buffer."""

from dataclasses import dataclass
from typing import Any

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import rows_for_server
from tdserve._handles._metadata import source_of
from tdserve._proto import replay as replay_pb
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection


@dataclass(frozen=True)
class Appended:
    """What `Client.append` has done.

    Attributes:
        version: The version that the append made.
        row_count: How many rows the name has now.
        ids: The ids of the added rows, as `update_rows` takes them.

    Example:
        >>> done = client.append("replay", {"reward": torch.zeros(3)})
        >>> done.row_count, done.ids
        (3, range(0, 3))
    """

    version: int
    row_count: int
    ids: range


def append_rows(
    connection: Connection,
    request: pb.AppendRequest | replay_pb.AppendToReplayRequest,
    data: Any,
    response_type: type[pb.AppendResponse] | type[replay_pb.AppendToReplayResponse],
) -> Appended:
    if source_of(data, connection) is None:
        value, count = encode_rows(request, data)
        return appended(connection.upload(request, value, response_type), count)
    # The reply does not count the added rows, and others may write to a name meanwhile.
    rows = data.snapshot() if data._handle.lease is None else data
    request.source.CopyFrom(rows._handle.view)
    count = len(rows)
    return appended(connection.upload(request, None, response_type), count)


def encode_rows(
    request: pb.AppendRequest | replay_pb.AppendToReplayRequest, data: Any
) -> tuple[Encoded, int]:
    """Returns the rows and their number, and notes in `request` which forms were inferred."""
    rows, inferred = rows_for_server(data, for_append=True)
    request.inferred.extend(inferred)
    return Encoded(rows), len(rows)


def appended(reply: Any, count: int) -> Appended:
    ids = range(reply.first_row_id, reply.first_row_id + count)
    return Appended(reply.version, reply.row_count, ids)
