"""The entry point: a connection to a server, and the names on it."""

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tdserve._connection import Connection, Settings
from tdserve._encode import Encoded
from tdserve._errors import NameNotFoundError
from tdserve._handle import Handle
from tdserve._inputs import as_tensordict
from tdserve._proto import service as pb
from tdserve._remote import RemoteTensorDict, to_ms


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
        return ServerStatus(reply.server_version, memory, reply.name_count, reply.result_count)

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
    address: str = "localhost:7340", *, timeout: float | None = None, idle_timeout: float = 120.0
) -> Client:
    """Returns a client of the server at HOST:PORT or unix:PATH. It connects on the first call.

    Args:
        address: Where the server listens.
        timeout: The most seconds that any call may take.
        idle_timeout: The most seconds that a call may go without progress.
    """
    if ":" not in address:
        raise ValueError(f"address {address!r} is not HOST:PORT or unix:PATH")
    if idle_timeout <= 0 or (timeout is not None and timeout <= 0):
        raise ValueError("timeouts must be positive")
    return Client(Connection(Settings(address, timeout, idle_timeout)))
