"""A gRPC channel, and the thread that renews results and ends calls that have gone silent."""

import atexit
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from tdserve._errors import ForkError
from tdserve._proto import service as pb
from tdserve._transport._credentials import Credentials

SERVICE = "/tdserve.v1.TensorDictService/"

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
_BACKGROUND_TIMEOUT_SECONDS = 2.0

# Also keeps a forked child from freeing, and so touching, the channels that it inherited.
_open_channels: set["Channel"] = set()
_grpc_pid: int | None = None


def check_not_forked() -> None:
    if _grpc_pid not in (None, os.getpid()):
        raise ForkError(
            "this process was forked from one that had already called a tdserve server, and gRPC "
            "does not survive that. Start workers with 'spawn' or 'forkserver', as in "
            "DataLoader(..., multiprocessing_context='spawn'), or fork before the first call."
        )


@dataclass(eq=False)
class Watched:
    """A call that is cancelled if `progress` is not called for `idle_timeout` seconds."""

    idle_timeout: float
    cancel: Callable[[], object] = lambda: None
    last_progress: float = field(default_factory=time.monotonic)
    timed_out: bool = False

    def progress(self) -> None:
        self.last_progress = time.monotonic()


class Channel:
    """Thread-safe. `release` and `close` never block, so a finaliser may call them."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        global _grpc_pid
        self.headers = credentials.headers()  # For every call.
        _grpc_pid = os.getpid()
        # Until it has seen one large block freed, glibc gives each message's memory back to the
        # system, and faulting it in again nearly doubles the time of a download.
        np.empty(31 << 20, np.uint8)
        tls = credentials.for_channel()
        self.grpc: Any = (
            grpc.insecure_channel(address, _OPTIONS)
            if tls is None
            else grpc.secure_channel(address, tls, _OPTIONS)
        )
        self.watched: set[Watched] = set()
        self._kept: set[str] = set()
        self._arrived: list[str] = []
        self._renew_every = float("inf")
        # Names to release, "" to look at the clock, None to stop.
        self._events: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tdserve", daemon=True)
        _open_channels.add(self)
        self._thread.start()

    def keep(self, result: pb.Result) -> None:
        self._kept.add(result.name)
        if result.ttl_ms / 4000 != self._renew_every:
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
        if _grpc_pid == os.getpid():
            self._thread.join(2 * _BACKGROUND_TIMEOUT_SECONDS)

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
                if now - call.last_progress > call.idle_timeout:
                    call.timed_out = True
                    call.cancel()
        self._send("Release", list(self._kept))
        self.grpc.close()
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
        with contextlib.suppress(grpc.RpcError):
            self.grpc.unary_unary(SERVICE + method)(
                request, _BACKGROUND_TIMEOUT_SECONDS, self.headers
            )


@atexit.register
def _release_everything() -> None:
    channels = list(_open_channels)
    for channel in channels:
        channel.close()
    for channel in channels:
        channel.join()
