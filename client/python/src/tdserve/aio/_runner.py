"""Runs a piece of the blocking client's code as a coroutine.

The code runs in a greenlet, on the event loop's thread. Wherever it would block it calls
`Runner.suspend`, which switches back to the coroutine; that awaits a future, and then switches to
the code again. So a call that waits holds a stack of a few kilobytes, and no thread.

A task's cancellation is raised inside the code as CancelledError, at the next point where it waits
outside an `uninterrupted` block. The code may then still make calls to clean up. However it ends,
the coroutine releases the results that it has made, and raises the cancellation.
"""

import asyncio
import contextlib
import contextvars
import math
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import greenlet

from tdserve import _scheduling
from tdserve._scheduling import GRACE_SECONDS
from tdserve._transport._connection import Lease
from tdserve.aio import _threads

_T = TypeVar("_T")

END: Any = object()  # Of an iterator.
_TURN_SECONDS = 0.001  # After so long on the loop's thread, a transfer lets other tasks run.
_PATIENCE_TICK_SECONDS = 0.25  # A cancelled task that sleeps for longer has been held up.


class Silence(Exception):
    """What `Runner.wait` was given has not happened in time."""


class Stopped(Exception):
    """What `Runner.wait` was given has been cancelled, though the waiting task has not."""


class Runner(_scheduling.Scheduler):
    """One run of some code. All but `wake_from_any_thread` is for the loop's thread.

    The exception is `uninterrupted`, which a `Worker` calls while this waits for it.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.has_suspended = False
        self._driver = greenlet.getcurrent()
        self._waiter: asyncio.Future[None] | None = None
        self._turn_ends = time.monotonic() + _TURN_SECONDS
        self._leases: list[weakref.ref[Lease]] = []
        self._shields: list[tuple[float, float]] = []  # Each block's start, and its seconds.
        self._cancellation: asyncio.CancelledError | None = None
        self._cancel_count = 0
        self._cancelled_at = math.inf  # By `_patience_clock`, as the shields are.
        self._held_up_seconds = 0.0
        self._is_cancellation_due = False  # The code has yet to see it.
        self._is_discarded = False  # The coroutine was closed, and so cannot wait any more.

    async def run(
        self,
        code: Callable[[], _T],
        undo: Callable[[_T], object] | None = None,
        is_irreplaceable: bool = False,
    ) -> _T:
        """The last two say what becomes of an outcome that a cancellation came too late for.

        `undo` is given it. One that `is_irreplaceable` is returned, and the task is cancelled at
        its next `await` instead.
        """
        if is_irreplaceable:
            # Lets a cancellation that the last such call has put off arrive first. Otherwise each
            # of a series would be sent, and put it off again.
            await asyncio.sleep(0)
        try:
            outcome = await self._drive(code)
        except (Exception, asyncio.CancelledError) as error:
            if self._cancellation is None:
                raise
            if isinstance(error, asyncio.CancelledError):
                self.note(*filter(None, error.args))
        else:
            if self._cancellation is None:
                return outcome
            if is_irreplaceable:
                self._cancel_again_later()
                return outcome
            if undo is not None:
                with contextlib.suppress(Exception, asyncio.CancelledError), self.uninterrupted():
                    await self._drive(partial(undo, outcome))
            del outcome
        for reference in self._leases:
            if (lease := reference()) is not None:
                lease.release()
        # This one's traceback holds none of the code's frames, and so none of its memory.
        raise self._take_cancellation()

    async def _drive(self, code: Callable[[], _T]) -> _T:
        own = greenlet.greenlet(_outcome_of)
        own.gr_context = context = contextvars.copy_context()
        context.run(_scheduling.current.set, self)
        given = own.switch(code)
        while not own.dead:
            try:
                await given
            except asyncio.CancelledError as cancellation:
                self._cancellation = self._cancellation or cancellation.with_traceback(None)
                self._cancel_count += 1
                self._cancelled_at = min(self._cancelled_at, self._patience_clock())
                self._is_cancellation_due = True
            except GeneratorExit:
                self._is_discarded = True
                with contextlib.suppress(Exception):  # Its loop is closed, and nobody listens.
                    own.throw()
                raise
            given = own.switch()
        outcome: _T = given[0]
        return outcome

    def suspend(self, seconds: float = math.inf) -> None:
        """Returns after `wake`, after `seconds`, or earlier. Raises a cancellation that is due."""
        if self._is_discarded:
            raise greenlet.GreenletExit
        self.raise_if_cancelled()
        wakes_by = math.inf
        if self._cancellation is not None:
            patience = self._patience_ends() - self._patience_clock()
            seconds = min(seconds, patience, _PATIENCE_TICK_SECONDS)
            wakes_by = time.monotonic() + _PATIENCE_TICK_SECONDS
        self._waiter = waiter = self.loop.create_future()
        timer = None if seconds == math.inf else self.loop.call_later(seconds, self.wake)
        self.has_suspended = True
        try:
            self._driver.switch(waiter)
        finally:
            if timer is not None:
                timer.cancel()
        self._held_up_seconds += max(time.monotonic() - wakes_by, 0)
        self._turn_ends = time.monotonic() + _TURN_SECONDS
        self.raise_if_cancelled()

    def wake(self, *_: object) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def wake_from_any_thread(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(self.wake)

    def share_time(self) -> None:
        if time.monotonic() > self._turn_ends:
            self.suspend(0)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.suspend(left)

    def wait(self, awaitable: Awaitable[_T], seconds: float = math.inf) -> _T:
        """Returns what `awaitable` gives. Unless that comes, it is cancelled."""
        future = asyncio.ensure_future(awaitable, loop=self.loop)
        future.add_done_callback(self._on_done)
        end = time.monotonic() + seconds
        try:
            while not future.done():
                if (left := end - time.monotonic()) <= 0:
                    raise Silence
                self.suspend(left)
            if future.cancelled():
                raise Stopped
            return future.result()
        finally:
            future.cancel()
            del future, awaitable  # Its error's traceback has this frame, which would be a circle.

    def offload(self, work: Callable[[], _T]) -> _T:
        self.raise_if_cancelled()
        done = _threads.submit(work)
        if done is None:
            return _off_the_runner(work)
        done.add_done_callback(self.wake_from_any_thread)
        try:
            with self.uninterrupted(math.inf):  # The work may be using the caller's tensors.
                while not done.done():
                    self.suspend()
            return done.result()
        finally:
            del done  # As in `wait`.

    def on_own_thread(self, code: Callable[[], _T]) -> _T:
        """For code that blocks in another library. Its calls to servers still run on the loop."""
        worker = _threads.Worker(self, code)
        while not worker.has_ended:
            if not worker.serve_call():
                with self.uninterrupted(math.inf):
                    self.suspend()
        return worker.take_outcome()

    def prefetch(self, items: Iterator[_T], ahead: int) -> Iterator[_T]:
        return _on_a_task(items, ahead)

    @contextlib.contextmanager
    def uninterrupted(self, seconds: float = GRACE_SECONDS) -> Iterator[None]:
        shield = self._patience_clock(), seconds
        self._shields.append(shield)
        try:
            yield
        finally:
            self._shields.remove(shield)

    def raise_if_cancelled(self) -> None:
        if self._cancellation is not None and self._patience_clock() >= self._patience_ends():
            self._is_cancellation_due = False
            raise asyncio.CancelledError

    def postpone_cancellation(self) -> None:
        """For code that has caught it, to go on until it next waits."""
        self._is_cancellation_due = True

    def note(self, *texts: str) -> None:
        """Adds to the cancellation, whose own message belongs to whoever has cancelled."""
        if self._cancellation is not None and texts:
            vars(self._cancellation).setdefault("__notes__", []).extend(texts)

    def keep_track_of(self, lease: Lease) -> None:
        self._leases.append(weakref.ref(lease))

    def _patience_clock(self) -> float:
        """Stands still while other tasks hold the loop up, which is not the server's silence."""
        return time.monotonic() - self._held_up_seconds

    def _patience_ends(self) -> float:
        """When the code of a cancelled task is next interrupted."""
        if shields := self._shields.copy():
            return max(max(start, self._cancelled_at) + seconds for start, seconds in shields)
        return -math.inf if self._is_cancellation_due else self._cancelled_at + 2 * GRACE_SECONDS

    def _take_cancellation(self) -> asyncio.CancelledError:
        cancellation, self._cancellation = self._cancellation, None
        assert cancellation is not None
        return cancellation

    def _cancel_again_later(self) -> None:
        """Waits until the task next yields: by then `asyncio.timeout` may have withdrawn it."""
        task: Any = asyncio.current_task()
        message = self._take_cancellation().args[:1]
        counts_requests = hasattr(task, "uncancel")  # From Python 3.11.
        before = task.cancelling() - self._cancel_count if counts_requests else 0

        def cancel() -> None:
            if counts_requests:
                if task.done() or task.cancelling() <= before:
                    return
                task.uncancel()  # It stays one request.
            task.cancel(*message)

        self.loop.call_soon(cancel)

    def _on_done(self, future: "asyncio.Future[Any]") -> None:
        if not future.cancelled():
            future.exception()  # Or asyncio would log one that a cancelled call has left unread.
        self.wake()


async def run(code: Callable[..., _T], *arguments: Any) -> _T:
    """Runs code that uses the blocking forms of `tdserve.aio`'s objects."""
    return await Runner().run(partial(code, *arguments))


def current_runner() -> Runner | None:
    """Returns None outside the code that one is running, as on another thread."""
    scheduler = _scheduling.current.get()
    return scheduler if isinstance(scheduler, Runner) else None


def the_runner() -> Runner:
    runner = current_runner()
    assert runner is not None
    return runner


def _off_the_runner(work: Callable[[], _T]) -> _T:
    """Runs it here, but as a thread of the pool would: it blocks, and is not interrupted."""
    return contextvars.Context().run(work)


def _outcome_of(code: Callable[[], _T]) -> list[_T]:
    return [code()]


def _on_a_task(items: Iterator[_T], ahead: int) -> Iterator[_T]:
    """Each `next` has a runner of its own. The task ends with the iterator."""
    loop = the_runner().loop
    ready: deque[tuple[Any, Exception | None]] = deque()
    room = asyncio.Semaphore(ahead)
    has_news = asyncio.Event()

    async def produce() -> None:
        item = None
        try:
            while item is not END:
                await room.acquire()
                item = await run(next, items, END)
                ready.append((item, None))
                has_news.set()
        except Exception as error:
            ready.append((None, error))
        finally:
            has_news.set()

    task = loop.create_task(produce(), name="tdserve prefetch")
    try:
        while True:
            if the_runner().loop is not loop:
                raise RuntimeError("a prefetching iterator stays with the loop that started it")
            while not ready:
                if task.done():
                    raise RuntimeError("the task that was prefetching has been cancelled")
                has_news.clear()
                the_runner().wait(has_news.wait())
            if ready[0][1] is not None:
                raise ready.popleft()[1]  # type: ignore[misc]
            if ready[0][0] is END:
                return
            room.release()
            yield ready.popleft()[0]
    finally:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(task.cancel)
