"""One suite for TorchRL's prioritised buffer and ours, and then what only ours can do."""

import doctest
import gc
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import PendulumEnv, RenameTransform, RewardScaling, SerialEnv

import tdserve
import tdserve.torchrl
from tests.support.processes import TIMEOUT, eventually


@pytest.fixture
def client(cpu_server):
    with tdserve.connect(cpu_server.address) as connected:
        before = set(connected)
        yield connected
        for name in set(connected) - before:
            connected.delete(name)


@pytest.fixture(params=["torchrl", "tdserve"])
def make(request, client):
    def make(size=10, **options):
        options = {
            "alpha": 0.5,
            "beta": 0.8,
            "generator": torch.Generator().manual_seed(0),
        } | options
        if request.param == "tdserve":
            return tdserve.torchrl.ReplayBuffer(client, "buffer", max_rows=size, **options)
        return TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(size), **options)

    return make


def steps(first, count, **entries):
    x = torch.arange(first, first + count)
    return TensorDict({"x": x, "next": {"reward": x[:, None].float()}, **entries}, [count])


def weights_by_x(buffer):
    batch = buffer.sample(3000)
    return dict(zip(batch["x"].tolist(), batch["priority_weight"].tolist(), strict=True))


def test_extend_add_and_indexing(make):
    buffer = make(size=5)
    assert isinstance(buffer, TensorDictReplayBuffer)
    assert len(buffer) == 0
    with pytest.raises(RuntimeError):
        buffer.sample(1)
    assert buffer.extend(steps(0, 3)).tolist() == [0, 1, 2]
    assert buffer.add(steps(3, 1)[0]) == 3
    assert buffer[1:3]["x"].tolist() == [1, 2]
    index = buffer.extend(steps(4, 3))
    assert (len(buffer), buffer.write_count) == (5, 7)
    assert buffer[index]["x"].tolist() == [4, 5, 6]
    assert sorted(int(buffer[i]["x"]) for i in range(5)) == [2, 3, 4, 5, 6]
    assert buffer[index]["index"].tolist() == index.tolist()
    buffer[index[1]] = steps(30, 1)[0]
    assert sorted(buffer["x"].tolist()) == [2, 3, 4, 6, 30]
    buffer.empty()
    assert (len(buffer), buffer.write_count) == (0, 0)
    buffer.extend(steps(50, 2))
    assert buffer[0]["x"] == 50


def test_a_sample_has_its_info(make):
    buffer = make(batch_size=4)
    buffer.extend(steps(0, 10))
    batch, info = buffer.sample(return_info=True)
    assert batch.batch_size == (4,)
    assert set(batch.keys()) == {"x", "next", "index", "priority_weight"}
    assert batch["index"].tolist() == info["index"].tolist() == batch["x"].tolist()
    assert info["priority_weight"].tolist() == [1] * 4
    assert info["priority_weight"].dtype == torch.float32
    assert len(next(iter(buffer))) == 4


def test_priorities_decide_the_frequencies_and_the_importance_weights(make):
    buffer = make()
    index = buffer.extend(steps(0, 3))
    buffer.update_priority(index, torch.tensor([1.0, 4, 16]))
    assert weights_by_x(buffer) == pytest.approx({0: 1, 1: 2**-0.8, 2: 4**-0.8}, rel=1e-5)
    shares = buffer.sample(7000)["x"].bincount() / 7000
    assert shares.tolist() == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.025)
    buffer.extend(steps(3, 1))
    buffer.sampler.beta = 1.0
    assert weights_by_x(buffer)[3] == pytest.approx(1 / 4, rel=1e-5)


def test_priorities_come_from_their_key(make):
    buffer = make(priority_key="error", reduction="mean")
    buffer.extend(steps(0, 2, error=torch.tensor([[1.0], [4]])))
    assert weights_by_x(buffer) == pytest.approx({0: 1, 1: 2**-0.8}, rel=1e-5)
    batch = buffer.sample(100)
    batch["error"] = torch.tensor([[8.0, 10], [0, 2]])[batch["x"]]
    buffer.update_tensordict_priority(batch)
    assert weights_by_x(buffer) == pytest.approx({0: 3**-0.8, 1: 1}, rel=1e-5)


def test_rows_may_be_whole_trajectories(make):
    buffer = make()
    buffer.extend(steps(0, 6).reshape(2, 3))
    batch = buffer.sample(50)
    assert batch.batch_size == batch["index"].shape == batch["priority_weight"].shape == (50, 3)
    batch["td_error"] = batch["x"].float() ** 2
    buffer.update_tensordict_priority(batch)
    assert buffer.sample(100)["priority_weight"].min() == pytest.approx(2.5**-0.8, rel=1e-5)


def test_transforms_run_on_the_way_in_and_out(make):
    buffer = make(transform=RewardScaling(loc=1, scale=2, in_keys=[("next", "reward")]))
    buffer.append_transform(RenameTransform(["x"], ["y"]), invert=True)
    buffer.extend(steps(0, 5))
    batch = buffer.sample(8)
    assert batch["next", "reward"].flatten().tolist() == (2 * batch["y"] + 1).tolist()


def test_prefetching_gives_batches_of_the_default_size(make):
    buffer = make(batch_size=3, prefetch=2)
    buffer.extend(steps(0, 10))
    assert all(len(buffer.sample()) == 3 for _ in range(5))
    buffer.update_priority(torch.arange(10), 1e12 * (torch.arange(10) == 7))
    eventually(lambda: buffer.sample()["x"].tolist() == [7] * 3)


def test_updates_that_are_not_waited_for_apply_in_order_and_report_a_failure(cpu_server, transport):
    name = "unawaited updates"
    with tdserve.connect(cpu_server.address) as client:
        buffer = tdserve.torchrl.ReplayBuffer(
            client, name, max_rows=9, batch_size=1, prefetch=1, eps=0
        )
        index = buffer.extend(steps(0, 2))
        buffer.update_priority(index, torch.tensor([-1.0, 1.0]))
        with pytest.raises(ValueError, match="priority 0 is -1"):
            buffer.update_priority(index, torch.tensor([50.0, 1.0]))
        client._connection_of(name)._lanes.close()  # As a restart would.
        for priority in range(40, 1, -1):
            buffer.update_priority(index, torch.tensor([priority, 1.0]))
        del buffer
        gc.collect()
        assert client.replay(name).counts().max_priority == 2
        client.delete(name)


def test_a_pickled_buffer_samples_in_a_worker(make):
    buffer = make(batch_size=4, transform=RenameTransform(["x"], ["y"]))
    buffer.update_priority(buffer.extend(steps(0, 2)), torch.tensor([0.0, 1e9]))
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).sample()['y'].tolist())"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps(buffer),
        capture_output=True,
        timeout=TIMEOUT,
    )
    assert done.stdout.splitlines()[-1:] == [b"[1, 1, 1, 1]"], done.stderr


def test_the_index_of_a_row_that_has_gone_finds_no_other(client):
    buffer = tdserve.torchrl.ReplayBuffer(client, "buffer", max_rows=2)
    old = buffer.extend(steps(0, 2))
    buffer.extend(steps(2, 2))
    buffer[old] = steps(50, 2)
    assert buffer["x"].tolist() == [2, 3]
    with pytest.raises(IndexError, match="by id"):
        buffer[old]


@pytest.mark.parametrize("episode", [None, ("collector", "traj_ids")])
def test_a_collector_of_several_environments_writes_to_it(client, episode):
    buffer = tdserve.torchrl.ReplayBuffer(client, "buffer", max_rows=99, episode=episode)
    options = {"frames_per_batch": 8, "total_frames": 16, "replay_buffer": buffer}
    list(Collector(SerialEnv(2, PendulumEnv), make_policy(), **options))
    assert buffer[:].batch_size == ((16,) if episode else (4, 4))


def test_threads_that_wait_for_the_limiter_do_not_hold_each_other_up(client):
    buffer = tdserve.torchrl.ReplayBuffer(
        client, "buffer", max_rows=50, episode="traj", slice_len=2, samples_per_insert=1, timeout=60
    )
    rows = [steps(2 * i, 2, traj=torch.tensor([i, i])) for i in range(20)]
    actor = threading.Thread(target=lambda: [buffer.extend(two) for two in rows])
    actor.start()
    for _ in range(20):
        batch = buffer.sample(1)
        assert (batch["x"] % 2).tolist() == [[0, 1]]
        buffer.update_tensordict_priority(batch.set("td_error", torch.ones(1, 2, 1)))
    actor.join()


@pytest.mark.parametrize("has_policy", [True, False])
def test_collectors_write_to_the_buffer_and_get_each_version_of_the_weights(client, has_policy):
    client.put("policy", {"left": "by an earlier run"})
    policy = make_policy()
    buffer = tdserve.torchrl.ReplayBuffer(client, "buffer", max_rows=100)
    collector = MultiSyncCollector(
        [PendulumEnv] * 2,
        **{"policy": policy} if has_policy else {"policy_factory": make_policy},
        frames_per_batch=10,
        total_frames=30,
        replay_buffer=buffer,
        weight_sync_schemes={"policy": tdserve.torchrl.WeightSyncScheme(client, "policy")},
    )
    try:
        for _ in collector:
            policy.module.bias.data += 0.25
            collector.update_policy_weights_(None if has_policy else policy)
    finally:
        collector.shutdown()
    assert buffer["action"].flatten().tolist() == [0] * 10 + [0.25] * 10 + [0.5] * 10


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, angle):
        return self.bias + 0 * angle


def make_policy():
    return TensorDictModule(Constant(), in_keys=["th"], out_keys=["action"])


@pytest.mark.parametrize("name", tdserve.torchrl.__all__)
def test_the_example_is_true(client, name):
    names = {"tdserve": tdserve, "torch": torch, "client": client}
    text = getattr(tdserve.torchrl, name).__doc__
    outcome = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    )
    assert (outcome.attempted > 0, outcome.failed) == (True, 0)
