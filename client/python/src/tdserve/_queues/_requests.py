"""Turns the arguments of a queue's methods into messages."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from tensordict import NonTensorData, NonTensorStack

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import NestedKey, key_message, rows_for_server
from tdserve._handles._metadata import source_of
from tdserve._proto import queue as pb
from tdserve._transport._connection import Connection

_Response = TypeVar(
    "_Response", pb.AppendToQueueResponse, pb.UpdateQueueResponse, pb.AckWorkResponse
)


def row_keys(keys: Any) -> pb.RowKeys:
    """Takes keys in any form in which a key's column is fetched, and any other iterable."""
    if getattr(keys, "ndim", 1) == 2 and keys.shape[1] == 1:
        keys = keys[:, 0]
    if isinstance(keys, (NonTensorData, NonTensorStack)) or hasattr(keys, "dtype"):
        keys = keys.tolist()
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"expected a list of keys, got {keys!r}")
    keys = list(keys)
    are_strings = bool(keys) and isinstance(keys[0], str)
    for key in keys:
        is_integer = hasattr(key, "__index__") and not isinstance(key, bool)
        if not (isinstance(key, str) if are_strings else is_integer):
            raise TypeError(f"keys are all integers or all strings, got {key!r}")
    if are_strings:
        return pb.RowKeys(strings=keys)
    return pb.RowKeys(integers=map(operator.index, keys))


def columns(select: Iterable[NestedKey] | None) -> pb.Columns | None:
    if isinstance(select, str):
        raise TypeError(f"select is a list of keys, such as [{select!r}]")
    return None if select is None else pb.Columns(keys=map(key_message, select))


def write(
    connection: Connection,
    request: pb.AppendToQueueRequest | pb.UpdateQueueRequest | pb.AckWorkRequest,
    values: Any,
    response_type: type[_Response],
) -> _Response:
    """Sends `values`, unless they are a handle to this server."""
    if (source := source_of(values, connection)) is not None:
        request.source.CopyFrom(source)
        return connection.upload(request, None, response_type)
    is_append = isinstance(request, pb.AppendToQueueRequest)
    rows, inferred = rows_for_server(values, for_append=is_append)
    request.inferred.extend(inferred)
    return connection.upload(request, Encoded(rows), response_type)
