"""Many small writes, and many clients."""

import multiprocessing
import os
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from tensordict import TensorDict

import tdserve
from tests.support.mixed_calls import LARGE, holds_nothing, run_clients
from tests.support.processes import Server, eventually
from tests.support.values import assert_same

CLIENTS = 64


def test_sampling_after_a_put_and_after_many_appends(scaled):
    torch.manual_seed(0)
    appends, each = 1000, max(int(1000 * scaled.scale), 2)
    count = appends * each
    offsets = torch.nn.functional.pad(torch.randint(1, 65, (count,)).cumsum(0), (1, 0))
    tokens, obs = torch.randint(50_000, (int(offsets[-1]),)), torch.rand(count, 64)

    def rows(start, stop):
        own = offsets[start : stop + 1]
        ragged = torch.nested.nested_tensor_from_jagged(tokens[own[0] : own[-1]], own - own[0])
        return TensorDict(obs=obs[start:stop], tokens=ragged, batch_size=[stop - start])

    with scaled.serving() as (_, client):
        client.put("one put", rows(0, count))
        for start in range(0, count, each):
            client.append("1,000 appends", rows(start, start + each))
        for name in client:
            remote = client[name]
            for seed in range(20):
                sample, ids = remote.sample(256, seed=seed, return_ids=True)
                assert_same(sample["obs"], obs[ids])
                expected = [tokens[offsets[i] : offsets[i + 1]] for i in ids]
                assert_same(sample["tokens"].unbind(), expected)
            seconds = timeit.repeat(partial(remote.sample, 256), number=1, repeat=200)
            print(f"256 of {count:,} rows after {name}: {statistics.median(seconds) * 1000:.2f} ms")


def test_64_mixed_clients_with_cancellations_leave_nothing_behind(scaled, tmp_path):
    flags = ["--device", scaled.device, "--data-dir", tmp_path, "--metrics-listen=127.0.0.1:0"]
    processes = min(len(os.sched_getaffinity(0)), 8)
    rounds = max(int(50 * scaled.scale), 3)
    with Server(*flags) as server, tdserve.connect(server.address) as client:
        client.put("large", LARGE)
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            shares = [range(first, CLIENTS, processes) for first in range(processes)]
            list(pool.map(partial(run_clients, server.address, rounds=rounds), shares))
        assert client["buffer"].row_ids.stop == CLIENTS * rounds * 2
        assert len(client["queue"]) == 0
        assert_same(client["large"].fetch(), LARGE)
        for name in client:
            client.delete(name)
        eventually(lambda: holds_nothing(server))
        assert server.metrics()['tdserve_failures_total{code="INTERNAL"}'] == 0
