"""Compares tensordicts, and whatever else a call can return, exactly."""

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
        return "values", tuple(value.batch_size), repr(value.tolist())
    if isinstance(value, NonTensorData):
        return "shared", tuple(value.batch_size), repr(value.data)
    if isinstance(value, LazyStackedTensorDict):
        members = [plain(member) for member in value.tensordicts]
        return "stack", tuple(value.batch_size), members and value.names, value.stack_dim, members
    if isinstance(value, TensorDictBase):
        entries = [(name, plain(entry)) for name, entry in value.items()]
        return "dict", tuple(value.batch_size), list(value.names), entries
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return repr(value)


def assert_same(actual, expected):
    assert plain(actual) == plain(expected)


def jagged(*rows):
    return torch.nested.nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)
