"""What the client's code tells an event loop that runs it: what is slow, and what must finish.

`tdserve.aio` runs this package's blocking code, and sets `current` while it does. For the blocking
client it is None, and nothing here has any effect.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

GRACE_SECONDS = 5.0  # How long a cancellation waits for a server that does not answer.

_NO_EFFECT = contextlib.nullcontext()


class Scheduler:
    """These defaults suit code that is not on an event loop's thread."""

    def offload(self, work: Callable[[], _T]) -> _T:
        return work()

    def uninterrupted(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return _NO_EFFECT

    def prefetch(self, items: Iterator[_T], ahead: int) -> Iterator[_T]:
        return items


current: ContextVar[Scheduler | None] = ContextVar("tdserve scheduler", default=None)


def offload(work: Callable[[], _T]) -> _T:
    """Keeps work that computes for long, or waits for a device, off the event loop's thread."""
    scheduler = current.get()
    return work() if scheduler is None else scheduler.offload(work)


def offloaded_if(is_slow: Callable[..., object]) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Decorates a function. Only an event loop asks `is_slow`, with the positional arguments."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def scheduled(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            scheduler = current.get()
            if scheduler is None or not is_slow(*args):
                return function(*args, **kwargs)
            return scheduler.offload(functools.partial(function, *args, **kwargs))

        return scheduled

    return decorate


def uninterrupted(seconds: float = GRACE_SECONDS) -> contextlib.AbstractContextManager[None]:
    """A `with` block for whose end a task's cancellation waits, for up to `seconds`."""
    scheduler = current.get()
    return _NO_EFFECT if scheduler is None else scheduler.uninterrupted(seconds)
