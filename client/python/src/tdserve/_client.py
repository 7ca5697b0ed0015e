"""The entry point: a connection to a server, and the names on it."""

import builtins
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tdserve._connection import Connection, Settings, to_ms
from tdserve._encode import Encoded
from tdserve._errors import NameNotFoundError
from tdserve._handle import Handle
from tdserve._inputs import as_rows, as_tensordict
from tdserve._proto import service as pb
from tdserve._remote import RemoteTensorDict

_MAX_RETRY_SECONDS = 60  # Half of the time for which a server remembers a reply.


@dataclass(frozen=True)
class Appended:
    version: int
    row_count: int  # That the name now has.
    ids: range  # Of the added rows.


@dataclass(frozen=True)
class MemoryUse:
    device: str
    used_bytes: int
    max_bytes: int


@dataclass(frozen=True)
class ServerStatus:
    server_version: str
    memory: tuple[MemoryUse, ...]  # The server's device first.
    name_count: int
    result_count: int
    waiter_count: int


class Client:
    """The tensordicts on one server. Made by `connect`; thread-safe and picklable."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(
        self,
        name: str,
        data: Any,
        *,
        batch_size: Sequence[int] | None = None,
        expected_version: int | None = None,
        ttl: float | None = None,
        host: bool = False,
    ) -> RemoteTensorDict:
        """Uploads `data` and replaces what `name` held.

        Args:
            name: Any text that does not start with "~".
            data: A tensordict, a tensorclass, or a dict of tensors, arrays and plain values.
            batch_size: For a dict.
            expected_version: The version that the name must have; 0 means it must not exist.
            ttl: Seconds after which the name is removed.
            host: Keep the tensors in the server's host memory instead of on its device.
        """
        request = pb.PutRequest(
            name=name,
            expected_version=expected_version,
            ttl_ms=to_ms(ttl),
            placement=pb.PLACEMENT_HOST if host else None,
        )
        self._connection.upload(request, Encoded(as_tensordict(data, batch_size)), pb.PutResponse)
        return self[name]

    def append(
        self,
        name: str,
        data: Any,
        *,
        max_rows: int | None = None,
        expected_version: int | None = None,
    ) -> Appended:
        """Adds rows, or the members of a lazy stack, creating `name` if need be.

        They must have the stored keys, in any order, dtypes and trailing shapes; nothing is cast.
        With `max_rows`, the oldest rows past that many are dropped, now and in later appends.
        """
        rows = as_rows(data)
        request = pb.AppendRequest(name=name, max_rows=max_rows, expected_version=expected_version)
        reply = self._connection.upload(request, Encoded(rows), pb.AppendResponse)
        ids = range(reply.first_id, reply.first_id + len(rows))
        return Appended(reply.version, reply.row_count, ids)

    def wait(
        self,
        name: str,
        *,
        newer_than: int | None = None,
        min_rows: int | None = None,
        timeout: float | None = None,
    ) -> RemoteTensorDict:
        """Waits until `name` exists and meets the conditions, and returns that version, pinned.

        Leaving a `with` block on it releases it. Raises TimeoutError after `timeout` seconds.
        """
        request = pb.WaitRequest(name=name, newer_than=newer_than, min_rows=min_rows)
        reply = self._connection.wait(request, timeout, pb.WaitResponse)
        return RemoteTensorDict(self._handle(name).to_result(reply.result))

    def __getitem__(self, name: str) -> RemoteTensorDict:
        """Returns a handle to `name`, which need not exist yet. Makes no call."""
        return RemoteTensorDict(self._handle(name))

    def __contains__(self, name: str) -> bool:
        try:
            self._handle(name).stat()
        except NameNotFoundError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        request = pb.ListRequest()
        while True:
            page = self._connection.unary(request, pb.ListResponse)
            yield from (info.name for info in page.tensordicts)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def list(self) -> builtins.list[str]:
        """Returns the stored names, sorted."""
        return list(self)

    def delete(self, name: str, *, expected_version: int | None = None) -> None:
        """Removes a name. Results made from it are not affected."""
        request = pb.DeleteRequest(name=name, expected_version=expected_version)
        self._connection.unary(request, pb.DeleteResponse)

    def status(self) -> ServerStatus:
        reply = self._connection.unary(pb.GetStatusRequest(), pb.GetStatusResponse)
        memory = tuple(MemoryUse(use.device, use.used_bytes, use.max_bytes) for use in reply.memory)
        return ServerStatus(
            reply.server_version, memory, reply.name_count, reply.result_count, reply.waiter_count
        )

    def close(self) -> None:
        """Releases this client's results and ends its connection."""
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._connection.settings.address!r})"

    def _handle(self, name: str) -> Handle:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, got {name!r}")
        return Handle(self._connection, pb.View(name=name))


def connect(
    address: str = "localhost:7340",
    *,
    timeout: float | None = None,
    idle_timeout: float = 120.0,
    retry_for: float = 8.0,
) -> Client:
    """Returns a client of the server at HOST:PORT or unix:PATH. It connects on the first call.

    Args:
        address: Where the server listens.
        timeout: The most seconds that any call but `wait` and `take` may take.
        idle_timeout: The most seconds that such a call may go without progress.
        retry_for: For how many seconds, up to 60, a call that finds the server unavailable or loses
            its connection is tried again. A write applies once however often it is tried.
    """
    if ":" not in address:
        raise ValueError(f"address {address!r} is not HOST:PORT or unix:PATH")
    if idle_timeout <= 0 or (timeout is not None and timeout <= 0):
        raise ValueError("timeouts must be positive")
    if retry_for > _MAX_RETRY_SECONDS:
        raise ValueError(f"retry_for must be at most {_MAX_RETRY_SECONDS}")
    return Client(Connection(Settings(address, timeout or math.inf, idle_timeout, retry_for)))
