"""The write-ahead log, beside Redis's append-only file with the same sync policy."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import redis
import torch

import tdserve
from tests.benchmarks import peers
from tests.benchmarks.programs import HOST
from tests.benchmarks.report import Figure, Row
from tests.benchmarks.workloads import MIB, median_ms
from tests.support.processes import WITH_METRICS, Server

WRITERS = 16
REDIS_POLICY = {"log": "everysec", "sync": "always"}


def start(folder, device, durability):
    flags = [f"--durability={durability}", "--checkpoint-interval=0", "--max-log-bytes=8GiB"]
    return Server("--device", device, "--data-dir", folder, WITH_METRICS, *flags)


def small_rows():
    return {"obs": torch.rand(8, 32), "action": torch.arange(8), "reward": torch.rand(8)}


def appends(device):
    rows = small_rows()

    def to_redis(store):
        fields = {key: tensor.numpy().data.cast("B") for key, tensor in rows.items()}
        store.xadd("rows", fields, maxlen=12_500)

    with contextlib.ExitStack() as running, ThreadPoolExecutor(WRITERS) as threads:
        servers, ours, theirs = {}, {}, {}
        for mode in ["checkpoint", "log", "sync"]:
            folder = running.enter_context(tempfile.TemporaryDirectory())
            servers[mode] = running.enter_context(start(folder, device, mode))
            client = running.enter_context(tdserve.connect(servers[mode].address))
            ours[mode] = partial(client.append, "rows", rows, max_rows=100_000)
            port = running.enter_context(peers.redis_server(REDIS_POLICY.get(mode)))
            theirs[mode] = partial(to_redis, redis.Redis(HOST, port))

        times = median_ms(*ours.values(), *theirs.values(), rounds=100, calls=100)
        without, log, sync, redis_without, redis_log, redis_sync = times
        work = "Python append of 8 rows"
        yield Row(f"{work}, `log`", log, "`checkpoint`", without, 1.2)
        yield Row(f"{work}, `checkpoint`", without, "Redis XADD, not saved", redis_without)
        yield Row(f"{work}, `log`", log, "Redis XADD, `everysec`", redis_log)
        yield Row(f"{work}, `sync`", sync, "Redis XADD, `always`", redis_sync)

        def by_all(append):
            list(threads.map(lambda _: [append() for _ in range(20)], range(WRITERS)))

        before = servers["sync"].metrics()
        together = median_ms(partial(by_all, ours["sync"]), partial(by_all, theirs["sync"]))
        after = servers["sync"].metrics()
    work = f"Python 320 such appends by {WRITERS} threads, `sync`"
    yield Row(work, together[0], "Redis XADD, `always`", together[1])
    syncs, writes = (
        Figure(after[series] - before[series])
        for series in ["tdserve_log_syncs_total", "tdserve_log_writes_total"]
    )
    yield Row(f"Syncs for those {WRITERS} threads", syncs, "their writes", writes, unit="")


def drop_from_page_cache(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def discard(path):
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(MIB)
        while file.readinto(buffer):
            pass


def keep(path):
    """NumPy asks for huge pages, as the server does."""
    return np.fromfile(path, np.uint8)


def read_ms(folder, read):
    drop_from_page_cache(folder)
    start_time = time.perf_counter()
    for path in folder.glob("log-*"):
        read(path)
    return (time.perf_counter() - start_time) * 1000


def redo_ms(folder, device, row_count):
    """As the server reports it, which leaves out loading libtorch."""
    drop_from_page_cache(folder)
    server = start(folder, device, "log")
    with tdserve.connect(server.address) as client:
        assert len(client["rows"]) == row_count
    server.kill()
    amount, unit = re.search(r"of log in ([\d.]+)(m?s)", server.log()).groups()
    return float(amount) * (1000 if unit == "s" else 1)


def recovery(device):
    for label, rows, count in [
        ("4 MiB", {"obs": torch.rand(1024, 1024)}, 256),
        ("8 rows", small_rows(), 50_000),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            crashed, copy = Path(scratch, "crashed"), Path(scratch, "copy")
            server = start(crashed, device, "log")
            with tdserve.connect(server.address) as client:
                row_count = [client.append("rows", rows).row_count for _ in range(count)][-1]
            server.kill()
            rounds = []
            for _ in range(5):
                shutil.copytree(crashed, copy)
                reads = [read_ms(copy, read) for read in (discard, keep)]
                rounds.append([redo_ms(copy, device, row_count), *reads])
                shutil.rmtree(copy)
        ours, discarded, kept = map(Figure.median_of, zip(*rounds, strict=True))
        work = f"Recovery of {count:,} appends of {label}"
        yield Row(work, ours, "reading the log", discarded, 2)
        yield Row(work, ours, "reading it into new memory", kept)
