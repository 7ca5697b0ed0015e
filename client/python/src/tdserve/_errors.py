"""Exceptions. A failure that the tensordict library has too is raised as the same built-in type."""

from typing import Any

import grpc


class Error(Exception):
    """The base of the failures that a local tensordict cannot have."""


class NameNotFoundError(Error, KeyError):
    """The server holds no such name, or the result has expired."""


class VersionConflictError(Error):
    """The stored version is not the expected one."""


class ReadOnlyError(Error):
    """A write went through a view."""


class ResourceExhaustedError(Error):
    """The call would exceed the server's memory budget or one of its limits."""


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached."""


class DeadlineExceededError(Error, TimeoutError):
    """The call ran out of time."""


class UnknownOutcomeError(Error):
    """A retried write may have been applied: the server restarted, or has dropped its reply."""


class AccessDeniedError(Error, PermissionError):
    """The token or the certificate is missing or unknown, or the token is read-only."""


class CheckpointError(Error):
    """The server has no data folder, or cannot write to it."""


class ForkError(Error, RuntimeError):
    """gRPC cannot be used in a process that was forked after gRPC had started."""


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
    "READ_ONLY": ReadOnlyError,
    "VERSION_CONFLICT": VersionConflictError,
}

_BY_CODE: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def from_rpc_error(error: grpc.RpcError, address: str) -> Exception:
    """Returns the exception that stands for a failed call."""
    trailers: Any = error.trailing_metadata() or ()
    kind = _BY_REASON.get(dict(trailers).get("tdserve-reason", ""))
    if kind is None and error.code() == grpc.StatusCode.UNAVAILABLE:
        return UnavailableError(f"the server at {address} is unavailable: {error.details()}")
    return (kind or _BY_CODE.get(error.code(), Error))(error.details())
