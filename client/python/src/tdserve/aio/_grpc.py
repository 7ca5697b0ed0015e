"""Calls over `grpc.aio`, for code that a runner runs."""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import grpc

from tdserve._errors import DeadlineExceededError, Error, UnavailableError, from_rpc_error
from tdserve._transport import _forks
from tdserve._transport._channel import Headers, open_grpc
from tdserve._transport._connection import CANCELLED_DOWNLOAD, Settings, for_grpc
from tdserve.aio._runner import Silence, Stopped, the_runner

_T = TypeVar("_T")

_CLOSED = "the client is closed"


class LoopChannels:
    """The channels to one server: one for each event loop that calls it. Thread-safe.

    The calls are those of `Connection._grpc_*`, and their `headers` include the token.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.RLock()  # Guards the three below. A finaliser may take it.
        self._channels: dict[asyncio.AbstractEventLoop, Any] = {}
        self._calls: dict[Any, asyncio.AbstractEventLoop] = {}
        self._is_closed = False

    def close(self) -> None:
        """Also ends the calls that are under way. It does not block."""
        with self._lock:
            self._is_closed = True
            for call, loop in self._calls.copy().items():
                with contextlib.suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(call.cancel)
            if not self._calls:  # Otherwise the last one does it.
                self._close_channels()

    def unary(self, path: str, request: bytes, headers: Headers, timeout: float) -> bytes:
        with self._calling("unary_unary", path, request, headers, timeout) as call:
            reply: bytes = the_runner().wait(call)
            return reply

    def upload(
        self, path: str, messages: Iterator[bytes], headers: Headers, timeout: float, waits: bool
    ) -> bytes:
        with (
            self._with_our_errors(),
            self._calling("stream_unary", path, None, headers, timeout) as call,
        ):
            self._wait(call.wait_for_connection())
            # If the call has ended early, its status says why.
            with contextlib.suppress(grpc.aio.InternalError):
                for message in messages:
                    if call.done():
                        break
                    # `call.write` would replace that status with "Internal error from Core".
                    self._wait(call._cython_call.send_serialized_message(message))
                self._wait(call.done_writing())
            reply: bytes = self._wait(call, waits)
            return reply

    def download(
        self,
        path: str,
        request: bytes,
        read: Callable[[Iterator[bytes]], _T],
        headers: Headers,
        timeout: float,
        waits: bool,
    ) -> _T:
        def messages(call: Any) -> Iterator[bytes]:
            message = self._wait(call.read(), waits)
            while isinstance(message, bytes):
                yield message
                message = self._wait(call.read())

        with (
            self._with_our_errors(),
            self._calling("unary_stream", path, request, headers, timeout) as call,
        ):
            try:
                return read(messages(call))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.CANCELLED:
                    raise
                raise Error(CANCELLED_DOWNLOAD) from None

    def _wait(self, progress: Awaitable[_T], is_held_back: bool = False) -> _T:
        seconds = self._settings.idle_timeout
        try:
            return the_runner().wait(progress, math.inf if is_held_back else seconds)
        except Silence:
            raise DeadlineExceededError(f"no progress for {seconds} seconds") from None

    @contextlib.contextmanager
    def _with_our_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._settings.address) from None

    @contextlib.contextmanager
    def _calling(
        self, shape: str, path: str, request: bytes | None, headers: Headers, timeout: float
    ) -> Iterator[Any]:
        runner = the_runner()
        with _forks.Call(is_awaited=True):
            with self._lock:
                method = getattr(self._channel_of(runner.loop), shape)(path)
                call = method(request, timeout=for_grpc(timeout), metadata=headers)
                self._calls[call] = runner.loop
            try:
                yield call
            except Stopped:
                if self._is_closed:
                    raise Error(_CLOSED) from None
                # Someone is cancelling every task, gRPC's own among them. Ours comes next. If
                # it is settling an earlier cancellation, it must go on, so the error is retried.
                runner.suspend(0)
                raise UnavailableError("gRPC's task for this call was cancelled") from None
            finally:
                with self._lock:
                    del self._calls[call]
                    if not runner.loop.is_closed():
                        call.cancel()
                    if self._is_closed and not self._calls:
                        self._close_channels()

    def _channel_of(self, loop: asyncio.AbstractEventLoop) -> Any:
        if self._is_closed:
            raise Error(_CLOSED)
        if loop not in self._channels:
            _forks.close_before_forks(self._close_channels)
            settings = self._settings
            self._channels[loop] = open_grpc(grpc.aio, settings.address, settings.credentials)
            for other in [other for other in self._channels if other.is_closed()]:
                _close(self._channels.pop(other))
        return self._channels[loop]

    def _close_channels(self) -> None:
        with self._lock:
            while self._channels:
                _close(self._channels.popitem()[1])
            _forks.note_closed(self._close_channels)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops two harmless errors of gRPC's, which all loops share one socket to hear from.

    Another loop may have been quicker to read that, or an event may be for a loop that has closed.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_harmless = isinstance(error, BlockingIOError) or str(error) == "Event loop is closed"
    return not (is_harmless and "PollerCompletionQueue._handle_events" in str(record.msg))


logging.getLogger("asyncio").addFilter(_is_worth_logging)


def _close(channel: Any) -> None:
    """The public `close` needs a running loop, which a finaliser or a fork does not have."""
    channel._channel.close()
