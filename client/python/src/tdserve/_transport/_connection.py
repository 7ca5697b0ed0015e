"""The shapes of call, with retries. Each takes its method's name from the type of its response.

Each attempt takes a lane if it can have one, and otherwise gRPC.
"""

import contextlib
import math
import os
import random
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from tdserve._codec._encode import Encoded
from tdserve._errors import (
    DeadlineExceededError,
    Error,
    UnavailableError,
    UnknownOutcomeError,
    from_rpc_error,
)
from tdserve._proto import METHODS
from tdserve._proto import queue as queue_pb
from tdserve._proto import service as pb
from tdserve._transport import _forks
from tdserve._transport._channel import Channel, Headers, Watched, reading
from tdserve._transport._credentials import Credentials
from tdserve._transport._lane import Lane
from tdserve._transport._lane_call import LaneCall
from tdserve._transport._lane_pool import LanePool
from tdserve._transport._request_size import serialized

_Response = TypeVar("_Response", bound=Message)
_T = TypeVar("_T")

_NEED_GRPC = {
    getattr(pb, f"{name}Response") for name, own in METHODS.items() if own.rules.needs_grpc
}
_FIRST_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_SECONDS = 1.0
_SETTLED_SECONDS = 6.0  # Longer than a failing connect.
_FOREVER_SECONDS = 1e8  # gRPC takes much longer timeouts for expired ones.
_GLANCE_SECONDS = 1.0
_FIRST_CHUNK_BYTES = 2 << 20  # What an upload's first message holds of the value.
# The server cannot say why: its status would wait behind the unread data.
CANCELLED_DOWNLOAD = (
    "the server cancelled the download, most likely because this process read none of it for the "
    "server's --idle-timeout, as when it is suspended"
)
_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()
_jitter = random.SystemRandom()  # Leaves the program's seeded generator alone.


@dataclass(frozen=True)
class Settings:
    address: str
    servers: tuple[str, ...]  # All those of the client, with this one.
    credentials: Credentials
    timeout: float
    idle_timeout: float
    retry_for: float
    transport: str = "auto"


def to_ms(seconds: float | None) -> int | None:
    if seconds is None or seconds > _FOREVER_SECONDS:
        return None
    return math.ceil(float(seconds) * 1000)  # A NumPy number could overflow.


class Connection:
    """Opens its channel on first use. Thread-safe, and pickled as its settings alone.

    It blocks only in its lanes, in `_sleep` and in the methods named `_grpc_*`. `tdserve.aio` has a
    subclass that replaces those.
    """

    _lane_pool_type = LanePool

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._closed = False
        self.start_afresh()
        _connections.add(self)

    def start_afresh(self) -> None:
        """Also runs in a forked child, which must not share its parent's results or callers."""
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        settings = self.settings
        uses_tls = settings.credentials.uses_tls
        self._lanes = self._lane_pool_type(settings.address, settings.transport, uses_tls)
        self._instance_id = ""
        self._idle_callers: list[tuple[str, int]] = []  # Each name with its next number.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings,)

    def __del__(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def close(self) -> None:
        self._closed = True
        self._lanes.close()
        if self._channel is not None:
            self._channel.close()
            self._channel.join()

    def channel(self) -> Channel:
        _forks.check_grpc_is_usable()
        if self._closed:
            raise Error("the client is closed")
        with self._lock:
            if self._channel is None:
                self._channel = Channel(self.settings.address, self.settings.credentials)
            return self._channel

    def lease(self, result: pb.Result) -> "Lease":
        return Lease(self, result)

    def transport(self) -> str:
        """Opens a lane to find out, if none is open."""
        lane = self.retry(lambda _, timeout: self._take_lane(timeout), writes=False)
        if lane is None:
            return "grpc"
        self._lanes.give_back(lane)
        return lane.kind

    def unary(self, request: Message, response_type: type[_Response]) -> _Response:
        data = serialized(request)
        return self.retry(
            lambda headers, timeout: self.attempt_unary(data, response_type, headers, timeout),
            writes=METHODS[method_of(response_type)].rules.applies_once,
            response_type=response_type,
        )

    def wait(
        self,
        request: pb.WaitRequest | pb.TakeRequest | queue_pb.TakeWorkRequest,
        timeout: float | None,
        response_type: type[_Response],
    ) -> _Response:
        """The server keeps the time, so that a call cannot time out here after succeeding there."""
        start = time.monotonic()

        def with_time_left() -> bytes:
            if (ms := to_ms(timeout)) is not None:
                elapsed_ms = int((time.monotonic() - start) * 1000)
                request.timeout_ms = (
                    max(ms - elapsed_ms, 0) if request.HasField("timeout_ms") else ms
                )
            return serialized(request)

        return self.retry(
            lambda headers, _: self._call_patiently(with_time_left, response_type, headers),
            writes=True,
            waits=True,
            response_type=response_type,
        )

    def checkpoint(self) -> pb.CheckpointResponse:
        """It may take long without being idle."""
        return self.retry(
            lambda headers, timeout: self._call(b"", pb.CheckpointResponse, headers, timeout),
            writes=True,
        )

    def upload(
        self, request: Message, value: Encoded | None, response_type: type[_Response]
    ) -> _Response:
        """Sends `value`, with the fields of `request` in the first message, or just those."""
        fields = serialized(request, _FIRST_CHUNK_BYTES)
        waits = METHODS[method_of(response_type)].may_wait  # For room, once it has all been sent.

        def attempt(headers: Headers, timeout: float) -> _Response:
            if (on_lane := self.lane_call(response_type, timeout, waits)) is not None:
                with on_lane:
                    on_lane.send(method_of(response_type), headers, fields, value)
                    return response_type.FromString(on_lane.only_message())
            messages = iter([fields]) if value is None else value.messages(fields)
            if value is None or value.fits_one_message:  # The same on the wire, with no thread.
                message = next(messages)
                if waits:
                    return self._call_patiently(lambda: message, response_type, headers)
                return self.attempt_unary(message, response_type, headers, timeout)
            reply = self._grpc_upload(_path(response_type), messages, headers, timeout, waits)
            return response_type.FromString(reply)

        return self.retry(attempt, writes=True, waits=waits, response_type=response_type)

    def stream(
        self, request: Message, response_type: type[Message], read: Callable[[Iterator[bytes]], _T]
    ) -> _T:
        """Has `read` consume the reply's serialised messages, anew for each attempt."""
        data = serialized(request)
        waits = METHODS[method_of(response_type)].may_wait  # Before its first message.
        return self.retry(
            lambda _, timeout: self.attempt_stream(data, response_type, read, timeout, waits),
            writes=False,
            waits=waits,
        )

    def collect(self, request: Message, response_type: type[_Response]) -> list[_Response]:
        return self.stream(
            request, response_type, lambda raw: [*map(response_type.FromString, raw)]
        )

    def glance(self, request: Message, response_type: type[_Response]) -> list[_Response]:
        """As `collect`, but tries once and briefly: debuggers and loggers call `repr` unasked."""
        return self.attempt_stream(
            serialized(request),
            response_type,
            lambda raw: [*map(response_type.FromString, raw)],
            min(self.settings.timeout, _GLANCE_SECONDS),
        )

    def attempt_stream(
        self,
        request: bytes,
        response_type: type[Message],
        read: Callable[[Iterator[bytes]], _T],
        timeout: float,
        waits: bool = False,
    ) -> _T:
        if (on_lane := self.lane_call(response_type, timeout, waits)) is not None:
            with on_lane:
                on_lane.send(method_of(response_type), (), request)
                return read(on_lane)
        return self._grpc_download(_path(response_type), request, read, timeout, waits)

    def retry(
        self,
        attempt: Callable[[Headers, float], _T],
        *,
        writes: bool,
        waits: bool = False,
        response_type: type[Message] | None = None,
    ) -> _T:
        """Each attempt gets its headers and the seconds that are left.

        `response_type` says that an attempt returns the bare response. A call that is cancelled can
        then ask the server for that.
        """
        if not writes:
            return self._retry_as("", attempt, waits, response_type)
        # A caller makes one call at a time, which lets the server refuse a retry however late.
        try:
            name, number = self._idle_callers.pop()
        except IndexError:
            name, number = uuid.uuid4().hex, 0
        try:
            return self._retry_as(f"{name}:{number}", attempt, waits, response_type)
        finally:
            self._idle_callers.append((name, number + 1))

    def _retry_as(
        self,
        caller: str,
        attempt: Callable[[Headers, float], _T],
        waits: bool,
        response_type: Any,
    ) -> _T:
        """`caller` is empty for a call that needs no headers."""
        deadline = math.inf if waits else time.monotonic() + self.settings.timeout
        give_up = math.inf
        backoff = _FIRST_BACKOFF_SECONDS
        headers: Headers = ()
        while True:
            start = time.monotonic()
            is_first = not headers
            try:
                if caller and is_first:
                    instance = self._instance(deadline - start)
                    headers = (
                        ("tdserve-request-id", os.urandom(16).hex()),
                        ("tdserve-instance", instance),
                        ("tdserve-caller", caller),
                    )
                return attempt(headers, deadline - start)
            except UnknownOutcomeError:
                self._instance_id = ""
                if not is_first:
                    raise
                headers = ()  # The server restarted before this call began: nothing was applied.
                self._sleep(backoff)
            except UnavailableError:
                self._instance_id = ""
                now = time.monotonic()
                # A wait that had settled in meets a new outage, not the old one.
                if give_up == math.inf or (waits and now - start > _SETTLED_SECONDS):
                    give_up = now + self.settings.retry_for
                if now >= give_up or now + backoff >= deadline:
                    raise
                self._sleep(backoff * _jitter.uniform(0.5, 1))
                # This process may have been suspended, and the server may have forgotten since.
                if time.monotonic() > give_up + 2 * _MAX_BACKOFF_SECONDS:
                    raise
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _instance(self, timeout: float) -> str:
        instance = (
            self._instance_id
            or self.attempt_unary(b"", pb.GetStatusResponse, (), timeout).instance_id
        )
        self._instance_id = instance
        return instance

    def attempt_unary(
        self, request: bytes, response_type: type[_Response], headers: Headers, timeout: float
    ) -> _Response:
        return self._call(request, response_type, headers, min(timeout, self.settings.idle_timeout))

    def _call(
        self, request: bytes, response_type: type[_Response], headers: Headers, timeout: float
    ) -> _Response:
        if (on_lane := self.lane_call(response_type, timeout, waits=False)) is not None:
            with on_lane:
                on_lane.send(method_of(response_type), headers, request)
                return response_type.FromString(on_lane.only_message())
        try:
            reply = self._grpc_unary(_path(response_type), request, headers, timeout)
            return response_type.FromString(reply)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self.settings.address) from None

    def _call_patiently(
        self, request: Callable[[], bytes], response_type: type[_Response], headers: Headers
    ) -> _Response:
        if (on_lane := self.lane_call(response_type, math.inf, waits=True)) is not None:
            with on_lane:
                on_lane.send(method_of(response_type), headers, request())
                return response_type.FromString(on_lane.only_message())
        try:
            reply = self._grpc_wait(method_of(response_type), request, headers)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self.settings.address) from None
        return response_type.FromString(reply)

    def lane_call(
        self, response_type: type[Message], timeout: float, waits: bool
    ) -> LaneCall | None:
        """Returns None if the call should go over gRPC."""
        deadline = time.monotonic() + timeout
        if response_type in _NEED_GRPC or (lane := self._take_lane(timeout)) is None:
            return None
        settings = self.settings
        return LaneCall(self._lanes, lane, settings.address, deadline, settings.idle_timeout, waits)

    def _take_lane(self, timeout: float) -> Lane | None:
        def ask() -> pb.OpenLaneResponse:
            limit = min(timeout, self.settings.idle_timeout)
            try:
                reply = self._grpc_unary(_path(pb.OpenLaneResponse), b"", (), limit)
                return pb.OpenLaneResponse.FromString(reply)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:  # Release 0.1 has no lanes.
                    return pb.OpenLaneResponse()
                raise from_rpc_error(error, self.settings.address) from None

        if self._closed:
            raise Error("the client is closed")
        return self._lanes.take(ask, timeout)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _grpc_unary(self, path: str, request: bytes, headers: Headers, timeout: float) -> bytes:
        """Raises gRPC's own errors, as `_grpc_wait` does."""
        channel = self.channel()
        with _forks.Call():
            method = channel.opened().unary_unary(path)
            reply: bytes = method(request, for_grpc(timeout), channel.headers + headers)
        return reply

    def _grpc_wait(self, method: str, request: Callable[[], bytes], headers: Headers) -> bytes:
        return self.channel().call_repeatably(method, request, None, headers)

    def _grpc_upload(
        self, path: str, messages: Iterator[bytes], headers: Headers, timeout: float, waits: bool
    ) -> bytes:
        channel = self.channel()
        with self._watching() as watched, _raising_here(messages) as requests:
            method = channel.opened().stream_unary(path)
            noted = (_noting_until_sent if waits else _noting)(requests, watched)
            call = method.future(noted, for_grpc(timeout), channel.headers + headers)
            watched.cancel = call.cancel
            reply: bytes = call.result()
            return reply

    def _grpc_download(
        self,
        path: str,
        request: bytes,
        read: Callable[[Iterator[bytes]], _T],
        timeout: float,
        waits: bool,
    ) -> _T:
        channel = self.channel()
        with self._watching() as watched:
            watched.is_held_back = waits
            method = channel.opened().unary_stream(path)
            call = method(request, for_grpc(timeout), channel.headers)
            watched.cancel = call.cancel
            try:
                with reading(call) as messages:
                    return read(_noting(messages, watched))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.CANCELLED or watched.timed_out or self._closed:
                    raise
                raise Error(CANCELLED_DOWNLOAD) from None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Watched]:
        channel = self.channel()
        watched = Watched(self.settings.idle_timeout)
        with _forks.Call():
            watched.progress()  # A fork may have held the call back.
            channel.watched.add(watched)
            try:
                yield watched
            except (grpc.RpcError, grpc.FutureCancelledError) as error:
                if isinstance(error, grpc.RpcError) and not watched.timed_out:
                    raise from_rpc_error(error, self.settings.address) from None
                idle = watched.idle_timeout
                raise DeadlineExceededError(f"no progress for {idle} seconds") from None
            finally:
                channel.watched.discard(watched)
                watched.cancel()


class Lease:
    """Keeps a result alive until it is released or dropped.

    In a forked child it refers to the parent's channel, whose thread does not run there. So the
    child neither renews nor releases the result.
    """

    def __init__(self, connection: Connection, result: pb.Result) -> None:
        self._name = result.name
        self._connection = connection  # Which would close its channel if it were dropped first.
        self._channel: Channel | None = None
        self._channel = connection.channel()
        self._channel.keep(result)

    @property
    def is_released(self) -> bool:
        return self._channel is None

    def release(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.release(self._name)

    __del__ = release


def method_of(response_type: type[Message]) -> str:
    return response_type.__name__.removesuffix("Response")


def _path(response_type: type[Message]) -> str:
    return METHODS[method_of(response_type)].path


def for_grpc(timeout: float) -> float | None:
    return None if timeout > _FOREVER_SECONDS else timeout


@contextlib.contextmanager
def _raising_here(messages: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """Brings what making a message raises, such as a GPU's error, from gRPC's thread to this one.

    The upload then ends early, and the server refuses it as it does any that is incomplete.
    """
    errors: list[Exception] = []

    def until_error() -> Iterator[bytes]:
        try:
            yield from messages
        except Exception as error:
            errors.append(error)

    try:
        yield until_error()
    except grpc.RpcError:
        if errors:
            raise errors.pop() from None
        raise


def _noting(messages: Iterator[bytes], watched: Watched) -> Iterator[bytes]:
    for message in messages:
        watched.progress()
        yield message


def _noting_until_sent(messages: Iterator[bytes], watched: Watched) -> Iterator[bytes]:
    yield from _noting(messages, watched)
    watched.is_held_back = True


def _after_fork_in_child() -> None:
    for connection in list(_connections):
        connection.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
