"""One client's share of a busy server: every kind of call, with some refused and some cut off."""

import contextlib
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch
from tensordict import TensorDict

import tdserve
from tdserve._codec._encode import Encoded
from tdserve._proto import service as pb
from tests.support.values import jagged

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


def mixed_calls(address, seed, rounds):
    """The server must have a data folder, and hold LARGE as "large"."""
    choices = random.Random(seed)
    batch = {"uid": ["a", "b"], "tokens": jagged([1], [2, 3]), "obs.x": torch.ones(2, 1000)}
    with tdserve.connect(address) as client:
        for _ in range(rounds):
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


def run_clients(address, seeds, rounds=25):
    """Runs `mixed_calls` for all of the seeds at once."""
    with ThreadPoolExecutor(len(seeds)) as pool:
        list(pool.map(lambda seed: mixed_calls(address, seed, rounds), seeds))


def holds_nothing(server):
    metrics = server.metrics()
    held = r"tdserve_(memory_used|names|results|waiters|uploads|downloads|pinned)"
    return not any(value for series, value in metrics.items() if re.match(held, series))
