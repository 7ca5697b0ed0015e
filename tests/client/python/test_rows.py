"""append, wait, sample, take and row writes, and their retries."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tests.support.processes import Server, eventually, eventually_equal
from tests.support.proxy import LossyProxy
from tests.support.values import assert_same, jagged

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture
def name(request):
    return request.node.name


def rows(*values):
    return {"x": torch.tensor(values)}


def test_append_reports_version_count_and_ids_and_keeps_its_bound(client, name):
    first = client.append(name, {"uid": "a", "t": jagged([1], [2, 3])}, max_rows=3)
    second = client.append(name, {"t": jagged([4], [5]), "uid": ["b", "c"]})
    remote = client[name]
    assert (first.ids, first.row_count) == (range(2), 2)
    assert second == tdserve.Appended(remote.version, 3, range(2, 4))
    assert remote.row_ids == range(1, 4)
    expected = TensorDict({"uid": ["a", "b", "c"], "t": jagged([2, 3], [4], [5])}, [3])
    assert_same(remote.fetch(), expected)
    with pytest.raises(RuntimeError, match='key "t": expected jagged int64'):
        client.append(name, {"uid": "d", "t": jagged([1.0])})


def test_members_are_appended_to_a_lazy_stack(client, name):
    members = [TensorDict({"x": torch.ones(steps)}, [steps]) for steps in (1, 2, 3)]
    client.append(name, lazy_stack(members[:2]))
    client.append(name, lazy_stack(members[2:]))
    assert_same(client[name].fetch(), lazy_stack(members))


def test_sampled_ids_update_their_rows(client, name):
    client.append(name, {"x": torch.arange(10), "p": torch.zeros(10)}, max_rows=10)
    remote = client[name]
    batch, ids = remote.sample(10, replacement=False, seed=1, return_ids=True)
    assert batch["x"].tolist() == ids.tolist() != sorted(ids.tolist()) == list(range(10))
    assert_same(remote.sample(10, replacement=False, seed=1), batch)
    client.append(name, {"x": torch.arange(10, 13), "p": torch.zeros(3)})
    assert remote.update_rows(ids, {"p": ids.float()}).skipped_count == 3
    assert remote["p"].tolist() == [3, 4, 5, 6, 7, 8, 9, 0, 0, 0]


def test_rows_are_assigned_with_brackets(put):
    remote = put({"x": torch.zeros(4, 2), "s": ["a", "b", "c", "d"]}, batch_size=[4])
    remote[1] = {"x": torch.ones(2), "s": "B"}
    remote[2:] = TensorDict({"s": "Z"}, [2])
    with pytest.raises(IndexError, match="row 5 is out of range for 4 rows"):
        remote[5] = {"s": "?"}
    with pytest.raises(RuntimeError, match='key "x"'):
        remote[[0]] = {"s": ["?"], "x": torch.ones(1, 3)}
    with pytest.raises(tdserve.VersionConflictError):
        remote.set_rows(0, {"s": "?"}, expected_version=1)
    assert (remote["s"], remote["x"].sum(1).tolist()) == (["a", "B", "Z", "Z"], [0, 2, 0, 0])


def test_wait_and_take_block_until_there_are_rows_or_time_out(client, name):
    for call in [lambda: client.wait(name, timeout=0), lambda: client[name].take(1, timeout=0.05)]:
        with pytest.raises(TimeoutError, match="timed out after"):
            call()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, name, min_rows=2)
        taking = pool.submit(client[name].take, 3, save_as="taken")
        eventually(lambda: client.status().waiter_count == 2)
        versions = [client.append(name, rows(value)).version for value in range(4)]
    assert (waiting.result().version, len(waiting.result())) == (versions[1], 2)
    assert (taking.result().name, client["taken"]["x"].tolist()) == ("taken", [0, 1, 2])
    assert client[name]["x"].tolist() == [3]


def test_a_write_whose_reply_was_lost_applies_once(device, socket_file, transport, name):
    large = {"x": torch.arange(1 << 19)}
    with (
        Server("--device", device, "--shared-listen", socket_file) as server,
        LossyProxy(server) as proxy,
        tdserve.connect(proxy.address) as lossy,
        tdserve.connect(server.address, transport="grpc") as client,
    ):

        def losing_its_reply(write):
            before = client[name].version
            proxy.lose_when = lambda: client[name].version != before
            return write(before)

        lossy.append(name, rows(0, 1, 2))
        assert losing_its_reply(lambda _: lossy.append(name, rows(3))).ids == range(3, 4)
        assert losing_its_reply(lambda _: lossy[name].take(2))["x"].tolist() == [0, 1]
        losing_its_reply(lambda version: lossy.append(name, large, expected_version=version))
        assert (proxy.losses, len(client[name])) == (3, 2 + (1 << 19))


@pytest.mark.parametrize("transport", ["direct", "grpc"], indirect=True)
def test_a_retry_that_meets_a_restarted_server_reports_an_unknown_outcome(transport):
    servers = [Server("--device", "cpu")]
    address = servers[0].address
    flags = ["--shutdown-grace=0s", "--direct-listen", servers[0].side_address("direct lanes")]

    def restart():
        servers[-1].stop()
        servers.append(Server("--device", "cpu", *flags, listen=address))

    with LossyProxy(servers[0]) as proxy, tdserve.connect(proxy.address, retry_for=60) as lossy:
        try:
            with tdserve.connect(address) as direct:
                lossy.put("first", {})
                proxy.lose_when, proxy.after_loss = lambda: "td" in direct, restart
                with pytest.raises(tdserve.UnknownOutcomeError):
                    lossy.put("td", {})
                direct.put("after", {})
                restart()
                eventually(lambda: direct.list() == [])
                assert direct.put("fresh", rows(1))["x"].tolist() == [1]
        finally:
            servers[-1].stop()


def test_a_wait_goes_on_through_a_restart():
    first = Server("--device", "cpu", "--shutdown-grace", "0s")
    with tdserve.connect(first.address, retry_for=60) as client, ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, "td", timeout=120)
        eventually(lambda: client.status().waiter_count == 1)
        first.stop()
        with Server("--device", "cpu", listen=first.address):
            eventually(lambda: waiting.done() or client.status().waiter_count == 1)
            version = client.put("td", rows(1)).written_version
            assert waiting.result().version == version


def test_put_and_save_as_tell_the_version_that_they_made(client):
    mine = client.put("versions", rows(1))
    copy = mine.save_as("copy of versions")
    assert (mine.written_version, copy.written_version) == (mine.version, copy.version)
    theirs = client.put("versions", rows(2))
    assert mine.written_version < theirs.written_version == mine.version
    assert (client["versions"].written_version, mine[:1].written_version) == (None, None)


def test_each_call_in_flight_has_a_caller_of_its_own_whose_numbers_rise(client, monkeypatch):
    connection, callers = client._connection_of("td"), []
    retry_as = connection._retry_as

    def noting(caller, attempt, *rest):
        def noted(headers, timeout):
            callers.extend(value for name, value in headers if name == "tdserve-caller")
            return attempt(headers, timeout)

        return retry_as(caller, noted, *rest)

    monkeypatch.setattr(connection, "_retry_as", noting)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, "awaited by a caller", timeout=60)
        eventually(lambda: callers)
        client.put("td", {})
        with pytest.raises(tdserve.VersionConflictError):
            client.put("td", {}, expected_version=1)
        client.put("awaited by a caller", {})
        waiting.result()
    (waiter, _), (writer, _), *_ = (caller.split(":") for caller in callers)
    assert waiter != writer
    assert callers == [f"{waiter}:0", f"{writer}:0", f"{writer}:1", f"{writer}:2"]
    client.delete("awaited by a caller")  # The next transport's wait must block too.


def test_memory_returns_after_clients_are_killed_holding_results():
    program = """if True:
        import sys, torch, tdserve
        client = tdserve.connect(sys.argv[1])
        client.append("queue", {"x": torch.arange(1000)})
        held = [client["base"].group_by("x"), client["queue"].take(1000)]
        held[1].fetch()  # Until the server knows that they arrived, it keeps them for a retry.
        print("holding", flush=True)
        client.wait("never")
    """
    flags = ["--device", "sim:0", "--result-ttl", "3s"]
    with Server(*flags) as server, tdserve.connect(server.address) as client:
        client.put("base", {"x": torch.arange(10_000)}, batch_size=[10_000])
        start = client.status()
        command = [sys.executable, "-c", program, server.address]
        holders = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        assert [holder.stdout.readline() for holder in holders] == [b"holding\n"] * 2
        eventually(lambda: client.status().waiter_count == 2)
        assert client.status().memory[0].used_bytes > 4 * start.memory[0].used_bytes
        for holder in holders:
            holder.kill()
            holder.communicate()
        client.delete("queue")
        eventually_equal(client.status, start)


def test_a_mask_is_not_taken_for_ids(put):
    remote = put({"x": torch.zeros(2)}, batch_size=[2])
    with pytest.raises(TypeError, match="set_rows"):
        remote.update_rows(torch.tensor([True, False]), {"x": torch.ones(2)})
