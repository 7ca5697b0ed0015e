"""A program that makes every kind of write, and a way to compare what two servers hold."""

import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, lazy_stack

from tdserve import col
from tests.support.processes import eventually
from tests.support.values import jagged


def rows(*ids):
    entries = {
        "id": torch.tensor(ids),
        "a.b": jagged(*([i] * (1 + i % 3) for i in ids)),
        "text": NonTensorStack(*(f"row {i}" for i in ids)),
    }
    return TensorDict(entries, batch_size=[len(ids)])


def table_writes(client):
    yield client.append("t", rows(0, 1, 2), max_rows=5)
    table = client["t"]
    yield client.append("t", rows(3, 4, 5))
    yield table.update_rows([0, 2], {"id": torch.tensor([-1, 20])})
    yield table.__setitem__(slice(0, 1), rows(7))
    yield table.set("extra", torch.ones(5))
    yield table.update({"more": torch.zeros(5), "most": torch.zeros(5)})
    yield table.del_("more")
    yield table.rename_key_("most", "least")
    yield table.split_keys(["least"], inplace=True)
    yield table.unflatten_keys(inplace=True)
    with table.flatten_keys() as flat:
        flat.set("a.c", torch.arange(5))
    yield
    yield table.flatten_keys("/", inplace=True)
    yield table.take(1)
    yield table.take(1, save_as="taken")
    yield client.append("t", client["taken"])
    yield table.select("id")[1:].save_as("part")
    yield client["part"].save_as("part", ttl=100 * 365 * 86400)
    yield client["part"].lock_()
    members = [TensorDict(x=torch.ones(n)) for n in (1, 2)]
    yield client.put("taken", lazy_stack(members), on_host=True, metadata={"format": "pt"})
    yield client.put("gone", {"x": 1})
    yield client.delete("gone")


def writes_of_names_that_are_not_durable(client):
    yield client.put("scratch", rows(1))
    yield client.put("scratch", rows(2, 3), durable=False)
    yield client.append("scratch", rows(4))
    yield client["scratch"].take(2, save_as="rescued")


def queue_writes(client):
    queue = client.queue("q", key="id", consumers=["a", "b"], max_rows=9, max_deliveries=2)
    yield
    yield queue.append(rows(0, 1, 2, 3, 4))
    yield queue.update([1, 9], {"late": [0.5, 1.5]}, create=True)
    work = queue.take(2, consumer="a", select=["id"])
    yield queue.delete([0])
    yield work.ack({"reward": [1.0, 2.0]})
    yield queue.take(1, consumer="b").ack()
    yield queue.take(1, consumer="a").release()
    work = queue.take(2, consumer="a", max_hold=0.1)  # The first row's second delivery.
    eventually(lambda: queue.counts().consumers["a"].failed == 1)
    yield queue.delete([0])  # No reply vouches for the end of a lease, until the next write's.
    yield queue.take(2, consumer="b").reject()
    yield queue.retry([2], consumer="b")
    yield queue.delete(col("id") == 4)
    yield queue.finish()


def replay_writes(client):
    replay = client.replay("r", max_rows=4, alpha=2, episode="id", samples_per_insert=1, slack=1e9)
    yield
    yield replay.append(rows(1, 1))
    yield replay.clear()
    yield replay.append(rows(1, 1, 2), priorities=[1, 2, 3])
    replay.sample(3)
    yield replay.append(rows(2, 2))
    replay.sample(2)
    yield replay.update_priorities([2, 3], [7, 5])


def every_write(client):
    """Yields after each. The format's fixture was made by it, so only add at the end."""
    for part in (table_writes, writes_of_names_that_are_not_durable, queue_writes, replay_writes):
        yield from part(client)


def plain(value):
    """Returns something that == compares exactly."""
    if isinstance(value, NonTensorStack):
        return value.tolist()
    if isinstance(value, TensorDictBase):
        if hasattr(value, "tensordicts"):
            return [plain(member) for member in value.tensordicts]
        return tuple(value.batch_size), [(key, plain(value[key])) for key in list(value.keys())]
    if isinstance(value, torch.Tensor):
        parts = [row.tolist() for row in value.unbind()] if value.is_nested else value.tolist()
        return value.dtype, value.is_nested, parts
    return value


def state_of(client):
    """Everything durable, but for the rows drawn from a replay buffer, which this adds to."""
    return {name: _state_of(client, name) for name in client if client[name].is_durable}


def _state_of(client, name):
    remote = client[name]
    info = remote._handle.stat()
    if info.is_queue:
        queue = client.queue(name)
        counts = queue.counts()
        progress = {
            consumer: (own.pending + own.leased, plain(queue.failed(consumer=consumer).fetch()))
            for consumer, own in counts.consumers.items()
        }
        each_row = [plain(queue.rows([key]).fetch()) for key in _keys_of(queue)]
        return each_row, progress, counts.is_finished
    state = [info.version, info.locked, info.first_row_id, info.max_rows, info.device]
    state += [info.HasField("expires_in_ms"), remote.metadata, plain(remote.fetch())]
    if info.is_replay and len(remote):
        replay = client.replay(name)
        drawn = replay.sample(len(remote), replacement=False, return_info=True, timeout=0)[1]
        odds = zip(drawn.ids.tolist(), drawn.probabilities.tolist(), strict=True)
        state += [sorted((i, round(p, 9)) for i, p in odds), replay.counts().inserted]
    return state


def _keys_of(queue):
    return queue.rows()["id"].tolist() if queue.counts().rows else []
