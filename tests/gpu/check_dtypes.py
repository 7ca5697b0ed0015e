"""Every dtype through every operation gives, bit for bit, what the CPU gives."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tdserve._codec._encode import DTYPES
from tests.support.values import assert_same, plain

ROWS = 300
PACKED = torch.float4_e2m1fn_x2  # torch can only move these, so they are padded with 0.


def noise(dtype, *shape):
    """Random bits, with NaNs of every payload among them."""
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def rows_of(dtype):
    torch.manual_seed(0)
    offsets = torch.nn.functional.pad(torch.randint(9, (ROWS,)).cumsum(0), (1, 0))
    keys = noise(dtype, 20, 1).view(torch.uint8)[torch.randint(20, (ROWS,))].view(dtype)
    entries = {
        "a.dense": noise(dtype, ROWS, 3, 5),
        "ragged": torch.nested.nested_tensor_from_jagged(noise(dtype, int(offsets[-1])), offsets),
        "key": keys[:, 0],
        "wide key": keys.expand(ROWS, 2),
        "uid": torch.randint(7, (ROWS,)),
    }
    return TensorDict(entries, batch_size=[ROWS])


def outcomes(client, dtype):
    """Returns what each operation gives, or the words with which it is refused."""
    td = rows_of(dtype)
    pad = 0 if dtype == PACKED else 1
    members = [TensorDict(x=noise(dtype, n, 2), same=noise(dtype, 4)) for n in (3, 1, 4, 2)]
    update = TensorDict({"a.dense": noise(dtype, 3, 3, 5)}, [3])
    remote, stack = client.put("td", td), client.put("stack", lazy_stack(members))
    assert_same(remote.fetch(), td)
    for _ in range(6):
        client.append("queue", td, max_rows=4 * ROWS + 7)
    queue = client["queue"]

    def grouped(key):
        values, groups = remote.group_by(key)
        return values, groups.indices, groups.fetch()

    operations = {
        "keys": lambda: list(remote.unflatten_keys().keys(True)),
        "split_keys": lambda: [part.fetch() for part in remote.split_keys(["ragged"])],
        "unflatten_keys": lambda: remote.unflatten_keys().get(("a", "dense")),
        "one row": lambda: remote[7].fetch(),
        "a slice": lambda: remote[5:200:3].fetch(),
        "listed rows": lambda: remote[[9, 2, 9, 250, 0, 31]].fetch(),
        "reshaped": lambda: remote.exclude("ragged").reshape(-1, 3)[:, [2, 0]].flatten().fetch(),
        "padded": lambda: remote.get("ragged", as_padded_tensor=True, padding_value=pad),
        "padded on the left": lambda: remote.fetch(
            as_padded_tensor=True, padding_side="left", padding_value=pad
        ),
        "stacked": lambda: stack.get("same"),
        "padded stack": lambda: stack.get("x", as_padded_tensor=True, padding_value=pad),
        "nested stack": lambda: stack.get("x", as_nested_tensor=True),
        "grouped by another": lambda: grouped("uid"),
        "grouped by it": lambda: grouped("key"),
        "grouped by rows of it": lambda: grouped("wide key"),
        "sample": lambda: queue.sample(64, seed=1),
        "set_rows": lambda: (remote.set_rows([4, 1, 77], update), remote.fetch())[1],
        "update_rows": lambda: (queue.update_rows([700, 901, 1500], update), queue.fetch())[1],
        "take": lambda: (queue.take(ROWS + 1).fetch(), queue.fetch()),
    }
    results = {}
    for name, operation in operations.items():
        try:
            results[name] = plain(operation())
        except RuntimeError as error:
            results[name] = str(error)
    client.delete("queue")
    return results


def test_there_are_22():
    assert len(DTYPES) == 22


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_device_agrees_with_the_cpu(client, cpu_server, dtype):
    with tdserve.connect(cpu_server.address) as cpu_client:
        expected = outcomes(cpu_client, dtype)
    actual = outcomes(client, dtype)
    assert [name for name in expected if actual[name] != expected[name]] == []
    refused = {name for name, result in actual.items() if isinstance(result, str)}
    cannot_be_sorted = dtype.is_complex or dtype == PACKED
    assert refused == ({"grouped by it", "grouped by rows of it"} if cannot_be_sorted else set())
