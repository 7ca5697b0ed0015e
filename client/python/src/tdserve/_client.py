"""The entry point: a connection to one server or several, and the names on them."""

import builtins
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import as_rows, as_tensordict
from tdserve._errors import Error, NameNotFoundError
from tdserve._handles._handle import Handle
from tdserve._handles._remote import RemoteTensorDict
from tdserve._proto import service as pb
from tdserve._status import Checkpointed, ServerStatus, status_of
from tdserve._transport._connection import Connection, Settings, to_ms
from tdserve._transport._credentials import Credentials, File
from tdserve._transport._placement import owner_of

_MAX_RETRY_SECONDS = 60  # Half of the time for which a server remembers a reply.


@dataclass(frozen=True)
class Appended:
    version: int
    row_count: int  # That the name now has.
    ids: range  # Of the added rows.


class Client:
    """The tensordicts on one server or several. Made by `connect`; thread-safe and picklable."""

    def __init__(self, connections: Iterable[Connection], *, owns: bool = True) -> None:
        self._owns = owns
        self._connections = {connection.settings.address: connection for connection in connections}

    @property
    def address(self) -> str:
        """Of all its servers, with commas between."""
        return ",".join(self._connections)

    @property
    def servers(self) -> tuple["Client", ...]:
        """A client of each server alone. They use this one's connections, and never close them."""
        return tuple(Client([connection], owns=False) for connection in self._connections.values())

    def server_of(self, name: str) -> "Client":
        """Returns a client of the server that `name`, and any with its {tag}, belongs on."""
        return Client([self._connection_of(name)], owns=False)

    def put(
        self,
        name: str,
        data: Any,
        *,
        batch_size: Sequence[int] | None = None,
        expected_version: int | None = None,
        ttl: float | None = None,
        on_host: bool = False,
    ) -> RemoteTensorDict:
        """Uploads `data` and replaces what `name` held.

        Returns a handle to the name, whose `written_version` is the version that this call made.

        Args:
            name: Any text that does not start with "~".
            data: A tensordict, a tensorclass, or a dict of tensors, arrays and plain values.
            batch_size: For a dict.
            expected_version: The version that the name must have; 0 means it must not exist.
            ttl: Seconds after which the name is removed.
            on_host: Keep the tensors in the server's host memory instead of on its device.
        """
        request = pb.PutRequest(
            name=name,
            expected_version=expected_version,
            ttl_ms=to_ms(ttl),
            placement=pb.PLACEMENT_HOST if on_host else None,
        )
        reply = self._connection_of(name).upload(
            request, Encoded(as_tensordict(data, batch_size)), pb.PutResponse
        )
        return RemoteTensorDict(self._handle(name), written_version=reply.version)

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
        reply = self._connection_of(name).upload(request, Encoded(rows), pb.AppendResponse)
        ids = range(reply.first_row_id, reply.first_row_id + len(rows))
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
        reply = self._connection_of(name).wait(request, timeout, pb.WaitResponse)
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
        names: set[str] = set()
        for connection in self._connections.values():
            page = pb.ListResponse()
            while True:
                page = connection.unary(
                    pb.ListRequest(page_token=page.next_page_token), pb.ListResponse
                )
                names.update(info.name for info in page.tensordicts)
                if not page.next_page_token:
                    break
        return iter(sorted(names))

    def list(self) -> builtins.list[str]:
        """Returns the stored names of all servers, sorted."""
        return list(self)

    def delete(self, name: str, *, expected_version: int | None = None) -> None:
        """Removes a name. Results made from it are not affected."""
        request = pb.DeleteRequest(name=name, expected_version=expected_version)
        self._connection_of(name).unary(request, pb.DeleteResponse)

    def status(self, *, with_holders: bool = False) -> ServerStatus:
        """`with_holders` finds out what holds the memory, which takes time for every tensor."""
        connection, *others = self._connections.values()
        if others:
            raise ValueError("this client has several servers; ask each of client.servers")
        return status_of(
            connection.unary(pb.GetStatusRequest(with_holders=with_holders), pb.GetStatusResponse)
        )

    def checkpoint(self) -> Checkpointed:
        """Returns once every earlier write is durable, on every server."""
        replies, failures = [], []
        for connection in self._connections.values():
            try:
                replies.append(connection.checkpoint())
            except Error as error:  # One server's does not keep the others from saving.
                failures.append(type(error)(f"{connection.settings.address}: {error}"))
        if failures:
            raise failures[0]
        return Checkpointed(
            sum(reply.name_count for reply in replies),
            sum(reply.written_bytes for reply in replies),
        )

    def close(self) -> None:
        """Releases this client's results and ends its connections."""
        for connection in self._connections.values() if self._owns else ():
            connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def _connection_of(self, name: str) -> Connection:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, got {name!r}")
        return self._connections[owner_of(name, tuple(self._connections))]

    def _handle(self, name: str) -> Handle:
        return Handle(self._connection_of(name), pb.View(name=name))


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float | None = None,
    idle_timeout: float = 120.0,
    retry_for: float = 8.0,
    token: str | None = None,
    token_file: File = None,
    tls: bool = False,
    ca_file: File = None,
    cert_file: File = None,
    key_file: File = None,
) -> Client:
    """Returns a client of the server at HOST:PORT or unix:PATH. It connects on the first call.

    Args:
        address: Where the server listens. With several, as a list or with commas between, each
            holds a share of the names; every client must spell them alike. By default, the variable
            TDSERVE_ADDRESS, or else 127.0.0.1:7340.
        timeout: The most seconds that any call but `wait` and `take` may take.
        idle_timeout: The most seconds that such a call may go without progress.
        retry_for: For how many seconds, up to 60, a call that finds the server unavailable or loses
            its connection is tried again. A write applies once however often it is tried.
        token: A bearer token, which is never pickled. It and the rest default to variables:
            TDSERVE_TOKEN, TDSERVE_TOKEN_FILE and so on.
        token_file: A file that holds the token. A pickled client reads it again.
        tls: Use TLS, which naming any of the PEM files below implies.
        ca_file: Who may have signed the server's certificate; by default, the usual authorities.
        cert_file: This client's certificate, for a server that demands one.
        key_file: Its private key.
    """
    if address is None:
        address = os.environ.get("TDSERVE_ADDRESS") or "127.0.0.1:7340"
    if not isinstance(address, Iterable):
        raise TypeError(f"expected an address, such as a server's `address`, got {address!r}")
    servers = tuple(map(str.strip, address.split(",") if isinstance(address, str) else address))
    if not servers or not all(":" in server and "," not in server for server in servers):
        raise ValueError(f"address {address!r} is not HOST:PORT or unix:PATH, or a list of them")
    if len(set(servers)) < len(servers):
        raise ValueError(f"a server is listed twice in {address!r}")
    if idle_timeout <= 0 or (timeout is not None and timeout <= 0):
        raise ValueError("timeouts must be positive")
    if retry_for > _MAX_RETRY_SECONDS:
        raise ValueError(f"retry_for must be at most {_MAX_RETRY_SECONDS}")
    credentials = Credentials.of(tls, ca_file, cert_file, key_file, token_file, token)
    credentials.check()
    return Client(
        Connection(
            Settings(server, servers, credentials, timeout or math.inf, idle_timeout, retry_for)
        )
        for server in servers
    )
