"""The write-ahead log, beside Redis's append-only file with the same sync policy."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import redis
import torch

import tdserve
from tests.benchmarks import peers
from tests.benchmarks.programs import HOST
from tests.benchmarks.report import Figure, Row
from tests.benchmarks.workloads import median_ms
from tests.support.processes import WITH_METRICS, Server

WRITERS = 16
REDIS_POLICY = {"log": "everysec", "sync": "always"}


def start(folder, device, durability):
    flags = [f"--durability={durability}", "--checkpoint-interval=0", "--max-log-bytes=8GiB"]
    return Server("--device", device, "--data-dir", folder, WITH_METRICS, *flags)


def small_rows():
    return {"obs": torch.rand(8, 32), "action": torch.arange(8), "reward": torch.rand(8)}


def as_fields(rows):
    return {key: tensor.numpy().data.cast("B") for key, tensor in rows.items()}


def appends(device):
    rows = small_rows()

    def to_redis(store):
        store.xadd("rows", as_fields(rows), maxlen=12_500)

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
