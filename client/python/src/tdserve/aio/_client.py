"""The async forms of the client and its pipelines."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import tdserve as blocking
from tdserve.aio._connection import LoopConnection
from tdserve.aio._forms import (
    AsyncContext,
    Awaited,
    Known,
    Returning,
    awaitable,
    immediate,
    iterated,
    refused,
)
from tdserve.aio._handles import RemoteTensorDict, Replay
from tdserve.aio._queues import Queue

_P = ParamSpec("_P")
_Client = blocking.Client


class Pipeline(AsyncContext, of=blocking.Pipeline):
    """As `tdserve.Pipeline`. Adding a call is not awaited; the end of `async with` sends them all.

    Example:
        >>> async with client.pipeline() as calls:
        ...     version = calls.put("config", {"seed": 1})
        ...     seed = calls.get("config", "seed")
        >>> seed.result()
        tensor(1)
    """

    # A checker would insist on a blocking handle as the source.
    get: Callable[..., blocking.PendingCall[Any]] = immediate(blocking.Pipeline.get)
    fetch: Callable[..., blocking.PendingCall[Any]] = immediate(blocking.Pipeline.fetch)
    put = immediate(blocking.Pipeline.put)
    append = immediate(blocking.Pipeline.append)
    set = immediate(blocking.Pipeline.set)
    delete = immediate(blocking.Pipeline.delete)

    def _leave(self, *failure: Any) -> None:
        self._blocking.__exit__(*failure)  # A cancellation may come between two rounds.


class Client(AsyncContext, of=_Client):
    """As `tdserve.Client`, with awaitable calls. Make one with `tdserve.aio.connect`.

    Any number of tasks can use it, on any event loops. Leaving an `async with` block closes it.

    Example:
        >>> remote = await client.put("weights", {"bias": torch.zeros(2)})
        >>> await client["weights"]["bias"], await client.contains("weights")
        (tensor([0., 0.]), True)
        >>> [name async for name in client]
        ['weights']
    """

    address = Known[str](_Client.address)
    servers = Known[tuple["Client", ...]](_Client.servers)
    transport = Awaited[str](_Client.transport)
    server_of = Returning["Client"].immediate(_Client.server_of)
    pipeline = Returning[Pipeline].immediate(_Client.pipeline)
    __getitem__ = Returning[RemoteTensorDict].immediate(_Client.__getitem__)

    put = Returning[RemoteTensorDict].awaitable(_Client.put)
    append = awaitable(_Client.append)
    wait = Returning[RemoteTensorDict].awaitable(_Client.wait)
    queue = Returning[Queue].awaitable(_Client.queue)
    replay = Returning[Replay].awaitable(_Client.replay)
    contains = awaitable(_Client.__contains__)
    list = awaitable(_Client.list)
    delete = awaitable(_Client.delete)
    status = awaitable(_Client.status)
    checkpoint = awaitable(_Client.checkpoint)
    close = awaitable(_Client.close)

    # torch plans these for long, and blocks while the ranks agree.
    publish = awaitable(_Client.publish, needs_thread=True)
    load = awaitable(_Client.load, needs_thread=True)
    versions = awaitable(_Client.versions)

    __aiter__ = iterated(_Client.__iter__)
    __contains__ = refused("`in`", "await client.contains(name)")
    __iter__ = refused("`for`", "async for")

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"aio.{self._blocking!r}"


def _taking_the_arguments_of(model: Callable[_P, blocking.Client]) -> Callable[_P, Client]:
    @functools.wraps(model, assigned=())
    def connect(*args: _P.args, **kwargs: _P.kwargs) -> Client:
        """Returns an async client. It connects on the first call, so this is not awaited.

        The arguments and the errors are those of `tdserve.connect`.

        Example:
            >>> async with tdserve.aio.connect(client.address, timeout=30) as other:
            ...     print(await other.list())
            []
        """
        connections = model(*args, **kwargs)._connections.values()  # None has opened anything.
        return Client(_Client(LoopConnection(own.settings) for own in connections))

    connect.__qualname__ = "connect"
    return connect


connect = _taking_the_arguments_of(blocking.connect)
