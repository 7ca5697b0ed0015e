"""tdserve.transfer_queue in a job: many writers, the beginning and end, and the manual."""

import asyncio
import contextlib
import doctest
import inspect
import itertools
import os
import re
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

import tdserve
import tdserve.transfer_queue as tq
from tdserve.transfer_queue import _session
from tests.support import transfer_queue as support
from tests.support.processes import (
    TIMEOUT,
    Server,
    code_blocks,
    eventually_equal,
    run,
)
from tests.support.transfer_queue import (
    KV_FUNCTIONS,
    NAMESPACE,
    RUNS,
    after,
    batch,
    stack,
)

kv, own_namespace = support.kv, support.own_namespace  # Fixtures.


# Many writers.


def test_writers_of_one_key_lose_none_of_each_others_tags_or_fields():
    def write(writer):
        for step in range(10):
            tq.kv_put("shared", "new", {f"f{writer}": torch.arange(step + 1)}, {f"t{writer}": step})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert tq.kv_list() == {"new": {"shared": {f"t{writer}": 9 for writer in range(4)}}}
    data = tq.kv_batch_get("shared", "new")
    assert [len(data[f"f{writer}"][0]) for writer in range(4)] == [10] * 4


def test_a_reader_sees_whole_puts_while_others_overwrite_and_clear():
    """Each put gives all the keys, in both fields and the tag, one number and a length from it."""
    keys = ["a", "b", "c"]

    def write(first):
        for number in range(first, 60, 2):
            tokens = torch.full([3, 1 + number % 5], number)
            fields = batch(3, tokens=tokens, text=stack(*[str(number)] * 3))
            tq.kv_batch_put(keys, "p", fields, [{"number": number}] * 3)
            if number % 7 == 0:
                tq.kv_clear(keys, "p")

    def check():
        tags = list(tq.kv_list().get("p", {}).values())
        assert tags == tags[:1] * 3
        try:
            data = tq.kv_batch_get(keys, "p")
        except ValueError as error:
            assert "not found" in str(error)  # noqa: PT017
            return None
        (number,) = set(map(int, data["text"]))
        assert [row.tolist() for row in data["tokens"]] == [[number] * (1 + number % 5)] * 3
        return number

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, first) for first in range(2)]
        while not all(writer.done() for writer in writers):
            check()
    assert [writer.result() for writer in writers] == [None, None]
    assert check() in (58, 59)


def test_a_put_succeeds_although_its_key_is_cleared_at_once(kv, monkeypatch):
    kv.kv_put("b", "train", tag={"step": 1})
    after(monkeypatch, "write", lambda: tq.kv_clear("a", "train"))
    meta = kv.kv_batch_put(["a", "b"], "train", tags=[{"status": "finished"}, {}])
    assert meta.tags == [{"status": "finished"}, {"step": 1}]
    assert list(kv.kv_list()["train"]) == ["b"]


def test_a_clear_between_look_up_and_fetch_is_an_error_and_not_a_short_batch(kv, monkeypatch):
    kv.kv_batch_put(["a", "b"], "train", batch(2, x=torch.ones(2)))
    after(monkeypatch, "describe", lambda: tq.kv_clear("a", "train"))
    with pytest.raises(ValueError, match=r'not found in partition .*"a"'):
        kv.kv_batch_get(["a", "b"], "train")


def test_async_calls_hold_neither_the_loop_nor_threads_while_the_server_is_stopped(cpu_server):
    async def main():
        await tq.async_kv_put("a", "train", {"x": 1})
        client = tq.get_client()
        rows = client.kv_retrieve_meta("a", "train")  # A blocking call works inside a loop too.
        threads = threading.active_count()
        with cpu_server.frozen():
            calls = asyncio.gather(
                *(tq.async_kv_put(f"k{i}", "other", tag={"x": i}) for i in range(100)),
                tq.async_kv_batch_get("a", "train"),
                tq.async_kv_list(),
                tq.async_kv_clear("b", "train"),
                client.async_kv_retrieve_meta("a", "train"),
                client.async_get_data(rows),
                client.async_put(batch(1, y=torch.ones(1)), rows),
            )
            done, _ = await asyncio.wait([calls], timeout=0.2)
            assert not done
            assert threading.active_count() <= threads + 4  # For packing, releases and gRPC.
        await calls

    asyncio.run(main())
    assert len(tq.kv_list()["other"]) == 100


def test_a_cancelled_put_is_whole_or_absent(monkeypatch):
    """Each put is cancelled a few more turns of the loop after its start, until one ends first."""
    keys = [str(row) for row in range(70)]  # So many that their tags are packed in a thread.

    async def has_ended(turns):
        fields = batch(70, x=torch.full([70, 9], turns))
        put = asyncio.create_task(tq.async_kv_batch_put(keys, "p", fields, [{"t": turns}] * 70))
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        put.cancel()
        await asyncio.wait([put])
        return not put.cancelled() and put.result().keys == keys

    async def main():
        turns = 0
        while not await has_ended(turns):
            turns += 1 + turns // 4
            assert len(seen := list((await tq.async_kv_list()).get("p", {}).values())) in (0, 70)
            assert seen == seen[:1] * 70
        return turns

    with Server("--device=cpu") as own, tdserve.connect(own.address) as client:
        monkeypatch.setenv("TDSERVE_ADDRESS", own.address)
        assert asyncio.run(main()) > 0
        eventually_equal(lambda: client.status().result_count, 0)
        (number,) = tq.kv_batch_get(keys, "p")["x"].values().unique().tolist()
        assert tq.kv_list() == {"p": {key: {"t": number} for key in keys}}


def test_event_loops_in_several_threads_share_the_module():
    barrier = threading.Barrier(3, timeout=TIMEOUT)

    async def write(key):
        await tq.async_kv_put(key, "train", tag={"status": "running"})
        barrier.wait()
        await tq.async_kv_put(key, "train", tag={"status": "finished"})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda key: asyncio.run(write(key)), "abc"))
    assert tq.kv_list() == {"train": {key: {"status": "finished"} for key in "abc"}}


# Runs, and their settings.


def test_only_the_process_that_began_a_run_deletes_it():
    tq.init()
    tq.kv_put("a", "train", tag={})
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    tq.kv_clear("a", "train")

    conf = {"backend": {"storage_backend": "SimpleStorage"}, "metrics": {"enabled": True}}
    with pytest.warns(UserWarning, match="--metrics-listen"):
        assert tq.init(conf) is conf
    tq.kv_put("a", "train", tag={})
    tq.init(conf)
    tq.close()
    assert tq.kv_list() == {}


def test_a_run_does_not_begin_on_the_keys_of_another(monkeypatch):
    monkeypatch.setenv(NAMESPACE, "it's mine")
    tq.kv_put("a", "train", tag={})
    with pytest.raises(RuntimeError, match="belongs to another run") as refusal:
        tq.init({})
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    run(*shlex.split(str(refusal.value).rpartition("with: ")[2]))
    tq.init({})
    assert tq.kv_put("b", "train", tag={}).keys == ["b"]  # Although the queue is a new one.


def test_a_run_does_not_begin_while_another_has_yet_to_write():
    """The other process stands for a job that is killed while it loads its models."""
    run(sys.executable, "-c", "import tdserve.transfer_queue as tq; tq.init({})")
    for _ in range(2):  # The refused process does not own the run, so its close removes nothing.
        with pytest.raises(RuntimeError, match="belongs to another run") as refusal:
            tq.init({})
        tq.close()
    run(*shlex.split(str(refusal.value).rpartition("with: ")[2]))
    for _ in range(2):
        assert tq.init({}) == {}
        tq.close()


@pytest.fixture
def process(monkeypatch):
    """Switches between the module's states in several processes, each known by a name."""
    sessions, current = {}, None

    def switch_to(name):
        nonlocal current
        sessions[current], current = _session._current, name
        _session._current = sessions.pop(name, None)

    yield switch_to
    for name in list(sessions):
        tq.close()
        switch_to(name)


def test_a_replaced_run_does_not_delete_its_successor(process):
    process("hung trainer")
    tq.init({})
    run("tdctl", "rm", f"{os.environ[NAMESPACE]}.run")
    process("new trainer")
    tq.init({})
    tq.kv_put("a", "train", tag={})
    process("hung trainer")
    tq.close()
    assert tq.kv_list() == {"train": {"a": {}}}
    tq.kv_clear("a", "train")
    with pytest.raises(RuntimeError, match="belongs to another run"):
        tq.init({})


def test_a_rollout_that_ends_after_its_run_does_not_block_the_next(kv, process):
    process("trainer")
    tq.init({})
    tq.kv_put("p", "train", tag={"status": "pending"})
    process("agent")
    kv.kv_put("p", "train", tag={"status": "running"})
    process("trainer")
    tq.close()
    process("agent")
    with pytest.raises(RuntimeError, match="has ended"):
        kv.kv_put("p", "train", tag={"status": "finished"})
    process("trainer")
    assert tq.init({}) == tq.kv_list() == {}


def test_a_run_that_has_filled_the_server_can_close(monkeypatch):
    with Server("--device=cpu", "--max-metadata-bytes=2MiB") as small:
        monkeypatch.setenv("TDSERVE_ADDRESS", small.address)
        tq.init({})
        keys = map(str, itertools.count())
        for size in 1 << 17, 1 << 13, 1 << 9, 1:
            with contextlib.suppress(tdserve.ResourceExhaustedError):
                while True:
                    tq.kv_put(next(keys), "train", {"text": "x" * size})
        tq.close()
        with tdserve.connect(small.address) as client:
            assert client.list() == []


def test_a_namespace_cannot_lie_inside_another(monkeypatch):
    monkeypatch.setenv(NAMESPACE, "a/b")
    with pytest.raises(ValueError, match=NAMESPACE):
        tq.init()


def test_credentials_come_from_the_environment(kv, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text(f"read-write {'w' * 16}\nread-only {'r' * 16}\n")
    with Server("--device=cpu", "--auth-tokens", tmp_path / "tokens") as guarded:
        monkeypatch.setenv("TDSERVE_ADDRESS", guarded.address)
        monkeypatch.setenv("TDSERVE_TOKEN", "w" * 16)
        kv.kv_put("a", "train", {"x": torch.tensor(1)})
        tq.close()
        monkeypatch.setenv("TDSERVE_TOKEN", "r" * 16)
        assert kv.kv_list() == {"train": {"a": {}}}
        assert kv.kv_batch_get("a", "train")["x"].tolist() == [1]
        with pytest.raises(tdserve.AccessDeniedError):
            kv.kv_clear("a", "train")


# The manual.


def test_the_manuals_example_runs_in_a_process_that_is_set_up_as_it_says(tmp_path):
    (tmp_path / "transfer_queue.py").write_text("raise SystemExit('the other one was imported')")
    setup = re.search("export PYTHONPATH=.*", code_blocks("docs/verl.md", "sh")[0])[0]
    example = code_blocks("docs/verl.md", "python")[0]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    script = f'{setup}; "$0" -c "$1"'
    printed = run("bash", "-ec", script, sys.executable, example, env=env).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_public_name_has_a_true_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = {"tq": tq} | {name: getattr(tq, name) for name in tq.__all__}
    for owner in filter(inspect.isclass, list(public.values())):
        attributes = inspect.get_annotations(owner)
        names = [name for name in vars(owner) if name[0] != "_" and name not in attributes]
        public |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in names}
    for name, value in public.items():
        monkeypatch.setenv(NAMESPACE, f"run{next(RUNS)}")
        names = {"tq": tq, "torch": torch, "asyncio": asyncio, "TensorDict": TensorDict}
        example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
        assert (failed, attempted > 0) == (0, True), name
        tq.close()


def test_the_two_forms_take_the_same_arguments():
    for name in KV_FUNCTIONS:
        assert inspect.signature(getattr(tq, name)) == inspect.signature(
            getattr(tq, f"async_{name}")
        )
