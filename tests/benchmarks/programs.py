"""Starts the benchmarks' other processes."""

import contextlib
import os
import subprocess
import sys

from tests.benchmarks.report import Row
from tests.support.processes import variables_for

# Where servers listen: on loopback, unless two_hosts.py has made another host for them.
HOST = os.environ.get("TDSERVE_BENCH_HOST", "127.0.0.1")
_NETWORK = os.environ.get("TDSERVE_BENCH_NETWORK")
TRANSPORTS = ["direct"] if _NETWORK else ["direct", "shared", "grpc"]


@contextlib.contextmanager
def server(*command, ready="listening on ", env=None):
    """Yields the rest of the line that says that it is ready."""
    if _NETWORK:
        command = ("nsenter", f"--net={_NETWORK}", *command)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=env, **pipes) as running:
        try:
            yield next(line for line in running.stdout if ready in line).partition(ready)[2].strip()
        finally:
            running.terminate()


def rows_from(*command, env=None):
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [Row.from_json(line) for line in done.stdout.splitlines()]


def in_cpp(name, device, **variables):
    return rows_from("tdserve_bench", name, device, env=variables_for(device) | variables)
