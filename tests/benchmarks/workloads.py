"""The Python client against its peers, on the same data. Each workload checks what comes back."""

import contextlib
import time
from functools import partial

import numpy as np
import redis
import tensordict
import torch
from redis.utils import HIREDIS_AVAILABLE
from tensordict import TensorDict, TensorDictStore, lazy_stack

import tdserve
from tests.benchmarks import peers
from tests.benchmarks.programs import HOST, TRANSPORTS, in_cpp, server
from tests.benchmarks.report import Figure, Row
from tests.support.processes import variables_for

MIB = 1 << 20
STORE = "TensorDictStore"
SHARED = "shared-memory TensorDict"


def median_ms(*contenders, rounds=15, calls=1, clock=time.perf_counter):
    """Runs the contenders in turn, once to warm up and then `rounds` times."""
    times = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for samples, contender in zip(times, contenders, strict=True):
            start = clock()
            for _ in range(calls):
                contender()
            samples.append((clock() - start) * 1000 / calls)
    return [Figure.median_of(samples[1:]) for samples in times]


def check_equal(*tensordicts):
    first, *others = (dict(td.items()) for td in tensordicts)
    for other in others:
        assert other.keys() == first.keys()
        assert all(torch.equal(other[key], first[key]) for key in first)


@contextlib.contextmanager
def serving(device):
    command = ["tdserve", "--listen", f"{HOST}:0", "--device", device, "--insecure"]
    with server(*command, env=variables_for(device)) as address, tdserve.connect(address) as client:
        yield client


@contextlib.contextmanager
def on_both(device, td):
    """Yields a client whose name "td" holds `td`, and a TensorDictStore that does too."""
    assert HIREDIS_AVAILABLE
    with serving(device) as client, peers.redis_server() as port:
        store = TensorDictStore.from_tensordict(td, host=HOST, port=port)
        client.put("td", td)
        try:
            yield client, store
        finally:
            store.close()


def transfer(device):
    tensor = torch.randint(2**62, (32 * MIB,)).view(torch.uint8)
    array = tensor.numpy()
    targets = {"direct": (1.1, 1), "shared": (0.5, 1), "grpc": (2.3, None)}
    with contextlib.ExitStack() as running:
        client = running.enter_context(serving(device))
        flight_port = running.enter_context(peers.flight_server())
        others = [
            peers.RawSocket(running.enter_context(server("tdserve_bench", "--serve-raw-socket")), n)
            for n in (256 * MIB, MIB, MIB // 4)
        ]
        others += [peers.Flight(flight_port, size) for size in (MIB // 4, MIB, 4 * MIB)]
        for transport in TRANSPORTS:
            with tdserve.connect(client.address, transport=transport) as own:
                remote = own["td"]
                puts = median_ms(
                    partial(own.put, "td", {"x": tensor}),
                    *(partial(peer.put, array) for peer in others),
                    rounds=9,
                )
                gets = median_ms(partial(remote.get, "x"), *(peer.get for peer in others), rounds=9)
                assert torch.equal(remote["x"], tensor)
            for verb, (ours, *theirs) in [("put", puts), ("get", gets)]:
                work = f"Python {verb}, 256 MiB, {transport}"
                yield Row(work, ours, "raw socket", min(theirs[:3]), targets[transport][0])
                yield Row(work, ours, "Arrow Flight", min(theirs[3:]), targets[transport][1])
        assert all((peer.get() == array).all() for peer in others)
        if "shared" in TRANSPORTS:
            out = client["td"].fetch(out={"x": torch.zeros_like(tensor)})
            assert torch.equal(out["x"], tensor)
            ours, theirs = median_ms(
                lambda: client["td"].fetch(out=out), lambda: np.copyto(out["x"].numpy(), array)
            )
            yield Row("Python get into out=, 256 MiB, shared", ours, "memcpy", theirs, 2.2)


def leaves(device):
    shapes = [
        ("64 MiB in 8 leaves", 8, 8 * MIB, (3, 5)),
        ("1,000 leaves of 1 KiB", 1000, 1024, (30, 3)),
    ]
    for (label, count, size, targets), cpp in zip(shapes, in_cpp("leaves", device), strict=True):
        td = TensorDict({f"leaf{i}": torch.rand(4, size // 16) for i in range(count)}, [4])
        shared, out = td.clone().share_memory_(), td.clone()
        with on_both(device, td) as (client, store):
            remote = client["td"]
            put, store_put, shared_put, get, *store_gets, shared_get, shared_copy = median_ms(
                partial(client.put, "td", td),
                partial(store.update, td),
                partial(shared.update_, td),
                remote.fetch,
                store.to_tensordict,
                partial(store.__getitem__, slice(0, 4)),
                shared.clone,
                partial(out.update_, shared),
            )
            check_equal(td, remote.fetch(), store.to_tensordict(), store[0:4], out)
        yield Row(f"Python put, {label}", put, STORE, store_put, 1 / targets[0])
        yield Row(f"Python put, {label}", put, SHARED, shared_put)
        yield Row(f"Python get, {label}", get, STORE, min(store_gets), 1 / targets[1])
        yield Row(f"Python get, {label}", get, SHARED, min(shared_get, shared_copy))
        yield Row(f"C++ get, {label}", cpp.ours, STORE, min(store_gets), 1 / targets[1])


def random_rows(device):
    count = 100_000
    shapes = {"obs": (64,), "next_obs": (64,), "action": (8,), "reward": (1,), "done": (1,)}
    td = TensorDict({key: torch.rand(count, *shape) for key, shape in shapes.items()}, [count])
    with on_both(device, td) as (client, store):
        remote = client["td"]
        ours, theirs = median_ms(
            lambda: remote[torch.randint(count, (256,))].fetch(),
            lambda: store[torch.randint(count, (256,))],
            calls=20,
        )
        rows = torch.randint(count, (256,))
        check_equal(td[rows], remote[rows].fetch(), store[rows])
    yield Row("256 random rows of 100,000, 5 leaves", ours, STORE, theirs, 1 / 6)


def strings(device):
    count = 10_000
    sizes = {"obs": 16, "action": 7, "reward": 1}
    rows = {key: torch.rand(count, size) for key, size in sizes.items()}
    with serving(device) as client:
        remote = client.put(
            "td", rows | {"uid": [f"uid {i}" for i in range(count)]}, batch_size=[count]
        )
        plain = client.put("plain", rows, batch_size=[count])
        ours, theirs = median_ms(
            lambda: remote.sample(256),
            lambda: plain.sample(256),
            calls=100,
            clock=time.process_time,
        )
        batch, ids = remote.sample(256, return_ids=True)
        assert batch["uid"] == [f"uid {i}" for i in ids.tolist()]
    yield Row("Client's CPU for sample(256) with a column of strings", ours, "without it", theirs)


def group_by(device):
    td = TensorDict(
        {
            "uid": torch.randperm(4096) % 512,
            "obs": torch.rand(4096, 2048),
            "tokens": torch.randint(50_000, (4096, 512)),
        },
        [4096],
    )
    with on_both(device, td) as (client, store):
        contenders = [
            lambda: client["td"].group_by("uid")[1][7].fetch(),
            lambda: tensordict.group_by(store.to_tensordict(), "uid")[1][7],
            lambda: tensordict.group_by(store[0:4096], "uid")[1][7],
        ]
        ours, *theirs = median_ms(*contenders)
        check_equal(*(contender() for contender in contenders))
    yield Row(
        "group_by of 48 MiB into 512, and one group fetched", ours, STORE, min(theirs), 1 / 10
    )


def padded(device):
    lengths = torch.randint(1, 129, (10_000,)).tolist()
    stack = lazy_stack([TensorDict(tokens=torch.randint(50_000, (n,))) for n in lengths])
    with serving(device) as client:
        contenders = [
            partial(td.get, "tokens", as_padded_tensor=True)
            for td in (client.put("td", stack), stack)
        ]
        ours, theirs = median_ms(*contenders)
        assert torch.equal(*(contender() for contender in contenders))
    yield Row("Padded get of 10,000 ragged rows", ours, "tensordict, in process", theirs, 1 / 2)


def through_stream(stream, uids, rows):
    """An entry for each row. Each step is one round trip, and copies no more than it must."""
    arrays = {key: column.numpy() for key, column in rows.items()}
    with stream.pipeline(transaction=False) as adding:
        for i, uid in enumerate(uids):
            adding.xadd(
                "rollouts", {"uid": uid} | {k: a[i].data.cast("B") for k, a in arrays.items()}
            )
        adding.execute()
    reply = stream.xreadgroup("train", "learner", {"rollouts": ">"}, count=len(uids))
    ids, entries = zip(*reply[0][1], strict=True)
    batch = {
        key: torch.from_numpy(
            np.stack([np.frombuffer(e[key.encode()], array.dtype) for e in entries])
        )
        for key, array in arrays.items()
    }
    stream.xackdel("rollouts", "train", *ids)
    return [entry[b"uid"].decode() for entry in entries], batch


def through_queue(rollouts, uids, rows):
    rollouts.append({"uid": uids, **rows})
    with rollouts.take(len(uids)) as work:
        batch = work.fetch()
    return batch["uid"], {key: batch[key] for key in rows}


def queue(device):
    assert HIREDIS_AVAILABLE
    with serving(device) as client, peers.redis_server() as port:
        rollouts = client.queue("rollouts", key="uid")
        stream = redis.Redis(HOST, port)
        stream.xgroup_create("rollouts", "train", mkstream=True)
        for count in (8, 64, 512):
            uids = [f"rollout {i}" for i in range(count)]
            rows = {
                "tokens": torch.randint(50_000, (count, 4096)),
                "logprob": torch.rand(count, 4096),
                "reward": torch.rand(count, 1),
            }
            contenders = [
                partial(through_queue, rollouts, uids, rows),
                partial(through_stream, stream, uids, rows),
            ]
            ours, theirs = median_ms(*contenders, calls=max(1, 256 // count))
            for keys, batch in (contender() for contender in contenders):
                assert keys == uids
                check_equal(rows, batch)
            assert rollouts.counts().rows == stream.xlen("rollouts") == 0
            work = f"Append, take, fetch and ack {count} rows of 4,096 tokens"
            yield Row(work, ours, "Redis streams", theirs, 1 / 3)


def transitions(first, count):
    shapes = {"obs": (64,), "next_obs": (64,), "action": (8,), "reward": (1,), "done": (1,)}
    rows = {key: torch.rand(count, *shape) for key, shape in shapes.items()}
    step = torch.arange(first, first + count)
    # Eight actors take turns, in episodes of 500 steps.
    return TensorDict(rows | {"traj": step // 4000 * 8 + step // 25 % 8}, [count])


def learner(buffer, network):
    """Returns one step. Without a network, it only samples and writes priorities back."""
    optimizer = network and torch.optim.Adam(network.parameters())

    def step():
        batch = buffer.sample()
        error = batch["reward"]
        if network:
            error = network(batch["obs"]) - error - network(batch["next_obs"]).detach()
            optimizer.zero_grad()
            (batch["priority_weight"][:, None] * error**2).mean().backward()
            optimizer.step()
        buffer.update_tensordict_priority(batch.set("td_error", error.detach().abs()))

    return step


def replay(device):
    from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
    from torchrl.modules import MLP

    from tdserve.torchrl import ReplayBuffer

    size, options = 1_000_000, {"alpha": 0.6, "beta": 0.4, "batch_size": 256}
    local = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(size), **options)
    with serving(device) as client:
        remote = client.replay("buffer", max_rows=size, alpha=0.6, episode="traj")
        for first in range(0, size, 10_000):
            rows, priorities = transitions(first, 10_000), torch.rand(10_000)
            remote.append(rows, priorities)
            local.update_priority(local.extend(rows), priorities)
        prioritised, uniform, slices = median_ms(
            lambda: remote.sample(256, return_ids=True),
            lambda: client["buffer"].sample(256, return_ids=True),
            lambda: remote.sample(32, slice_len=8, return_ids=True),
            rounds=75,
            calls=20,
        )
        yield Row(
            "Prioritised sample of 256 from 1,000,000", prioritised, "a uniform one", uniform, 1.3
        )
        yield Row("32 slices of 8 from 1,000,000", slices, "256 rows", prioritised, 1.5)

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # The other core is the server's.
        buffers = [ReplayBuffer(client, "buffer", prefetch=ahead, **options) for ahead in (2, 0)]
        for work, layers in [
            ("A learner's step", [256, 256]),
            ("Only its sample and priority update", None),
        ]:
            steps = [learner(b, layers and MLP(64, 1, num_cells=layers)) for b in (*buffers, local)]
            ahead, in_turn, theirs = median_ms(*steps, rounds=75, calls=50)
            yield Row(f"{work}, with prefetch", ahead, "TorchRL, in process", theirs, 1)
            yield Row(f"{work}, without prefetch", in_turn, "TorchRL, in process", theirs)
        torch.set_num_threads(threads)
