"""Client for tdserve, a server that keeps TensorDicts in GPU memory."""

from tdserve._client import Client, MemoryUse, ServerStatus, connect
from tdserve._errors import (
    DeadlineExceededError,
    Error,
    ForkError,
    NameNotFoundError,
    ReadOnlyError,
    ResourceExhaustedError,
    UnavailableError,
    VersionConflictError,
)
from tdserve._groups import Groups
from tdserve._keys import KeysView
from tdserve._remote import RemoteTensorDict, group_by

__all__ = [
    "Client",
    "DeadlineExceededError",
    "Error",
    "ForkError",
    "Groups",
    "KeysView",
    "MemoryUse",
    "NameNotFoundError",
    "ReadOnlyError",
    "RemoteTensorDict",
    "ResourceExhaustedError",
    "ServerStatus",
    "UnavailableError",
    "VersionConflictError",
    "connect",
    "group_by",
]
