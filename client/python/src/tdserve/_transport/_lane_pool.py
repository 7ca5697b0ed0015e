"""A connection's lanes, and what it has learned about opening more."""

import contextlib
import os
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable

from tdserve._errors import ResourceExhaustedError, UnavailableError
from tdserve._proto import service as pb
from tdserve._transport._lane import BrokenLane, Lane, wait_on

TRANSPORTS = ("auto", "shared", "direct", "grpc")

_OPEN_SECONDS = 1.0
_LEAVE_ALONE_SECONDS = 60.0
_TRUSTED_SECONDS = 0.001  # No server restarts so fast, so a lane just used is not asked.
_MAX_UNUSED_SECONDS = 60.0  # The server waits twice as long.

_all_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()


class LanePool:
    """Thread-safe. It belongs to one process."""

    def __init__(self, address: str, wanted: str, uses_tls: bool) -> None:
        self._address = address
        self._wanted = wanted
        self._uses_tls = uses_tls  # Which a direct lane would bypass.
        self._idle: deque[Lane] = deque()  # The latest last.
        self._open: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._left_alone_until = {"shared": 0.0, "direct": 0.0}

    def take(self, ask: Callable[[], pb.OpenLaneResponse], timeout: float) -> Lane | None:
        """Returns None if the call should go over gRPC. `ask` gets a ticket from the server."""
        now = time.monotonic()
        with contextlib.suppress(IndexError):  # None is idle.
            while now - self._idle[0].last_used > _MAX_UNUSED_SECONDS:
                self._idle.popleft().close()
            lane = self._idle.pop()
            while now - lane.last_used > _TRUSTED_SECONDS and lane.has_hung_up():
                lane.close()
                lane = self._idle.pop()
            return lane
        if self._wanted != "auto":
            return (
                None if self._wanted == "grpc" else self._insist(ask(), min(timeout, _OPEN_SECONDS))
            )
        kinds = [kind for kind, until in self._left_alone_until.items() if until <= now]
        try:
            offer = ask() if kinds else pb.OpenLaneResponse()
        except ResourceExhaustedError:
            offer = pb.OpenLaneResponse()
        for kind in kinds:
            with contextlib.suppress(OSError, BrokenLane):
                # Most of the call's time is kept for gRPC.
                return self._dial(kind, offer, min(timeout / 4, _OPEN_SECONDS))
            self._left_alone_until[kind] = time.monotonic() + _LEAVE_ALONE_SECONDS
        return None

    def give_back(self, lane: Lane) -> None:
        """For a lane whose call has ended in good order."""
        lane.last_used = time.monotonic()
        lane.on_tick = wait_on  # The call refers to this pool, and a circle would delay its end.
        self._idle.append(lane)

    def close(self) -> None:
        """Also ends the calls that are under way."""
        for lane in list(self._open):
            with contextlib.suppress(OSError):
                lane.socket.shutdown(socket.SHUT_RDWR)
        self._idle.clear()

    def _insist(self, offer: pb.OpenLaneResponse, seconds: float) -> Lane:
        try:
            return self._dial(self._wanted, offer, seconds)
        except (OSError, BrokenLane) as error:
            raise UnavailableError(
                f"cannot open a {self._wanted} lane to {self._address}: {error}"
            ) from None

    def _dial(self, kind: str, offer: pb.OpenLaneResponse, seconds: float) -> Lane:
        if sys.platform != "linux":
            raise BrokenLane("lanes need Linux")
        if not (offer.shared_path if kind == "shared" else offer.direct_port):
            raise BrokenLane("the server offers none")
        if seconds <= 0:
            raise BrokenLane("the call has no time left")
        deadline = time.monotonic() + seconds
        lane = Lane(self._connect(kind, offer, seconds))
        _all_lanes.add(lane)
        self._open.add(lane)

        def on_tick(_: bool) -> None:
            if time.monotonic() > deadline:
                raise BrokenLane("it does not answer")

        lane.on_tick = on_tick
        if lane.greet(offer.ticket) != offer.countersign.encode():
            raise BrokenLane("something else answers there")
        return lane

    def _connect(self, kind: str, offer: pb.OpenLaneResponse, seconds: float) -> socket.socket:
        if kind == "shared":
            return _dial_path(offer.shared_path, seconds)
        return self._dial_port(offer.direct_port, seconds)

    def _dial_port(self, port: int, seconds: float) -> socket.socket:
        host = self._address.rpartition(":")[0]
        if self._uses_tls or self._address.startswith(("unix:", "unix-abstract:")):
            raise BrokenLane("it needs a HOST:PORT without TLS")
        for scheme in ("dns:///", "ipv4:", "ipv6:"):
            host = host.removeprefix(scheme)
        return socket.create_connection((host.strip("[]"), port), seconds)


def _dial_path(path: str, seconds: float) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        opened = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        opened.settimeout(seconds)
        opened.connect("\0" + path[1:] if path.startswith("@") else path)
        on_failure.pop_all()
    return opened


def _close_the_parents() -> None:
    """A copy of a socket would hide from the server that the parent has gone."""
    for lane in list(_all_lanes):
        lane.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_the_parents)
