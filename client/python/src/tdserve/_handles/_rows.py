"""The methods of RemoteTensorDict that overwrite or remove rows."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import rows_for_server
from tdserve._handles._indexing import row_step
from tdserve._handles._metadata import Metadata
from tdserve._proto import service as pb

if TYPE_CHECKING:
    from typing_extensions import Self

_Response = TypeVar("_Response", pb.SetRowsResponse, pb.UpdateRowsResponse)


@dataclass(frozen=True)
class UpdatedRows:
    """What `RemoteTensorDict.update_rows` has done.

    Attributes:
        version: The name's version after the call.
        skipped_count: How many of the ids were skipped because their rows had been dropped.

    Example:
        >>> done = client.append("replay", {"priority": torch.zeros(3)}, max_rows=2)
        >>> client["replay"].update_rows(done.ids, {"priority": torch.ones(3)}).skipped_count
        1
    """

    version: int
    skipped_count: int


class Rows(Metadata):
    def set_rows(self, rows: Any, values: Any, *, expected_version: int | None = None) -> Self:
        """Overwrites, in some rows, the entries that `values` has. Returns this handle.

        `rows` is an index of the first batch dimension. Each entry must be stored already, with the
        same dtype and shape. Only a jagged row may change its length. `values` may be a handle.

        Raises:
            IndexError: A row is out of range, or `rows` indexes another dimension.
            KeyError: An entry is not stored.
            RuntimeError: An entry has another dtype or shape.

        Example:
            >>> remote = client.put("batch", {"reward": torch.zeros(3)}, batch_size=[3])
            >>> remote.set_rows([0, 2], {"reward": torch.ones(2)})["reward"]
            tensor([1., 0., 1.])
        """
        name = self._handle.writable_name()
        request = pb.SetRowsRequest(
            name=name, rows=row_step(rows), expected_version=expected_version
        )
        self._write_rows(request, values, pb.SetRowsResponse)
        return self

    def update_rows(
        self, ids: Any, values: Any, *, expected_version: int | None = None
    ) -> UpdatedRows:
        """Overwrites rows as `set_rows` does, but finds them by id instead of by position.

        `append`, `sample` and `row_ids` give ids. Unlike positions, they stay valid while older
        rows are dropped. A row that has itself been dropped is skipped, and counted in the reply.

        Raises:
            IndexError: No row has ever had one of the ids.
            TypeError: `ids` is not a sequence of integers.
            KeyError: An entry is not stored.
            RuntimeError: An entry has another dtype or shape.

        Example:
            >>> added = client.append("replay", {"priority": torch.zeros(3)}, max_rows=2)
            >>> updated = client["replay"].update_rows([2], {"priority": torch.ones(1)})
            >>> client["replay"]["priority"]
            tensor([0., 1.])
        """
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        elif isinstance(ids, Iterable):
            ids = list(ids)
        if not isinstance(ids, list) or any(isinstance(row_id, bool) for row_id in ids):
            raise TypeError("ids are a sequence of integers; for a mask, use set_rows")
        request = pb.UpdateRowsRequest(
            name=self._handle.writable_name(),
            ids=ids,
            expected_version=expected_version,
        )
        reply = self._write_rows(request, values, pb.UpdateRowsResponse)
        return UpdatedRows(reply.version, reply.skipped_count)

    def _write_rows(
        self,
        request: pb.SetRowsRequest | pb.UpdateRowsRequest,
        values: Any,
        response_type: type[_Response],
    ) -> _Response:
        if (source := self._source_of(values)) is not None:
            request.source.CopyFrom(source)
            return self._handle.connection.unary(request, response_type)
        rows, inferred = rows_for_server(values, for_append=False)
        request.inferred.extend(inferred)
        return self._handle.connection.upload(request, Encoded(rows), response_type)

    def take(self, count: int, *, timeout: float | None = None, save_as: str | None = None) -> Self:
        """Waits for `count` rows, removes the oldest `count`, and returns a handle to them.

        No two calls get the same row.

        Args:
            count: How many rows to take.
            timeout: The most seconds to wait. By default there is no limit.
            save_as: A name under which to store the rows. Without one they are a result, and so are
                lost if this process dies.

        Raises:
            DeadlineExceededError: `timeout` has passed, and nothing was taken. It is a
                TimeoutError.
            ValueError: `count` is not positive, or `save_as` belongs on another server.
            RuntimeError: There is no batch dimension, or the tensordict is locked.

        Example:
            >>> done = client.append("rollouts", {"step": torch.arange(3)})
            >>> client["rollouts"].take(2, timeout=30)["step"], len(client["rollouts"])
            (tensor([0, 1]), 1)
        """
        source = self._handle
        request = pb.TakeRequest(
            name=source.writable_name(), count=operator.index(count), save_as=save_as
        )
        if save_as is not None:
            source.check_can_save_as(save_as)
        reply = source.connection.wait(request, timeout, pb.TakeResponse)
        if not reply.HasField("result"):
            return self._plain_type(source.to_name(request.save_as))
        source.connection.channel().acknowledge(reply.result.name)
        return self._plain_type(source.to_result(reply.result))
