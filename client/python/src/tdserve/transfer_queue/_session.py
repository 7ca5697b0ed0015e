"""This process's connection, and the beginning and end of a run.

TransferQueue's processes find each other through Ray, and its data lives as long as the job. Here
they find the server through environment variables, and the server outlives the job. So the process
that passes a configuration to `init`, which in verl is the trainer alone, owns the run: it claims
the namespace, which no other run may be using, and deletes all of it in `close`.
"""

import contextlib
import dataclasses
import os
import shlex
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tdserve import aio
from tdserve._errors import NameNotFoundError, ResourceExhaustedError, VersionConflictError
from tdserve.aio._runner import run
from tdserve.transfer_queue._partitions import Partitions

_NAMESPACE_VARIABLE = "TDSERVE_TRANSFER_QUEUE_NAMESPACE"
_DEFAULT_NAMESPACE = "transfer_queue"

_Result = TypeVar("_Result")
_Config = TypeVar("_Config", bound=Mapping[str, Any] | None)


@dataclasses.dataclass
class _Session:
    partitions: Partitions
    owner_pid: int | None = None  # A forked child does not own its parent's run.


_lock = threading.Lock()  # Guards the making of a session. No call is made under it.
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
            # This client waits on the event loop inside `run_async`, and blocks anywhere else.
            _current = _Session(Partitions(aio.connect()._blocking, namespace))
        return _current


def partitions() -> Partitions:
    return _session().partitions


async def run_async(operation: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs `operation(partitions(), *arguments)`, which holds no thread while it waits."""
    return await run(operation, partitions(), *arguments)


def init(conf: _Config | None = None) -> _Config | None:
    """Joins a run or, with `conf`, begins one. Returns `conf`.

    The server's address and the credentials come from the variables that `tdserve.connect` reads.
    Runs that share a server each need their own TDSERVE_TRANSFER_QUEUE_NAMESPACE. Without `conf`
    this makes no call, and the other functions do it by themselves.

    Args:
        conf: TransferQueue's configuration. Its settings are for parts that do not exist here.

    Raises:
        RuntimeError: There is a `conf`, and the namespace has keys, or a run that has not closed.

    Example:
        >>> tq.init({"enable": True})
        {'enable': True}
    """
    session = _session()
    if conf is None or session.owner_pid == os.getpid():
        return conf
    if (conf.get("metrics") or {}).get("enabled"):
        warnings.warn(
            "transfer_queue.metrics has no effect; start tdserve with --metrics-listen",
            stacklevel=2,
        )
    _claim(session.partitions)
    session.owner_pid = os.getpid()
    return conf


def _claim(partitions: Partitions) -> None:
    """Keys alone do not show another run, which has none while it loads its models."""
    names, claim = partitions.names(), partitions.claim_name
    if not any(map(partitions.count, names)):
        with contextlib.suppress(VersionConflictError):
            run_id = uuid.uuid4().hex
            partitions.client.put(claim, {"id": run_id}, expected_version=0)
            partitions.run_id = run_id
            return
    stored = [claim] if claim in partitions.client else []
    command = shlex.join(["tdctl", "rm", "--", *stored, *map(partitions.name_of, names)])
    raise RuntimeError(
        f"the namespace {partitions.namespace!r} at {partitions.client.address} belongs to another "
        f"run. Set {_NAMESPACE_VARIABLE} to a name for this run or, if that one has ended, remove "
        f"it with: {command}"
    )


def _end_run(partitions: Partitions) -> None:
    # A job that hung may get here after its claim was removed and the next job has begun.
    if partitions.claimed_by() not in (partitions.run_id, None):
        return
    # From here on no process of this run makes a partition, and still no other run can begin.
    with contextlib.suppress(ResourceExhaustedError):  # A full server needs the deletion most.
        partitions.client.put(partitions.claim_name, {"id": f"{partitions.run_id} is ending"})
    partitions.delete_all()
    with contextlib.suppress(NameNotFoundError):
        partitions.client.delete(partitions.claim_name)


def close() -> None:
    """Disconnects. In the process that gave `init` a `conf`, it first deletes every partition.

    It deletes nothing if another run has claimed the namespace since.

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
            _end_run(session.partitions)
    finally:
        session.partitions.client.close()


def get_metrics_endpoint() -> None:
    """Returns None, as TransferQueue does without metrics. The server has `--metrics-listen`.

    Example:
        >>> tq.get_metrics_endpoint() is None
        True
    """
