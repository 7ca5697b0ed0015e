"""Mixed calls, cancelled uploads and abandoned downloads must leave the process as it was."""

import contextlib
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch
from tensordict import TensorDict

import tdserve
from tdserve._encode import Encoded
from tdserve._proto import service as pb
from tests.support.processes import Server, eventually
from tests.support.values import jagged

ROUNDS = int(os.environ.get("TDSERVE_SOAK_ROUNDS", "4"))
SERVICE = "/tdserve.v1.TensorDictService/"
LARGE = TensorDict(x=torch.zeros(3 << 20))


def break_off(address, choice):
    """Starts a transfer on a connection of its own, and cancels it or drops the connection."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        if choice < 2:
            call = channel.unary_stream(SERVICE + "Fetch")(
                pb.FetchRequest(view={"name": "large"}).SerializeToString()
            )
            next(call)
        else:
            sent, ended = threading.Event(), threading.Event()

            def first_two():
                messages = Encoded(LARGE).messages(pb.PutRequest(name="cut").SerializeToString())
                yield from (next(messages), next(messages))
                sent.set()
                ended.wait()

            call = channel.stream_unary(SERVICE + "Put").future(first_two())
            call.add_done_callback(lambda _: ended.set())
            sent.wait()
        if choice % 2:
            call.cancel()


def mixed_calls(address, seed):
    choices = random.Random(seed)
    batch = {"uid": ["a", "b"], "tokens": jagged([1], [2, 3]), "obs.x": torch.ones(2, 1000)}
    with tdserve.connect(address) as client:
        for _ in range(25):
            client.append("buffer", batch, max_rows=20)
            buffer = client["buffer"]
            buffer.unflatten_keys().split_keys(["obs"])[1].group_by("uid")[1].fetch()
            buffer.update_rows(buffer.sample(2, return_ids=True)[1], {"uid": "c"})
            client.append("queue", batch)
            client["queue"].take(2).get("tokens", as_padded_tensor=True)
            with contextlib.suppress(TimeoutError):
                client.wait("absent", timeout=0.001)
            with contextlib.suppress(RuntimeError):
                client.append("buffer", {"uid": ["wrong keys"]})
            break_off(address, choices.randrange(4))
        client.put("large", LARGE)
        client.checkpoint()


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (
        int(re.search(rf"{f}:\s+(\d+)", status)[1]) for f in ["RssAnon", "Threads"]
    )
    return {"MiB": resident >> 10, "threads": threads, "files": len(os.listdir(f"/proc/{pid}/fd"))}


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_memory_threads_and_descriptors_stay_flat(tmp_path, device):
    # With a fixed threshold glibc returns freed messages, so resident memory shows what is held.
    env = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}
    flags = ["--device", device, "--data-dir", tmp_path, "--metrics-listen=127.0.0.1:0"]
    with Server(*flags, env=env) as server, tdserve.connect(server.address) as client:

        def is_empty():
            metrics = server.metrics()
            held = r"tdserve_(memory_used|names|results|waiters|uploads|downloads|pinned)"
            return not any(value for series, value in metrics.items() if re.match(held, series))

        footprints = []
        for round_number in range(ROUNDS):
            client.put("large", LARGE)
            with ThreadPoolExecutor(4) as pool:
                seeds = range(4 * round_number, 4 * round_number + 4)
                list(pool.map(mixed_calls, [server.address] * 4, seeds))
            for name in client:
                client.delete(name)
            eventually(is_empty)
            footprints.append(footprint(server.process.pid))
        print(footprints)
        # A leak of one chunk, thread or socket for each broken transfer would be a hundred a round.
        for measure, slack in {"MiB": 24, "threads": 8, "files": 4}.items():
            eventually(
                lambda m=measure, s=slack: footprint(server.process.pid)[m] <= footprints[0][m] + s
            )
