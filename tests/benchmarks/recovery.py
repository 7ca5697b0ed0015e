"""Redoing the write-ahead log, beside reading it and beside Redis loading the same writes."""

import os
import re
import shutil
import tempfile
import time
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


def crash_after_appends(folder, device, rows, count, *, to_replay):
    """Returns how many rows it had."""
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        replay = client.replay("rows", max_rows=10**6) if to_replay else None
        for _ in range(count):
            done = replay.append(rows) if to_replay else client.append("rows", rows)
    server.kill()
    return done.row_count


def fill_redis(folder, rows, count):
    folder.mkdir()
    port, fields = free_port(), as_fields(rows)
    with redis_on(folder, port, "Ready to accept"), redis.Redis(programs.HOST, port) as store:
        for _ in range(count):
            store.xadd("rows", fields)


def recovery(device):
    for label, rows, count, to_replay in [
        ("4 MiB", {"obs": torch.rand(1024, 1024)}, 256, False),
        ("8 rows", small_rows(), 50_000, False),
        ("8 rows", small_rows(), 400_000, False),  # Where a checkpoint cuts the log by default.
        ("8 rows to a replay buffer", small_rows(), 50_000, True),  # Which are redone singly.
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            crashed, copy, of_redis = (Path(scratch, name) for name in ["ours", "copy", "redis"])
            row_count = crash_after_appends(crashed, device, rows, count, to_replay=to_replay)
            fill_redis(of_redis, rows, count)
            rounds = []
            for _ in range(ROUNDS):
                shutil.copytree(crashed, copy)
                rounds.append([read_ms(copy), redo_ms(copy, device, row_count), redis_ms(of_redis)])
                shutil.rmtree(copy)
        read, ours, theirs = map(Figure.median_of, zip(*rounds, strict=True))
        work = f"Recovery of {count:,} appends of {label}"
        yield Row(work, ours, "reading the log", read, 2)
        yield Row(work, ours, "Redis loading its file", theirs)
