"""Redoing the write-ahead log, beside reading it and beside Redis loading the same writes."""

import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import partial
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


@dataclass
class Log:
    """So many appends of the same rows."""

    count: int
    label: str
    rows: dict[str, torch.Tensor]
    to_replay: bool = False
    text: str = ""  # For each row.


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


def redo_ms(folder, device, row_count):
    """As the server reports it, which leaves out loading libtorch."""
    make_cold(folder)
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        assert len(client["rows"]) == row_count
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
    """Returns how many rows it had."""
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        append = partial(client.append, "rows")
        if log.to_replay:
            append = client.replay("rows", max_rows=10**6).append
        rows = log.rows | ({"text": [log.text] * len(log.rows["obs"])} if log.text else {})
        row_count = [append(rows).row_count for _ in range(log.count)][-1]
    server.kill()
    return row_count


def fill_redis(log, folder):
    folder.mkdir()
    port = free_port()
    fields = as_fields(log.rows) | ({"text": log.text * len(log.rows["obs"])} if log.text else {})
    with redis_on(folder, port, "Ready to accept"), redis.Redis(programs.HOST, port) as store:
        for _ in range(log.count):
            store.xadd("rows", fields)


def recovery(device):
    for log in [
        Log(256, "of 4 MiB", {"obs": torch.rand(1024, 1024)}),
        Log(50_000, "of 8 rows", small_rows()),
        Log(400_000, "of 8 rows", small_rows()),  # Where a checkpoint cuts the log by default.
        Log(50_000, "to a replay buffer", small_rows(), to_replay=True),
        Log(50_000, "with strings", small_rows(), text="left"),  # Which are redone singly.
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            crashed, copy, of_redis = (Path(scratch, name) for name in ["ours", "copy", "redis"])
            row_count = crash_after(log, crashed, device)
            fill_redis(log, of_redis)
            rounds = []
            for _ in range(ROUNDS):
                shutil.copytree(crashed, copy)
                rounds.append([read_ms(copy), redo_ms(copy, device, row_count), redis_ms(of_redis)])
                shutil.rmtree(copy)
        read, ours, theirs = map(Figure.median_of, zip(*rounds, strict=True))
        work = f"Recovery of {log.count:,} appends {log.label}"
        yield Row(work, ours, "reading the log", read, 2)
        yield Row(work, ours, "Redis loading its file", theirs)
