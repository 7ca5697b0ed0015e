"""What a RemoteTensorDict refers to, and how indices become steps of a view."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from tdserve._codec._decode import Builder, Received
from tdserve._codec._fill import Filler
from tdserve._codec._reply import Reply
from tdserve._errors import ReadOnlyError
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection, Lease
from tdserve._transport._placement import owner_of

Device: TypeAlias = torch.device | str | int | None
_Download = TypeVar(
    "_Download", pb.GetResponse, pb.FetchResponse, pb.GroupByResponse, pb.SampleResponse
)

_INT64 = range(-(2**63), 2**63)


@dataclass(frozen=True)
class Handle:
    connection: Connection
    view: pb.View
    lease: Lease | None = None  # None for a name.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.lease is not None:
            raise TypeError(
                "a result lives only as long as this process holds it, so it cannot be pickled; "
                "give it a name with save_as() and pickle that"
            )
        return _restore, (self.connection, self.view.SerializeToString())

    def to_name(self, name: str) -> "Handle":
        return Handle(self.connection, pb.View(name=name))

    def to_result(self, result: pb.Result) -> "Handle":
        return Handle(self.connection, pb.View(name=result.name), Lease(self.connection, result))

    def then(self, step: pb.Step) -> "Handle":
        view = pb.View(name=self.view.name, steps=[*self.view.steps, step])
        return Handle(self.connection, view, self.lease)

    def writable_name(self) -> str:
        if self.view.steps:
            raise ReadOnlyError("a view is read-only; write to the name, or to a snapshot")
        return self.view.name

    def check_can_save_as(self, name: str) -> None:
        settings = self.connection.settings
        owner = owner_of(name, settings.servers)
        if owner != settings.address:
            raise ValueError(
                f"{name!r} belongs on {owner} and this data lies on {settings.address}; "
                "give both names the same {tag}"
            )

    def stat(self) -> pb.TensorDictInfo:
        return self.connection.unary(pb.StatRequest(view=self.view), pb.StatResponse).info

    def describe(self) -> tuple[pb.TensorDictInfo, list[pb.EntryInfo]]:
        replies = self.connection.collect(pb.DescribeRequest(view=self.view), pb.DescribeResponse)
        return replies[0].info, [entry for reply in replies for entry in reply.entries]

    def snapshot(self) -> "Handle":
        request = pb.SnapshotRequest(view=self.view)
        return self.to_result(self.connection.unary(request, pb.SnapshotResponse).result)

    def download(
        self,
        request: Any,
        response_type: type[_Download],
        device: Device,
        on_first: Callable[[_Download], object] = lambda _: None,
    ) -> Any:
        """Returns the reply's value. `on_first` sees the first message of each attempt."""
        target = None if device is None else torch.device(device)

        def receive(messages: Iterator[bytes]) -> Builder:
            reply = Reply(messages, response_type, on_first)
            return Builder(reply.entries, Received.all_of(reply), target)

        return self.connection.stream(request, response_type, receive).build()

    def download_into(self, out: Any, padding: pb.Padding | None) -> Any:
        """Fetches into the tensors of `out`. Returns the lengths if there is `padding`."""
        filler = Filler(out)

        def read(source: Handle) -> bool:
            request = pb.FetchRequest(view=source.view, padding=padding)
            return self.connection.stream(request, pb.FetchResponse, filler.read)

        with filler.reporting_partial_writes():
            # A reading that only learns the lengths of jagged rows needs a second one of the same
            # version. Pinning costs a call and a result, so it is done only if a writer interferes.
            if not read(self) and not read(self):
                pinned = self._pinned()
                while not read(pinned):
                    pass
            return filler.finish()

    def _pinned(self) -> "Handle":
        """Returns this view of a snapshot. A snapshot of the view would gather all its rows."""
        whole = self.to_name(self.view.name).snapshot()
        view = pb.View(name=whole.view.name, steps=self.view.steps)
        return Handle(self.connection, view, whole.lease)


def _restore(connection: Connection, view: bytes) -> Handle:
    return Handle(connection, pb.View.FromString(view))


def row_step(index: Any) -> pb.Step:
    """Returns the step that picks rows as `td[index]` does."""
    if isinstance(index, tuple) and len(index) == 1:
        return row_step(index[0])
    if isinstance(index, slice):
        start, stop, step = (_clamped(bound) for bound in (index.start, index.stop, index.step))
        return pb.Step(slice=pb.Step.Slice(start=start, stop=stop, step=step))
    if isinstance(index, torch.Tensor) and index.dtype == torch.uint8:  # A mask, to torch.
        return row_step(index.bool())
    if not isinstance(index, tuple):
        rows = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if rows.ndim == 1 and rows.dtype.kind == "b":
            return pb.Step(mask=pb.Step.Mask(keep=rows.tolist()))
        is_integer = rows.dtype.kind in "iu" and (rows.size == 0 or int(rows.max()) in _INT64)
        if rows.ndim == 1 and (is_integer or rows.size == 0):
            return pb.Step(rows=pb.Step.Rows(rows=rows.tolist()))
        if rows.ndim == 0 and is_integer:
            return pb.Step(row=int(rows))
    raise IndexError(
        "rows are picked along the first batch dimension, by a 64-bit integer, a slice, or a "
        f"one-dimensional list, tensor or mask; got {index!r}"
    )


def _clamped(bound: Any) -> int | None:
    return None if bound is None else min(max(operator.index(bound), _INT64[0]), _INT64[-1])
