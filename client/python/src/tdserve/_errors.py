"""Exceptions. A failure that the tensordict library has too is raised as the same built-in type."""

from typing import Any

import grpc


class Error(Exception):
    """The base of the failures that a local tensordict cannot have.

    A failure that the tensordict library has too, such as a missing key, raises the same built-in
    type as there.

    Example:
        >>> try:
        ...     client["absent"].fetch()
        ... except tdserve.Error as error:
        ...     print(type(error).__name__)
        NameNotFoundError
    """


class NameNotFoundError(Error, KeyError):
    """The server holds no such name, or the result has expired or been released.

    Example:
        >>> try:
        ...     client.delete("absent")
        ... except tdserve.NameNotFoundError:
        ...     print("already gone")
        already gone
    """


class VersionConflictError(Error):
    """The name does not have the version that the call expected, so the server changed nothing.

    Example:
        >>> remote = client.put("config", {"seed": 1})
        >>> try:
        ...     client.put("config", {"seed": 2}, expected_version=0)
        ... except tdserve.VersionConflictError:
        ...     print("someone else was first")
        someone else was first
    """


class LeaseLostError(Error):
    """A lease on a queue's rows has ended, so the call changed nothing. Others may have the rows.

    It was not renewed in time, passed its `max_hold` or was given back, or the server restarted.

    Example:
        >>> import time
        >>> queue = client.queue("jobs", key="id")
        >>> rows = queue.append({"id": [1]})
        >>> work = queue.take(1, max_hold=0.01)
        >>> time.sleep(0.02)
        >>> try:
        ...     work.ack()
        ... except tdserve.LeaseLostError:
        ...     print("too late")
        too late
    """


class EndOfQueueError(Error, EOFError):
    """The queue is finished, and no row that is left could become ready for this consumer.

    Example:
        >>> queue = client.queue("jobs", key="id")
        >>> queue.finish()
        >>> try:
        ...     queue.take(1)
        ... except tdserve.EndOfQueueError:
        ...     print("done")
        done
    """


class ReadOnlyError(Error):
    """A write went through a view. Write to the name, or to a snapshot of the view.

    Example:
        >>> view = client.put("batch", {"a": 1, "b": 2}).select("a")
        >>> try:
        ...     view["a"] = 3
        ... except tdserve.ReadOnlyError:
        ...     print("a view is read-only")
        a view is read-only
    """


class ResourceExhaustedError(Error):
    """The call would exceed the server's memory budget or one of its limits. Nothing changed.

    Example:
        >>> with tdserve.local_server(max_bytes="1MiB") as server:
        ...     try:
        ...         tdserve.connect(server.address).put("large", {"x": torch.zeros(1_000_000)})
        ...     except tdserve.ResourceExhaustedError:
        ...         print("no room")
        no room
    """


class UnavailableError(Error, ConnectionError):
    """The server could not be reached within the client's `retry_for` seconds.

    A write that ends this way was applied once or not at all.

    Example:
        >>> with tdserve.local_server() as server:
        ...     client = tdserve.connect(server.address, retry_for=0)
        >>> try:
        ...     client.list()
        ... except tdserve.UnavailableError:
        ...     print("the server has stopped")
        the server has stopped
    """


class DeadlineExceededError(Error, TimeoutError):
    """The call ran out of time, or made no progress for the client's `idle_timeout` seconds.

    A `take`, or a write to a full queue, whose own `timeout` passes has changed nothing. Any other
    write that ends this way was applied once or not at all.

    Example:
        >>> try:
        ...     client.wait("policy", timeout=0.01)
        ... except tdserve.DeadlineExceededError:
        ...     print("not published yet")
        not published yet
    """


class UnknownOutcomeError(Error):
    """A retried write may or may not have been applied. Read the name to find out which.

    The server restarted between the attempts, or no longer has its reply to the first.

    Example:
        >>> try:
        ...     row_count = client.append("log", {"step": torch.tensor([7])}).row_count
        ... except tdserve.UnknownOutcomeError:
        ...     row_count = len(client["log"])
        >>> row_count
        1
    """


class AccessDeniedError(Error, PermissionError):
    """The token or the certificate is missing or unknown, or a write used a read-only token.

    Example:
        >>> import pathlib, secrets
        >>> size = pathlib.Path("tokens").write_text(f"read-write {secrets.token_hex()}")
        >>> with tdserve.local_server(auth_tokens="tokens") as server:
        ...     try:
        ...         tdserve.connect(server.address).list()
        ...     except tdserve.AccessDeniedError:
        ...         print("it needs a token")
        it needs a token
    """


class CheckpointError(Error):
    """The server has no data folder, or cannot write to it.

    Example:
        >>> try:
        ...     client.checkpoint()
        ... except tdserve.CheckpointError:
        ...     print("start the server with --data-dir")
        start the server with --data-dir
    """


class LogError(Error):
    """The server's write-ahead log cannot take this write, as on a full disk. Nothing has changed.

    Reads go on, and writes are accepted again once the disk works.

    Example:
        >>> try:
        ...     remote = client.put("batch", {"x": torch.zeros(3)})
        ... except tdserve.LogError:
        ...     print(client.status().log_error)
    """


class ForkError(Error, RuntimeError):
    """This process was forked while gRPC could not be stopped, so it cannot make calls.

    A fork normally stops gRPC first. It cannot if another library in the parent keeps gRPC running,
    if another thread's call goes on for five more seconds, or on a system other than Linux. The
    message says which. Start workers with "spawn" or "forkserver" then.

    Example:
        >>> import multiprocessing
        >>> remote = client.put("batch", {"x": torch.zeros(3)}, batch_size=[3])
        >>> with multiprocessing.get_context("spawn").Pool(1) as pool:
        ...     pool.apply(len, [remote])
        3
    """


# Whatever a call may raise. Its first one reads the files of the credentials.
CALL_FAILURES = (Error, LookupError, OSError, RuntimeError, TypeError, ValueError)

_BY_REASON: dict[str, type[Exception]] = {
    "KEY_NOT_FOUND": KeyError,
    "KEY_CONFLICT": KeyError,
    "NAME_NOT_FOUND": NameNotFoundError,
    "INDEX_OUT_OF_RANGE": IndexError,
    "INVALID_VALUE": ValueError,
    "WRONG_TYPE": TypeError,
    "INCOMPATIBLE": RuntimeError,
    "LOCKED": RuntimeError,
    "UNKNOWN_OUTCOME": UnknownOutcomeError,
    "UNAUTHENTICATED": AccessDeniedError,
    "PERMISSION_DENIED": AccessDeniedError,
    "CHECKPOINT_FAILED": CheckpointError,
    "LOG_FAILED": LogError,
    "LEASE_LOST": LeaseLostError,
    "END_OF_QUEUE": EndOfQueueError,
    "READ_ONLY": ReadOnlyError,
    "VERSION_CONFLICT": VersionConflictError,
}

_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]
_BY_CODE: dict[int, type[Exception]] = {
    grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]: ResourceExhaustedError,
    grpc.StatusCode.DEADLINE_EXCEEDED.value[0]: DeadlineExceededError,
}


def from_rpc_error(error: grpc.RpcError, address: str) -> Exception:
    trailers: Any = error.trailing_metadata() or ()
    reason = dict(tuple(trailers)).get("tdserve-reason", "")
    return from_status(error.code().value[0], reason, error.details() or "", address)


def from_status(code: int, reason: str, text: str, address: str) -> Exception:
    """Returns the exception that stands for a failed call."""
    kind = _BY_REASON.get(reason)
    if kind is None and code == _UNAVAILABLE:
        return UnavailableError(f"the server at {address} is unavailable: {text}")
    return (kind or _BY_CODE.get(code, Error))(text)
