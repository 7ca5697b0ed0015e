"""Under ordinary, sustained use, the process's memory follows what the server has counted."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

import tdserve
from tdserve._codec._encode import Encoded
from tdserve._proto import service as pb
from tests.support.processes import Server, eventually
from tests.support.values import jagged

MIB = 1 << 20
# As docs/limits.md states them.
RATIO = 1.3
WORKERS = 4
SLACK_BYTES = WORKERS * 128 * MIB
ONE_ARENA_SLACK_BYTES = 64 * MIB


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


@contextlib.contextmanager
def watched(*flags, one_arena=True):
    """Yields a client, and at the end checks how much its server has grown."""
    env = {"MALLOC_ARENA_MAX": "1"} if one_arena else {}
    flags = ["--device=cpu", "--max-bytes=256MiB", f"--workers={WORKERS}", *flags]
    with (
        Server(*flags, env=env) as server,
        tdserve.connect(server.address) as client,
    ):
        idle = resident_bytes(server)
        yield client
        status = client.status()
        counted = status.memory[0].used_bytes + status.metadata_bytes
        grown = resident_bytes(server) - idle
        print(f"counted {counted // MIB} MiB, grown by {grown // MIB} MiB")
        assert grown <= RATIO * counted + (ONE_ARENA_SLACK_BYTES if one_arena else SLACK_BYTES)


def texts(count, length):
    return np.array(["x" * length] * count, dtype=object)


def large_rows(kind):
    """Eight rows of about 100 kB each."""
    values = torch.ones(8, 100_000, dtype=torch.uint8)
    if kind == "stack":
        return lazy_stack([TensorDict(x=row[i:]) for i, row in enumerate(values)])
    entry = {"dense": values, "jagged": jagged(*values), "strings": texts(8, 100_000)}[kind]
    return TensorDict(x=NonTensorStack(*entry) if kind == "strings" else entry, batch_size=[8])


@pytest.mark.parametrize("kind", ["dense", "jagged", "strings", "stack"])
@pytest.mark.parametrize("write", ["put", "append", "take", "set_rows", "set_scattered_rows"])
@pytest.mark.parametrize("one_arena", [False, True])
def test_sustained_writes_keep_it_near_the_counted_bytes(write, kind, one_arena):
    choose, rows = random.Random(0).randrange, large_rows(kind)
    with watched(one_arena=one_arena) as client:
        for _ in range(100):
            client.append("table", rows)
        table = client["table"]
        for _ in range(700):
            if write == "put":
                client.put(f"name {choose(100)}", rows)
            elif write == "append":
                client.append("table", rows, max_rows=800)
            elif write == "take":
                client.append("table", rows)
                table.take(8).release()
            elif write == "set_scattered_rows":
                table[[8 * choose(100) + row for row in range(8)]] = rows
            else:
                first = 8 * choose(100)
                table[first : first + 8] = rows


def test_overwrites_do_not_fragment_the_heap():
    choose, data = random.Random(0).randrange, {"x": torch.ones(900_000, dtype=torch.uint8)}
    with watched(one_arena=False) as client:
        for _ in range(3000):
            client.put(f"name {choose(116)}", data)


@pytest.mark.parametrize("kind", ["jagged", "chats", "scalars", "members"])
def test_metadata_is_counted_near_what_it_takes(kind):
    turn = NonTensorData({"role": "user", "content": "hello there my good friend", "n": 1})
    make = {
        "jagged": lambda: TensorDict(dict.fromkeys(map(str, range(200)), jagged([1], [2, 3])), [2]),
        "chats": lambda: TensorDict(s=NonTensorStack(*[turn] * 2000), batch_size=[2000]),
        "scalars": lambda: TensorDict({str(i): torch.tensor(i) for i in range(2000)}),
        "members": lambda: lazy_stack([TensorDict(x=torch.ones(i % 5)) for i in range(2000)]),
    }
    data = Encoded(make[kind]())  # Encoding it for each name would take most of the time.
    with watched("--max-metadata-bytes=384MiB") as client:
        connection = client._connection_of("")
        with pytest.raises(tdserve.ResourceExhaustedError, match="--max-metadata-bytes"):  # noqa: PT012
            for name in range(10_000):
                connection.upload(pb.PutRequest(name=str(name)), data, pb.PutResponse)


@pytest.mark.parametrize("kind", ["strings", "stack"])
def test_a_queue_frees_the_text_of_taken_rows_and_status_shows_the_rest(kind):
    def rows(length):
        if kind == "strings":
            return {"text": texts(8, length)}
        return lazy_stack([TensorDict(text=text) for text in texts(8, length)])

    with watched("--max-metadata-bytes=16MiB") as client:
        queue = client["queue"]
        client.append("queue", rows(1))  # Its block is planned for short ones.
        for turn in range(400):
            client.append("queue", rows(20_000))
            if turn >= 7:
                queue.take(8).release()
        assert len(queue) == 64
        assert 64 * 20_000 < client.status(with_holders=True).largest_names["queue"] < 4 * MIB


def test_taking_most_rows_of_one_put_frees_their_text():
    with watched() as client:
        queue = client.put("queue", {"text": texts(400, 20_000)}, batch_size=[400])
        queue.take(390).release()
        eventually(lambda: client.status().metadata_bytes < MIB)


def test_appends_can_fill_the_share_of_writes():
    with watched() as client:
        with pytest.raises(tdserve.ResourceExhaustedError):  # noqa: PT012
            while True:
                client.append("queue", {"x": torch.ones(1, 40_000)})
        assert len(client["queue"]) * 160_000 >= 0.95 * 224 * MIB


@pytest.mark.parametrize("kind", ["dense", "jagged"])
def test_a_put_that_fills_most_of_the_budget_can_become_a_bounded_buffer(kind):
    def rows(first, count):
        values = torch.arange(first, first + count).unsqueeze(1).repeat(1, MIB // 64)
        return TensorDict(x=values if kind == "dense" else jagged(*values), batch_size=[count])

    with watched() as client:
        client.put("buffer", rows(0, 1280))  # 160 MiB.
        for first in range(1280, 4000, 16):
            client.append("buffer", rows(first, 16), max_rows=1280)
        assert [int(row[-1]) for row in client["buffer"]["x"].unbind()] == [*range(2720, 4000)]


def test_spare_room_counts_against_no_limit():
    with watched("--max-non-tensor-values=1000") as client:
        assert client.append("queue", {"text": texts(1, 1)}).row_count == 1


@pytest.mark.parametrize("stragglers", [False, True])
def test_a_queues_memory_stays_flat_through_a_million_rows(stragglers):
    """A straggler is one row of each append that stays, and would keep its neighbours' memory."""
    with (
        Server("--device=cpu", env={"MALLOC_ARENA_MAX": "1"}) as server,
        tdserve.connect(server.address) as client,
    ):
        queue = client.queue("queue", key="uid", consumers=["reward", "train"])
        grouped = {"select": ["tokens", "reward"], "group_by": "prompt", "group_size": 8}
        resident = []
        for first in range(0, 1_000_000, 4000):
            uid = torch.cat(
                [torch.arange(first, first + 4000), torch.tensor([-first - 8][:stragglers]).long()]
            )
            queue.append({"uid": uid, "prompt": uid // 8, "tokens": torch.ones(len(uid), 64)})
            queue.take(len(uid), consumer="reward").ack({"reward": 1.0})
            queue.take(500, consumer="train", **grouped).ack()
            resident.append(resident_bytes(server) // MIB)
        print("resident MiB:", resident[::25])
        assert queue.counts().rows == 250 * stragglers
        assert max(resident[-50:]) <= max(resident[:50]) + 8
