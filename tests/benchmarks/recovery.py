"""Redoing the write-ahead log, beside reading it and beside Redis loading the same writes."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import redis
import torch

import tdserve
from tests.benchmarks import programs
from tests.benchmarks.durability import as_fields, small_rows, start
from tests.benchmarks.report import Figure, Row
from tests.benchmarks.workloads import MIB
from tests.support.processes import free_port

ROUNDS = 9


def to_table(client, rows, _number):
    client.append("rows", rows)


def to_replay(client, rows, _number):
    client.replay("rows", max_rows=10**6).append(rows)


def to_queue(client, rows, number):
    client.queue("rows", key="id").append(rows | {"id": torch.arange(8) + 8 * number})


@dataclass
class Log:
    """So many appends of the same rows."""

    count: int
    label: str
    rows: dict
    append: Callable = to_table
    at_most: float | None = None  # The target, as a multiple of reading it.


def make_cold(folder):
    """Takes the files out of the page cache, and leaves free memory that has just been used.

    A virtual machine's host may take back what has been free for two seconds. Using that again
    takes ten times as long, which would fall on whichever contender happened to get it.
    """
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    np.ones(2 * sum(path.stat().st_size for path in files) + 256 * MIB, np.uint8)


def read_ms(folder):
    make_cold(folder)
    buffer = bytearray(MIB)
    start_time = time.perf_counter()
    for path in folder.glob("log-*"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return (time.perf_counter() - start_time) * 1000


def state_of(client):
    """The version alone would not show a row that is missing from joined appends."""
    info = client["rows"]._handle.stat()
    return info.version, client.queue("rows").counts().rows if info.is_queue else len(
        client["rows"]
    )


def redo_ms(folder, device, state):
    """As the server reports it, which leaves out loading libtorch."""
    make_cold(folder)
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        assert state_of(client) == state
    server.kill()
    amount, unit = re.search(r"of log in ([\d.]+)(m?s)", server.log()).groups()
    return float(amount) * (1000 if unit == "s" else 1)


def redis_on(folder, port, ready):
    """Like our server here, it never replaces its log by a snapshot."""
    flags = ["--bind", programs.HOST, "--port", str(port), "--save", "", "--dir", folder]
    flags += ["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0"]
    return programs.server("redis-server", *flags, ready=ready)


def redis_ms(folder):
    """As Redis reports it."""
    make_cold(folder)
    with redis_on(folder, free_port(), "DB loaded from append only file:") as seconds:
        return float(seconds.split()[0]) * 1000


def crash_after(log, folder, device):
    """Returns its last state."""
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        for number in range(log.count):
            log.append(client, log.rows, number)
        state = state_of(client)
    server.kill()
    return state


def fill_redis(log, folder):
    folder.mkdir()
    port = free_port()
    texts = {key: "".join(each) for key, each in log.rows.items() if isinstance(each, list)}
    fields = as_fields({key: each for key, each in log.rows.items() if key not in texts}) | texts
    with redis_on(folder, port, "Ready to accept"), redis.Redis(programs.HOST, port) as store:
        for _ in range(log.count):
            store.xadd("rows", fields)


def recovery(device):
    for log in [
        Log(256, "of 4 MiB", {"obs": torch.rand(1024, 1024)}, at_most=2),
        Log(50_000, "of 8 rows", small_rows(), at_most=2),
        # Where a checkpoint cuts the log by default.
        Log(400_000, "of 8 rows", small_rows(), at_most=2),
        Log(50_000, "of 8 rows to a replay buffer", small_rows(), to_replay),
        Log(50_000, "of 8 rows with strings", small_rows() | {"text": ["left"] * 8}),
        Log(2_000, "of 256 KiB to a queue", {"tokens": torch.randint(9999, [8, 4096])}, to_queue),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            crashed, copy, of_redis = (Path(scratch, name) for name in ["ours", "copy", "redis"])
            state = crash_after(log, crashed, device)
            fill_redis(log, of_redis)
            rounds = []
            for _ in range(ROUNDS):
                shutil.copytree(crashed, copy)
                rounds.append([read_ms(copy), redo_ms(copy, device, state), redis_ms(of_redis)])
                shutil.rmtree(copy)
        read, ours, theirs = map(Figure.median_of, zip(*rounds, strict=True))
        work = f"Recovery of {log.count:,} appends {log.label}"
        yield Row(work, ours, "reading the log", read, log.at_most)
        yield Row(work, ours, "Redis loading its file", theirs)
