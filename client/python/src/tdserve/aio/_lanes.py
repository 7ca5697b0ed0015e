"""Lanes whose sockets wait on the event loop."""

import contextlib
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tdserve._proto import service as pb
from tdserve._scheduling import offload
from tdserve._transport._lane import Lane
from tdserve._transport._lane_pool import LanePool
from tdserve.aio._runner import Runner, current_runner

_T = TypeVar("_T")

_TICK_SECONDS = 0.05  # As a lane's own sockets time out.
_MAX_READ_BYTES = 1 << 20  # The kernel would go on copying for as long as bytes keep arriving.


class LoopLanePool(LanePool):
    def _dial(self, kind: str, offer: pb.OpenLaneResponse, seconds: float) -> Lane:
        """On a thread: it may resolve a name, and a loop that is held up would use up `seconds`."""
        return offload(partial(super()._dial, kind, offer, seconds))

    def _connect(self, kind: str, offer: pb.OpenLaneResponse, seconds: float) -> socket.socket:
        return _LoopSocket(fileno=super()._connect(kind, offer, seconds).detach())


class _LoopSocket(socket.socket):
    """Has the calls that a lane makes. Each raises BlockingIOError after a tick without progress.

    It belongs to no loop between them. Without a runner, as on another thread, it blocks.
    """

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self._when_ready(partial(super().send, data), flags, writes=True)

    def sendmsg(self, buffers: Any, ancillary: Any = (), flags: int = 0, _: Any = None, /) -> int:
        return self._when_ready(partial(super().sendmsg, buffers, ancillary), flags, writes=True)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        size = min(nbytes or len(buffer), _MAX_READ_BYTES)
        return self._when_ready(partial(super().recv_into, buffer, size), flags, writes=False)

    def recvmsg(self, size: int, ancillary_size: int = 0, flags: int = 0, /) -> Any:
        return self._when_ready(partial(super().recvmsg, size, ancillary_size), flags, writes=False)

    def _when_ready(self, transfer: Callable[[int], _T], flags: int, *, writes: bool) -> _T:
        runner = current_runner()
        if runner is None:
            return transfer(flags)
        flags |= socket.MSG_DONTWAIT
        # Every call yields once, or a task that a fast server always answers in time would keep the
        # loop to itself.
        if writes or runner.has_suspended:
            runner.share_time()
            with contextlib.suppress(BlockingIOError):
                return transfer(flags)
        self._await_readiness(runner, writes)
        return transfer(flags)

    def _await_readiness(self, runner: Runner, writes: bool) -> None:
        loop, file = runner.loop, self.fileno()
        (loop.add_writer if writes else loop.add_reader)(file, runner.wake)
        try:
            runner.suspend(_TICK_SECONDS)
        finally:
            (loop.remove_writer if writes else loop.remove_reader)(file)
