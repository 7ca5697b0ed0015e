"""Publishing and loading from one process. test_weights_ranks.py has several."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from tensordict import TensorDict
from torch.distributed.checkpoint.api import CheckpointException
from torch.testing._internal.two_tensor import TwoTensor

import tdserve
from tdserve._transport._connection import Connection
from tdserve._weights._layout import Box
from tests.support.on_device import run_on
from tests.support.processes import WITH_METRICS, Server, eventually, run
from tests.support.sharding import assert_same_bits
from tests.support.values import assert_same

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def servers(device):
    flags = "--device", device, WITH_METRICS
    with Server(*flags) as first, Server(*flags) as second:
        yield first, second


@pytest.fixture
def client(servers):
    with tdserve.connect([server.address for server in servers]) as connected:
        yield connected
        for name in connected.list():
            with contextlib.suppress(tdserve.NameNotFoundError):
                connected.delete(name)
        eventually(lambda: not any(used_bytes(connected)))


def used_bytes(client):
    return [sum(use.used_bytes for use in own.status().memory) for own in client.servers]


def state_of(value, size=MIB):
    """8 bytes for each of `size`, and so a part on each of two servers."""
    return {key: torch.full([size // 64, 64], float(value)) for key in "ab"}


def zeros_like(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


def loaded_value(client, size=MIB, **options):
    state = state_of(-1, size)
    client.load("policy", state, **options)
    (value,) = torch.cat([*state.values()]).unique().tolist()
    return value


def test_every_kind_of_tensor_comes_back_bit_for_bit(client, transport):
    torch.manual_seed(0)
    state = {
        "large": torch.rand(1001, 701),
        "one row": torch.rand(1, 1, 700_001).bfloat16(),
        "transposed": torch.rand(900, 800).t(),
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 4),
        "flags": torch.rand(5) > 0.5,
        "parameter": torch.nn.Parameter(torch.tensor([float("nan"), -0.0])),
    }
    with tdserve.connect(client.address) as own:
        version = own.publish("policy", state)
        target = zeros_like(state)
        assert own.load("policy", target) == version == own["policy"].version
    assert_same_bits(target, state)


def test_nested_and_plain_values_are_replaced_and_modules_are_loaded(client):
    def make(seed, lr):
        torch.manual_seed(seed)
        extras = TensorDict(mean=torch.rand(2), deep={"var": torch.rand(2)})
        groups = [{"lr": lr, "betas": (lr, 0.9), "names": [str(seed)], "fused": None}]
        return {"model": torch.nn.Linear(2, 2), "step": seed, "groups": groups, "extras": extras}

    source, target = make(1, 0.5), make(2, 0.1)
    client.publish("policy", source)
    client.load("policy", target)
    assert_same_bits(target.pop("model").state_dict(), source.pop("model").state_dict())
    assert_same(target.pop("extras"), source.pop("extras"))
    assert target == source


def test_a_module_and_an_optimizer_stand_for_their_state_dicts(client):
    def trained(seed, lr):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        model(torch.rand(4, 2)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    (model, optimizer), (other_model, other_optimizer) = trained(1, 0.5), trained(2, 0.1)
    client.publish("policy", model.state_dict())
    client.load("policy", other_model)
    assert_same_bits(other_model.state_dict(), model.state_dict())
    client.publish("moments", optimizer)
    client.load("moments", other_optimizer)
    assert other_optimizer.param_groups[0]["lr"] == 0.5
    for index, moments in optimizer.state_dict()["state"].items():
        assert_same_bits(other_optimizer.state_dict()["state"][index], moments)


def test_values_under_keys_that_are_no_strings_are_replaced(client):
    client.publish("policy", {"state": {0: {"step": 9}, 1: 4}})
    target = {"state": {0: {"step": 1}, 1: 2}}
    client.load("policy", target)
    assert target == {"state": {0: {"step": 9}, 1: 4}}
    with pytest.raises(KeyError, match="get_state_dict"):
        client.load("policy", {"state": {}})


def test_tensor_subclasses_of_one_shape_are_each_filled(client):
    state = {key: torch.rand(1000, 1000) for key in "ab"}
    client.publish("policy", state)
    target = {key: TwoTensor(torch.zeros(1000, 1000), torch.zeros(1000, 1000)) for key in "ab"}
    client.load("policy", target)
    assert_same_bits({key: both.b for key, both in target.items()}, state)


def test_a_tensordict_is_a_state_dict(client):
    source = TensorDict.from_module(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    client.publish("policy", source)
    client.load("policy", TensorDict.from_module(model).lock_())
    assert_same_bits(model.state_dict(), source.flatten_keys().to_dict())


def test_bytes_are_spread_evenly_and_tied_ones_are_stored_and_sent_once(client, servers):
    def sent():
        return sum(server.sent_bytes() for server in servers)

    embedding = torch.rand(3001, 1000)
    state = {"embedding": embedding, "bias": torch.rand(10), "head": embedding}
    client.publish("policy", state)
    assert client.versions("policy")[0].tensor_bytes == embedding.nbytes + 40
    assert used_bytes(client) == pytest.approx([embedding.nbytes / 2] * 2, rel=0.01)
    untied, before = zeros_like(state), sent()
    client.load("policy", untied)
    assert embedding.nbytes < sent() - before < 1.01 * embedding.nbytes
    assert_same_bits(untied, state)


def test_only_the_kept_versions_stay_and_each_can_be_loaded(client):
    published, used = [], []
    for value in range(6):
        published.append(client.publish("policy", state_of(value), keep=2))
        used.append(sum(used_bytes(client)) // MIB)
    assert used == [8, 16, 16, 16, 16, 16]
    assert [kept.version for kept in client.versions("policy")] == published[-2:]
    assert (loaded_value(client, version=published[-2]), loaded_value(client)) == (4, 5)
    with pytest.raises(tdserve.NameNotFoundError, match=f"has no version {published[0]}"):
        loaded_value(client, version=published[0])


def test_a_load_waits_for_the_first_version_and_for_a_newer_one(client):
    with pytest.raises(TimeoutError, match=r"'policy' is not published, or .* other servers"):
        loaded_value(client, timeout=0.05)
    seen = None
    with ThreadPoolExecutor() as pool:
        for value in (1, 2):
            loading = pool.submit(loaded_value, client, newer_than=seen, timeout=60)
            eventually(lambda: client.server_of("policy").status().waiter_count)
            seen = client.publish("policy", state_of(value))
            assert loading.result() == value
    with pytest.raises(TimeoutError):
        loaded_value(client, newer_than=seen, timeout=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": None}, KeyError, "state dict lacks the published key 'z'"),
        ({"new": torch.zeros(1)}, KeyError, "published weights lack key 'new'"),
        ({"z": torch.zeros(3)}, RuntimeError, r"'z'.*shape \[2\].*shape \[3\]"),
        ({"z": torch.zeros(2).bfloat16()}, RuntimeError, "'z'.*float32.*bfloat16.*cast=True"),
        ({"z": torch.zeros(2, device="meta")}, RuntimeError, "'z'.*meta tensor"),
        ({"z": torch.zeros(1).expand(2)}, RuntimeError, "'z'.*expanded"),
        ({"z": 1.5}, RuntimeError, "'z'.*float here"),
    ],
)
def test_a_misfit_is_named_before_anything_is_written(client, change, error, message):
    client.publish("policy", {"a": torch.ones(2), "step": 1, "z": torch.ones(2)})
    state = {"a": torch.zeros(2), "step": 0, "z": torch.zeros(2)} | change
    state = {key: value for key, value in state.items() if value is not None}
    with pytest.raises(error, match=message):
        client.load("policy", state)
    assert (state["a"].tolist(), state["step"]) == ([0, 0], 0)
    eventually(lambda: not any(own.status().result_count for own in client.servers))


def test_options_allow_other_keys_and_dtypes(client):
    weight = torch.rand(2000, 1000)
    client.publish("policy", {"w": weight, "value_head": torch.ones(2)})
    state = {"w": torch.zeros(2000, 1000, dtype=torch.bfloat16), "cache": torch.ones(1)}
    options = {"cast": True, "allow_extra": True, "allow_missing": True}
    client.load("policy", state, **options)
    assert_same_bits(state, {"w": weight.bfloat16(), "cache": torch.ones(1)})
    with pytest.raises(RuntimeError, match=r"'w'.*torch.int64 here; that cast is not allowed"):
        client.load("policy", {"w": weight.long()}, **options)
    for chosen in ({}, options):
        with pytest.raises(KeyError, match=r"no key matches.*'w', 'value_head'.*'module\.w'"):
            client.load("policy", {"module.w": weight}, **chosen)
        with pytest.raises(KeyError, match="it is empty"):
            client.load("policy", {}, **chosen)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"state_dict": {"w": torch.ones(2, device="meta")}}, TypeError, "'w'.*meta"),
        ({"state_dict": {"w": {"f": len}}}, TypeError, "'w.f'.*cannot be sent"),
        ({"state_dict": torch.ones(2)}, TypeError, "expected a state dict.*got Tensor"),
        ({"state_dict": {}}, ValueError, "nothing to publish"),
        ({"keep": 0}, ValueError, "keep must be"),
        ({"lease": float("nan")}, ValueError, "lease must be"),
        ({"name": "plain"}, TypeError, "not published weights"),
        ({"name": ".weights/x"}, ValueError, "parts of weights"),
        ({"name": "/" * 400}, tdserve.ResourceExhaustedError, "bytes in a name"),
    ],
)
def test_a_refused_publish_changes_nothing(client, arguments, error, message):
    client.put("plain", {})
    with pytest.raises(error, match=message):
        client.publish(**{"name": "policy", "state_dict": state_of(1)} | arguments)
    assert client.list() == ["plain"]


def test_a_version_that_does_not_fit_leaves_the_last_and_frees_its_own_parts():
    with Server("--max-bytes=64MiB") as roomy, Server("--max-bytes=8MiB") as tight:
        client = tdserve.connect([roomy.address, tight.address])
        client.publish("policy", state_of(1))
        names = client.list()
        with pytest.raises(tdserve.ResourceExhaustedError):
            client.publish("policy", state_of(2))
        assert (client.list(), loaded_value(client)) == (names, 1)


def test_other_writes_are_refused_and_delete_frees_only_that_names_parts(client, servers):
    names = ["a", "a/b", "a%2Fb", "{run}a", "\N{SNOWMAN}"]
    for name in names:
        client.publish(name, state_of(1))
    for write in [lambda: client.put("a", {}), lambda: client["a"].set("x", 1), client["a"].lock_]:
        with pytest.raises(TypeError, match="only publish can change"):
            write()
    with pytest.raises(KeyError, match="weights_manifest"):
        client["a"].fetch(out=state_of(0))
    for count, name in enumerate(names):
        client.load(name, state_of(0))
        eventually(lambda count=count: sum(used_bytes(client)) // MIB == 8 * (len(names) - count))
        if count % 2:
            client.delete(name)
        else:
            run("tdctl", "--address", client.address, "rm", name)
    assert client.list() == []


def test_a_lost_part_is_reported_and_the_next_version_is_whole(client):
    client.publish("policy", state_of(1))
    client.delete(next(name for name in client if "rank0" in name))
    with pytest.raises(tdserve.NameNotFoundError, match="lacks a part"):
        loaded_value(client)
    saving = run("tdctl", "--address", client.address, "get", "policy", "-", check=False)
    assert "lacks a part" in saving.stderr
    client.publish("policy", state_of(2))
    assert loaded_value(client) == 2


@pytest.mark.parametrize("damage", [{"pieces": []}, {"shape": [1 << 40, 64]}, {"shape": "wide"}])
def test_a_damaged_layout_is_refused(client, damage):
    client.publish("policy", state_of(1))
    name = next(name for name in client if name.endswith("/layout"))
    layout = json.loads(client[name]["layout"].numpy().tobytes())
    layout["entries"][0] |= damage
    client.put(name, {"layout": torch.tensor([*json.dumps(layout).encode()], dtype=torch.uint8)})
    with pytest.raises(tdserve.Error, match="'policy' cannot be read"):
        loaded_value(client)
    saving = run("tdctl", "--address", client.address, "get", "policy", "-", check=False)
    assert (saving.returncode, saving.stdout) == (1, "")


@contextlib.contextmanager
def paused_before(step, writer, value):
    """Yields the outcome of a save that takes that step of its writer when the block ends."""
    arrived, go_on = threading.Event(), threading.Event()

    def slow(*arguments, **options):
        delattr(writer, step)
        arrived.set()
        go_on.wait()
        return getattr(writer, step)(*arguments, **options)

    setattr(writer, step, slow)
    with ThreadPoolExecutor() as pool, writer:
        saving = pool.submit(dcp.save, state_of(value), storage_writer=writer)
        assert arrived.wait(60)
        try:
            yield saving
        finally:
            go_on.set()
            saving.exception()


def test_a_slow_publisher_outlives_its_lease_and_its_version_never_expires(client):
    client.publish("policy", state_of(1))
    with paused_before("finish", tdserve.dcp.Writer(client, "policy", lease=2), 2) as saving:
        time.sleep(2.5)
        assert loaded_value(client) == 1
    saving.result()
    assert loaded_value(client) == 2
    listed = json.loads(run("tdctl", "--address", client.address, "--json", "ls").stdout)
    assert {info["expires_in_ms"] for info in listed} == {None}


@pytest.mark.parametrize("step", ["write_data", "finish"])
def test_of_two_publishers_the_later_wins_even_if_the_earlier_is_quicker(client, step):
    client.publish("policy", state_of(1))
    earlier, later = (tdserve.dcp.Writer(client, "policy") for _ in range(2))
    with contextlib.ExitStack() as until_the_end:
        with paused_before(step, earlier, 2) as losing:
            until_the_end.enter_context(paused_before("finish", later, 3))
        with pytest.raises(CheckpointException, match="another publisher"):
            losing.result()
    assert len(client.versions("policy")) == 2
    assert (loaded_value(client), sum(used_bytes(client)) // MIB) == (3, 16)


def test_a_save_never_commits_the_draft_of_a_later_one_by_the_same_writer(client):
    writer = tdserve.dcp.Writer(client, "policy", keep=1)
    client.publish("policy", state_of(1))
    with paused_before("write_data", writer, 2) as saving:
        writer.prepare_global_plan([writer.prepare_local_plan(dcp.SavePlan([]))])
    with pytest.raises(CheckpointException, match="another save"):
        saving.result()
    assert loaded_value(client) == 1


def test_a_version_that_is_dropped_during_a_load_stays_pinned(client):
    class Overtaken(tdserve.dcp.Reader):
        def read_data(self, plan, planner):
            client.publish("policy", state_of(2), keep=1)
            return super().read_data(plan, planner)

    client.publish("policy", state_of(1))
    state = state_of(0)
    dcp.load(state, storage_reader=Overtaken(client, "policy"))
    assert_same_bits(state, state_of(1))
    eventually(lambda: sum(used_bytes(client)) // MIB == 8)


def test_torchs_own_load_gives_the_cause_of_a_failure(client):
    with pytest.raises(CheckpointException, match="DeadlineExceededError"):
        dcp.load(state_of(0), storage_reader=tdserve.dcp.Reader(client, "policy", timeout=0))


def publish_and_die(address, value, calls):
    """Is killed just before that call to a server, if it gets so far."""
    counter, retry = itertools.count(), Connection.retry

    def counted(*arguments, **options):
        if next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return retry(*arguments, **options)

    Connection.retry = counted
    tdserve.connect(address).publish("policy", state_of(value), keep=1, lease=1)
    os._exit(0)


def kill_at_every_call(_, address):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    client = tdserve.connect(address)
    outcomes = []
    for calls in itertools.count():
        seen = client.publish("policy", state_of(0), keep=1)
        eventually(lambda: sum(used_bytes(client)) // MIB == 8)
        assert len(client.list()) == 4
        if not (child := os.fork()):
            publish_and_die(address, 1, calls)
        if os.waitpid(child, 0)[1] == 0:
            break
        listed = json.loads(run("tdctl", "--address", address, "--json", "ls").stdout)
        has_committed = client.versions("policy")[-1].version > seen
        assert loaded_value(client) == has_committed
        lasting = sum(info["tensor_bytes"] for info in listed if info["expires_in_ms"] is None)
        outcome = [has_committed, len(listed) - 4, lasting // MIB > 8]
        # Then nothing needs another publisher. Many calls leave the same names.
        if lasting // MIB == 8 and outcome not in outcomes:
            eventually(lambda: sum(used_bytes(client)) // MIB == 8)
            assert loaded_value(client) == has_committed
        outcomes.append(outcome)
    print(json.dumps(outcomes))


def test_a_publisher_killed_at_any_call_leaves_a_whole_version_and_its_bytes_go():
    with Server() as first, Server() as second:
        output = run_on("cpu", kill_at_every_call, f"{first.address},{second.address}")
    outcomes = {(committed, left > 0, lasts) for committed, left, lasts in json.loads(output)}
    # It died with parts that expire, with parts that last, and after its commit.
    assert {(False, True, False), (False, True, True), (True, True, True)} <= outcomes


def test_weights_survive_a_restart_from_a_checkpoint(tmp_path):
    with Server("--data-dir", tmp_path) as server:
        version = tdserve.connect(server.address).publish("policy", state_of(1))
    with Server("--data-dir", tmp_path) as server:
        client = tdserve.connect(server.address)
        assert loaded_value(client, version=version) == 1
        assert client.publish("policy", state_of(2)) > version


def test_tdctl_lists_versions_and_saves_any_of_them(client, tmp_path):
    def tdctl(*arguments, **options):
        return run("tdctl", "--address", client.address, *arguments, **options)

    weight = torch.rand(1000, 1000)
    states = [
        {"w": weight * n, "tied": weight, "again": weight, "n": {"x": weight[n]}} for n in (1, 2)
    ]
    old, new = (client.publish("policy", state | {"step": 3}) for state in states)
    listed = json.loads(tdctl("--json", "versions", "policy").stdout)
    assert [(row["version"], row["key_count"]) for row in listed] == [(old, 5), (new, 5)]
    assert tdctl("show", "policy").stdout == tdctl("versions", "policy").stdout
    for state, options in zip(states, [["--version", old], []], strict=True):
        tdctl("get", "policy", tmp_path / "saved", "--exclude", "step", *options)
        assert_same_bits(load_file(tmp_path / "saved"), TensorDict(state).flatten_keys().to_dict())
    refused = tdctl("get", "policy", tmp_path / "saved", "--version", 1, check=False)
    assert f"has no version 1; it keeps [{old}, {new}]" in refused.stderr
    assert "shown whole" in tdctl("show", "policy", "--select", "w", check=False).stderr


def load_on(device, address):
    client = tdserve.connect(address)
    weight = torch.rand(3000, 1000)
    client.publish("policy", {"w": weight.to(device), "b": weight[0].to(device)})
    state = {"w": torch.zeros(3000, 1000).to(device), "b": torch.zeros(1000).half().to(device)}
    client.load("policy", state, cast=True)
    assert torch.equal(state["w"].cpu(), weight)
    assert torch.equal(state["b"].cpu(), weight[0].half())
    print("same")


def test_tensors_on_the_clients_device_are_published_and_filled(client, device):
    assert run_on(device, load_on, client.address) == "same\n"


def test_boxes_overlap_and_are_cut_as_their_elements_are():
    generator = random.Random(0)
    for _ in range(300):
        shape = [generator.randint(1, 5) for _ in range(generator.randint(0, 4))]
        whole = Box.of([0] * len(shape), shape)
        numbers = torch.arange(whole.numel).view(shape)

        def draw(shape=shape):
            starts = [generator.randrange(size) for size in shape]
            pairs = zip(starts, shape, strict=True)
            return Box.of(starts, [generator.randint(1, size - at) for at, size in pairs])

        def elements(box, numbers=numbers, whole=whole):
            return box.view_of(numbers, whole).flatten().tolist() if box.numel else []

        box, other, most = draw(), draw(), generator.randint(1, 9)
        assert elements(box.overlap(other)) == sorted({*elements(box)} & {*elements(other)})
        assert box.is_contiguous_in(whole) == box.view_of(numbers, whole).is_contiguous()
        cuts = [elements(cut) for cut in box.cut(most)]
        assert [number for cut in cuts for number in cut] == elements(box)
        assert max(map(len, cuts)) <= most
