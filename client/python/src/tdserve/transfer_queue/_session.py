"""This process's connection, and the beginning and end of a run.

TransferQueue's processes find each other through Ray, and its data lives as long as the job. Here
they find the server through environment variables, and the server outlives the job. So the process
that passes a configuration to `init`, which in verl is the trainer alone, owns the run: it checks
that no other run's keys are there, and deletes its own in `close`.
"""

import dataclasses
import importlib
import os
import shlex
import threading
import warnings
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from tdserve._client import connect
from tdserve.transfer_queue._partitions import Partitions

_NAMESPACE_VARIABLE = "TDSERVE_TRANSFER_QUEUE_NAMESPACE"
_DEFAULT_NAMESPACE = "transfer_queue"

_Result = TypeVar("_Result")
_Config = TypeVar("_Config", bound=Mapping[str, Any] | None)


@dataclasses.dataclass
class _Session:
    blocking: Partitions
    awaitable: Partitions | None = None
    owner_pid: int | None = None  # A forked child does not own its parent's run.


_lock = threading.Lock()  # Guards the making of sessions and clients. No call is made under it.
_current: _Session | None = None


def _forget_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_lock)  # A thread that held it is not in the child.


def _session() -> _Session:
    global _current
    with _lock:
        if _current is None:
            namespace = os.environ.get(_NAMESPACE_VARIABLE) or _DEFAULT_NAMESPACE
            if "/" in namespace or namespace.startswith("~"):  # "a" would contain "a/b".
                raise ValueError(
                    f'{_NAMESPACE_VARIABLE} cannot have a "/" or start with "~", got {namespace!r}'
                )
            _current = _Session(Partitions(connect(), namespace, is_async=False))
        return _current


def blocking() -> Partitions:
    return _session().blocking


def awaitable() -> Partitions:
    session = _session()
    with _lock:
        if session.awaitable is None:
            client = importlib.import_module("tdserve.aio").connect(session.blocking.client.address)
            session.awaitable = Partitions(client, session.blocking.namespace, is_async=True)
        return session.awaitable


def run_blocking(operation: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs an operation on `blocking()`. It uses no event loop, so it also works inside one."""
    try:
        operation.send(None)
    except StopIteration as stop:
        result: _Result = stop.value
        return result
    raise AssertionError("an operation on a blocking client never suspends")


def init(conf: _Config | None = None) -> _Config | None:
    """Joins a run or, with `conf`, begins one. Returns `conf`.

    The server's address and the credentials come from the variables that `tdserve.connect` reads.
    Runs that share a server each need their own TDSERVE_TRANSFER_QUEUE_NAMESPACE. Without `conf`
    this makes no call, and the other functions do it by themselves.

    Args:
        conf: TransferQueue's configuration. Its settings are for parts that do not exist here.

    Raises:
        RuntimeError: There is a `conf`, and the namespace has keys, which this run would train on.

    Example:
        >>> tq.init({"enable": True})
        {'enable': True}
    """
    session = _session()
    if conf is None or session.owner_pid == os.getpid():
        return conf
    partitions = session.blocking
    used = [
        name for name in run_blocking(partitions.names()) if run_blocking(partitions.count(name))
    ]
    if used:
        command = shlex.join(["tdctl", "rm", *map(partitions.name_of, used)])
        raise RuntimeError(
            f"the namespace {partitions.namespace!r} at {partitions.client.address} has another "
            f"run's keys. Set {_NAMESPACE_VARIABLE} to a name for this run or, if that one has "
            f"ended, remove them with: {command}"
        )
    if (conf.get("metrics") or {}).get("enabled"):
        warnings.warn(
            "transfer_queue.metrics has no effect; start tdserve with --metrics-listen",
            stacklevel=2,
        )
    session.owner_pid = os.getpid()
    return conf


def close() -> None:
    """Disconnects. In the process that gave `init` a `conf`, it first deletes every partition.

    Example:
        >>> conf = tq.init({"enable": True})
        >>> meta = tq.kv_put("a", "train", tag={})
        >>> tq.close()
        >>> tq.kv_list()
        {}
    """
    global _current
    with _lock:
        session, _current = _current, None
    if session is None:
        return
    try:
        if session.owner_pid == os.getpid():
            run_blocking(session.blocking.delete_all())
    finally:
        session.blocking.client.close()


def get_metrics_endpoint() -> None:
    """Returns None, as TransferQueue does without metrics. The server has `--metrics-listen`.

    Example:
        >>> tq.get_metrics_endpoint() is None
        True
    """
