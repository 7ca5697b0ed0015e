"""The threads that do what would hold up an event loop."""

import concurrent.futures
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from tdserve import _scheduling

if TYPE_CHECKING:
    from tdserve.aio._runner import Runner

_T = TypeVar("_T")
_U = TypeVar("_U")

POOL_THREADS = 4


def _new_pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(POOL_THREADS, "tdserve aio")


_pool = _new_pool()  # It starts its threads when it needs them.


def submit(work: Callable[[], _T]) -> "concurrent.futures.Future[_T] | None":
    """Returns None once the main thread has ended, since Python then shuts every pool down."""
    try:
        return _pool.submit(_as_on_this_thread(work))
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None


class _Outcome(Generic[_T]):
    """What a function has returned or raised, on its way to another thread."""

    def __init__(self, function: Callable[[], _T]) -> None:
        self._values: list[_T] = []
        self._errors: list[BaseException] = []
        try:
            self._values.append(function())
        except BaseException as error:
            self._errors.append(error)

    def take(self) -> _T:
        """Keeps nothing, since an error's traceback leads back here."""
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()


class Worker(_scheduling.Scheduler, Generic[_T]):
    """Runs code on a thread of its own, and hands its calls to a runner, which can cancel them."""

    def __init__(self, runner: "Runner", code: Callable[[], _T]) -> None:
        self.runner = runner
        self._calls: list[Callable[[], Any]] = []  # At most one.
        self._replies: queue.SimpleQueue[_Outcome[Any]] = queue.SimpleQueue()
        self._outcome: _Outcome[_T] | None = None
        arguments = [_as_on_this_thread(code)]
        threading.Thread(target=self._run, args=arguments, name="tdserve aio", daemon=True).start()

    def uninterrupted(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self.runner.uninterrupted(seconds)

    def call_on_loop(self, call: Callable[[], _U]) -> _U:
        """For the worker's thread. The methods below are for the runner."""
        self._calls.append(call)
        self.runner.wake_from_any_thread()
        reply: _U = self._replies.get().take()
        return reply

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    def serve_call(self) -> bool:
        """Returns whether there was one."""
        if not self._calls:
            return False
        self._replies.put(_Outcome(self._calls.pop()))
        return True

    def take_outcome(self) -> _T:
        assert self._outcome is not None
        return self._outcome.take()

    def _run(self, code: Callable[[], _T]) -> None:
        _scheduling.current.set(self)
        self._outcome = _Outcome(code)
        self.runner.wake_from_any_thread()


def _as_on_this_thread(work: Callable[[], _T]) -> Callable[[], _T]:
    """torch keeps its modes, its current GPU and its current stream for each thread."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> _T:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(is_inference))
            modes.enter_context(torch.set_grad_enabled(has_grad))
            if stream is not None:
                modes.enter_context(torch.cuda.device(stream.device))
                modes.enter_context(torch.cuda.stream(stream))
            return work()

    return run


def _after_fork_in_child() -> None:
    global _pool
    _pool = _new_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
