"""What only the async client has: its forms, many tasks, and loops. See also `--client=aio`."""

import ast
import asyncio
import contextlib
import doctest
import inspect
import os
import pickle
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import tdserve
from tdserve import aio
from tdserve._transport import _lane_pool
from tdserve.aio._connection import MAX_BUSY_LANES
from tdserve.aio._threads import POOL_THREADS
from tests.support.on_device import run_on
from tests.support.processes import Server, code_blocks, free_port, run
from tests.support.ranks import run_ranks
from tests.support.tasks import in_a_loop, until, until_status
from tests.support.values import assert_same

CLASSES = [getattr(aio, name) for name in aio.__all__ if name != "connect"]


@pytest.fixture(scope="module")
def own_server():
    with Server("--device=cpu") as running:
        yield running


@pytest.fixture
def address(own_server):
    with tdserve.connect(own_server.address, transport="grpc") as client:
        for name in client:
            client.delete(name)
    return own_server.address


@pytest.fixture
def client(address):
    connected = aio.connect(address)
    yield connected
    asyncio.run(connected.close())


def public_members(cls):
    return {name: inspect.getattr_static(cls, name) for name in dir(cls) if name[0] != "_"}


@pytest.mark.parametrize("form", [cls for cls in CLASSES if cls is not aio.Iteration])
def test_every_blocking_member_has_a_form_with_its_arguments_and_its_help(form):
    theirs, ours = public_members(getattr(tdserve, form.__name__)), public_members(form)
    assert theirs.keys() <= ours.keys()
    for name, member in theirs.items():
        if member is ours[name]:  # Sequence gives both the same.
            continue
        assert inspect.getdoc(ours[name]).split("\n")[0] == inspect.getdoc(member).split("\n")[0]
        if inspect.isfunction(member):
            assert inspect.signature(ours[name]) == inspect.signature(member), name
            # Or a subclass's own method would be passed over for its base's.
            assert inspect.unwrap(ours[name]) is member, name


def examples():
    members = {f"{cls.__name__}.{n}": m for cls in CLASSES for n, m in vars(cls).items()}
    docs = {name: member.__doc__ or "" for name, member in members.items() if callable(member)}
    docs = {name: doc for name, doc in docs.items() if "Example:" in doc}  # Not the derived ones.
    return docs | {name: getattr(aio, name).__doc__ for name in aio.__all__} | {"aio": aio.__doc__}


@pytest.mark.parametrize("name", examples())
@in_a_loop
async def test_the_example_is_true(name, client, capsys):
    names = {"asyncio": asyncio, "tdserve": tdserve, "torch": torch, "client": client}
    steps = doctest.DocTestParser().get_examples(examples()[name])
    assert steps
    for step in steps:
        code = compile(step.source, name, "single", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.isawaitable(running := eval(code, names)):
            await running
        assert capsys.readouterr().out == step.want


def test_the_guides_example_prints_what_it_says():
    example = code_blocks("docs/asyncio.md", "python")[0]
    done = run(sys.executable, "-c", example)
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
    assert "Traceback" not in done.stderr


def test_the_blocking_client_does_not_import_greenlet():
    program = "import sys; sys.modules['greenlet'] = None; import tdserve; tdserve.connect()"
    program += "\ntry: tdserve.aio\nexcept ImportError as error: print(error.name)"
    assert run(sys.executable, "-c", program).stdout == "greenlet\n"


@in_a_loop
async def test_what_cannot_be_awaited_names_what_can(client):
    remote = await client.put("td", {"x": torch.zeros(2, 3)}, batch_size=[2, 3])
    mistakes = [
        (lambda: "td" in client, r"await client.contains\(name\)"),
        (lambda: list(client), "async for"),
        (lambda: "x" in remote, r"await remote.contains\(key\)"),
        (lambda: "x" in remote.keys(), r"await keys.contains\(key\)"),  # noqa: SIM118
        (lambda: len(remote), r"await remote.length\(\)"),
        (lambda: remote.__setitem__("x", 1), r"await remote.set\(key, item\)"),
        (lambda: remote.__delitem__("x"), r"await remote.del_\(key\)"),
        (lambda: remote[..., 0], r"await remote.index"),
        (lambda: bool(remote.is_locked), "`is_locked` asks the server"),
        (lambda: remote.version == 1, "`version` asks the server"),
        (lambda: bool(remote["x"]), "the entry 'x' asks the server"),
        (lambda: remote.batch_size[0], "`batch_size` asks the server"),
        (lambda: list(remote.batches(1)), "async for"),
        (lambda: contextlib.ExitStack().enter_context(client), "use `async with`"),
        (lambda: contextlib.ExitStack().enter_context(remote), "use `async with`"),
    ]
    for mistake, advice in mistakes:
        with pytest.raises(TypeError, match=advice):
            mistake()
    with pytest.raises(AttributeError, match="the entry 'x' asks the server"):
        remote["x"].sum()
    async with client.pipeline() as calls:
        with pytest.raises(TypeError, match="fetch that first"):
            calls.put("copy", remote)
    assert (await client.list(), await remote.keys()) == (["td"], ["x"])


@in_a_loop
async def test_views_and_reprs_need_no_server():
    client = aio.connect(f"127.0.0.1:{free_port()}", retry_for=0)
    view = client["td"].at("a").select("b").exclude("c")[1:].reshape(-1)
    assert (type(view), repr(view)) == (aio.RemoteTensorDict, "aio.RemoteTensorDict(name='td')")
    assert [type(server) for server in client.servers] == [aio.Client]
    with pytest.raises(tdserve.UnavailableError):
        await view.fetch()


@in_a_loop
async def test_async_with_ends_results_locks_work_and_the_client(address):
    async with aio.connect(address) as client:
        remote = await client.put("td", {"a.b": 1})
        async with await remote.lock_(), await remote.snapshot() as pinned:
            assert await remote.is_locked
        async with await remote.unflatten_keys() as nested:
            await nested.set(("a", "c"), 2)
        assert (await remote.is_locked, await remote.keys()) == (False, ["a.b", "a.c"])
        with pytest.raises(tdserve.NameNotFoundError):
            await pinned.fetch()

        queue = await client.queue("jobs", key="id")
        await queue.append({"id": [1]})
        with contextlib.suppress(ZeroDivisionError):
            async with await queue.take(1):
                raise ZeroDivisionError
        async with await queue.take(1, timeout=0) as work:
            assert type(work) is aio.Work
        assert (await queue.counts()).rows == 0
    with pytest.raises(tdserve.Error, match="closed"):
        await client.list()


@pytest.mark.parametrize("prefetch", [0, 2])
@in_a_loop
async def test_async_for_frees_its_snapshot_and_its_task_however_it_ends(client, prefetch):
    remote = await client.put("td", {"x": torch.arange(9)}, batch_size=[9])
    tasks = asyncio.all_tasks()
    seen = [batch["x"].tolist() async for batch in remote.batches(4, prefetch=prefetch)]
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    async for _ in remote.batches(1, prefetch=prefetch):
        break
    async with remote.batches(1, prefetch=prefetch) as held:
        await anext(held)
    await until_status(client, result_count=0)
    await until(lambda: asyncio.all_tasks() == tasks)


@in_a_loop
async def test_batches_are_drawn_ahead_while_the_task_awaits_something_else(client):
    replay = await client.replay("buffer", max_rows=10)
    await replay.append({"x": [1]})
    batches = replay.batches(1, prefetch=3)
    await anext(batches)

    async def has_drawn_ahead():
        return (await replay.counts()).sampled == 4

    await until(has_drawn_ahead)


def connections_to(address):
    """Counts this machine's established TCP connections."""
    port = f":{int(address.rpartition(':')[2]):04X}"
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return sum(row[2].endswith(port) and row[3] == "01" for row in rows)


async def waits_for_a_name(client):
    return lambda: client.wait("td"), lambda: client.put("td", {})


async def takes_from_a_name(client):
    await client.append("td", {"id": torch.arange(0)})
    return lambda: client["td"].take(1), lambda: client.append("td", {"id": torch.arange(1000)})


async def takes_from_a_queue(client):
    queue = await client.queue("td", key="id")
    return lambda: queue.take(1), lambda: queue.append({"id": torch.arange(1000)})


async def samples(client):
    replay = await client.replay("td", max_rows=10)
    return lambda: replay.sample(1), lambda: replay.append({"id": [1]})


@pytest.mark.parametrize("kind", [waits_for_a_name, takes_from_a_name, takes_from_a_queue, samples])
@in_a_loop
async def test_a_thousand_tasks_wait_on_one_connection_with_no_thread_each(kind):
    def threads_of(pid):
        return len(os.listdir(f"/proc/{pid}/task"))

    with Server("--device=cpu") as server:
        async with aio.connect(server.address) as client:
            wait, satisfy = await kind(client)
            await client.status()
            before = threading.active_count(), threads_of("self"), threads_of(server.process.pid)
            tasks = [asyncio.create_task(wait()) for _ in range(1000)]
            await until_status(client, waiter_count=1000)
            assert threading.active_count() <= before[0] + POOL_THREADS
            assert threads_of("self") < before[1] + 50  # gRPC's own pool grows with the cores.
            assert threads_of(server.process.pid) < before[2] + 50 + MAX_BUSY_LANES
            assert connections_to(server.address) == 1
            await satisfy()
            outcomes = await asyncio.gather(*tasks)
            if kind in (takes_from_a_name, takes_from_a_queue):
                ids = await asyncio.gather(*(rows["id"] for rows in outcomes))
                assert sorted(map(int, ids)) == [*range(1000)]


@in_a_loop
async def test_other_tasks_run_during_a_transfer_and_while_values_are_converted(transport, client):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async def turns_during(call):
        before = turns
        await call
        return turns - before

    threads = set()

    class Texts(list):
        def __iter__(self):
            threads.add(threading.current_thread())
            return super().__iter__()

    counter = asyncio.create_task(count_turns())
    data = {"x": torch.ones(32 << 20, dtype=torch.uint8)}
    remote = await client.put("td", data)
    for call in [client.put("td", data), remote.fetch(), remote.fetch(out=data)]:
        assert await turns_during(call) > 3
    await client.append("texts", {"text": Texts(["word"] * 1000)})
    assert threads - {threading.current_thread()}
    counter.cancel()


@in_a_loop
async def test_many_transfers_at_once_keep_their_bytes_apart(transport, client):
    async def round_trip(number):
        data = TensorDict(x=torch.full([700_000 + number], number), text=["a"] * number)
        assert_same(await (await client.put(f"td{number}", data)).fetch(), data)

    await asyncio.gather(*map(round_trip, range(1, 2 * MAX_BUSY_LANES)))


@in_a_loop
async def test_an_upload_that_is_refused_on_its_way_keeps_its_reason(transport):
    with Server("--device=cpu", "--max-bytes=1MiB") as small:
        async with aio.connect(small.address) as client:
            for _ in range(20):
                with pytest.raises(tdserve.ResourceExhaustedError):
                    await client.put("large", {"x": torch.zeros(8 << 20)})


@in_a_loop
async def test_a_transfer_without_progress_times_out(transport, own_server):
    async with aio.connect(own_server.address, idle_timeout=0.3) as client:
        data = {"x": torch.zeros(16 << 20)}
        remote = await client.put("td", data)
        await asyncio.gather(remote.fetch(), remote.fetch())  # So that two lanes are open.
        with own_server.frozen():
            for call in [remote.fetch(), client.put("td", data)]:
                with pytest.raises(tdserve.DeadlineExceededError, match="no progress"):
                    await call


@in_a_loop
async def test_calls_go_on_through_a_restart_while_other_tasks_run(transport, tmp_path):
    flags, listen = ["--device=cpu", "--data-dir", tmp_path], f"127.0.0.1:{free_port()}"
    flags += ["--durability=log"]
    async with aio.connect(listen, retry_for=60) as client:
        with Server(*flags, listen=listen) as first:
            await client.append("log", {"step": [0]})
            waiting = asyncio.create_task(client.wait("log", min_rows=2))
            await until_status(client, waiter_count=1)
            await asyncio.to_thread(first.stop)
        appending = asyncio.create_task(client.append("log", {"step": [1]}))
        await asyncio.sleep(0.1)
        assert not appending.done()
        with Server(*flags, listen=listen):
            assert (await appending).row_count == 2
            assert (await (await waiting)["step"]).tolist() == [0, 1]


@in_a_loop
async def test_names_and_weights_spread_over_many_servers(address):
    with Server("--device=cpu") as other:
        async with aio.connect([address, other.address]) as client:
            names = [f"td{number}" for number in range(20)]
            await asyncio.gather(*(client.put(name, {"name": name}) for name in names))
            shares = [await server.list() for server in client.servers]
            assert all(shares)
            assert [name async for name in client] == sorted(names) == sorted(sum(shares, []))  # noqa: RUF017
            state = {"w": torch.zeros(1 << 20)}
            loading = asyncio.create_task(client.load("policy", state))
            version = await client.publish("policy", {"w": torch.arange(1 << 20).float()})
            assert await loading == version
            assert torch.equal(state["w"], torch.arange(1 << 20).float())


def round_trips_on(device, address):
    async def main():
        values = torch.arange(3 << 20, dtype=torch.int32).view(1 << 10, -1)
        data = {"large": values.to(device).T, "small": values[0, :3].to(device)}
        out = {
            key: torch.empty(tensor.shape, dtype=tensor.dtype).to(device)
            for key, tensor in data.items()
        }
        async with aio.connect(address) as client:
            remote = await client.put("td", data)
            for fetched in [await remote.fetch(device=device), await remote.fetch(out=out)]:
                assert fetched["large"].device == torch.device(device)
                assert torch.equal(fetched["large"].cpu(), values.T)
                assert fetched["small"].cpu().tolist() == [0, 1, 2]
            print((await remote.get("small", device=device)).device)

    asyncio.run(main())


def test_tensors_go_to_and_from_devices(address, devices):
    for device in set(devices) - {"cpu"} or ["cpu"]:
        assert run_on(device, round_trips_on, address).strip() == device


def publish_on_a_rank(address):
    async def main(rank, client):
        own = {f"w{rank}": torch.full([3], rank)}
        version = await client.publish("policy", own)
        state = {"w0": torch.full([3], 9), "w1": torch.full([3], 9)}
        assert await client.load("policy", state) == version
        if rank == 0:
            await client.wait("cancelled")
            with pytest.raises(tdserve.Error, match="a rank has cancelled"):
                await client.publish("policy", own)
        else:
            task = asyncio.create_task(client.publish("policy", own))
            await asyncio.sleep(0)
            task.cancel()
            await client.put("cancelled", {})
            await asyncio.wait([task])
            assert task.cancelled()
        assert [kept.version for kept in await client.versions("policy")] == [version]
        return [tensor.tolist() for tensor in state.values()]

    return asyncio.run(main(torch.distributed.get_rank(), aio.connect(address)))


def test_ranks_publish_and_load_together_and_all_hear_of_a_cancellation(address):
    assert run_ranks(2, publish_on_a_rank, address) == [[[0] * 3, [1] * 3]] * 2


def test_one_client_serves_loop_after_loop_and_several_at_once(transport, client, caplog):
    async def use(name):
        for step in range(20):
            await client.append(name, {"step": [step]})
            await client.wait(name)
        return await client[name].length()

    channels = []
    for turn in range(1, 4):
        assert asyncio.run(use("td")) == 20 * turn
        channels.append(len(client._blocking._connection_of("td")._loop_channels._channels))
    assert channels == [1, 1, 1]
    with ThreadPoolExecutor() as threads:
        assert [*threads.map(lambda name: asyncio.run(use(name)), "abc")] == [20] * 3
    assert caplog.messages == []


def test_a_prefetching_iterator_refuses_another_loop(client):
    remote = asyncio.run(client.put("td", {}, batch_size=[9]))
    batches = remote.batches(1)

    async def first():
        return await anext(batches)

    asyncio.run(first())
    with pytest.raises(RuntimeError, match="stays with the loop"):
        asyncio.run(first())


def test_a_call_whose_loop_was_closed_under_it_leaves_the_client_usable(client):
    loop = asyncio.new_event_loop()
    call = client.wait("td")
    task = loop.create_task(call)
    loop.run_until_complete(until_status(client, waiter_count=1))
    loop.set_exception_handler(lambda *_: None)  # It would report the pending tasks.
    loop.close()
    call.close()
    assert not task.done()
    assert asyncio.run(client.list()) == []


@in_a_loop
async def test_closing_ends_the_calls_that_wait(transport, client):
    queue, replay = await client.queue("q", key="id"), await client.replay("r", max_rows=1)
    tasks = [*map(asyncio.create_task, [client.wait("td"), queue.take(1), replay.sample(1)])]
    await until_status(client, waiter_count=3)
    await client.close()
    for task in tasks:
        with pytest.raises(tdserve.Error, match="the client is closed"):
            await task


@in_a_loop
async def test_a_lease_outlasts_a_loop_that_is_held_up(client):
    queue = await client.queue("jobs", key="id")
    await queue.append({"id": [1]})
    async with await queue.take(1, lease=1):
        time.sleep(2)
    assert (await queue.counts()).rows == 0


@in_a_loop
async def test_a_lane_opens_though_the_loop_is_held_up_meanwhile(client, monkeypatch):
    monkeypatch.setattr(_lane_pool, "_OPEN_SECONDS", 0.2)
    asking = asyncio.ensure_future(client.transport)
    pool = client._blocking._connection_of("td")._lanes
    connect, is_connecting = pool._connect, threading.Event()
    monkeypatch.setattr(pool, "_connect", lambda *given: is_connecting.set() or connect(*given))
    while not is_connecting.wait(0.01):
        await asyncio.sleep(0)
    time.sleep(0.3)
    assert await asking == "shared"


OUTLASTING_PROGRAM = """
import asyncio, sys, threading, tdserve.aio

async def main():
    async with tdserve.aio.connect(sys.argv[1]) as client:
        await client.put("td", {})
        has_begun.set()
        threading.main_thread().join()
        await client.put("td", {"x": [[0] * length for length in range(200)]}, batch_size=[200])
        print(await client["td"].length())
    print("closed")

has_begun = threading.Event()
threading.Thread(target=asyncio.run, args=[main()]).start()
has_begun.wait()
"""


def test_a_loop_on_a_thread_works_after_the_main_thread_has_ended(address):
    assert run(sys.executable, "-c", OUTLASTING_PROGRAM, address).stdout.split() == [
        "200",
        "closed",
    ]


@in_a_loop
async def test_pickles_stay_async(client):
    remote = await client.put("td", {"x": 1})
    queue, replay = await client.queue("q", key="id"), await client.replay("r", max_rows=1)
    copies = pickle.loads(pickle.dumps([client, remote, queue, replay]))
    assert [*map(type, copies)] == [aio.Client, aio.RemoteTensorDict, aio.Queue, aio.Replay]
    assert await copies[1]["x"] == 1


FORKING_PROGRAM = """
import asyncio, os, sys, tdserve

async def use(client):
    return int(await (await client.wait("td"))["x"])

def in_a_child(client):
    if os.fork() == 0:
        try:
            print(asyncio.run(use(client)), flush=True)
        except tdserve.ForkError as error:
            print("under way" in str(error), flush=True)
        os._exit(0)
    os.wait()

async def main(client):
    await client.put("td", {"x": 7})
    await use(client)
    in_a_child(client)
    waiting = asyncio.create_task(client.wait("later"))
    while not (await client.status()).waiter_count:
        pass
    in_a_child(client)
    await client.put("later", {})
    await waiting
    print(await use(client))

asyncio.run(main(tdserve.aio.connect(sys.argv[1])))
"""


def test_a_forked_child_makes_calls_unless_one_was_under_way(address, transport, monkeypatch):
    # Or gRPC's own handlers, which meet it running, may abort the child before it can be refused.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    assert run(sys.executable, "-c", FORKING_PROGRAM, address).stdout.split() == ["7", "True", "7"]
