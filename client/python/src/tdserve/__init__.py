"""Client for tdserve, a server that keeps TensorDicts in GPU memory.

Start with `connect`, or with `local_server` if you have no server yet. `get`, `remote[key]`,
`fetch`, `to`, `items`, `values`, `pop` and `sample` download data; every other read returns
metadata or another handle.

The examples in this package assume `import tdserve, torch`, and a `client` of an empty server.

Example:
    >>> with tdserve.local_server() as server, tdserve.connect(server.address) as client:
    ...     remote = client.put("batch", {"reward": torch.tensor([1, 2])}, batch_size=[2])
    ...     remote["reward"]
    tensor([1, 2])
"""

from tdserve._client import Appended, Client, connect
from tdserve._errors import (
    AccessDeniedError,
    CheckpointError,
    DeadlineExceededError,
    Error,
    ForkError,
    NameNotFoundError,
    ReadOnlyError,
    ResourceExhaustedError,
    UnavailableError,
    UnknownOutcomeError,
    VersionConflictError,
)
from tdserve._handles._groups import Groups
from tdserve._handles._keys import KeysView
from tdserve._handles._remote import RemoteTensorDict, UpdatedRows, group_by
from tdserve._local_server import LocalServer, local_server
from tdserve._status import Checkpointed, MemoryUse, ServerStatus

__version__ = "0.2.0"

__all__ = [
    "AccessDeniedError",
    "Appended",
    "CheckpointError",
    "Checkpointed",
    "Client",
    "DeadlineExceededError",
    "Error",
    "ForkError",
    "Groups",
    "KeysView",
    "LocalServer",
    "MemoryUse",
    "NameNotFoundError",
    "ReadOnlyError",
    "RemoteTensorDict",
    "ResourceExhaustedError",
    "ServerStatus",
    "UnavailableError",
    "UnknownOutcomeError",
    "UpdatedRows",
    "VersionConflictError",
    "connect",
    "group_by",
    "local_server",
]
