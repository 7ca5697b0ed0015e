"""The write-ahead log against kills, damage and a full disk. See also test_power_cuts.py."""

import contextlib
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tdserve
from tests.support.every_write import every_write, plain, rows, state_of
from tests.support.processes import WITH_METRICS, Server, eventually, free_port, run
from tests.support.proxy import LossyProxy

FORMAT_3 = Path(__file__).with_name("format-3")


def start(folder, *flags, durability="sync", device="cpu", **options):
    common = ["--device", device, "--data-dir", folder, "--checkpoint-interval=0"]
    return Server(*common, "--durability", durability, *flags, **options)


@contextlib.contextmanager
def crashing(folder, *flags, **options):
    """A client of a server that is killed at the end."""
    server = start(folder, *flags, **options)
    try:
        with tdserve.connect(server.address) as client:
            client.server = server
            yield client
    finally:
        server.kill()


def log_in(folder):
    return max(folder.glob("log-*.wal"))


def ids_in(client, name="t"):
    return client[name]["id"].tolist() if name in client else []


@pytest.mark.parametrize("durability", ["log", "sync"])
def test_every_kind_of_write_outlasts_a_kill(tmp_path, device, transport, durability):
    with crashing(tmp_path, durability=durability, device=device) as client:
        list(every_write(client))
        sampled = client.replay("r").counts().sampled
        before = state_of(client)
    with crashing(tmp_path, durability=durability, device=device) as client:
        assert client.replay("r").counts().sampled == sampled == 5
        assert state_of(client) == before
        assert client.list() == ["part", "q", "r", "rescued", "t", "taken"]


@pytest.mark.parametrize("seed", range(4))
def test_it_does_not_matter_where_the_checkpoints_fall(tmp_path, seed):
    chance = random.Random(seed)
    with crashing(tmp_path / "data") as client:
        for step, _ in enumerate(every_write(client)):
            if chance.random() < 0.15:
                client.checkpoint()
            if step % 4 == seed:
                client.put("wait for the first checkpoint", {})
                with crashing(shutil.copytree(tmp_path / "data", tmp_path / str(step))) as copy:
                    assert state_of(copy) == state_of(client), step


def test_a_folder_of_format_version_3_opens_whole(tmp_path, device):
    with crashing(shutil.copytree(FORMAT_3, tmp_path / "data"), device=device) as client:
        assert client.list() == ["earlier", "part", "q", "r", "rescued", "t", "taken"]
        assert plain(client["earlier"].fetch()) == plain(rows(1, 2, 3))
        table = client["t"].fetch()
        assert table["id"].tolist() == [3, 4, 5, 20]
        assert list(table.keys()) == ["id", "text", "extra", "a/b", "a/c"]
        assert client["t"].row_ids == range(3, 7)
        assert (client["part"].is_locked, client["part"]["id"].tolist()) == (True, [4, 5, 20])
        assert (client["taken"].metadata, client["taken"].device.type) == ({"format": "pt"}, "cpu")
        assert plain(client["rescued"].fetch()) == plain(rows(2, 3))
        queue = client.queue("q")
        assert (queue.rows()["id"].tolist(), queue.counts().is_finished) == ([2, 3, 9], True)
        assert [queue.failed(consumer=consumer)["id"].tolist() for consumer in "ab"] == [[2], [3]]
        replay = client.replay("r")
        assert (replay.counts().sampled, replay.counts().max_priority) == (5, 5)
        assert (replay["id"].tolist(), replay.row_ids) == ([1, 2, 2, 2], range(3, 7))


def test_large_writes_that_overlap_each_other_and_checkpoints_come_back(tmp_path, device):
    def fill(name):
        for value in range(12):
            client.append(name, {"x": torch.full([1, 700_000], value)}, max_rows=3)

    with crashing(tmp_path, "--max-log-bytes=40MiB", device=device) as client:
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, "abc"))
        tied = torch.ones(1 << 20)
        client.put("tied", {"a": tied, "b": tied})
        used = client.status(with_holders=True).largest_names["tied"]
    with crashing(tmp_path, device=device) as client:
        for name in "abc":
            assert client[name]["x"].unique(dim=1).tolist() == [[9], [10], [11]]
        assert client.status(with_holders=True).largest_names["tied"] == used


def test_a_name_that_had_expired_is_not_joined_to_the_next_of_that_name(tmp_path):
    with crashing(tmp_path) as client:
        for name in ["t", "q", "over"]:
            client.put(name, rows(1), ttl=1)
            client.append(name, rows(2))
        client["t"].lock_()
        client.checkpoint()
        client.append("over", rows(3))
        eventually(lambda: client.list() == [])
        client.append("t", rows(3))
        client.queue("q", key="id").append(rows(4))
    with crashing(tmp_path) as client:
        assert client.list() == ["q", "t"]
        assert (ids_in(client), client.queue("q").rows()["id"].tolist()) == ([3], [4])


def test_a_write_that_was_let_past_a_limit_does_not_wait_when_it_is_redone(tmp_path):
    with crashing(tmp_path) as client:
        queue = client.queue("q", key="id", max_rows=2)
        queue.append({"id": [0, 1], "group": [0, 1]})
        with pytest.raises(tdserve.DeadlineExceededError):
            queue.take(1, group_by="group", group_size=2, timeout=0)
        queue.append({"id": [2], "group": [0]}, timeout=0)
        replay = client.replay("r", max_rows=99, samples_per_insert=1)
        replay.append(rows(1, 2, 3, 4), priorities=0)
        with pytest.raises(tdserve.DeadlineExceededError):
            replay.sample(1, timeout=0)
        replay.append(rows(5), timeout=0)
    with crashing(tmp_path, "--max-names=1") as client:
        assert (client.queue("q").counts().rows, len(client["r"])) == (3, 5)


@pytest.mark.parametrize("durability", ["checkpoint", "sync"])
def test_names_that_are_not_durable_end_with_the_server(tmp_path, durability):
    data = {"x": torch.ones(1, 1 << 18)}
    with (
        start(tmp_path, durability=durability) as server,
        tdserve.connect(server.address) as client,
    ):
        assert not client.put("put", data, durable=False).save_as("copy", durable=False).is_durable
        client.queue("q", key="id", durable=False).append(data | {"id": [1]})
        client.replay("r", max_rows=9, durable=False).append(data)
        client.publish("policy", data, durable=False)
        client.publish("kept", {"x": torch.ones(2)})
        with pytest.raises(ValueError, match="it exists, and is not durable"):
            client.queue("q", durable=True)
        assert "not durable" in server.tdctl("show", "put").stdout
        assert client.status().log_bytes < 10_000
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    with crashing(tmp_path, durability=durability) as client:
        assert [name for name in client if "kept" not in name] == []
        assert len(client.versions("kept")) == 1


@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_a_retry_across_a_restart_gets_the_reply_of_its_first_attempt(
    tmp_path, monkeypatch, with_checkpoint
):
    monkeypatch.setenv("TDSERVE_TRANSPORT", "grpc")
    address = f"127.0.0.1:{free_port()}"
    servers = [start(tmp_path, listen=address)]

    def restart():
        if with_checkpoint:
            direct.checkpoint()
        for _ in range(2):
            servers[-1].kill()
            servers.append(start(tmp_path, listen=address))

    with LossyProxy(servers[0], with_lanes=False) as proxy, tdserve.connect(address) as direct:
        client = tdserve.connect(proxy.address, retry_for=60)
        client.append("t", rows(0))
        proxy.after_loss, proxy.lose_when = restart, lambda: len(direct["t"]) > 1
        try:
            done = client.append("t", rows(1, 2))
            assert (proxy.losses, done.ids, ids_in(client)) == (1, range(1, 3), [0, 1, 2])
            assert done.version == client["t"].version
        finally:
            servers[-1].kill()


@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_a_pipeline_that_is_retried_across_a_restart_gets_all_its_replies(
    tmp_path, with_checkpoint
):
    flags = [f"--direct-listen=127.0.0.1:{free_port()}"]
    options = {"listen": f"127.0.0.1:{free_port()}", "durability": "log"}
    servers = [start(tmp_path, *flags, **options)]

    def restart():
        eventually(lambda: len(direct["t"]) == 21)
        if with_checkpoint:
            direct.checkpoint()
        servers[-1].kill()
        servers.append(start(tmp_path, *flags, **options))

    with (
        LossyProxy(servers[0]) as proxy,
        tdserve.connect(servers[0].address, transport="grpc") as direct,
        tdserve.connect(proxy.address, transport="direct", retry_for=60) as client,
    ):
        client.append("t", {"id": torch.tensor([-1])})
        proxy.after_loss, proxy.lose_when = restart, lambda: len(direct["t"]) > 1
        try:
            with client.pipeline() as calls:
                added = [calls.append("t", {"id": torch.tensor([i])}) for i in range(20)]
            assert [list(each.result().ids) for each in added] == [[i + 1] for i in range(20)]
            assert (proxy.losses, ids_in(client)) == (1, [*range(-1, 20)])
        finally:
            servers[-1].kill()


def test_only_sync_goes_on_with_the_next_row_id_after_a_crash(tmp_path):
    for durability, skips in [("sync", False), ("log", True)]:
        with crashing(tmp_path / durability, durability=durability) as client:
            client.replay("t", max_rows=9).append(rows(0, 1))
        for _ in range(2):
            with crashing(tmp_path / durability, durability=durability) as client:
                replay = client.replay("t")
                assert (replay.append(rows(2)).ids.start >= 1 << 40) == skips
                assert replay.update_priorities([0], [3.0]).skipped_count == 0
                assert replay.counts().inserted == len(replay)


def test_a_server_without_a_log_takes_one_over_and_leaves_the_older_format(tmp_path):
    with crashing(tmp_path, durability="checkpoint") as client:
        client.append("t", rows(0))
        client.checkpoint()
    with crashing(tmp_path) as client:
        client.append("t", rows(1))
    for _ in range(2):
        with crashing(tmp_path, durability="checkpoint") as client:
            assert ids_in(client) == [0, 1]
    assert '"format_version": 1' in (tmp_path / "checkpoint.json").read_text()
    assert not any(tmp_path.glob("log-*"))


def five_appends(folder):
    """Returns where each ends in the log."""
    with crashing(folder) as client:
        return [client.append("t", rows(i)) and log_in(folder).stat().st_size for i in range(5)]


def test_a_torn_tail_is_dropped_and_later_writes_follow_the_rest(tmp_path):
    ends = five_appends(tmp_path)
    with log_in(tmp_path).open("r+b") as log:
        log.truncate(ends[3] - 1)
    with crashing(tmp_path) as client:
        assert f"dropped an unfinished write at log-00000001.wal:{ends[2]}" in client.server.log()
        client.append("t", rows(9))
    with crashing(tmp_path) as client:
        assert ids_in(client) == [0, 1, 2, 9]


def test_a_garbled_tail_is_dropped_with_a_warning_a_copy_and_its_row_ids(tmp_path):
    ends = five_appends(tmp_path)
    log = log_in(tmp_path)
    log.write_bytes(log.read_bytes()[: ends[1]].ljust(ends[4], b"\0"))
    with crashing(tmp_path) as client:
        assert f"warning: dropped {ends[4] - ends[1]} damaged bytes" in client.server.log()
        assert ids_in(client) == [0, 1]
        assert client.append("t", rows(9)).ids.start > 4
    assert log.with_suffix(".wal.dropped").stat().st_size == ends[4]


def test_damage_stops_the_start_and_the_message_says_how_to_keep_what_precedes_it(tmp_path):
    ends = five_appends(tmp_path)
    log = log_in(tmp_path)
    damaged = bytearray(log.read_bytes())
    damaged[ends[2] - 1] ^= 1
    log.write_bytes(damaged)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    flags = ["--listen=127.0.0.1:0", "--device=cpu", "--data-dir", tmp_path]
    for wrong_place in [[], ["--drop-log-from=log-00000001.wal:1"]]:
        refused = run("tdserve", *flags, *wrong_place, check=False)
        assert refused.returncode == 1
        assert f"{log}: at byte {ends[1]}: it is damaged" in refused.stderr
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    way_out = re.search(r"--drop-log-from \S+", refused.stderr)[0].split()
    with crashing(tmp_path, *way_out) as client:
        assert ids_in(client) == [0, 1]
        assert client.append("t", rows(9)).ids.start > 4  # Clients may still hold the lost ids.
    assert log.with_suffix(".wal.dropped").read_bytes() == damaged
    for flags in [way_out, []]:
        with crashing(tmp_path, *flags) as client:
            assert ids_in(client) == [0, 1, 9]


def test_a_missing_log_stops_the_start(tmp_path):
    five_appends(tmp_path)
    log_in(tmp_path).unlink()
    refused = run("tdserve", "--listen=127.0.0.1:0", "--data-dir", tmp_path, check=False)
    assert "log-00000001.wal: at byte 0: it is missing" in refused.stderr
    for kept in [[], [1]]:  # A service manager goes on passing the flag.
        with crashing(tmp_path, "--drop-log-from=log-00000001.wal:0") as client:
            assert ids_in(client) == kept
            client.append("t", rows(1))


def test_a_full_disk_refuses_writes_serves_reads_and_recovers(tmp_path, transport):
    with crashing(tmp_path, WITH_METRICS) as client:
        server = client.server
        client.append("t", rows(0))
        queue = client.queue("q", key="id")
        queue.append(rows(0))
        before, size = state_of(client), log_in(tmp_path).stat().st_size
        server.limit_files_to(size + 3_000_000)
        with pytest.raises(tdserve.LogError, match=r"log-00000001\.wal: cannot write: File too"):
            client.put("large", {"x": torch.zeros(1 << 20)})
        assert log_in(tmp_path).stat().st_size == size  # It has not kept the room that it took.
        server.limit_files_to(size + 10)
        work = queue.take(1)
        for write in [work.ack, client["t"].lock_, lambda: client.append("new", rows(1))]:
            with pytest.raises(tdserve.LogError):
                write()
        assert (state_of(client), client.status().name_count) == (before, 2)
        client.put("scratch", rows(1), durable=False)
        assert "cannot write" in server.tdctl("status").stdout
        assert server.metrics()["tdserve_log_failing"] == 1
        server.limit_files_to()
        work.ack()
        client.append("t", rows(1))
        assert client.status().log_error == ""
    with crashing(tmp_path) as client:
        assert (client.list(), ids_in(client)) == (["q", "t"], [0, 1])
        assert client.queue("q").counts().rows == 0


def test_the_log_stays_within_its_bound_even_if_checkpoints_fail(tmp_path):
    bound, row = 1 << 20, {"x": torch.zeros(1, 4096)}
    with crashing(tmp_path, f"--max-log-bytes={bound}", durability="log") as client:
        for _ in range(600):
            client.append("t", row, max_rows=200)
            assert client.status().log_bytes < bound + 20_000
        client.put("large", {"x": torch.zeros(1 << 20)})
        client.checkpoint()
        client.server.limit_files_to(2 * bound)  # Too little to save that name again.
        with pytest.raises(tdserve.LogError, match="reached --max-log-bytes; the checkpoint fail"):
            [client["large"].set(str(number), row["x"]) for number in range(600)]
        assert sum(file.stat().st_size for file in tmp_path.glob("log-*")) < bound + 20_000
        client.delete("t")
        client.delete("large")
        eventually(lambda: client.status().log_bytes < bound / 2)
        client.append("t", row)


def test_a_log_that_is_removed_under_the_server_is_replaced_before_any_reply(tmp_path):
    with crashing(tmp_path) as client:
        client.append("t", rows(0))
        log_in(tmp_path).unlink()
        client.append("t", rows(1))
    with crashing(tmp_path) as client:
        assert ids_in(client) == [0, 1]


def test_a_disk_that_stays_full_through_several_checkpoints_leaves_a_log_that_opens(tmp_path):
    with crashing(tmp_path) as client:
        client.append("t", rows(0))
        client.server.limit_files_to(1)
        for _ in range(3):
            with pytest.raises(tdserve.CheckpointError):
                client.checkpoint()
            with pytest.raises(tdserve.LogError):
                client.append("t", rows(7))
        client.server.limit_files_to()
        client.append("t", rows(1))
        assert len(list(tmp_path.glob("log-*"))) == 2
    with crashing(tmp_path) as client:
        assert ids_in(client) == [0, 1]


def test_a_take_times_out_while_a_full_disk_keeps_a_lease_from_ending(tmp_path):
    with crashing(tmp_path) as client:
        queue = client.queue("q", key="id")
        queue.append(rows(0))
        client.server.limit_files_to(1)
        work = queue.take(1, max_hold=0.1)
        with pytest.raises(tdserve.DeadlineExceededError, match="1 rows are leased"):
            queue.take(1, timeout=0.5)
        client.server.limit_files_to()
        assert queue.take(1, timeout=60)["id"].tolist() == [0]
        with pytest.raises(tdserve.LeaseLostError):
            work.ack()


def test_a_condition_on_a_version_that_was_never_logged_does_not_stop_the_start(tmp_path):
    with crashing(tmp_path) as client:
        client.queue("q", key="id").append(rows(0))
        work = client.queue("q").take(1)
        assert client["q"].version > work.version
        client.delete("q", expected_version=client["q"].version)
    with crashing(tmp_path) as client:
        assert client.list() == []


def test_an_append_that_waited_stores_what_it_would_have_without_waiting(tmp_path):
    with crashing(tmp_path) as client, ThreadPoolExecutor() as pool:
        queue = client.queue("q", key="id", max_rows=1)
        queue.append({"id": [0]})
        waiting = pool.submit(queue.append, {"id": [1], "reward": [0.1]})
        eventually(lambda: queue.counts().waiting_appends == 1)
        queue.take(1).ack({"reward": torch.ones(1, dtype=torch.float64)})
        waiting.result()
        assert queue.rows()["reward"].tolist() == [0.1]
    with crashing(tmp_path) as client:
        assert client.queue("q").rows()["reward"].tolist() == [0.1]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--durability=log", "--durability log needs --data-dir"),
        ("--durability=always", 'expects checkpoint, log or sync, got "always"'),
        ("--max-log-bytes=1000", "at least 1MiB"),
        ("--drop-log-from=log-00000001.wal:0", "needs --data-dir"),
        ("--drop-log-from=../x:1", "expects a place such as"),
    ],
)
def test_bad_flags_are_named(flag, message):
    assert message in run("tdserve", "--listen=127.0.0.1:0", flag, check=False).stderr
