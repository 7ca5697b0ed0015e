"""The entry point: a connection to one server or several, and the names on them."""

import builtins
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tdserve._appends import Appended, append_rows
from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import (
    NestedKey,
    as_tensordict,
    check_batch_size,
    key_message,
    plain,
)
from tdserve._codec._tensorclasses import has_fields
from tdserve._errors import Error, NameNotFoundError
from tdserve._handles._handle import Handle
from tdserve._handles._metadata import source_of
from tdserve._handles._remote import RemoteTensorDict
from tdserve._pipeline import Pipeline
from tdserve._proto import replay as replay_pb
from tdserve._proto import service as pb
from tdserve._queues._queue import Queue, open_queue
from tdserve._replay import Replay, open_replay
from tdserve._scheduling import uninterrupted
from tdserve._status import Checkpointed, ServerStatus, status_of
from tdserve._transport._connection import Connection, Settings, to_ms
from tdserve._transport._credentials import Credentials, File
from tdserve._transport._lane_pool import TRANSPORTS
from tdserve._transport._placement import owner_of
from tdserve._weights._calls import WeightsCalls
from tdserve._weights._catalog import Catalog

__all__ = ["Appended", "Client", "connect"]  # Pickles name this module for all three.

_MAX_RETRY_SECONDS = 60  # Half of the time for which a server remembers a reply.


class Client(WeightsCalls):
    """The named tensordicts on one server or several. Make one with `connect`.

    A client can be used from many threads. It pickles as its settings, without its token. Leaving a
    `with` block closes it.

    Besides the errors that each method lists, any call may raise UnavailableError,
    DeadlineExceededError, AccessDeniedError, ResourceExhaustedError or ForkError. A write that had
    to be retried may raise UnknownOutcomeError.

    Example:
        >>> remote = client.put("weights", {"bias": torch.zeros(2)})
        >>> client["weights"]["bias"]
        tensor([0., 0.])
    """

    def __init__(self, connections: Iterable[Connection], *, owns: bool = True) -> None:
        self._owns = owns
        self._connections = {connection.settings.address: connection for connection in connections}

    @property
    def address(self) -> str:
        """The addresses of all this client's servers, with commas between.

        Example:
            >>> tdserve.connect(["store-0:7340", "store-1:7340"]).address
            'store-0:7340,store-1:7340'
        """
        return ",".join(self._connections)

    @property
    def transport(self) -> str:
        """How calls travel: "shared", "direct" or "grpc". With several servers, the slowest.

        It calls the server, unless a lane is open.

        Example:
            >>> tdserve.connect(client.address, transport="direct").transport
            'direct'
        """
        return max((own.transport() for own in self._connections.values()), key=TRANSPORTS.index)

    @property
    def servers(self) -> tuple["Client", ...]:
        """One client for each server. They share this client's connections, and never close them.

        Example:
            >>> [server.status().name_count for server in client.servers]
            [0]
        """
        return tuple(Client([connection], owns=False) for connection in self._connections.values())

    def server_of(self, name: str) -> "Client":
        """Returns a client of the one server that holds `name`, or would hold it. Makes no call.

        Names that contain the same {tag} belong on the same server.

        Example:
            >>> client.server_of("{run1}/replay").address == client.server_of("{run1}/log").address
            True
        """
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
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
    ) -> RemoteTensorDict:
        """Uploads `data` and replaces what `name` held. Do not write to its tensors meanwhile.

        Returns a handle to the name, whose `written_version` is the version that this call made.

        Args:
            name: Any text that does not start with "~".
            data: A tensordict, a tensorclass, a dict or a handle. In a dict, numbers and lists of
                numbers or tensors become tensors, jagged ones if need be, and Python floats become
                float32. A handle's data is copied on the server, if `name` belongs on the same one.
            batch_size: The batch size of a dict. A tensordict has its own.
            expected_version: The version that the name must have; 0 means it must not exist.
            ttl: Seconds after which the name is removed.
            on_host: Keep the tensors in the server's host memory instead of on its device.
            metadata: Text that the name keeps until it is replaced, of at most 2 MiB.
            durable: If False, the name is left out of the write-ahead log and of checkpoints until
                it is replaced, so it ends with the server.

        Raises:
            TypeError: A value cannot be sent, such as a sparse tensor or an arbitrary object.
            ValueError: The name is not allowed.
            RuntimeError: An entry does not fit `batch_size`, or the name is locked.
            VersionConflictError: The name does not have `expected_version`.

        Example:
            >>> remote = client.put("batch", {"obs": torch.zeros(4, 3)}, batch_size=[4])
            >>> remote.batch_size
            torch.Size([4])
        """
        connection = self._connection_of(name)
        request = pb.PutRequest(
            name=name,
            expected_version=plain(expected_version),
            ttl_ms=to_ms(plain(ttl)),
            placement=pb.PLACEMENT_HOST if on_host else None,
            metadata=metadata,
            durable=None if durable else False,
        )
        if source_of(data, connection) is not None:
            if batch_size is not None:
                check_batch_size(batch_size, data.batch_size)
            request.source.CopyFrom(data._handle.view)
            reply = connection.unary(request, pb.PutResponse)
        else:
            value = Encoded(as_tensordict(data, batch_size))
            reply = connection.upload(request, value, pb.PutResponse)
        return RemoteTensorDict(self._handle(name), written_version=reply.version)

    def append(
        self,
        name: str,
        data: Any,
        *,
        max_rows: int | None = None,
        expected_version: int | None = None,
        keep_shared: bool = False,
    ) -> Appended:
        """Adds rows, or the members of a lazy stack, and creates `name` if it does not exist.

        Args:
            name: The name to add to.
            data: As for `put`. It needs the stored keys, in any order. Tensors need the stored
                dtypes and trailing shapes, while lists may differ in length from one append to the
                next. A dict has as many rows as its first tensor or list, and a lone number or
                string in it counts for each row.
            max_rows: Drop the oldest rows past this many, now and in later appends.
            expected_version: As for `put`.
            keep_shared: Let a `NonTensorData` stay one value for as long as all rows have it, as a
                tensorclass's fields always do. Otherwise it is read back as a column.

        Raises:
            RuntimeError: The rows do not match the stored ones, or the name is locked.
            TypeError: A value cannot be sent.
            VersionConflictError: The name does not have `expected_version`.

        Example:
            >>> client.append("replay", {"step": torch.arange(5)}, max_rows=3).row_count
            3
            >>> client["replay"]["step"]
            tensor([2, 3, 4])
        """
        connection = self._connection_of(name)
        request = pb.AppendRequest(
            name=name,
            max_rows=plain(max_rows),
            expected_version=plain(expected_version),
            keep_shared=bool(keep_shared) or has_fields(data),
        )
        return append_rows(connection, request, data, pb.AppendResponse)

    def wait(
        self,
        name: str,
        *,
        newer_than: int | None = None,
        min_rows: int | None = None,
        timeout: float | None = None,
    ) -> RemoteTensorDict:
        """Waits until `name` exists and meets the conditions, and returns that version as a result.

        Later writes do not change the result. Leaving a `with` block on it releases it.

        Args:
            name: The name to wait for.
            newer_than: Wait for a version above this one.
            min_rows: Wait for at least this many rows.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            DeadlineExceededError: `timeout` has passed. It is a TimeoutError.

        Example:
            >>> remote = client.put("policy", {"bias": torch.ones(2)})
            >>> with client.wait("policy", newer_than=0, timeout=30) as weights:
            ...     weights["bias"]
            tensor([1., 1.])
        """
        request = pb.WaitRequest(name=name, newer_than=plain(newer_than), min_rows=plain(min_rows))
        reply = self._connection_of(name).wait(request, plain(timeout), pb.WaitResponse)
        return RemoteTensorDict(self._handle(name).to_result(reply.result))

    def queue(
        self,
        name: str,
        *,
        key: NestedKey | None = None,
        consumers: Sequence[str] | None = None,
        max_rows: int | None = None,
        max_deliveries: int | None = None,
        durable: bool | None = None,
    ) -> Queue:
        """Creates a queue, or opens it and checks the settings that are given.

        Args:
            name: As for `put`. `list`, `delete` and `in` work on a queue too.
            key: The column whose integers or strings tell the rows apart. A new queue needs it.
            consumers: Each gets every row, and a row goes when all have acknowledged it. With an
                empty list, rows stay until they are deleted. By default there is one, "default".
            max_rows: Past this many rows, an append waits. By default there is no limit.
            max_deliveries: A row is set aside once a consumer has had it this often. By default 5.
            durable: As for `put`. By default True.

        Raises:
            NameNotFoundError: There is no such queue, and no `key`.
            ValueError: A setting is not allowed, or differs from that of the existing queue.
            TypeError: `name` holds a tensordict.

        Example:
            >>> queue = client.queue("rollouts", key="uid", consumers=["reward", "train"])
            >>> list(client.queue("rollouts").counts().consumers)
            ['reward', 'train']
        """
        return open_queue(
            self._connection_of(name), name, key, consumers, max_rows, max_deliveries, durable
        )

    def replay(
        self,
        name: str,
        *,
        max_rows: int | None = None,
        alpha: float | None = None,
        episode: NestedKey | None = None,
        min_rows: int | None = None,
        samples_per_insert: float | None = None,
        slack: float | None = None,
        durable: bool | None = None,
    ) -> Replay:
        """Makes `name` a replay buffer, with any rows that it has, or checks the given settings.

        Args:
            name: As for `put`.
            max_rows: The oldest rows past this many are dropped. A new buffer needs it.
            alpha: A row is drawn in proportion to its priority to this power. By default 1.
            episode: The entry with each row's episode, an integer or a string. Slices need it.
            min_rows: A sample waits for this many rows. By default 1.
            samples_per_insert: The rows to draw for each that is appended after the first
                `min_rows`. By default neither side waits for the other.
            slack: A side that is more than this many drawn rows ahead of that waits. By default
                `samples_per_insert * min_rows`.
            durable: As for `put`. By default True, or as the name is already.

        Raises:
            NameNotFoundError: There is no such name, and no `max_rows`.
            ValueError: A setting is out of range, or differs from that of the existing buffer.
            TypeError: `name` holds a queue or, without `max_rows`, a plain tensordict.

        Example:
            >>> replay = client.replay("buffer", max_rows=1_000_000, alpha=0.6)
            >>> client.replay("buffer").counts().alpha
            0.6
        """
        settings = replay_pb.ReplaySettings(
            max_rows=plain(max_rows),
            alpha=plain(alpha),
            episode=None if episode is None else key_message(episode),
            min_rows=plain(min_rows),
            samples_per_insert=plain(samples_per_insert),
            slack=plain(slack),
        )
        return open_replay(self._handle(name), settings, durable)

    def pipeline(self, *, raise_on_error: bool = True) -> Pipeline:
        """Returns a `with` block that collects small calls, and sends many in each round trip.

        Args:
            raise_on_error: Whether the end of the block, once all the calls have been made, raises
                the error of the first that failed. Otherwise only its `result()` does.

        Example:
            >>> with client.pipeline() as calls:
            ...     version = calls.put("config", {"seed": 1})
            ...     seed = calls.get("config", "seed")
            >>> seed.result()
            tensor(1)
        """
        return Pipeline(self._connections, self._handle, raise_on_error)

    def __getitem__(self, name: str) -> RemoteTensorDict:
        """Returns a handle to `name`, which need not exist yet. Makes no call.

        Example:
            >>> client["later"].name
            'later'
        """
        return RemoteTensorDict(self._handle(name))

    def __contains__(self, name: str) -> bool:
        """Asks the server whether `name` exists.

        Example:
            >>> "weights" in client
            False
        """
        try:
            self._handle(name).stat()
        except NameNotFoundError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        """Iterates over the stored names of all servers, sorted.

        Example:
            >>> remote = client.put("weights", {})
            >>> [name for name in client]
            ['weights']
        """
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
        """Returns the stored names of all servers, sorted. Results are not listed.

        Example:
            >>> remotes = [client.put(name, {}) for name in ["b", "a"]]
            >>> client.list()
            ['a', 'b']
        """
        return list(self)

    def delete(self, name: str, *, expected_version: int | None = None) -> None:
        """Removes a name, even a locked one. Results made from it are not affected.

        Published weights go with all their versions.

        Raises:
            NameNotFoundError: There is no such name.
            VersionConflictError: The name does not have `expected_version`.

        Example:
            >>> remote = client.put("scratch", {})
            >>> client.delete("scratch")
            >>> "scratch" in client
            False
        """
        request = pb.DeleteRequest(name=name, expected_version=plain(expected_version))
        reply = self._connection_of(name).unary(request, pb.DeleteResponse)
        if reply.weights_version:
            with uninterrupted():  # Nothing lists the parts any more.
                Catalog(self._connections, name).remove_after_delete(reply.weights_version)

    def status(self, *, with_holders: bool = False) -> ServerStatus:
        """Returns the server's memory use, and its counts of names, results and calls.

        Args:
            with_holders: Also find out what holds the memory. The server then visits every tensor,
                which takes longer.

        Raises:
            ValueError: This client has several servers. Ask each of `client.servers`.

        Example:
            >>> remote = client.put("weights", {"bias": torch.zeros(2)})
            >>> list(client.status(with_holders=True).largest_names)
            ['weights']
        """
        connection, *others = self._connections.values()
        if others:
            raise ValueError("this client has several servers; ask each of client.servers")
        request = pb.GetStatusRequest(with_holders=bool(with_holders))
        return status_of(connection.unary(request, pb.GetStatusResponse))

    def checkpoint(self) -> Checkpointed:
        """Saves every name to disk, and returns once every earlier write is durable.

        With several servers it asks them all, even if one fails, and then raises the first failure.

        Raises:
            CheckpointError: A server has no data folder, or cannot write to it.

        Example:
            >>> with tdserve.local_server(data_dir="saved") as server:
            ...     client = tdserve.connect(server.address)
            ...     remote = client.put("weights", {"bias": torch.zeros(2)})
            ...     client.checkpoint().name_count
            1
        """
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
        """Releases this client's results and ends its connections. Later calls raise Error.

        It does nothing to a client that came from `servers` or `server_of`.

        Example:
            >>> client.close()
            >>> client.list()
            Traceback (most recent call last):
            tdserve._errors.Error: the client is closed
        """
        with uninterrupted(math.inf):  # Each server's part ends within seconds.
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
    transport: str | None = None,
) -> Client:
    """Returns a client of the server at HOST:PORT or unix:PATH. It connects on the first call.

    Args:
        address: Where the server listens. With several, as a list or with commas between, each
            holds a share of the names; every client must spell them alike. The default is the
            variable TDSERVE_ADDRESS, or else 127.0.0.1:7340.
        timeout: The most seconds that a call may take, but for those that wait, such as `take`,
            and have a `timeout` of their own.
        idle_timeout: The most seconds that such a call may go without progress.
        retry_for: For how many seconds, up to 60, a call that finds the server unavailable or loses
            its connection is tried again. A write applies once however often it is tried.
        token: A bearer token, which is never pickled. This argument and those below it default to
            variables: TDSERVE_TOKEN, TDSERVE_TOKEN_FILE and so on.
        token_file: A file that holds the token. A pickled client reads it again.
        tls: Use TLS. Naming any of the PEM files below does so too.
        ca_file: The authorities that may have signed the server's certificate. By default, the
            usual ones.
        cert_file: This client's certificate, for a server that demands one.
        key_file: That certificate's private key.
        transport: "auto", the default, takes the fastest way that works. "shared", "direct" and
            "grpc" insist on one.

    Raises:
        ValueError: An address, a timeout, the token or a PEM file is malformed.
        OSError: One of the files cannot be read.

    Example:
        >>> with tdserve.local_server() as server, tdserve.connect(server.address) as client:
        ...     client.list()
        []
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
    timeout, idle_timeout, retry_for = plain(timeout), plain(idle_timeout), plain(retry_for)
    if idle_timeout <= 0 or (timeout is not None and timeout <= 0):
        raise ValueError("timeouts must be positive")
    if retry_for > _MAX_RETRY_SECONDS:
        raise ValueError(f"retry_for must be at most {_MAX_RETRY_SECONDS}")
    transport = transport or os.environ.get("TDSERVE_TRANSPORT") or "auto"
    if transport not in TRANSPORTS:
        raise ValueError(
            f"transport must be one of {', '.join(TRANSPORTS)}, got {transport!r} "
            "(its default comes from TDSERVE_TRANSPORT)"
        )
    credentials = Credentials.of(tls, ca_file, cert_file, key_file, token_file, token)
    credentials.check()
    return Client(
        Connection(
            Settings(
                server,
                servers,
                credentials,
                timeout or math.inf,
                idle_timeout,
                retry_for,
                transport,
            )
        )
        for server in servers
    )
