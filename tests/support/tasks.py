"""For tests that are coroutines."""

import asyncio
import functools
import gc
import inspect
import logging.handlers

from tests.support.processes import TIMEOUT


def in_a_loop(test):
    """Runs a test on a loop of its own. It fails if the loop has had to report anything."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        logger, reports = logging.getLogger("asyncio"), logging.handlers.BufferingHandler(1 << 20)
        reports.setLevel(logging.ERROR)
        logger.addHandler(reports)
        try:
            asyncio.run(asyncio.wait_for(test(*args, **kwargs), TIMEOUT))
            gc.collect(1)  # A task reports an unread error when it is freed.
        finally:
            logger.removeHandler(reports)
        assert not reports.buffer, [*map(reports.format, reports.buffer)]

    return run


async def until(condition):
    """`condition` may return an awaitable. `in_a_loop` limits the time."""
    while not (await met if inspect.isawaitable(met := condition()) else met):
        await asyncio.sleep(0.002)


async def until_status(client, **expected):
    async def has_them():
        status = await client.status()
        return {name: getattr(status, name) for name in expected} == expected

    await until(has_them)


async def cancelled(task):
    """Cancels a task, and returns the CancelledError with which it ends."""
    task.cancel()
    try:
        outcome = await task
    except asyncio.CancelledError as cancellation:
        assert task.cancelled()
        return cancellation
    raise AssertionError(f"it returned {outcome!r}")
