"""A gRPC channel, and the thread that renews results and ends calls that have gone silent."""

import atexit
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import grpc
import numpy as np

from tdserve._errors import Error
from tdserve._proto import METHODS
from tdserve._proto import service as pb
from tdserve._transport import _forks
from tdserve._transport._addresses import is_local
from tdserve._transport._credentials import Credentials

Headers: TypeAlias = tuple[tuple[str, str], ...]

_KEEPALIVE_MS = 10_000  # The server refuses pings that come twice as often.
_OPTIONS = (
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS // 2),
    ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS // 2),
    ("grpc.min_reconnect_backoff_ms", _KEEPALIVE_MS // 2),  # The connect timeout.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A pod comes back at another address.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("SingleThreadedUnaryStream", 1),
)
_TICK_SECONDS = 0.5
_GATHER_SECONDS = 0.01  # A gRPC call for each release would cost a busy loop a fifth of its time.
_BACKGROUND_TIMEOUT_SECONDS = 2.0

_open_channels: set["Channel"] = set()


@dataclass(eq=False)
class Watched:
    """A call that is cancelled if `progress` is not called for `idle_timeout` seconds."""

    idle_timeout: float
    cancel: Callable[[], object] = lambda: None
    last_progress: float = field(default_factory=time.monotonic)
    timed_out: bool = False
    is_held_back: bool = False  # By the server and on purpose, until the next progress.

    def progress(self) -> None:
        self.last_progress = time.monotonic()
        self.is_held_back = False


class Channel:
    """Thread-safe. `release` and `close` never block, so a finaliser may call them.

    It belongs to one process. A fork closes the gRPC channel inside, and the next call reopens it.
    """

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.headers = credentials.headers()  # For every call.
        # Until it has seen one large block freed, glibc gives each message's memory back to the
        # system, and faulting it in again nearly doubles the time of a download.
        np.empty(31 << 20, np.uint8)
        self._address = address
        self._credentials = credentials
        self._opening = threading.Lock()
        self._grpc: Any = None
        self._has_ended = False
        self.watched: set[Watched] = set()
        self._kept: set[str] = set()
        self._arrived: list[str] = []
        # All that is kept is renewed together, at the pace of the shortest life that a result had.
        self._renew_every = float("inf")
        self._pacing = threading.Lock()
        # Names to release, "" to look at the clock, None to stop.
        self._events: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tdserve", daemon=True)
        _open_channels.add(self)
        self._thread.start()

    def opened(self) -> Any:
        """Returns the gRPC channel, which is good until the caller's `_forks.Call` ends."""
        with self._opening:
            if self._has_ended:
                raise Error("the client is closed")
            if self._grpc is None:
                _forks.close_before_forks(self._close_grpc)
                self._grpc = open_grpc(grpc, self._address, self._credentials)
            return self._grpc

    def call_repeatably(
        self, method: str, request: Callable[[], bytes], timeout: float | None, headers: Headers
    ) -> bytes:
        """Makes a unary call that a fork need not wait for, because it may be made again."""
        while True:
            with _forks.Call(is_repeatable=True) as call:
                # A stream of one message is the same on the wire, and can be cancelled.
                start = self.opened().unary_stream(METHODS[method].path)
                stream = start(request(), timeout, self.headers + headers)
                call.cancel = stream.cancel
                try:
                    with reading(stream) as messages:
                        return b"".join(messages)
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.CANCELLED or not call.was_cancelled_by_fork:
                        raise

    def keep(self, result: pb.Result) -> None:
        self._kept.add(result.name)
        with self._pacing:
            if result.ttl_ms / 4000 < self._renew_every:
                self._renew_every = result.ttl_ms / 4000
                self._events.put("")

    def acknowledge(self, name: str) -> None:
        """Tells the server that a result has arrived, and need not wait for a retry."""
        self._arrived.append(name)
        self._events.put("")

    def release(self, name: str) -> None:
        self._kept.discard(name)
        self._events.put(name)

    def close(self) -> None:
        self._events.put(None)

    def join(self) -> None:
        self._thread.join(2 * _BACKGROUND_TIMEOUT_SECONDS)

    def _close_grpc(self) -> None:
        with self._opening:
            opened, self._grpc = self._grpc, None
        _forks.note_closed(self._close_grpc)
        if opened is not None:
            opened.close()

    def _run(self) -> None:
        renewed = time.monotonic()
        events: list[str | None] = []
        while None not in events:
            events = self._take_events(min(_TICK_SECONDS, self._renew_every))
            self._send("Release", [name for name in events if name])
            self._send("Renew", [self._arrived.pop() for _ in range(len(self._arrived))])
            now = time.monotonic()
            if now - renewed >= self._renew_every:
                renewed = now
                self._send("Renew", list(self._kept))
            for call in list(self.watched):
                if not call.is_held_back and now - call.last_progress > call.idle_timeout:
                    call.timed_out = True
                    call.cancel()
            if any(events) and None not in events:
                time.sleep(_GATHER_SECONDS)
        self._send("Release", list(self._kept))
        self._has_ended = True
        with _forks.Call(is_repeatable=True):
            self._close_grpc()
        _open_channels.discard(self)

    def _take_events(self, timeout: float) -> list[str | None]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=timeout))
            while True:
                events.append(self._events.get_nowait())
        return events

    def _send(self, method: str, names: list[str]) -> None:
        """The outcome does not matter: a result that is not released expires."""
        if not names:
            return
        request = getattr(pb, f"{method}Request")(names=names).SerializeToString()
        # Reopening the channel reads the PEM files again, which may have gone.
        with contextlib.suppress(grpc.RpcError, OSError, ValueError):
            self.call_repeatably(method, lambda: request, _BACKGROUND_TIMEOUT_SECONDS, ())


def open_grpc(api: Any, address: str, credentials: Credentials) -> Any:
    """Returns a channel of `api`, which is the module `grpc` or `grpc.aio`."""
    tls = credentials.for_channel()
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(address))))
    if tls is None:
        return api.insecure_channel(address, options)
    return api.secure_channel(address, tls, options)


@contextlib.contextmanager
def reading(stream: Any) -> Iterator[Iterator[bytes]]:
    """Gives the messages of a streamed reply, and ends the call however few of them are read."""
    is_intact = True

    def messages() -> Iterator[bytes]:
        nonlocal is_intact
        while True:
            is_intact = False  # gRPC frees a call if a signal's handler raises in its wait.
            try:
                message = next(stream, None)
            except grpc.RpcError:
                is_intact = True
                raise
            is_intact = True
            if message is None:
                return
            yield message

    try:
        yield messages()
    finally:
        stream.cancel()
        # gRPC keeps a cancelled call, and so cannot stop for a fork, until the call's last events
        # are read. It has no public way to read them.
        if is_intact and hasattr(stream, "_consume_next_event"):
            while stream._state.due:
                stream._consume_next_event()


@atexit.register
def _release_everything() -> None:
    channels = list(_open_channels)
    for channel in channels:
        channel.close()
    for channel in channels:
        channel.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_channels.clear)  # They hold the parent's results.
