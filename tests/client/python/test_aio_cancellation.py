"""A cancelled task leaves no result, lease, lock or lost row, wherever its call has got to."""

import asyncio
import itertools
import random
import time

import pytest
import torch

import tdserve
from tdserve import aio
from tdserve._proto import service as pb
from tdserve.aio._connection import LoopConnection
from tests.support.processes import Server, eventually, free_port
from tests.support.tasks import cancelled, in_a_loop, until_status

NOTHING_LEFT = {"result_count": 0, "waiter_count": 0, "upload_count": 0, "download_count": 0}


@pytest.fixture(scope="module")
def own_server():
    with Server("--device=cpu", "--result-ttl=1h") as running:  # So that a leak would stay.
        yield running


@pytest.fixture
def other(own_server):
    """A blocking client. The loop stands still while it works, so no reply is read meanwhile."""
    with tdserve.connect(own_server.address) as client:
        for name in client:
            client.delete(name)
        yield client


@pytest.fixture(params=["shared", "grpc"])
def client(request, other):
    connected = aio.connect(other.address, transport=request.param)
    yield connected
    asyncio.run(connected.close())


async def cancelled_at_every_turn(call, pause=0.002):
    """Cancels `call()` after one turn of the loop, then after two, and so on until it finishes.

    Each turn waits for the server, so that the turns are the stages of the call. Yields each task,
    ended. The tasks are kept, so that whatever their tracebacks refer to is too.
    """
    tasks = []
    for turns in itertools.count(1):
        tasks.append(task := asyncio.ensure_future(call()))
        for _ in range(turns):
            await asyncio.sleep(0)
            time.sleep(pause)
        has_finished = not task.cancel()
        await asyncio.wait([task])
        yield task
        if has_finished:
            task.result()
            assert turns > 1
            return


RESULTS = {
    "snapshot": lambda client: client["td"].snapshot(),
    "wait": lambda client: client.wait("td"),
    "split_keys": lambda client: client["td"].split_keys(["x"]),
    "split_keys by a function": lambda client: client["td"].split_keys(lambda *_: True),
    "flatten_keys": lambda client: client["td"].flatten_keys(),
    "group_by": lambda client: client["td"].group_by("x"),
    "chunk": lambda client: client["td"].chunk(2),
    "batches": lambda client: anext(client["td"].batches(1)),
    "append of a handle": lambda client: client.append("copy", client["td"]),
}


@pytest.mark.parametrize("call", RESULTS.values(), ids=RESULTS)
@in_a_loop
async def test_no_result_is_left(client, call):
    await client.put("td", {"x": torch.arange(4)}, batch_size=[4])

    async def make_and_drop():
        await call(client)

    async for _ in cancelled_at_every_turn(make_and_drop):
        await until_status(client, **NOTHING_LEFT)


@in_a_loop
async def test_a_queues_take_counts_no_delivery(client):
    queue = await client.queue("jobs", key="id", max_deliveries=1)
    await queue.append({"id": [1, 2]})
    async for task in cancelled_at_every_turn(lambda: queue.take(2)):
        counts = (await queue.counts()).consumers["default"]
        expected = (2, 0, 0) if task.cancelled() else (0, 2, 0)
        assert (counts.pending, counts.leased, counts.failed) == expected


@in_a_loop
async def test_work_that_was_leased_just_before_goes_to_the_next_taker(client, other):
    queue = await client.queue("jobs", key="id", max_deliveries=1)
    first = asyncio.create_task(queue.take(1))
    await until_status(client, waiter_count=1)
    second = asyncio.create_task(queue.take(1))
    await until_status(client, waiter_count=2)
    other.queue("jobs").append({"id": [7]})
    eventually(lambda: other.queue("jobs").counts().consumers["default"].leased == 1)
    await cancelled(first)
    async with await second as work:
        assert await work["id"] == 7
    await until_status(client, **NOTHING_LEFT)


@in_a_loop
async def test_workers_that_are_cancelled_at_random_finish_every_row_once(client):
    queue = await client.queue("jobs", key="id", max_deliveries=1)
    done, rng = [], random.Random(0)

    async def produce():
        for row in range(200):
            await queue.append({"id": [row]})
            await asyncio.sleep(rng.random() / 500)
        await queue.finish()

    async def consume():
        while True:
            taking = asyncio.create_task(queue.take(1))
            asyncio.get_running_loop().call_later(rng.random() / 50, taking.cancel)
            await asyncio.wait([taking])
            if taking.cancelled():
                continue
            if isinstance(taking.exception(), EOFError):
                return
            async with taking.result() as work:
                done.append(int(await work["id"]))

    await asyncio.gather(produce(), *(consume() for _ in range(4)))
    assert sorted(done) == [*range(200)]
    await until_status(client, **NOTHING_LEFT)


@in_a_loop
async def test_cancelling_inside_a_block_gives_the_work_back(client):
    queue = await client.queue("jobs", key="id")
    await queue.append({"id": [1]})
    has_begun = asyncio.Event()

    async def work_for_ever():
        async with await queue.take(1):
            has_begun.set()
            await asyncio.Future()

    task = asyncio.create_task(work_for_ever())
    await has_begun.wait()
    await cancelled(task)
    assert await (await queue.take(1, timeout=0))["id"] == 1


@in_a_loop
async def test_no_lock_stays(client):
    remote = await client.put("td", {})

    async def hold():
        async with await remote.lock_():
            await asyncio.sleep(0)

    async for _ in cancelled_at_every_turn(hold):
        assert not await remote.is_locked


@in_a_loop
async def test_a_names_take_returns_the_rows_that_it_has_removed(client):
    await client.append("td", {"x": torch.arange(100)})
    taken = []
    async for task in cancelled_at_every_turn(lambda: client["td"].take(1)):
        if not task.cancelled():
            taken.append(int(await task.result()["x"]))
        assert taken + (await client["td"]["x"]).tolist() == [*range(100)]
    assert len(taken) > 1  # So some were returned in spite of a cancellation.


@in_a_loop
async def test_pop_returns_the_entry_that_it_has_removed(client):
    remote = await client.put("td", {"x": 1})
    async for task in cancelled_at_every_turn(lambda: remote.pop("x")):
        assert await remote.contains("x") if task.cancelled() else task.result() == 1
        await remote.set("x", 1)


@in_a_loop
async def test_a_split_in_place_returns_the_entries_that_it_has_removed(client):
    remote = await client.put("td", {"x": 1})
    async for task in cancelled_at_every_turn(lambda: remote.split_keys(["x"], inplace=True)):
        holder = remote if task.cancelled() else task.result()[0]
        assert await holder["x"] == 1
        await remote.set("x", 1)


@in_a_loop
async def test_a_loop_of_takes_that_are_served_at_once_can_be_cancelled(client, other):
    await client.append("td", {"x": torch.arange(100)})
    await client["td"].take(1)  # So that the next one is sent before it first waits.
    taken = []

    async def take_all():
        while True:
            taken.append(await client["td"].take(1))

    task = asyncio.create_task(take_all())
    while not taken or task.cancel():
        await asyncio.sleep(0)
        time.sleep(0.002)
    assert task.cancelled()
    assert len(taken) == 99 - len(other["td"]) <= 2


async def waiting_take_that_is_served(client, other, body):
    """Returns a task whose take has been answered, though it has not seen that yet."""
    other.append("td", {"x": torch.arange(0)})
    task = asyncio.create_task(body())
    await until_status(client, waiter_count=1)
    other.append("td", {"x": [7]})
    eventually(lambda: len(other["td"]) == 0)
    return task


@in_a_loop
async def test_a_cancellation_that_came_too_late_for_a_take_ends_the_next_await(client, other):
    kept = []

    async def body():
        kept.append(await client["td"].take(1))
        await asyncio.Future()

    await cancelled(await waiting_take_that_is_served(client, other, body))
    assert await kept[0]["x"] == 7


@in_a_loop
async def test_a_timeout_that_came_too_late_for_a_take_is_forgotten(client, other):
    limits = []

    async def body():
        async with asyncio.timeout(None) as limit:
            limits.append(limit)
            rows = await client["td"].take(1)
        await asyncio.sleep(0.01)
        return await rows["x"]

    task = await waiting_take_that_is_served(client, other, body)
    limits[0].reschedule(0)
    assert await task == 7
    assert limits[0].expired()


@in_a_loop
async def test_timeouts_end_every_kind_of_wait_and_it_never_applies_later(client):
    full = await client.queue("full", key="id", max_rows=1)
    await full.append({"id": [0]})
    empty, replay = await client.queue("empty", key="id"), await client.replay("r", max_rows=9)
    await client.append("td", {"x": [0]})
    waits = [
        client.wait("absent"),
        client.load("absent", {"w": torch.zeros(1)}),
        empty.take(1),
        client["td"].take(2),
        full.append({"id": [1]}),
        full.append({"id": [2], "large": torch.zeros(1, 1 << 20)}),
        replay.sample(1),
        anext(replay.batches(1)),
    ]
    for wait in waits:
        with pytest.raises(TimeoutError) as raised:
            async with asyncio.timeout(0.1):
                await wait
        assert type(raised.value) is TimeoutError
    assert await full.delete([0]) == 1
    await client.append("td", {"x": [1]})
    await until_status(client, **NOTHING_LEFT)
    assert ((await full.counts()).rows, await client["td"].length()) == (0, 2)


@pytest.mark.parametrize("size", [1, 3 << 19])
@in_a_loop
async def test_a_write_is_settled_by_the_time_its_task_ends(client, size):
    rows = {"x": torch.ones(1, size)}
    await client.append("td", rows, max_rows=1)
    async for _ in cancelled_at_every_turn(lambda: client.append("td", rows)):
        settled = await client["td"].row_ids
        await until_status(client, **NOTHING_LEFT)
        assert await client["td"].row_ids == settled


@in_a_loop
async def test_a_download_stops_writing_and_says_if_it_has_begun(client, monkeypatch):
    monkeypatch.setattr("tdserve.aio._runner._TURN_SECONDS", -1)  # Or it may fit in one turn.
    size = 3 << 19  # Past the 4 MiB that are received before any is written.
    remote, out = await client.put("td", {"x": torch.ones(size)}), {"x": torch.zeros(size)}
    partial_writes = 0
    async for task in cancelled_at_every_turn(lambda: remote.fetch(out=out)):
        written = int(out["x"].count_nonzero())
        await until_status(client, **NOTHING_LEFT)
        assert int(out["x"].count_nonzero()) == written
        if task.cancelled() and written:
            with pytest.raises(asyncio.CancelledError, match="out is partly written"):
                task.result()
            partial_writes += 1
        out["x"].zero_()
    assert partial_writes


@in_a_loop
async def test_a_publish_leaves_only_whole_versions(client):
    state = {"w": torch.ones(9)}
    await client.publish("policy", state, keep=1)
    name_count = (await client.status()).name_count
    turns = cancelled_at_every_turn(lambda: client.publish("policy", state, keep=1), pause=0.0005)
    async for _ in turns:
        await until_status(client, name_count=name_count, **NOTHING_LEFT)
    await client.load("policy", state, timeout=0)


@in_a_loop
async def test_cancelling_again_does_not_cut_the_settling_short(client, other):
    queue = await client.queue("jobs", key="id", max_deliveries=1)
    task = asyncio.create_task(queue.take(1))
    await until_status(client, waiter_count=1)
    other.queue("jobs").append({"id": [7]})
    eventually(lambda: other.queue("jobs").counts().consumers["default"].leased == 1)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    assert (await queue.counts()).consumers["default"].pending == 1


def test_the_end_of_asyncio_run_settles_the_calls_that_it_cancels(client, other):
    async def main():
        queue = await client.queue("jobs", key="id", max_deliveries=1)
        tasks = [asyncio.create_task(queue.take(1)) for _ in range(20)]
        await until_status(client, waiter_count=20)
        other.queue("jobs").append({"id": torch.arange(10)})
        eventually(lambda: other.queue("jobs").counts().consumers["default"].leased == 10)
        return tasks

    assert all(task.cancelled() for task in asyncio.run(main()))
    assert other.queue("jobs").counts().consumers["default"].pending == 10


@pytest.mark.parametrize("turns", range(1, 6))
def test_the_end_of_asyncio_run_lets_a_call_go_on_settling(client, other, turns):
    async def main():
        queue = await client.queue("jobs", key="id", max_deliveries=1)
        task = asyncio.create_task(queue.take(1))
        await until_status(client, waiter_count=1)
        other.queue("jobs").append({"id": [7]})
        eventually(lambda: other.queue("jobs").counts().consumers["default"].leased == 1)
        task.cancel()
        for _ in range(turns - 1):
            await asyncio.sleep(0)

    asyncio.run(main())
    assert other.queue("jobs").counts().consumers["default"].pending == 1


@in_a_loop
async def test_a_loop_that_is_held_up_uses_none_of_a_cancellations_time(client, other, monkeypatch):
    task = await waiting_take_that_is_served(client, other, lambda: client["td"].take(1))
    task.cancel()
    await asyncio.sleep(0)
    monotonic = time.monotonic  # As if another task had kept the loop for six seconds.
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 6)
    assert await (await task)["x"] == 7


@in_a_loop
async def test_abandoning_names_the_calls_caller(client, monkeypatch):
    connection, requests = client._blocking._connection_of("td"), []
    unary = connection.unary

    def recording(request, response_type):
        requests.append(request)
        return unary(request, response_type)

    monkeypatch.setattr(connection, "unary", recording)
    task = asyncio.create_task(client.wait("td"))
    await until_status(client, waiter_count=1)
    await cancelled(task)
    (request,) = [own for own in requests if isinstance(own, pb.AbandonRequest)]
    assert request.caller.endswith(":0")


@in_a_loop
async def test_a_cancellation_gives_up_on_a_server_that_hangs_and_says_so(own_server):
    async with aio.connect(own_server.address) as client:
        await client.put("td", {})

        async def in_a_pipeline():
            async with client.pipeline() as calls:
                calls.put("td", {})

        with own_server.frozen():
            calls = [client["td"].fetch(), client.put("td", {}), in_a_pipeline()]
            read, *writes = map(asyncio.create_task, calls)
            await asyncio.sleep(0.1)
            assert not hasattr(await cancelled(read), "__notes__")
            for cancellation in await asyncio.gather(*map(cancelled, writes)):
                assert "may have applied" in cancellation.__notes__[0]


@in_a_loop
async def test_a_write_that_overtakes_a_cancellation_leaves_no_doubt(client, monkeypatch):
    abandon = LoopConnection._abandon

    def after_a_write(connection, runner, headers):
        with runner.uninterrupted():
            connection.unary(pb.DeleteRequest(name="td"), pb.DeleteResponse)
        return abandon(connection, runner, headers)

    monkeypatch.setattr(LoopConnection, "_abandon", after_a_write)
    await client.put("td", {})
    take = asyncio.create_task((await client.queue("jobs", key="id")).take(1))
    await until_status(client, waiter_count=1)
    assert not hasattr(await cancelled(take), "__notes__")
    assert not await client.contains("td")


@in_a_loop
async def test_a_call_that_is_backing_off_can_be_cancelled():
    async with aio.connect(f"127.0.0.1:{free_port()}", retry_for=60) as client:
        task = asyncio.create_task(client.put("td", {}))
        await asyncio.sleep(0.1)
        assert not hasattr(await cancelled(task), "__notes__")  # Nothing was ever sent.


@in_a_loop
async def test_a_pipeline_that_is_cancelled_tells_which_calls_were_made(client):
    pending = []

    async def send():
        pending.clear()
        async with client.pipeline() as calls:
            pending.extend(calls.append("td", {"x": torch.zeros(1, 3000)}) for _ in range(5))

    def was_made(call):
        try:
            return call.exception() is None
        except tdserve.Error:
            return False

    await client.append("td", {"x": torch.zeros(0, 3000)})
    made = 0
    async for _ in cancelled_at_every_turn(send, pause=0.0005):
        made += sum(map(was_made, pending))
        assert await client["td"].length() == made
