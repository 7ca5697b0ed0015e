"""Non-tensor stacks to and from their values.

A stack holds an object for each element, whose constructor costs several times the rest of a small
download. So they are assembled directly, if this tensordict's look as this module expects.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

_NO_BATCH = torch.Size()


def stack_of(values: Iterator[Any], shape: Sequence[int]) -> Any:
    """Takes the next values, in row-major order, as a stack of this shape."""
    if not shape:
        return singles(islice(values, 1))[0]
    if shape[0] == 0:
        return NonTensorStack(stack_dim=0, batch_size=shape[1:])
    if len(shape) > 1:
        return NonTensorStack(*(stack_of(values, shape[1:]) for _ in range(shape[0])))
    members = singles(islice(values, shape[0]))
    return _assemble_stack(members) if _CAN_ASSEMBLE else NonTensorStack(*members)


def singles(values: Iterable[Any]) -> list[Any]:
    """Returns a NonTensorData without batch dimensions for each value."""
    if _CAN_ASSEMBLE:
        return [_assemble_single(value) for value in values]
    return [NonTensorData(data=value) for value in values]


def regular_part(shape: Sequence[int]) -> list[int]:
    """Returns the sizes before the first in which members differ. What follows counts as values."""
    return list(takewhile(lambda size: size != -1, shape))


def flattened(rows: Any, dims: int) -> list[Any]:
    """Returns what lies `dims` deep in nested lists, in row-major order."""
    values = [rows]
    for _ in range(dims):
        values = [value for row in values for value in row]
    return values


def _assemble_single(value: Any) -> Any:
    batch: Any = object.__new__(TensorDict)
    batch._device = None
    batch._tensordict = {}
    batch._batch_size = _NO_BATCH
    batch._td_dim_names = None
    single = object.__new__(NonTensorData)
    attributes = single.__dict__
    attributes["_tensordict"] = batch
    attributes["_non_tensordict"] = {"data": value, "_metadata": None, "_is_non_tensor": True}
    attributes["_is_initialized"] = True
    return single


def _assemble_stack(members: list[Any]) -> NonTensorStack:
    stack = NonTensorStack(members[0])
    stack.tensordicts = members
    stack._batch_size = torch.Size([len(members)])
    return stack


def _state_of(value: Any) -> Any:
    if isinstance(value, (TensorDict, NonTensorData, NonTensorStack)):
        return {name: _state_of(attribute) for name, attribute in vars(value).items()}
    return [_state_of(item) for item in value] if isinstance(value, list) else (type(value), value)


def _assembles_as_the_constructors() -> bool:
    try:
        assembled = _assemble_stack([_assemble_single("a"), _assemble_single("b")])
    except (AttributeError, TypeError, RuntimeError):
        return False
    constructed = NonTensorStack(NonTensorData(data="a"), NonTensorData(data="b"))
    return bool(_state_of(assembled) == _state_of(constructed))


_CAN_ASSEMBLE = _assembles_as_the_constructors()
