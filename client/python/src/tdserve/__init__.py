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

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tdserve._client import Appended, Client, connect
from tdserve._errors import (
    AccessDeniedError,
    CheckpointError,
    DeadlineExceededError,
    EndOfQueueError,
    Error,
    ForkError,
    LeaseLostError,
    LogError,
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
from tdserve._pipeline import PendingCall, Pipeline
from tdserve._queues._conditions import Column, Condition, col, has
from tdserve._queues._counts import ConsumerCounts, QueueCounts
from tdserve._queues._queue import Queue
from tdserve._queues._work import Work
from tdserve._replay import Replay, ReplayCounts, SampleInfo
from tdserve._status import Checkpointed, MemoryUse, ServerStatus
from tdserve._weights._catalog import WeightsVersion

__version__ = "0.2.0"

__all__ = [
    "AccessDeniedError",
    "Appended",
    "CheckpointError",
    "Checkpointed",
    "Client",
    "Column",
    "Condition",
    "ConsumerCounts",
    "DeadlineExceededError",
    "EndOfQueueError",
    "Error",
    "ForkError",
    "Groups",
    "KeysView",
    "LeaseLostError",
    "LocalServer",
    "LogError",
    "MemoryUse",
    "NameNotFoundError",
    "PendingCall",
    "Pipeline",
    "Queue",
    "QueueCounts",
    "ReadOnlyError",
    "RemoteTensorDict",
    "Replay",
    "ReplayCounts",
    "ResourceExhaustedError",
    "SampleInfo",
    "ServerStatus",
    "UnavailableError",
    "UnknownOutcomeError",
    "UpdatedRows",
    "VersionConflictError",
    "WeightsVersion",
    "Work",
    "col",
    "connect",
    "group_by",
    "has",
    "local_server",
]

if TYPE_CHECKING:
    from tdserve import aio as aio
    from tdserve import dcp as dcp
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports these on first use: `dcp` takes a second, and only `aio` needs greenlet."""
        if name not in ("aio", "dcp"):
            raise AttributeError(f"module 'tdserve' has no attribute {name!r}")
        return importlib.import_module(f"tdserve.{name}")
