"""A server of a program's own, as a child process."""

import atexit
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from datetime import timedelta
from typing import Any

from tdserve._errors import Error

_READY = "listening on "
_WARNING = " warning: "
_MAX_QUOTED_LINES = 10
_DURATIONS = ("_grace", "_interval", "_timeout", "_ttl")  # How the names of such flags end.


class LocalServer:
    """A running child process, made by `local_server`. Leaving a `with` block stops it.

    Attributes:
        address: Where it listens, to pass to `connect`.
        pid: Its process id.

    Example:
        >>> with tdserve.local_server() as server:
        ...     server.address.startswith("127.0.0.1:")
        True
    """

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self._owner = os.getpid()
        self._final_log: str | None = None
        # A file, because a pipe that nobody reads would fill up and block the server.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # Or interrupting a notebook's cell would end it too.
        )
        self.pid = self._process.pid
        self.address = self._await_address()
        atexit.register(self.stop)

    def log(self) -> str:
        """Returns what the server has logged so far. It still works after the server has stopped.

        Example:
            >>> with tdserve.local_server("cpu") as server:
            ...     "error" in server.log()
            False
        """
        if self._final_log is not None:
            return self._final_log
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def stop(self) -> None:
        """Stops the server and waits for it. A server with a `data_dir` saves a last checkpoint.

        It does nothing the second time, or in a forked process.

        Raises:
            Error: The server, or its last checkpoint, has failed.

        Example:
            >>> server = tdserve.local_server()
            >>> server.stop()
        """
        if self._final_log is not None or os.getpid() != self._owner:
            return
        self._process.terminate()
        status = self._collect()
        atexit.unregister(self.stop)
        if status != 0:
            raise Error(f"the local server has failed, with status {status}:\n{self._last_lines()}")

    def __enter__(self) -> "LocalServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a LocalServer cannot be pickled; pass its address, or a client")

    def __repr__(self) -> str:
        return f"LocalServer(address={self.address!r}, pid={self.pid})"

    def _await_address(self) -> str:
        assert self._process.stdout is not None
        line = ""
        try:
            with self._process.stdout:
                line = self._process.stdout.readline()
        finally:
            if not line.startswith(_READY):  # It has ended, or the wait was interrupted.
                self._process.kill()
                self._collect()
        if not line.startswith(_READY):
            raise Error(f"the local server did not start:\n{self._last_lines() or line}")
        return line.removeprefix(_READY).strip()

    def _collect(self) -> int:
        status = self._process.wait()
        self._final_log = self.log()
        self._log.close()
        return status

    def _last_lines(self) -> str:
        return "\n".join(self.log().splitlines()[-_MAX_QUOTED_LINES:])


def local_server(
    device: object = "auto", *, max_bytes: float | str | None = None, **flags: object
) -> LocalServer:
    """Starts a server on a free loopback port, and returns once it is ready.

    The server runs until it is stopped or this process ends, even by `kill -9`. The program is the
    one in the package tdserve-server, or else the `tdserve` on the PATH. It ignores the TDSERVE_*
    variables, which describe some other server.

    Args:
        device: "cpu", "cuda:N", a torch.device, or "auto" for the first GPU if there is one. "auto"
            warns if there is one that cannot be used.
        max_bytes: The budget for tensors, as a count or such as "8GiB". By default it is 4/5 of a
            GPU, or half of the host's memory. Memory is taken only as it is needed.
        **flags: Any other flag of `tdserve --help`, such as `data_dir="runs/1"`. A duration is in
            seconds, or a timedelta, or such as "5m".

    Raises:
        Error: No server is installed, or it cannot start. The message gives the cause.

    Example:
        >>> with tdserve.local_server(max_bytes="1GiB") as server:
        ...     client = tdserve.connect(server.address)
        ...     client.put("weights", {"bias": torch.zeros(3)})["bias"]
        tensor([0., 0., 0.])
    """
    defaults = {"listen": "127.0.0.1:0", "parent_pid": os.getpid()}
    flags = {**defaults, "device": device, "max_bytes": max_bytes, **flags}
    arguments = [_as_flag(name, value) for name, value in flags.items() if value is not None]
    variables = {name: text for name, text in os.environ.items() if not name.startswith("TDSERVE_")}
    if importlib.util.find_spec("tdserve_server") is not None:
        # The package's launcher must find the modules that this process does, and no others.
        variables |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"}
        program = [sys.executable, "-m", "tdserve_server"]
    elif found := shutil.which("tdserve"):
        variables.pop("PYTHONPATH", None)  # It has an environment, and a torch, of its own.
        program = [found]
    else:
        raise Error("no server is installed: install tdserve-server, or put tdserve on the PATH")
    server = LocalServer([*program, *arguments], variables)
    for line in server.log().splitlines():
        if _WARNING in line:
            warnings.warn(line.partition(_WARNING)[2], RuntimeWarning, stacklevel=2)
    return server


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int | float) and name.endswith(_DURATIONS):
        value = f"{value:f}s"
    elif isinstance(value, float) and value.is_integer():  # Such as 8e9.
        value = int(value)
    return f"--{name.replace('_', '-')}={value}"
