"""Small calls from Python: alone, in a pipeline, beside others, and from many clients."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import redis
import torch

import tdserve
from tests.benchmarks import peers
from tests.benchmarks.programs import HOST, TRANSPORTS, server
from tests.benchmarks.report import Figure, Row
from tests.benchmarks.workloads import MIB, median_ms, serving


def in_a_pipeline(client, remote):
    with client.pipeline() as calls:
        pending = [calls.get(remote, "x") for _ in range(100)]
    return [each.result() for each in pending]


def in_a_redis_pipeline(store):
    with store.pipeline(transaction=False) as calls:
        for _ in range(100):
            calls.get("x")
        return calls.execute()


def one_by_one(remote):
    return [remote.get("x") for _ in range(100)]


def tiny(device):
    with serving(device) as client, peers.redis_server() as port:
        client.put("td", {"x": torch.arange(12)})
        store = redis.Redis(HOST, port, single_connection_client=True)
        store.set("x", bytes(96))
        for transport in TRANSPORTS:
            with tdserve.connect(client.address, transport=transport) as own:
                remote, work = own["td"], f"Python tiny get, {transport}"
                get = partial(remote.get, "x")
                assert all(x.tolist() == [*range(12)] for x in [get(), *in_a_pipeline(own, remote)])
                if transport == "grpc":
                    yield beside_an_empty_call(work, get)
                    continue
                ours, theirs = median_ms(get, partial(store.get, "x"), calls=400)
                yield Row(work, ours, "Redis GET", theirs, 1.5)
                ours, theirs, in_redis = median_ms(
                    partial(in_a_pipeline, own, remote),
                    partial(one_by_one, remote),
                    partial(in_a_redis_pipeline, store),
                    calls=4,
                )
                work = f"Python 100 tiny gets in a pipeline, {transport}"
                yield Row(work, ours, "one by one", theirs, 1 / 5)
                yield Row(work, ours, "Redis pipeline", in_redis)


def beside_an_empty_call(work, get):
    with (
        server("tdserve_bench", "--serve-empty-calls") as address,
        grpc.insecure_channel(address) as channel,
    ):
        empty_call = channel.unary_unary("/tdserve.v1.TensorDictService/Renew")
        ours, theirs = median_ms(get, partial(empty_call, b""), calls=400)
    return Row(work, ours, "empty gRPC call", theirs, 1.5)


def p99_ms(call):
    """Of a call that is made once a millisecond."""
    times = []
    for _ in range(1000):
        time.sleep(0.001)
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return sorted(times)[990]


def tail(device):
    large, has_ended = {"x": torch.ones(64 * MIB)}, threading.Event()
    with serving(device) as client, ThreadPoolExecutor() as threads:
        get = partial(client.put("tiny", {"x": torch.arange(12)}).get, "x")

        def transfer():
            while not has_ended.is_set():
                client.put("large", large).fetch()

        bulk = threads.submit(transfer)
        try:
            ours = Figure.median_of([p99_ms(get) for _ in range(5)])
        finally:
            has_ended.set()
        bulk.result()
    work = "Python tiny get, p99, beside the same client's bulk transfers"
    yield Row(work, ours, "the target", Figure(3), 1)


def clients(device):
    """Each client has a thread. As processes, 64 would hold 64 copies of torch."""
    data = {"x": torch.ones(4 * MIB)}
    with serving(device) as first, ThreadPoolExecutor(64) as threads, contextlib.ExitStack() as own:
        connected = [own.enter_context(tdserve.connect(first.address)) for _ in range(64)]

        def round_trips(number, count):
            for _ in range(count):
                connected[number].put(str(number), data).fetch()

        def shared_by(count):
            list(threads.map(round_trips, range(count), [64 // count] * count))

        times = median_ms(*(partial(shared_by, count) for count in (1, 8, 64)), rounds=5)
    for label, ours in zip(["1 client", "8 clients", "64 clients"], times, strict=True):
        work = f"Python, 64 puts and gets of 16 MiB, by {label}"
        yield Row(work, ours, "the best of the three", min(times), 1.25)
