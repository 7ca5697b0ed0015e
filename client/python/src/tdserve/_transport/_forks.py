"""Lets a forked child make calls, by stopping gRPC just before the fork.

gRPC's own fork support does not do: with or without GRPC_ENABLE_FORK_SUPPORT, a child that inherits
a running gRPC hangs or exits in some releases. But gRPC shuts down when its last channel closes,
and then each process can start it anew. So a fork goes through these stages:

1. New calls are held back, and those under way finish.
2. Calls that may never finish, such as `wait`, are cancelled. They are made again after the fork.
3. Every channel closes, and gRPC's threads end. The parent's next call reopens its channel.

If a stage runs out of time, the fork goes ahead, and the child's calls raise ForkError.
"""

import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tdserve._errors import ForkError

_STAGE_SECONDS = 5.0  # A resolver's timer keeps gRPC running for up to one.
_RECHECK_SECONDS = 0.05  # When there is little hope that gRPC will stop.
_POLL_SECONDS = 0.002
_THREADS = Path("/proc/self/task")
# gRPC's Python API cannot tell whether its core has stopped, so we look for its threads by name.
_GRPC_THREAD_NAMES = (
    "grpc_",
    "event_engine",
    "lifeguard",
    "timer_manager",
    "default-executo",
    "resolver-execut",
)


class _Stage(enum.IntEnum):
    NO_FORK = 0
    FINISHING_CALLS = 1
    STOPPING = 2


class Call:
    """A `with` block that uses gRPC. A fork waits for it or, if it `is_repeatable`, cancels it.

    Neither works for one that `is_awaited`, since the fork may be holding up its event loop.
    """

    def __init__(self, *, is_repeatable: bool = False, is_awaited: bool = False) -> None:
        self.is_awaited = is_awaited
        self.is_repeatable = is_repeatable
        self.cancel: Callable[[], object] = lambda: None
        self.was_cancelled_by_fork = False

    def __enter__(self) -> "Call":
        _gate.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        _gate.leave(self)


class _Gate:
    """Keeps calls and forks apart. `_changed` guards the stage and the forking thread."""

    def __init__(self, obstacle: str = "") -> None:
        self.obstacle = obstacle  # Why this process cannot use the gRPC that it inherited.
        # Closes one open channel each. Only calls change it, and a fork once they have all ended.
        self.closers: set[Callable[[], None]] = set()
        self.is_grpc_running = False
        self.has_used_grpc = False
        self.foreign_threads: set[str] = set()  # gRPC threads that closing our channels won't end.
        self._changed = threading.Condition()
        self._stage = _Stage.NO_FORK
        self._forking_thread: int | None = None
        self._calls: set[Call] = set()
        self._childs_obstacle = ""

    def enter(self, call: Call) -> None:
        held_from = _Stage.STOPPING if call.is_repeatable else _Stage.FINISHING_CALLS
        with self._changed:
            while self._stage >= held_from:
                self._changed.wait()
            self._calls.add(call)

    def leave(self, call: Call) -> None:
        self._calls.discard(call)

    def before_fork(self) -> None:
        with self._changed:
            while self._forking_thread is not None:
                self._changed.wait()
            self._forking_thread = threading.get_ident()
            self._stage = _Stage.FINISHING_CALLS
        self._childs_obstacle = ""  # Until `_stop_grpc` returns, `is_grpc_running` speaks for it.
        self._childs_obstacle = self.obstacle or self._stop_grpc()

    def after_fork_in_parent(self) -> None:
        with self._changed:
            if self._forking_thread == threading.get_ident():
                self._forking_thread, self._stage = None, _Stage.NO_FORK
                self._changed.notify_all()

    def for_child(self) -> "_Gate":
        unfinished = "gRPC was running in the parent" if self.is_grpc_running else ""
        return _Gate(self._childs_obstacle or self.obstacle or unfinished)

    def _stop_grpc(self) -> str:
        """Returns what prevented it, if anything."""
        if self.is_grpc_running and not _THREADS.exists():
            return "on this system gRPC cannot be stopped for a fork"
        if any(call.is_awaited for call in list(self._calls)):
            return "a call of tdserve.aio was under way in the parent"
        if not _becomes_true(lambda: all(call.is_repeatable for call in list(self._calls))):
            return f"a call in another thread of the parent went on for {_STAGE_SECONDS:g} seconds"
        with self._changed:
            self._stage = _Stage.STOPPING
        if not _becomes_true(self._cancel_calls):
            return "a call in another thread of the parent could not be cancelled"
        # Calls on lanes leave our channels closed, while another library may have started gRPC.
        if not self.has_used_grpc:
            return ""
        for close in list(self.closers):
            close()
        seconds = _RECHECK_SECONDS if self.foreign_threads & _grpc_threads() else _STAGE_SECONDS
        if not _becomes_true(lambda: not _grpc_threads(), seconds):
            self.foreign_threads = _grpc_threads()
            return "something else in the parent, such as another library, keeps gRPC running"
        self.is_grpc_running = False
        return ""

    def _cancel_calls(self) -> bool:
        """Returns whether none is left."""
        for call in list(self._calls):
            call.was_cancelled_by_fork = True
            call.cancel()
        return not self._calls


_gate = _Gate()
_inherited: list[_Gate] = []  # Keeps a child from freeing, and so touching, its parent's channels.


def check_grpc_is_usable() -> None:
    if _gate.obstacle:
        raise ForkError(
            "this process cannot make calls, because gRPC did not stop when it was forked: "
            f"{_gate.obstacle}. Start workers with 'spawn' or 'forkserver', as in "
            "DataLoader(..., multiprocessing_context='spawn')."
        )


def close_before_forks(close: Callable[[], None]) -> None:
    """Registers a channel that is about to open. Call it inside a `Call`."""
    if not _gate.is_grpc_running:
        _gate.foreign_threads = _grpc_threads()
    _gate.is_grpc_running = _gate.has_used_grpc = True
    _gate.closers.add(close)


def note_closed(close: Callable[[], None]) -> None:
    _gate.closers.discard(close)


def _becomes_true(condition: Callable[[], bool], seconds: float = _STAGE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _grpc_threads() -> set[str]:
    found = set()
    for thread in _THREADS.iterdir() if _THREADS.exists() else ():
        with contextlib.suppress(OSError):  # It has just ended.
            if (thread / "comm").read_text(errors="replace").startswith(_GRPC_THREAD_NAMES):
                found.add(thread.name)
    return found


def _after_fork_in_child() -> None:
    global _gate
    _inherited.append(_gate)
    _gate = _gate.for_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _gate.before_fork(),  # A child has another gate.
        after_in_parent=lambda: _gate.after_fork_in_parent(),
        after_in_child=_after_fork_in_child,
    )
