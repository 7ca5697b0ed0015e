"""Many small calls in one round trip: their order, their errors, and their retries."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

import tdserve
from tests.support.processes import Server, eventually, free_port
from tests.support.proxy import LossyProxy
from tests.support.values import assert_same, jagged

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture
def name(request):
    return request.node.name


def test_each_call_gives_what_it_would_alone(client, name):
    rows = {"x": torch.ones(2, 3), "t": jagged([1], [2, 3]), "uid": ["a", "b"]}
    with client.pipeline() as calls:
        put = calls.put(name, rows, batch_size=[2], expected_version=0)
        appended = calls.append(name, rows, max_rows=3)
        version = calls.set(name, ("next", "done"), torch.zeros(3, dtype=torch.bool))
        whole, last = calls.fetch(name), calls.fetch(client[name][2:])
        entries = {key: calls.get(name, key) for key in ["x", "t", "uid", "next"]}
        absent = [calls.get(name, "absent"), calls.get(name, ("x", "below"), "default")]
    remote = client[name]
    assert put.result() < appended.result().version < version.result() == remote.version
    assert (appended.result().ids, appended.result().row_count) == (range(2, 4), 3)
    assert_same(whole.result(), remote.fetch())
    assert_same(last.result(), remote[2:].fetch())
    for key, entry in entries.items():
        assert_same(entry.result(), remote.get(key))
    assert [each.result() for each in absent] == [None, "default"]


def test_a_long_random_pipeline_runs_in_order(client, name):
    """Some replies pass through shared memory while later calls wait behind them."""
    chance, model, expected = random.Random(0), {}, []
    with client.pipeline() as calls:
        for step in range(1500):
            own = f"{name}{chance.randrange(40)}"
            if own not in model or chance.random() < 0.2:
                model[own] = torch.full([chance.choice([0, 1, 9, 900] * 8 + [250_000])], step)
                calls.put(own, {"x": model[own]})
            elif chance.random() < 0.05:
                del model[own]
                calls.delete(own)
            else:
                expected.append((calls.get(own, "x"), model[own]))
    assert all(torch.equal(got.result(), tensor) for got, tensor in expected)
    for own in model:
        client.delete(own)


def test_replies_may_outgrow_the_sockets_and_the_shared_memory(client, name):
    large = torch.arange(1_500_000)
    client.put(name, {"large": large, "small": 1})
    with client.pipeline() as calls:
        got = [calls.get(name, key) for key in ["large", "small"] * 3 + ["small"] * 2000]
    assert all(torch.equal(each.result(), large) for each in got[:6:2])
    assert torch.equal(client[name]["large"], large)
    client.delete(name)


def test_a_failure_stops_no_other_call_and_is_raised_at_the_end(client, name):
    def add_calls(calls):
        return [
            calls.append(name, {"x": [1]}),
            calls.append(name, {"y": [1]}),
            calls.get(f"{name} is absent", "x"),
            calls.append(name, {"x": [2]}),
        ]

    with pytest.raises(RuntimeError, match=r'"[xy]"'), client.pipeline() as calls:
        add_calls(calls)
    with client.pipeline(raise_on_error=False) as calls:
        pending = add_calls(calls)
    kinds = [type(each.exception()) for each in pending]
    assert kinds == [type(None), RuntimeError, tdserve.NameNotFoundError, type(None)]
    with pytest.raises(tdserve.NameNotFoundError):
        pending[2].result()
    assert client[name]["x"].tolist() == [1, 2, 1, 2]


def test_a_block_that_raises_sends_nothing(client, name):
    with (  # noqa: PT012
        pytest.raises(tdserve.ResourceExhaustedError, match=r"2 MiB.*outside the pipeline"),
        client.pipeline() as calls,
    ):
        unsent = calls.put(name, {})
        calls.put(name, {"x": torch.zeros(1 << 20)})
    assert name not in client
    with pytest.raises(tdserve.Error, match="no outcome"):
        unsent.result()
    with pytest.raises(tdserve.Error, match="only inside its `with` block"):
        calls.delete(name)
    with pytest.raises(TypeError, match=r"test its result\(\)"):
        bool(unsent)


def test_data_is_copied_and_a_result_is_kept_when_its_call_is_added(client, name):
    reused = TensorDict(x=torch.zeros(1), batch_size=[1])
    with client.pipeline() as calls:
        for _ in range(3):
            calls.append(name, reused.add_(1))
        kept = calls.fetch(client.put(f"{name} source", reused).snapshot())
    assert (client[name]["x"].tolist(), kept.result()["x"].item()) == ([1, 2, 3], 3)


def test_a_handle_that_was_pickled_keeps_its_place_in_the_order(client, name):
    remote, seen = pickle.loads(pickle.dumps(client[name])), []
    with client.pipeline() as calls:
        for step in range(3):
            calls.put(name, {"step": step})
            seen.append(calls.get(remote, "step"))
    assert [each.result().item() for each in seen] == [0, 1, 2]


def test_a_reply_that_cannot_be_received_fails_only_its_own_call(client, name, monkeypatch):
    def refuse(_size):
        raise RuntimeError("no memory")

    client.put(f"{name} large", {"x": torch.zeros(1 << 21)})
    with monkeypatch.context() as patch, client.pipeline(raise_on_error=False) as calls:
        patch.setattr("tdserve._codec._decode.allocate", refuse)
        large, added = calls.fetch(f"{name} large"), calls.append(name, {"x": [1]})
    assert (str(large.exception()), added.result().row_count) == ("no memory", 1)
    assert len(client[name]) == 1


def test_lost_replies_change_no_outcome(socket_file):
    with (
        Server("--device=cpu", "--shared-listen", socket_file) as server,
        LossyProxy(server) as proxy,
        tdserve.connect(proxy.address) as lossy,
        tdserve.connect(server.address, transport="grpc") as client,
    ):
        lossy.put("mail", {"text": "once"})
        proxy.lose_when = lambda: "log" in client
        with lossy.pipeline() as calls:
            mail = calls.fetch("mail")
            added = [calls.append("log", {"step": [step]}) for step in range(300)]
            calls.delete("mail")
        assert (proxy.losses, mail.result()["text"]) == (1, "once")
        assert [each.result().ids[0] for each in added] == [*range(300)]
        assert client["log"]["step"].tolist() == [*range(300)]

        proxy.lose_when = lambda: "log" not in client
        with lossy.pipeline() as calls:
            log = calls.fetch("log")
            calls.delete("log")
        assert (proxy.losses, len(log.result())) == (2, 300)


def test_an_overloaded_server_delays_writes_and_keeps_their_order():
    with (
        Server("--device=cpu", "--max-queued-calls=1") as server,
        tdserve.connect(server.address, retry_for=60) as client,
        ThreadPoolExecutor(6) as threads,
    ):

        def write(writer):
            with client.pipeline() as calls:
                for step in range(100):
                    calls.append("log", {"writer": [writer], "step": [step]})

        list(threads.map(write, range(6)))
        log = client["log"].fetch()
    assert all(log["step"][log["writer"] == w].tolist() == [*range(100)] for w in range(6))


def test_writes_reach_a_server_that_restarted_since_the_last_call():
    first = Server("--device=cpu", "--shutdown-grace=0s")
    with tdserve.connect(first.address, retry_for=60) as client:
        client.put("before", {})
        first.stop()
        with Server("--device=cpu", listen=first.address):
            eventually(lambda: client.list() == [])
            with client.pipeline() as calls:
                for step in range(3):
                    calls.append("log", {"step": [step]})
                steps = calls.get("log", "step")
            assert steps.result().tolist() == [0, 1, 2]


def test_a_server_that_is_down_fails_only_its_own_calls(cpu_server):
    addresses = [cpu_server.address, f"127.0.0.1:{free_port()}"]
    names = [f"spread{i}" for i in range(40)]
    with tdserve.connect(addresses, retry_for=0) as client:
        with client.pipeline(raise_on_error=False) as calls:
            pending = {name: (calls.put(name, {}), calls.delete(name))[1] for name in names}
        outcomes = {(client.server_of(n).address, type(p.exception())) for n, p in pending.items()}
    assert outcomes == {(addresses[0], type(None)), (addresses[1], tdserve.UnavailableError)}
