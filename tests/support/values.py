"""Compares tensordicts, and whatever else a call can return, exactly."""

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase


def plain(value):
    """Returns kinds, keys, order, batch sizes, names, dtypes, shapes and bits as built-in types."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return str(value.layout), [plain(row) for row in value.unbind()]
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
        bits = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), bits.tobytes()
    if isinstance(value, NonTensorStack):
        return "values", tuple(value.batch_size), _exactly(value.tolist())
    if isinstance(value, NonTensorData):
        return "shared", tuple(value.batch_size), _exactly(value.data)
    if isinstance(value, LazyStackedTensorDict):
        members = [plain(member) for member in value.tensordicts]
        return "stack", tuple(value.batch_size), members and value.names, value.stack_dim, members
    if isinstance(value, TensorDictBase):
        entries = [(name, plain(entry)) for name, entry in value.items()]
        return "dict", tuple(value.batch_size), list(value.names), entries
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return repr(value)


def _exactly(data):
    """As `repr`, which tells tuples from lists and 1 from 1.0, but with all of a tensor's bits."""
    if isinstance(data, torch.Tensor):
        return repr(plain(data))
    if isinstance(data, np.ndarray):
        return f"array({data.dtype.name}, {data.shape}, {_exactly(data.tolist())})"
    if isinstance(data, dict):
        return "{" + ", ".join(f"{key!r}: {_exactly(item)}" for key, item in data.items()) + "}"
    if isinstance(data, (list, tuple)):
        items = ", ".join(map(_exactly, data))
        return f"[{items}]" if isinstance(data, list) else f"({items},)"
    return repr(data)


def as_lists(value):
    """Returns tensors and arrays, at any depth, as lists."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [row.tolist() for row in value.unbind()]
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(as_lists, value))
    return value


def assert_same(actual, expected):
    assert plain(actual) == plain(expected)


def jagged(*rows):
    return torch.nested.nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)
