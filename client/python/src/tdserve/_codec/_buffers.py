"""Memory for downloads.

Faulting in fresh pages costs more than filling them, so large buffers are huge pages, and up to
512 MiB of freed ones wait to be used again. The system may take those back whenever it needs them.
"""

import contextlib
import mmap
import sys
import weakref
from collections import deque
from typing import Any, TypeAlias

import numpy as np

Buffer: TypeAlias = "np.ndarray[Any, Any]"

_HUGE_PAGE = 2 << 20
_MAX_IDLE_BYTES = 512 << 20
_MADV_FREE = 8  # Pythons built against an old glibc lack the name.

# Oldest first. Finalisers run anywhere, so it is only used through methods that are atomic.
_idle: deque[mmap.mmap] = deque()


def allocate(size: int) -> Buffer:
    """Returns uninitialised bytes. Their users must hold this very array, and not a slice of it."""
    if size < 2 * _HUGE_PAGE or sys.platform != "linux":
        return np.empty(size, np.uint8)
    block = _take(size + _HUGE_PAGE)
    start = -np.frombuffer(block, np.uint8).ctypes.data % _HUGE_PAGE
    buffer = np.frombuffer(block, np.uint8, size, start)
    # At exit the buffer may still be in use.
    weakref.finalize(buffer, _give, block).atexit = False  # type: ignore[misc]
    return buffer


def _take(size: int) -> mmap.mmap:
    for block in reversed(_idle.copy()):
        if size <= len(block) <= size + size // 8:
            with contextlib.suppress(ValueError, IndexError):  # Another thread was first.
                _idle.remove(block)
                return block
    # Making way for the new block, waiting ones never raise the process's peak.
    _drop_down_to(sum(map(len, _idle.copy())) - size)
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # Without it, the block is not kept.
        block.madvise(_MADV_FREE)
        _idle.append(block)
    _drop_down_to(_MAX_IDLE_BYTES)


def _drop_down_to(size: int) -> None:
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > size:
            _idle.popleft()
