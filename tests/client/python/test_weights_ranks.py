"""Weights between real ranks, on a small model. `./run test-training` has distilgpt2."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tdserve
import tdserve.dcp
from tests.client.python.test_peak_memory import extra_bytes_of
from tests.support.processes import WITH_METRICS, Server, eventually
from tests.support.ranks import run_ranks
from tests.support.sharding import (
    assert_same_bits,
    local,
    local_bytes,
    whole_mesh,
    wiped,
    with_fsdp,
)

MIB = 1 << 20


class Model(nn.Module):
    """Has tied weights, buffers, sizes that no number of ranks divides, and a one-row tensor."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(1001, 62)
        self.block = nn.Sequential(nn.Linear(62, 131), nn.ReLU(), nn.Linear(131, 62))
        self.value = nn.Linear(62, 1)
        self.head = nn.Linear(62, 1001, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.rand(62))
        self.register_buffer("steps", torch.tensor(seed))

    def forward(self, tokens):
        hidden = self.block(self.embedding(tokens)) * self.scale
        return self.head(hidden).logsumexp(-1).mean() + self.value(hidden).square().mean()


def sharded(model):
    return with_fsdp(model, [model.block])


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield first, second


@pytest.fixture
def address(servers):
    return ",".join(server.address for server in servers)


def publish_from_fsdp(address):
    return tdserve.connect(address).publish("model", sharded(Model(1).bfloat16()).state_dict())


def load_into_every_layout(address):
    client, expected = tdserve.connect(address), Model(1).bfloat16().state_dict()
    parallel = Model(2).bfloat16()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(parallel.block, whole_mesh(), plan)
    models = [sharded(Model(2).bfloat16()), parallel, Model(2).bfloat16()]
    versions = [client.load("model", model.state_dict()) for model in models]
    for model in models:
        assert_same_bits(model.state_dict(), expected)
    # And on from the columns, to the rows.
    client.publish("again", parallel.state_dict())
    client.load("again", wiped(models[0].state_dict()))
    assert_same_bits(models[0].state_dict(), expected)
    # FSDP keeps the parameters that it has gathered for a forward pass.
    generator, tokens = sharded(Model(2).bfloat16()), torch.arange(5)
    with torch.no_grad():
        generator(tokens)
        client.load("model", generator)
        assert generator(tokens) == Model(1).bfloat16()(tokens)
    return versions


def test_fsdp_on_two_ranks_loads_into_one_process_three_ranks_and_tensor_parallel(address):
    first, second = run_ranks(2, publish_from_fsdp, address)
    assert run_ranks(3, load_into_every_layout, address) == [[first] * 3] * 3
    client, model = tdserve.connect(address), Model(2).bfloat16()
    assert client.load("model", model.state_dict()) == first == second
    assert_same_bits(model.state_dict(), Model(1).bfloat16().state_dict())
    for name in ["model", "again"]:
        assert client.versions(name)[-1].tensor_bytes == local_bytes(model.state_dict())


def reshard_on_a_grid(address):
    client, mesh = tdserve.connect(address), init_device_mesh("cpu", (2, 2))
    whole = torch.rand(7, 9, 5)
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(2)], [Shard(1), Shard(1)]]
    for source in layouts:
        client.publish("grid", {"w": distribute_tensor(whole, mesh, source)})
        for target in layouts:
            state = {"w": distribute_tensor(torch.zeros_like(whole), mesh, target)}
            client.load("grid", state)
            assert_same_bits(state, {"w": whole})
    return client.versions("grid")[-1].tensor_bytes


def test_any_placement_on_two_dimensions_loads_into_any_other(address):
    assert run_ranks(4, reshard_on_a_grid, address) == [7 * 9 * 5 * 4] * 4


def resume_training(address):
    def start(seed, lr):
        model = sharded(Model(seed))
        return model, torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.8, 1 - lr))

    def train(model, optimizer, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
            loss = model(torch.randint(1001, (4, 8), generator=generator))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    client, original, resumed = tdserve.connect(address), start(1, 0.01), start(2, 0.5)
    list(train(*original, range(3)))
    dcp.save(state_of(*original), storage_writer=tdserve.dcp.Writer(client, "run"))
    state = state_of(*resumed)
    dcp.load(state, storage_reader=tdserve.dcp.Reader(client, "run"))
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses = [list(train(*each, range(3, 8))) for each in (original, resumed)]
    own, other = ({k: local(v) for k, v in m.state_dict().items()} for m, _ in (original, resumed))
    assert_same_bits(own, other)
    eventually(lambda: not any(server.status().result_count for server in client.servers))
    return losses


def test_training_goes_on_exactly_after_the_optimizers_round_trip(address):
    for original, resumed in run_ranks(2, resume_training, address):
        assert len(set(original)) == 5
        assert resumed == original


def load_columns(address):
    client = tdserve.connect(address)
    own = torch.ones(8192, 4096)  # 128 MiB.
    state = {"w": DTensor.from_local(own, whole_mesh(), [Shard(1)])}
    client.load("small", {"w": torch.zeros(1)})
    extra = extra_bytes_of(lambda: client.load("wide", state))
    assert torch.equal(own, torch.arange(8192.0).chunk(2)[dist.get_rank()].expand(8192, -1))
    return extra


def test_a_reader_moves_only_its_boxes_in_little_memory_even_from_full_servers(transport):
    # Each holds 128 MiB, which is nearly all that writes may use.
    flags = "--max-bytes=160MiB", WITH_METRICS
    with Server(*flags) as first, Server(*flags) as second:
        client = tdserve.connect([first.address, second.address])
        client.publish("wide", {"w": torch.arange(8192.0).expand(8192, -1)})
        client.publish("small", {"w": torch.zeros(1)})
        assert max(run_ranks(2, load_columns, client.address)) < 64 * MIB
        sent = sum(server.sent_bytes() for server in (first, second))
        assert 256 * MIB < sent < 1.01 * 256 * MIB


def race(address, rounds):
    """Ranks 0 and 1 publish by rows, while the others load by columns."""
    client, rank = tdserve.connect(address), dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    group = groups[rank // 2]
    mesh = DeviceMesh.from_group(group, "cpu")
    state = {
        key: DTensor.from_local(torch.zeros(shape), mesh, [Shard(rank // 2)], run_check=False)
        for key, shape in zip("ab", [(512, 1024) if rank < 2 else (1024, 512)] * 2, strict=True)
    }
    history, version, most_bytes = [], 0, 0
    while not history or history[-1][1] < rounds:
        if rank < 2:
            for tensor in state.values():
                local(tensor).add_(1)
            version = client.publish("race", state, keep=2, process_group=group)
            statuses = [server.status(with_holders=True) for server in client.servers]
            most_bytes = max(most_bytes, sum(own.memory[0].name_bytes for own in statuses))
        else:
            version = client.load("race", state, newer_than=version, process_group=group)
        (value,) = {float(bound) for own in state.values() for bound in local(own).aminmax()}
        history.append([version, value])
    return history, most_bytes


def test_readers_that_race_a_publisher_agree_and_never_see_a_mix():
    with Server() as first, Server() as second:
        client = tdserve.connect([first.address, second.address])
        (published, most_bytes), (also, _), (read, _), (also_read, _) = run_ranks(
            4, race, client.address, 200
        )
        assert (len(published), also, also_read) == (200, published, read)
        assert len(read) > 10
        assert all(pair in published for pair in read)
        assert most_bytes // MIB == 2 * 8
        eventually(lambda: sum(s.status().memory[0].used_bytes for s in client.servers) < 17 * MIB)


def misuse(address):
    client, rank, mesh = tdserve.connect(address), dist.get_rank(), whole_mesh()
    shards = distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])
    client.publish("stages", {f"layer{rank}": torch.ones(2), "shards": shards})
    plain = client.put(f"plain{rank}", {"a": torch.ones(2), "shards": torch.ones(4, 2)})
    state = {f"layer{1 - rank}": torch.zeros(2), "shards": torch.zeros_like(shards)}
    out = {"a": torch.zeros(2), "shards": state["shards"]}
    on_meta = DTensor.from_local(torch.zeros(2, 2, device="meta"), mesh, [Shard(0)])
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    refusals = [
        (
            "'layer0'.*shape",
            lambda: client.load("stages", state | {"layer0": torch.zeros(2 + rank)}),
        ),
        ("'shards'.*meta", lambda: client.load("stages", state | {"shards": on_meta})),
        ("keys are strings", lambda: client.publish("bad", {rank or "w": 1})),
        ("keys are strings", lambda: client.load("stages", {rank or "layer0": torch.zeros(2)})),
        ("one name", lambda: client.publish(f"name{rank}", state)),
        ("'w'.*must be DTensors", lambda: client.publish("bad", {"w": torch.ones(1 + rank)})),
        ("'w'.*reduction", lambda: client.publish("bad", {"w": partial})),
        ("'shards'.*4 of its 8", lambda: client.publish(f"bad{rank}", state, no_dist=True)),
        ("'shards'.*client.load", lambda: plain.fetch(out=out)),
        ("'shards'.*client.publish", lambda: client.put("bad", out)),
    ]
    for message, call in refusals:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
        assert not any(local(tensor).any() for tensor in [*state.values(), *out.values()])
    client.load("stages", state)
    assert all(local(tensor).all() for tensor in state.values())
    return [name for name in client if "bad" in name or "name" in name]


def test_one_ranks_misfit_fails_all_and_stages_may_have_different_keys(address):
    assert run_ranks(2, misuse, address) == [[], []]
