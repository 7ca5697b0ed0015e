"""tdctl rebalance between real servers, and the calls that it is made of."""

import contextlib
import itertools
import json
import subprocess
import threading

import pytest
import torch

import tdserve
from tdserve._proto import admin
from tests.support.every_write import every_write, plain, rows, state_of
from tests.support.processes import TIMEOUT, Server, free_port, run
from tests.support.proxy import LossyProxy


@pytest.fixture
def over_grpc(monkeypatch):
    """A lane would go round a proxy."""
    monkeypatch.setenv("TDSERVE_TRANSPORT", "grpc")


def command(to, *flags):
    return ["tdctl", "--address", to, "--json", "rebalance", *flags]


def rebalance(to, *flags, check=True):
    """Returns the error, or None, of each name that it reports."""
    lines = run(*command(to, *flags), check=check).stdout.splitlines()
    return {move["name"]: move["error"] for move in map(json.loads, lines)}


@contextlib.contextmanager
def clients_of(*servers):
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        yield [stack.enter_context(tdserve.connect(server.address)) for server in servers]


@pytest.fixture
def pair():
    with clients_of(Server("--device=cpu"), Server("--device=cpu")) as clients:
        yield clients


def test_every_kind_of_name_keeps_its_settings_ids_and_version(device):
    with clients_of(Server("--device", device), Server("--device", device)) as (old, new):
        list(every_write(old))
        before = state_of(old)
        counts = old.queue("q").counts(), old.replay("r").counts()
        names, scratch = old.list(), plain(old["scratch"].fetch())

        assert rebalance(new.address, "--from", old.address) == dict.fromkeys(names)

        assert (old.list(), new.list()) == ([], names)
        assert (new.queue("q").counts(), new.replay("r").counts()) == counts
        assert state_of(new) == before
        assert (new["scratch"].is_durable, plain(new["scratch"].fetch())) == (False, scratch)
        assert old.status().memory[0].used_bytes == 0


def test_writes_go_on_where_they_were(pair):
    old, new = pair
    old.append("t", rows(0, 1, 2), max_rows=3)
    old["t"].take(3)
    version = old["t"].version
    queue = old.queue("q", key="id")
    queue.append(rows(1, 2))
    queue.take(1).ack()
    leased = queue.take(1)

    rebalance(new.address, "--from", old.address)

    assert new.append("t", rows(3, 4, 5, 6)).version > version
    assert new["t"].row_ids == range(4, 7)
    assert new.queue("q").take(1, timeout=0)["id"].tolist() == [2]
    with pytest.raises((tdserve.LeaseLostError, tdserve.NameNotFoundError)):
        leased.ack()


def test_tied_tensors_stay_tied(pair):
    old, new = pair
    tied = torch.ones(1 << 20)
    old.put("tied", {"a": tied, "b": tied})
    held = old.status(with_holders=True).largest_names
    rebalance(new.address, "--from", old.address)
    assert new.status(with_holders=True).largest_names == held


def test_a_server_is_added_and_another_removed():
    names = sorted(f"name{i}" for i in range(600))  # More than a batch.
    weights = {f"w{i}": torch.full([300_000], i) for i in range(6)}
    with clients_of(*(Server("--device=cpu") for _ in range(3))) as servers:
        a, b, c = (server.address for server in servers)
        with tdserve.connect([a, b]) as client:
            versions = {name: client.put(name, {"label": name}).version for name in names}
            published = client.publish("policy", weights)

        def check(*addresses):
            with tdserve.connect(list(addresses)) as client:
                assert len(client.list()) == sum(len(server.list()) for server in servers)
                assert {name: client[name].version for name in names} == versions
                assert all(client[name]["label"] == name for name in names)
                loaded = {key: torch.zeros_like(tensor) for key, tensor in weights.items()}
                assert client.load("policy", loaded) == published
                assert all(torch.equal(loaded[key], weights[key]) for key in weights)

        planned = rebalance(f"{a},{b},{c}", "--dry-run")
        assert servers[2].list() == []
        assert rebalance(f"{a},{b},{c}") == planned == dict.fromkeys(servers[2].list())
        assert 100 < len(planned) < 300
        check(a, b, c)
        assert rebalance(f"{a},{b},{c}") == {}

        on_a = servers[0].list()
        assert rebalance(f"{b},{c}", "--from", f"{a},{b},{c}") == dict.fromkeys(on_a)
        check(b, c)


def test_it_says_what_it_has_moved_with_names_as_text(pair):
    old, new = pair
    old.put("a\x1b[2J\nb", {})
    words = ["tdctl", "--address", new.address, "rebalance", "--from", old.address]
    line, total = run(*words).stdout.splitlines()
    assert "\x1b" not in line
    assert line.endswith(f"b: {old.address} -> {new.address}")
    assert total == "1 name moved"


def test_two_spellings_of_one_server_move_nothing(pair):
    old, _ = pair
    old.put("t", rows(1))
    assert rebalance(old.address.replace("127.0.0.1", "localhost"), "--from", old.address) == {}
    assert old["t"]["id"].tolist() == [1]


def test_a_name_that_cannot_move_stays_and_the_others_move():
    small = Server("--device=cpu", "--max-bytes=1MiB")
    with clients_of(Server("--device=cpu"), small) as (old, new):
        old.put("both", rows(1))
        new.put("both", rows(2))
        old.put("large", {"x": torch.ones(1 << 20)})
        old.put("small", rows(3))

        done = run(*command(new.address, "--from", old.address), check=False)

        errors = {move["name"]: move["error"] for move in map(json.loads, done.stdout.splitlines())}
        assert "the two differ" in errors["both"]
        assert "--max-bytes" in errors["large"]
        assert errors["small"] is None
        assert done.returncode != 0
        assert "2 of 3 names have not moved" in done.stderr
        assert (old.list(), new.list()) == (["both", "large"], ["both", "small"])
        assert (old["both"]["id"].tolist(), new["both"]["id"].tolist()) == ([1], [2])


def test_a_server_that_is_down_stops_it_before_anything_moves(pair):
    old, new = pair
    old.put("t", rows(1))
    absent = f"127.0.0.1:{free_port()}"
    done = run(*command(new.address, "--from", f"{old.address},{absent}"), check=False)
    assert absent in done.stderr
    assert "can be run again" in done.stderr
    assert old.list() == ["t"]


@pytest.mark.parametrize("change", ["append", "lock", "priority"])
def test_a_write_during_the_move_is_not_lost(change, over_grpc):
    source, target = Server("--device=cpu"), Server("--device=cpu")
    with clients_of(source, target) as (old, new), LossyProxy(target, with_lanes=False) as proxy:
        replay = old.replay("r", max_rows=9, alpha=1)
        replay.append(rows(1, 2))
        changes = {
            "append": lambda: replay.append(rows(3)),
            "lock": old["r"].lock_,
            "priority": lambda: replay.update_priorities([0], [5]),
        }
        expected = []

        def once_it_is_copied():
            if not expected and "r" in new:
                changes[change]()
                expected.append((old["r"].is_locked, replay.counts()))
            return False

        proxy.lose_when = once_it_is_copied
        assert rebalance(proxy.address, "--from", old.address) == {"r": None}
        assert [(new["r"].is_locked, new.replay("r").counts())] == expected
        assert old.list() == []


class Crashing:
    """A server with a data folder, behind a proxy."""

    def __init__(self, folder, durability):
        self._flags = ["--device=cpu", "--data-dir", folder, "--durability", durability]
        self._listen = f"127.0.0.1:{free_port()}"
        self.server = Server(*self._flags, listen=self._listen)
        self.proxy = LossyProxy(self.server, with_lanes=False)

    def crash(self):
        self.server.kill()
        self.server = Server(*self._flags, listen=self._listen)

    def content(self):
        with tdserve.connect(self.server.address) as client:
            found = {}
            if "t" in client:
                found["t"] = client["t"].version, client["t"].row_ids, plain(client["t"].fetch())
            if "q" in client:
                found["q"] = client.queue("q").counts(), plain(client.queue("q").rows().fetch())
            return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.proxy.__exit__()
        self.server.kill()


def test_a_copy_that_is_made_again_is_saved_again(tmp_path, over_grpc):
    with (
        clients_of(Server("--device=cpu")) as (old,),
        Crashing(tmp_path, "checkpoint") as target,
        tdserve.connect(target.server.address) as new,
    ):
        replay = old.replay("r", max_rows=9, alpha=1)
        replay.append(rows(1, 2))

        def once_it_is_saved():
            if replay.counts().max_priority == 1 and "r" in new:
                new.checkpoint()
                replay.update_priorities([0], [5])

        target.proxy.lose_when = lambda: "r" in old and once_it_is_saved()
        assert rebalance(target.proxy.address, "--from", old.address) == {"r": None}
        target.crash()
        assert new.replay("r").counts().max_priority == 5


def test_a_copy_stays_if_its_source_crashes_back_to_an_older_version(tmp_path, over_grpc):
    with (
        Crashing(tmp_path / "a", "checkpoint") as source,
        Crashing(tmp_path / "b", "checkpoint") as target,
        tdserve.connect(source.server.address) as old,
        tdserve.connect(target.server.address) as new,
    ):
        old.append("t", rows(1))
        old.checkpoint()
        old.append("t", rows(2))
        first = source.server
        target.proxy.lose_when = lambda: source.server is first and "t" in new and source.crash()
        done = run(*command(target.proxy.address, "--from", old.address), check=False)
        assert "can be run again" in done.stderr
        assert (old["t"]["id"].tolist(), new["t"]["id"].tolist()) == ([1], [1, 2])


def is_killed_at_reply(count, source, target):
    """Runs a rebalance, and kills it in place of what a server sends for the count-th time."""
    seen = itertools.count()
    started = threading.Event()
    for side in (source, target):
        side.proxy.lose_when = lambda: next(seen) == count
        side.proxy.after_loss = lambda: started.wait() and process.kill()
    words = command(target.proxy.address, "--from", source.proxy.address)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        started.set()
        code = process.wait(TIMEOUT)
    source.proxy.lose_when = target.proxy.lose_when = None
    assert code in {0, -9}
    return code != 0


@pytest.mark.parametrize("durability", ["checkpoint", "sync"])
def test_nothing_is_lost_wherever_it_and_both_servers_are_killed(tmp_path, durability, over_grpc):
    with (
        Crashing(tmp_path / "a", durability) as source,
        Crashing(tmp_path / "b", durability) as target,
    ):
        with tdserve.connect(source.server.address) as client:
            client.append("t", rows(0, 1, 2), max_rows=2)
            client.queue("q", key="id").append(rows(3, 4))
            client.checkpoint()
        before = source.content()
        met_a_name_on_both = False
        for count in itertools.count(6, 2):
            was_killed = is_killed_at_reply(count, source, target)
            source.crash()
            target.crash()
            left, copied = source.content(), target.content()
            assert left | copied == copied | left == before, count
            met_a_name_on_both |= bool(left.keys() & copied.keys())
            if not was_killed:
                break
            moved = rebalance(target.server.address, "--from", source.server.address)
            assert moved == dict.fromkeys(left)
            assert (source.content(), target.content()) == ({}, before)
            source, target = target, source
        assert (left, copied, met_a_name_on_both) == ({}, before, True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda exported: setattr(exported, "version", 0), "out of range"),
        (lambda exported: setattr(exported, "version", 2**61), "out of range"),
        (lambda exported: setattr(exported.properties, "first_row_id", -1), "id"),
        (lambda exported: setattr(exported.properties, "first_row_id", 2**55), "id"),
        (lambda exported: setattr(exported.properties, "max_rows", 1), "its bound"),
        (lambda exported: exported.replay.SetInParent(), "a list of 2 tensordicts"),
        (lambda exported: exported.queue.SetInParent(), "a list of 2 tensordicts"),
    ],
)
def test_an_import_that_no_export_gave_is_refused(cpu_server, spoil, message):
    with tdserve.connect(cpu_server.address, transport="grpc") as client:
        connection = client.put("to export", rows(1, 2))._handle.connection
        (whole,) = connection.collect(admin.ExportRequest(name="to export"), admin.ExportResponse)
        request = admin.ImportRequest(name="imported", exported=whole.exported, value=whole.value)
        spoil(request.exported)
        with pytest.raises((tdserve.Error, ValueError), match=message):
            connection.unary(request, admin.ImportResponse)
        assert "imported" not in client
