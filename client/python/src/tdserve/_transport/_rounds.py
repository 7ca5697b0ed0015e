"""Sends a pipeline's calls to one server, many in each round trip."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from google.protobuf.message import Message

from tdserve._errors import (
    CALL_FAILURES,
    DeadlineExceededError,
    UnavailableError,
    UnknownOutcomeError,
)
from tdserve._scheduling import uninterrupted
from tdserve._transport._channel import Headers
from tdserve._transport._connection import Connection, method_of
from tdserve._transport._lane import LAST_MESSAGE, BrokenLane, frame
from tdserve._transport._lane_call import LaneCall, call_frame, is_broken_lane

# A round is sent whole before a reply is read. So it must fit the sockets' buffers, or both ends
# could wait to write.
_MAX_ROUND_BYTES = 32 << 10
_READ_FRAMING_BYTES = 40
_WRITE_FRAMING_BYTES = 160
_NUMBERS_PER_ROUND = 1000  # More than the calls that fit.


class SmallCall:
    """A request of one message, and its outcome once it has one."""

    __slots__ = (
        "error",
        "has_ended",
        "name",
        "read",
        "request",
        "response_type",
        "value",
        "writes",
    )

    def __init__(
        self,
        name: str,
        request: bytes,
        response_type: type[Message],
        read: Callable[[Any], Any],
        writes: bool,
    ) -> None:
        """`read` makes the value: of a write from its response, and otherwise from its messages."""
        self.name = name
        self.request = request
        self.response_type = response_type
        self.read = read
        self.writes = writes
        self.has_ended = False
        self.value: Any = None
        self.error: Exception | None = None


def send_in_rounds(connection: Connection, calls: Sequence[SmallCall]) -> None:
    """Gives each call its outcome. Once the server cannot be reached, the rest fail unsent."""
    try:
        for some in _rounds_of(calls):
            writes = any(call.writes for call in some)
            connection.retry(_Round(connection, some).attempt, writes=writes)
    except CALL_FAILURES as error:
        for call in calls:
            if not call.has_ended:
                call.has_ended, call.error = True, error


def _rounds_of(calls: Iterable[SmallCall]) -> Iterator[list[SmallCall]]:
    """A write waits for the replies to earlier reads of its name, whose retries would see it."""
    some: list[SmallCall] = []
    read_names: set[str] = set()
    room = _MAX_ROUND_BYTES
    for call in calls:
        size = len(call.request) + (_WRITE_FRAMING_BYTES if call.writes else _READ_FRAMING_BYTES)
        if some and (size > room or (call.writes and call.name in read_names)):
            yield some
            some, read_names, room = [], set(), _MAX_ROUND_BYTES
        some.append(call)
        room -= size
        if not call.writes:
            read_names.add(call.name)
    yield some


class _Round:
    def __init__(self, connection: Connection, calls: list[SmallCall]) -> None:
        self._connection = connection
        self._calls = calls
        self._last_headers: Headers = ()
        self._is_retry = False

    def attempt(self, headers: Headers, timeout: float) -> None:
        """Makes the calls that have no outcome yet."""
        with uninterrupted():  # Only their replies tell which have applied.
            self._attempt(headers, timeout)

    def _attempt(self, headers: Headers, timeout: float) -> None:
        self._is_retry, self._last_headers = headers == self._last_headers, headers
        left = [
            (call, _headers_at(position, headers) if call.writes else ())
            for position, call in enumerate(self._calls)
            if not call.has_ended
        ]
        on_lane = self._connection.lane_call(self._calls[0].response_type, timeout, waits=False)
        if on_lane is None:
            for call, own in left:
                self._make_alone(call, own, timeout)
            return
        with on_lane:
            on_lane.send_together(
                [
                    call_frame(method_of(call.response_type), own)
                    + frame(LAST_MESSAGE, call.request)
                    for call, own in left
                ]
            )
            for call, _ in left:
                self._read_reply(call, on_lane)
                on_lane.next_call()

    def _make_alone(self, call: SmallCall, headers: Headers, timeout: float) -> None:
        connection, request, response_type = self._connection, call.request, call.response_type
        try:
            if call.writes:
                response = connection.attempt_unary(request, response_type, headers, timeout)
                call.value = call.read(response)
            else:
                call.value = connection.attempt_stream(request, response_type, call.read, timeout)
        except CALL_FAILURES as error:
            if not self._is_outcome(error):
                raise
            call.error = error
        call.has_ended = True

    def _read_reply(self, call: SmallCall, on_lane: LaneCall) -> None:
        try:
            if call.writes:
                call.value = call.read(call.response_type.FromString(on_lane.only_message()))
            else:
                call.value = call.read(on_lane)
        except CALL_FAILURES as error:
            if is_broken_lane(error) or not self._is_outcome(error):
                raise
            call.error = error
        call.has_ended = True
        if not on_lane.has_ended:  # The later calls may have applied, so they need their replies.
            raise BrokenLane("an earlier reply could not be read to its end")

    def _is_outcome(self, error: Exception) -> bool:
        """Whether an error is one call's own, and not a reason to retry or to give up the rest."""
        if isinstance(error, UnknownOutcomeError):
            return self._is_retry  # Otherwise the server had restarted before the round began.
        return not isinstance(error, UnavailableError | DeadlineExceededError)


def _headers_at(position: int, headers: Headers) -> Headers:
    """Returns a write's own headers, from those of its round.

    The numbers rise through the round, so the server refuses a retry that would apply a write after
    a later one. They belong to a caller of their own, since they outrun those of single calls.
    """
    (id_header, request_id), instance, (caller_header, caller) = headers
    name, _, number = caller.rpartition(":")
    return (
        (id_header, f"{request_id}.{position}"),
        instance,
        (caller_header, f"{name}+:{int(number) * _NUMBERS_PER_ROUND + position}"),
    )
