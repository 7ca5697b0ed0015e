"""One attempt of a call on a lane."""

import contextlib
import time
from types import TracebackType

from tdserve._codec._encode import Encoded
from tdserve._codec._reply import PayloadApart
from tdserve._errors import DeadlineExceededError, Error, UnavailableError, from_status
from tdserve._transport import _lane
from tdserve._transport._channel import Headers
from tdserve._transport._lane import BrokenLane, Lane, frame
from tdserve._transport._lane_pool import LanePool

# A server says every few seconds that a call is still waiting, but not while it works on that call.
_MAX_SILENT_SECONDS = 120.0
# The server cannot say so itself: its status would wait behind the unread data.
_STALL_HINT = " (a server also ends a download of which nothing is read for its --idle-timeout)"


def call_frame(method: str, headers: Headers) -> bytes:
    lines = "\n".join([method, *[text for _, text in headers]]) if headers else method
    return frame(_lane.CALL, lines.encode())


def is_broken_lane(error: BaseException | None) -> bool:
    # Our own errors may be OSErrors too, and only a socket's has an errno.
    return isinstance(error, BrokenLane) or (isinstance(error, OSError) and bool(error.errno))


class LaneCall(PayloadApart):
    """A `with` block that sends a request and then iterates over the reply's messages.

    It gives the lane back if the call has ended in good order. Otherwise it closes it, which
    cancels the call.
    """

    __slots__ = (
        "_address",
        "_deadline",
        "_has_read_payload",
        "_has_sent_all",
        "_idle_timeout",
        "_lane",
        "_last_heard",
        "_last_progress",
        "_later_calls",
        "_pool",
        "_waits",
        "has_ended",
    )

    def __init__(
        self,
        pool: LanePool,
        lane: Lane,
        address: str,
        deadline: float,
        idle_timeout: float,
        waits: bool,
    ) -> None:
        """`waits` says whether the server may hold the call back before its reply."""
        self._pool = pool
        self._lane = lane
        self._address = address
        self._idle_timeout = idle_timeout
        self._waits = waits
        self._last_progress = self._last_heard = time.monotonic()
        self._deadline = deadline
        self._has_sent_all = self._has_read_payload = self.has_ended = False
        self._later_calls = 0  # Those whose replies follow the present one.
        lane.on_tick = self._on_tick

    def __enter__(self) -> "LaneCall":
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._has_sent_all and self.has_ended and not self._later_calls:
            self._pool.give_back(self._lane)
            return
        self._lane.close()
        if is_broken_lane(error):
            hint = _STALL_HINT if self._has_read_payload else ""
            raise UnavailableError(
                f"the server at {self._address} is unavailable: the lane is broken: {error}{hint}"
            ) from None

    def send(
        self, method: str, headers: Headers, request: bytes, value: Encoded | None = None
    ) -> None:
        """`request` has the fields of the first message."""
        start = call_frame(method, headers)
        try:
            if value is None:
                self._lane.write(start + frame(_lane.LAST_MESSAGE, request))
                self._has_sent_all = True
            else:
                start += b"".join([frame(_lane.MESSAGE, part) for part in value.outlines(request)])
                self._has_sent_all = self._lane.write_payload(start, value.payload(), value.size)
        except (BrokenPipeError, ConnectionResetError):
            pass  # The reply says why, if the server has sent one.
        self._last_heard = time.monotonic()

    def send_together(self, calls: list[bytes]) -> None:
        """Sends the frames of several calls. `next_call` passes from one's reply to the next's."""
        self._later_calls = len(calls) - 1
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # As in `send`.
            self._lane.write(b"".join(calls))
            self._has_sent_all = True

    def restart_clocks(self) -> None:
        """For a caller that comes for the reply only now, and so has not waited for it yet."""
        away = time.monotonic() - self._last_heard
        self._deadline += away
        self._last_progress = self._last_heard = self._last_heard + away

    def next_call(self) -> None:
        if self._later_calls:
            self._later_calls -= 1
            self.has_ended = False

    def __next__(self) -> bytes:
        if self.has_ended:
            raise StopIteration
        kind, message = self._lane.receive()
        while kind == _lane.ALIVE:
            self._last_heard = time.monotonic()
            kind, message = self._lane.receive()
        self._waits = False
        self._last_progress = time.monotonic()
        if kind == _lane.MESSAGE:
            return message
        if kind != _lane.END:
            raise BrokenLane("a frame of another kind came in a reply")
        self.has_ended = True
        if not message:
            raise StopIteration
        code, reason, text = message.decode(errors="replace").split("\n", 2)
        raise from_status(int(code), reason, text, self._address)

    def read_payload(self, target: memoryview) -> None:
        self._has_read_payload = True
        while target:
            if not self._lane.payload_left and next(self, None) is None:
                raise Error("the server's reply was cut off")
            count = self._lane.payload_left
            self._lane.read_payload(target[:count])
            target = target[count:]

    def read_small_payload(self, size: int) -> bytearray:
        payload = self._lane.take_buffered(size)
        if payload is None:
            payload = bytearray(size)
            self.read_payload(memoryview(payload))
        return payload

    def only_message(self) -> bytes:
        (message,) = self
        return message

    def _on_tick(self, has_moved: bool) -> None:
        now = time.monotonic()
        if has_moved:
            self._last_progress = now
        if now > self._deadline:
            raise DeadlineExceededError("Deadline Exceeded")
        if self._waits and self._has_sent_all:
            if now - self._last_heard > _MAX_SILENT_SECONDS:
                raise BrokenLane("the server has gone silent")
        elif now - self._last_progress > self._idle_timeout:
            raise DeadlineExceededError(f"no progress for {self._idle_timeout} seconds")
