"""The three shapes of call. Each takes its method's name from the type of its response."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from tdserve._channel import SERVICE, Channel, Watched, check_not_forked
from tdserve._encode import Encoded
from tdserve._errors import DeadlineExceededError, Error, from_rpc_error
from tdserve._proto import service as pb

_Response = TypeVar("_Response", bound=Message)


@dataclass(frozen=True)
class Settings:
    address: str
    timeout: float | None
    idle_timeout: float


class Connection:
    """Opens its channel on first use. Thread-safe, and pickled as its settings alone."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.settings,)

    def __del__(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def close(self) -> None:
        self._closed = True
        if self._channel is not None:
            self._channel.close()
            self._channel.join()

    def channel(self) -> Channel:
        check_not_forked()
        if self._closed:
            raise Error("the client is closed")
        with self._lock:
            if self._channel is None:
                self._channel = Channel(self.settings.address)
            return self._channel

    def unary(self, request: Message, response_type: type[_Response]) -> _Response:
        return self._unary(request.SerializeToString(), response_type)

    def upload(self, request: Message, value: Encoded, response_type: type[_Response]) -> _Response:
        """Sends `value`, with the fields of `request` in the first message."""
        messages = value.messages(request.SerializeToString())
        if value.fits_one_message:  # The same on the wire, without a sending thread.
            return self._unary(next(messages), response_type)
        method = self.channel().grpc.stream_unary(_path(response_type))
        with self._watching() as watched:
            call = method.future(_noting(messages, watched), timeout=self.settings.timeout)
            watched.cancel = call.cancel
            return response_type.FromString(call.result())

    @contextlib.contextmanager
    def stream(self, request: Message, response_type: type[Message]) -> Iterator[Iterator[bytes]]:
        """Gives the reply's serialised messages. Leaving the block early cancels the call."""
        method = self.channel().grpc.unary_stream(_path(response_type))
        with self._watching() as watched:
            call = method(request.SerializeToString(), timeout=self.settings.timeout)
            watched.cancel = call.cancel
            yield _noting(call, watched)

    def collect(self, request: Message, response_type: type[_Response]) -> list[_Response]:
        with self.stream(request, response_type) as messages:
            return [response_type.FromString(message) for message in messages]

    def _unary(self, request: bytes, response_type: type[_Response]) -> _Response:
        method = self.channel().grpc.unary_unary(_path(response_type))
        timeout = min(self.settings.timeout or float("inf"), self.settings.idle_timeout)
        try:
            return response_type.FromString(method(request, timeout=timeout))
        except grpc.RpcError as error:
            raise from_rpc_error(error, self.settings.address) from None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Watched]:
        channel = self.channel()
        watched = Watched(self.settings.idle_timeout)
        channel.watched.add(watched)
        try:
            yield watched
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            if isinstance(error, grpc.RpcError) and not watched.timed_out:
                raise from_rpc_error(error, self.settings.address) from None
            raise DeadlineExceededError(f"no progress for {watched.idle_timeout} seconds") from None
        finally:
            channel.watched.discard(watched)
            watched.cancel()


class Lease:
    """Keeps a result alive until it is released or dropped."""

    def __init__(self, connection: Connection, result: pb.Result) -> None:
        self._name = result.name
        self._connection = connection  # Which would close its channel if it were dropped first.
        self._channel: Channel | None = None
        self._channel = connection.channel()
        self._channel.keep(result)

    def release(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.release(self._name)

    __del__ = release


def _path(response_type: type[Message]) -> str:
    return SERVICE + response_type.__name__.removesuffix("Response")


def _noting(messages: Iterator[bytes], watched: Watched) -> Iterator[bytes]:
    for message in messages:
        watched.progress()
        yield message
