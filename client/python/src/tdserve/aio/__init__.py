"""The client for asyncio: the same calls, awaited, with `async with` and `async for`.

Errors, conditions and plain records, such as `tdserve.Appended`, are those of `tdserve`. Cancelling
a task cancels its call, and releases any result or lease that the call has made.

The examples in this package assume `import asyncio, tdserve, torch`, and an async `client` of an
empty server.

Example:
    >>> remote = await client.put("batch", {"reward": torch.tensor([1, 2])}, batch_size=[2])
    >>> await remote["reward"]
    tensor([1, 2])
"""

from tdserve.aio._client import Client, Pipeline, connect
from tdserve.aio._forms import Iteration
from tdserve.aio._handles import Groups, KeysView, RemoteTensorDict, Replay
from tdserve.aio._queues import Queue, Work

__all__ = [
    "Client",
    "Groups",
    "Iteration",
    "KeysView",
    "Pipeline",
    "Queue",
    "RemoteTensorDict",
    "Replay",
    "Work",
    "connect",
]
