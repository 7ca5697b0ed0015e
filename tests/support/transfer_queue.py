"""Fixtures and values for the tests of tdserve.transfer_queue."""

import asyncio
import datetime
import decimal
import itertools
import types

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

import tdserve.transfer_queue as tq
from tdserve.transfer_queue._partitions import Partitions

NAMESPACE = "TDSERVE_TRANSFER_QUEUE_NAMESPACE"
KV_FUNCTIONS = [name for name in tq.__all__ if name.startswith("kv_")]
RUNS = itertools.count()
VALUES = [
    None,
    "",
    "float32",
    [],
    {},
    [None],
    2**70,
    0.1,
    b"\0",
    (1, [2]),
    [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
    {"reward_extra_info": {"acc": np.float32(0.5), "ok": np.True_}, "max_global_steps": None},
    {"pixel_values": torch.arange(600.0).view(20, 30), "grid": torch.tensor([[1, 4, 5]])},
    [np.arange(300), torch.ones(0, 2), torch.ones(700, dtype=torch.bfloat16)],
    {1: "a", (2, 3): {"~": "none"}},
    {"~": "none"},
    {1, 2},
    np.str_("text"),
    np.str_(""),
    np.array([["a", "bc"]]),
    np.zeros((0, 2)),
    np.array([{"a": np.int8(1)}, None]),
    np.datetime64("2020-01-02"),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    datetime.date(2020, 1, 2),
    datetime.time(3, 4),
    1j,
    decimal.Decimal("1.10"),
    torch.tensor([True]),
    torch.tensor(1.5, dtype=torch.float64),
    torch.arange(6, dtype=torch.int16).view(2, 3),
]


@pytest.fixture(autouse=True)
def own_namespace(cpu_server, monkeypatch):
    monkeypatch.setenv("TDSERVE_ADDRESS", cpu_server.address)
    monkeypatch.setenv(NAMESPACE, f"run{next(RUNS)}")
    yield
    tq.close()


@pytest.fixture(params=["blocking", "async"])
def kv(request):
    """The key-value functions in one of their forms."""
    if request.param == "blocking":
        return tq

    def waiting_for(name):
        return lambda *args, **kwargs: asyncio.run(getattr(tq, f"async_{name}")(*args, **kwargs))

    return types.SimpleNamespace(**{name: waiting_for(name) for name in KV_FUNCTIONS})


def jagged(rows, **options):
    return torch.nested.as_nested_tensor(
        [torch.as_tensor(row, **options) for row in rows], layout=torch.jagged
    )


def stack(*values):
    return NonTensorStack(*(NonTensorData(data=value) for value in values))


def batch(count, **fields):
    return TensorDict(fields, batch_size=[count])


def rows_of(data, name):
    entry = data.get(name)
    return entry.tolist() if isinstance(entry, NonTensorStack) else list(entry.unbind(0))


def exactly(value):
    """Returns something that is equal only for values of the same types, shapes and contents."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, exactly(value.tolist())
    if isinstance(value, (NonTensorData, NonTensorStack)):
        return NonTensorStack, exactly(value.tolist())
    if isinstance(value, (dict, TensorDictBase)):
        return type(value), [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [exactly(item) for item in value]
    return type(value), value


def after(monkeypatch, method, action):
    """Lets another party act right after the next call of a method of Partitions."""
    original = getattr(Partitions, method)

    def followed(*arguments):
        monkeypatch.setattr(Partitions, method, original)
        result = original(*arguments)
        action()
        return result

    monkeypatch.setattr(Partitions, method, followed)
