"""Downloads batches on a thread while the earlier ones are being used."""

import operator
import queue
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from tdserve import _scheduling

_T = TypeVar("_T")

NOT_YET: Any = object()  # What a source that waits yields now and then, so that it can be stopped.
_END: Any = object()
_MAX_AHEAD = 1024


def prefetched(source: Iterator[_T], ahead: int) -> Iterator[_T]:
    """Starts at the first `next`, and stops once the returned iterator is dropped."""
    if not 0 <= operator.index(ahead) <= _MAX_AHEAD:
        raise ValueError(f"prefetch must be from 0 to {_MAX_AHEAD}, got {ahead}")
    items = (item for item in source if item is not NOT_YET)
    if not ahead:
        return items
    scheduler = _scheduling.current.get()
    return _on_a_thread(source, ahead) if scheduler is None else scheduler.prefetch(items, ahead)


def _on_a_thread(source: Iterator[_T], ahead: int) -> Iterator[_T]:
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()  # A finaliser may put to it.
    stopped: list[bool] = []

    def produce() -> None:
        try:
            while wanted.get() and not stopped:
                while (item := next(source, _END)) is NOT_YET and not stopped:
                    pass
                ready.put((item, None))
        except BaseException as error:
            ready.put((None, error))

    for _ in range(ahead):
        wanted.put(True)
    thread = threading.Thread(target=produce, name="tdserve prefetch", daemon=True)
    thread.start()
    try:
        while True:
            if not thread.is_alive() and ready.empty():
                raise RuntimeError("a prefetching iterator does not survive a fork; make another")
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            wanted.put(True)
            yield item
    finally:
        stopped.append(True)
        wanted.put(False)
