"""A connection whose calls wait on the event loop, and are settled when a task is cancelled."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from tdserve import _scheduling
from tdserve._errors import CALL_FAILURES
from tdserve._proto import METHODS
from tdserve._proto import queue as queue_pb
from tdserve._proto import service as pb
from tdserve._transport._channel import Headers
from tdserve._transport._connection import Connection, Lease
from tdserve._transport._lane import Lane
from tdserve._transport._lane_call import LaneCall
from tdserve.aio._grpc import LoopChannels
from tdserve.aio._lanes import LoopLanePool
from tdserve.aio._runner import Runner, current_runner
from tdserve.aio._threads import Worker

_Response = TypeVar("_Response", bound=Message)
_T = TypeVar("_T")

# Each lane has a thread on the server, and tasks are far more numerous than threads. Further calls
# share the gRPC connection.
MAX_BUSY_LANES = 16
_MAX_BUSY_LANES_FOR_WAITS = 8


class NoCalls(_scheduling.Scheduler):
    """The scheduler of a method that is not awaited, where a call would block the loop."""

    def __init__(self, refusal: str) -> None:
        self.refusal = refusal


class LoopConnection(Connection):
    """Works on any event loop. Outside a runner, as on a thread of ours, it blocks as its base."""

    _lane_pool_type = LoopLanePool

    def start_afresh(self) -> None:
        super().start_afresh()
        self._loop_channels = LoopChannels(self.settings)
        self._on_lanes: set[Runner] = set()  # A runner makes one call at a time.

    def __del__(self) -> None:
        self._loop_channels.close()
        super().__del__()

    def close(self) -> None:
        self._closed = True
        self._loop_channels.close()  # Here, since gRPC then takes its socket off this loop.
        _scheduling.offload(super().close)  # It waits until the results have been released.

    def lease(self, result: pb.Result) -> Lease:
        lease = super().lease(result)
        scheduler = _scheduling.current.get()
        runner = scheduler.runner if isinstance(scheduler, Worker) else scheduler
        if isinstance(runner, Runner):
            runner.keep_track_of(lease)
        return lease

    def retry(
        self,
        attempt: Callable[[Headers, float], _T],
        *,
        writes: bool,
        waits: bool = False,
        response_type: Any = None,
    ) -> _T:
        runner = _scheduling.current.get()
        if isinstance(runner, NoCalls):
            raise TypeError(runner.refusal)
        if isinstance(runner, Worker):
            return runner.call_on_loop(
                lambda: self.retry(attempt, writes=writes, waits=waits, response_type=response_type)
            )
        return super().retry(attempt, writes=writes, waits=waits, response_type=response_type)

    def _retry_as(
        self, caller: str, attempt: Callable[[Headers, float], _T], waits: bool, response_type: Any
    ) -> _T:
        """Settles a cancelled call while `caller` is still its own, as Abandon requires."""
        runner = _scheduling.current.get()
        if not isinstance(runner, Runner):
            return super()._retry_as(caller, attempt, waits, response_type)
        sent: Headers = ()

        def noting(headers: Headers, timeout: float) -> _T:
            nonlocal sent
            sent = headers
            return attempt(headers, timeout)

        runner.raise_if_cancelled()
        try:
            return super()._retry_as(caller, noting, waits, response_type)
        except asyncio.CancelledError:
            if sent and response_type is None:  # Such as a pipeline's round that got no answer.
                self._note_doubt(runner)
            reply = self._abandon(runner, sent) if sent and response_type else None
            if reply is None:
                raise
            # The caller sees the reply, so that it knows what there is to release or to undo.
            runner.postpone_cancellation()
            response: _T = response_type.FromString(reply)
            return response
        finally:
            self._on_lanes.discard(runner)

    def _abandon(self, runner: Runner, headers: Headers) -> bytes | None:
        """Returns the reply of a cancelled call that has applied. Otherwise it never will."""
        (_, request_id), (_, instance_id), (_, caller) = headers
        request = pb.AbandonRequest(request_id=request_id, instance_id=instance_id, caller=caller)
        with contextlib.suppress(asyncio.CancelledError, *CALL_FAILURES), runner.uninterrupted():
            outcome = self.unary(request, pb.AbandonResponse)
            return outcome.reply if outcome.HasField("reply") else None
        self._note_doubt(runner)
        return None

    def _note_doubt(self, runner: Runner) -> None:
        runner.note(f"the server at {self.settings.address} may have applied the cancelled call")

    def glance(self, request: Message, response_type: type[_Response]) -> list[_Response]:
        try:
            return super().glance(request, response_type)
        finally:
            self._on_lanes.difference_update([current_runner()])

    def lane_call(
        self, response_type: type[Message], timeout: float, waits: bool
    ) -> LaneCall | None:
        runner = current_runner()
        if runner is not None and runner not in self._on_lanes:
            limit = _MAX_BUSY_LANES_FOR_WAITS if waits else MAX_BUSY_LANES
            # A take usually does wait, and its reply is too small to gain from a lane.
            if response_type is queue_pb.TakeWorkResponse or len(self._on_lanes) >= limit:
                return None
        call = super().lane_call(response_type, timeout, waits)
        if call is None and runner is not None:
            self._on_lanes.discard(runner)
        return call

    def _take_lane(self, timeout: float) -> Lane | None:
        if (runner := current_runner()) is not None:
            self._on_lanes.add(runner)
        return super()._take_lane(timeout)

    def _instance(self, timeout: float) -> str:
        try:
            return super()._instance(timeout)
        finally:  # The call that follows may be one that takes no lane.
            self._on_lanes.difference_update([current_runner()])

    def _sleep(self, seconds: float) -> None:
        runner = current_runner()
        (super()._sleep if runner is None else runner.sleep)(seconds)

    def _grpc_unary(self, path: str, request: bytes, headers: Headers, timeout: float) -> bytes:
        if current_runner() is None:
            return super()._grpc_unary(path, request, headers, timeout)
        return self._loop_channels.unary(path, request, self.channel().headers + headers, timeout)

    def _grpc_wait(self, method: str, request: Callable[[], bytes], headers: Headers) -> bytes:
        if current_runner() is None:
            return super()._grpc_wait(method, request, headers)
        return self._grpc_unary(METHODS[method].path, request(), headers, math.inf)

    def _grpc_upload(
        self, path: str, messages: Iterator[bytes], headers: Headers, timeout: float, waits: bool
    ) -> bytes:
        if current_runner() is None:
            return super()._grpc_upload(path, messages, headers, timeout, waits)
        headers = self.channel().headers + headers
        return self._loop_channels.upload(path, messages, headers, timeout, waits)

    def _grpc_download(
        self,
        path: str,
        request: bytes,
        read: Callable[[Iterator[bytes]], _T],
        timeout: float,
        waits: bool,
    ) -> _T:
        if current_runner() is None:
            return super()._grpc_download(path, request, read, timeout, waits)
        headers = self.channel().headers
        return self._loop_channels.download(path, request, read, headers, timeout, waits)
