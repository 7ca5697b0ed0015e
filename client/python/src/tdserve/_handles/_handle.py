"""What a RemoteTensorDict refers to, and the calls that several of its methods share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from tdserve._codec._decode import receive_value
from tdserve._codec._fill import Filler
from tdserve._codec._inputs import NestedKey, key_message, path_of
from tdserve._codec._targets import Fit
from tdserve._errors import NameNotFoundError, ReadOnlyError
from tdserve._proto import replay as replay_pb
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection, Lease
from tdserve._transport._placement import owner_of

Device: TypeAlias = torch.device | str | int | None
_Download = TypeVar(
    "_Download",
    pb.GetResponse,
    pb.FetchResponse,
    pb.GroupByResponse,
    pb.SampleResponse,
    replay_pb.SampleReplayResponse,
)


@dataclass(frozen=True)
class Handle:
    connection: Connection
    target: pb.View
    lease: Lease | None = None  # None for a name.
    why_read_only: str | None = None  # For a target that the server itself would let change.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.lease is not None:
            raise TypeError(
                "a result lives only as long as this process holds it, so it cannot be pickled; "
                "give it a name with save_as() and pickle that"
            )
        return _restore, (self.connection, self.target.SerializeToString())

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def view(self) -> pb.View:
        """The target, for a request. The server hears of a release only some time later."""
        if self.lease is not None and self.lease.is_released:
            raise NameNotFoundError(f"the result {self.name!r} has been released")
        return self.target

    def to_name(self, name: str) -> "Handle":
        return Handle(self.connection, pb.View(name=name))

    def to_result(self, result: pb.Result) -> "Handle":
        return Handle(self.connection, pb.View(name=result.name), self.connection.lease(result))

    def then(self, *steps: pb.Step) -> "Handle":
        view = pb.View(name=self.name, steps=[*self.target.steps, *steps])
        return Handle(self.connection, view, self.lease)

    def writable_name(self) -> str:
        if self.why_read_only is not None:
            raise ReadOnlyError(self.why_read_only)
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

    def describe_entry(self, key: NestedKey) -> pb.EntryInfo:
        return self._only(key).describe()[1][len(path_of(key)) - 1]

    def missing_key_error(self, key: NestedKey) -> KeyError:
        """Returns the error for a key that Get did not find. The server's lists the other keys."""
        try:
            self._only(key).stat()
        except KeyError as error:
            return error
        return KeyError(f"key {key!r} not found in tensordict {self.name!r}")  # It has just come.

    def _only(self, key: NestedKey) -> "Handle":
        return self.then(pb.Step(select=pb.Step.Select(keys=[key_message(key)])))

    def edit_keys(self, request: pb.EditKeysRequest, expected_version: int | None) -> None:
        request.MergeFrom(
            pb.EditKeysRequest(name=self.writable_name(), expected_version=expected_version)
        )
        self.connection.unary(request, pb.EditKeysResponse)

    def snapshot(self) -> "Handle":
        request = pb.SnapshotRequest(view=self.view)
        return self.to_result(self.connection.unary(request, pb.SnapshotResponse).result)

    def download(
        self,
        request: Any,
        response_type: type[_Download],
        device: Device,
        on_first: Callable[[_Download], object] | None = None,
    ) -> Any:
        """Returns the reply's value. `on_first` sees the first message of each attempt."""
        target = None if device is None else torch.device(device)
        return self.connection.stream(
            request,
            response_type,
            lambda messages: receive_value(response_type, messages, target, on_first),
        )()

    def download_into(self, out: Any, padding: pb.Padding | None, fit: Fit) -> Any:
        """Fetches into the tensors of `out`. Returns the lengths if there is `padding`."""
        filler = Filler(out, fit)

        def read(source: Handle) -> bool:
            request = pb.FetchRequest(view=source.view, padding=padding)
            return self.connection.stream(request, pb.FetchResponse, filler.read)

        with filler.reporting_partial_writes():
            # A reading that only learns the lengths of jagged rows needs a second one of the same
            # version. Pinning costs a call and a result, so it is done only if a writer interferes.
            if not read(self) and not read(self):
                pinned = self.pinned()
                while not read(pinned):
                    pass
            return filler.finish()

    def pinned(self) -> "Handle":
        """Returns this view of a snapshot. A snapshot of the view would gather all its rows."""
        whole = self.to_name(self.view.name).snapshot()
        view = pb.View(name=whole.view.name, steps=self.view.steps)
        return Handle(self.connection, view, whole.lease)


def _restore(connection: Connection, view: bytes) -> Handle:
    return Handle(connection, pb.View.FromString(view))
