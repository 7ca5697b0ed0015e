"""Small calls that are collected, and then sent together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from tdserve._appends import Appended, appended, encode_rows
from tdserve._codec._decode import receive_value
from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import NestedKey, as_entry, as_tensordict, key_message, path_of, plain
from tdserve._codec._tensorclasses import has_fields
from tdserve._errors import Error, ResourceExhaustedError
from tdserve._handles._downloads import NO_DEFAULT
from tdserve._handles._handle import Handle
from tdserve._handles._remote import RemoteTensorDict
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection, to_ms
from tdserve._transport._request_size import serialized
from tdserve._transport._rounds import SmallCall, send_in_rounds

_T = TypeVar("_T")

_MAX_VALUE_BYTES = 2 << 20  # What one message holds.
_version_of = attrgetter("version")


class PendingCall(Generic[_T]):
    """A call in a `Pipeline`, which has an outcome once the pipeline has been sent.

    Example:
        >>> with client.pipeline(raise_on_error=False) as calls:
        ...     deleted = calls.delete("absent")
        >>> type(deleted.exception()).__name__
        'NameNotFoundError'
    """

    __slots__ = ("_call",)

    def __init__(self, call: SmallCall) -> None:
        self._call = call

    def result(self) -> _T:
        """Returns the call's value, or raises its error.

        Raises:
            Error: The pipeline has not been sent.

        Example:
            >>> with client.pipeline() as calls:
            ...     added = calls.append("log", {"step": [1, 2]})
            >>> added.result().row_count
            2
        """
        if (error := self.exception()) is not None:
            raise error
        value: _T = self._call.value
        return value

    def __bool__(self) -> bool:
        raise TypeError("a pending call is neither true nor false; test its result()")

    def exception(self) -> Exception | None:
        """Returns the call's error, or None if it has succeeded.

        Raises:
            Error: The pipeline has not been sent.

        Example:
            >>> with client.pipeline() as calls:
            ...     version = calls.put("config", {"seed": 1})
            >>> version.exception() is None
            True
        """
        if not self._call.has_ended:
            raise Error("this call has no outcome: its `with` block has not ended, or has raised")
        return self._call.error


class Pipeline:
    """Collects small calls, and sends them when its `with` block ends. From `Client.pipeline`.

    The calls to one server run in order. Each is atomic and applies once, but a pipeline is no
    transaction: a failure does not stop the rest, and other clients' calls may come between.
    If the block itself raises, nothing is sent.

    A call's data is copied when the call is added, and may have 2 MiB and 4,096 entries. A pipeline
    is for one thread.

    Example:
        >>> with client.pipeline() as calls:
        ...     versions = [calls.put(f"actor{i}", {"reward": i}) for i in range(3)]
        ...     rewards = [calls.get(f"actor{i}", "reward") for i in range(3)]
        >>> [reward.result() for reward in rewards]
        [tensor(0), tensor(1), tensor(2)]
    """

    def __init__(
        self,
        connections: Mapping[str, Connection],
        handle_of: Callable[[str], Handle],
        raise_on_error: bool,
    ) -> None:
        self._connections = connections
        self._handle_of = handle_of
        self._raise_on_error = raise_on_error
        self._is_open = False
        # Each handle keeps its result alive until the call has been made.
        self._calls: list[tuple[Handle, SmallCall]] = []

    def get(
        self, source: str | RemoteTensorDict, key: NestedKey, default: Any = NO_DEFAULT
    ) -> PendingCall[Any]:
        """Downloads one entry of a name or a handle to the host, as `RemoteTensorDict.get` does.

        So a missing key gives `default`, or else None, and a string comes as a NonTensorData.

        Example:
            >>> remote = client.put("batch", {"reward": [1, 2, 3]}, batch_size=[3])
            >>> with client.pipeline() as calls:
            ...     first, done = calls.get(remote[0], "reward"), calls.get("batch", "done", False)
            >>> first.result(), done.result()
            (tensor(1), False)
        """
        handle = self._source(source)
        request = pb.GetRequest(view=handle.view)
        request.key.parts.extend(path_of(key))
        if default is NO_DEFAULT:
            return self._add(handle, serialized(request), pb.GetResponse, _read_entry, False)

        def read(messages: Iterator[bytes]) -> Any:
            return default if (entry := _read_entry(messages)) is None else entry

        request.has_default = True
        return self._add(handle, serialized(request), pb.GetResponse, read, False)

    def fetch(self, source: str | RemoteTensorDict) -> PendingCall[Any]:
        """Downloads all of a name or a handle to the host, as `RemoteTensorDict.fetch` does.

        Example:
            >>> remote = client.put("config", {"seed": 1})
            >>> with client.pipeline() as calls:
            ...     config = calls.fetch("config")
            >>> config.result()["seed"]
            tensor(1)
        """
        handle = self._source(source)
        request = serialized(pb.FetchRequest(view=handle.view))
        return self._add(handle, request, pb.FetchResponse, _read_content, False)

    def put(
        self,
        name: str,
        data: Any,
        *,
        batch_size: Sequence[int] | None = None,
        expected_version: int | None = None,
        ttl: float | None = None,
        durable: bool = True,
    ) -> PendingCall[int]:
        """Replaces what `name` holds, as `Client.put` does. The result is the new version.

        Example:
            >>> with client.pipeline() as calls:
            ...     version = calls.put("config", {"seed": 1})
            >>> version.result() == client["config"].version
            True
        """
        handle = self._handle_of(name)
        request = pb.PutRequest(
            name=name,
            expected_version=plain(expected_version),
            ttl_ms=to_ms(plain(ttl)),
            durable=None if durable else False,
        )
        message = _with_value(request, Encoded(as_tensordict(data, batch_size)))
        return self._add(handle, message, pb.PutResponse, _version_of, True)

    def append(
        self,
        name: str,
        data: Any,
        *,
        max_rows: int | None = None,
        expected_version: int | None = None,
        keep_shared: bool = False,
    ) -> PendingCall[Appended]:
        """Adds rows to `name`, as `Client.append` does.

        Example:
            >>> with client.pipeline() as calls:
            ...     added = [calls.append("log", {"step": [step]}) for step in range(2)]
            >>> [each.result().ids for each in added]
            [range(0, 1), range(1, 2)]
        """
        handle = self._handle_of(name)
        request = pb.AppendRequest(
            name=name,
            max_rows=plain(max_rows),
            expected_version=plain(expected_version),
            keep_shared=bool(keep_shared) or has_fields(data),
        )
        value, count = encode_rows(request, data)
        read = partial(appended, count=count)
        return self._add(handle, _with_value(request, value), pb.AppendResponse, read, True)

    def set(
        self, name: str, key: NestedKey, item: Any, *, expected_version: int | None = None
    ) -> PendingCall[int]:
        """Adds or replaces one entry, as `RemoteTensorDict.set` does. The result is the version.

        Example:
            >>> remote = client.put("config", {})
            >>> with client.pipeline() as calls:
            ...     version = calls.set("config", "seed", 1)
            >>> remote["seed"]
            tensor(1)
        """
        handle, path = self._handle_of(name), path_of(key)
        request = pb.SetRequest(
            name=name, key=key_message(key), expected_version=plain(expected_version)
        )
        message = _with_value(request, Encoded(as_entry(item, path), path))
        return self._add(handle, message, pb.SetResponse, _version_of, True)

    def delete(self, name: str, *, expected_version: int | None = None) -> PendingCall[None]:
        """Removes a name, as `Client.delete` does.

        Example:
            >>> remote = client.put("scratch", {})
            >>> with client.pipeline() as calls:
            ...     deleted = calls.delete("scratch")
            >>> "scratch" in client
            False
        """
        handle = self._handle_of(name)
        request = serialized(pb.DeleteRequest(name=name, expected_version=plain(expected_version)))
        return self._add(handle, request, pb.DeleteResponse, lambda _: None, True)

    def __enter__(self) -> "Pipeline":
        if self._is_open:
            raise Error("this pipeline's `with` block has already begun")
        self._is_open = True
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        calls, self._calls, self._is_open = self._calls, [], False
        if failure is not None:
            return
        by_server: dict[Connection, list[SmallCall]] = {}
        for handle, call in calls:
            # A handle that was pickled, or is another client's, keeps its place in the order.
            connection = self._connections.get(
                handle.connection.settings.address, handle.connection
            )
            by_server.setdefault(connection, []).append(call)
        for connection, own in by_server.items():
            send_in_rounds(connection, own)
        for _handle, call in calls if self._raise_on_error else ():
            if call.error is not None:
                raise call.error

    def _source(self, source: str | RemoteTensorDict) -> Handle:
        if isinstance(source, str):
            return self._handle_of(source)
        if not isinstance(source, RemoteTensorDict):
            raise TypeError(f"expected a name or a handle, got {type(source).__qualname__}")
        return source._handle

    def _add(
        self,
        handle: Handle,
        request: bytes,
        response_type: type[Message],
        read: Callable[[Any], _T],
        writes: bool,
    ) -> PendingCall[_T]:
        if not self._is_open:
            raise Error("a pipeline takes calls only inside its `with` block")
        call = SmallCall(handle.target.name, request, response_type, read, writes)
        self._calls.append((handle, call))
        return PendingCall(call)


def _read_entry(messages: Iterator[bytes]) -> Any:
    return receive_value(pb.GetResponse, messages)()


def _read_content(messages: Iterator[bytes]) -> Any:
    return receive_value(pb.FetchResponse, messages)()


def _with_value(request: Message, value: Encoded) -> bytes:
    if not value.fits_one_message:
        raise ResourceExhaustedError(
            f"a call in a pipeline may send {_MAX_VALUE_BYTES >> 20} MiB in 4,096 entries, and "
            f"this one has {value.size:,} bytes in {value.entry_count:,} entries, counting each "
            "tensordict as one; make it outside the pipeline"
        )
    return next(value.messages(serialized(request, _MAX_VALUE_BYTES)))
