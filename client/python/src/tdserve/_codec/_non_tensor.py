"""Non-tensor data to and from its messages. Nothing is pickled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack

from tdserve._proto import value as pb

_MAX_LEVELS = 30


def encode(values: Iterable[object]) -> bytes:
    """Raises TypeError for a value that is not plain data."""
    message = pb.NonTensorList()
    for value in values:
        _encode(value, message.items.add(), 0)
    return message.SerializeToString()


def _encode(value: Any, message: pb.NonTensorValue, level: int) -> None:
    if level > _MAX_LEVELS:
        raise TypeError(f"non-tensor data cannot nest more than {_MAX_LEVELS} deep")
    if isinstance(value, (np.bool_, np.number, np.character)):
        value = value.item()
    # A subclass, such as an enum, would come back as something else.
    kind = type(value)
    try:
        if kind is str:
            message.string_value = value
        elif kind is bool:
            message.bool_value = value
        elif kind is int:
            message.int_value = value
        elif kind is float:
            message.double_value = value
        elif kind is bytes:
            message.bytes_value = value
        elif isinstance(value, list) or kind is tuple:
            message.list_value.SetInParent()
            for item in value:
                _encode(item, message.list_value.items.add(), level + 1)
        elif isinstance(value, dict):
            message.map_value.SetInParent()
            for name, item in value.items():
                if type(name) is not str:
                    raise TypeError(f"a non-tensor dict's keys must be str, got {name!r}")
                message.map_value.keys.append(name)
                _encode(item, message.map_value.values.add(), level + 1)
        elif value is not None:
            raise TypeError(
                f"a {kind.__qualname__} cannot be sent as non-tensor data, which is None, bool, "
                "int, float, str, bytes, and lists and dicts of these"
            )
    except ValueError as error:  # An int past 64 bits, or a lone surrogate.
        raise TypeError(f"the value cannot be sent: {error}") from None


def decode(data: bytes) -> list[Any]:
    return [_decode(item) for item in pb.NonTensorList.FromString(data).items]


def _decode(message: pb.NonTensorValue) -> Any:
    field = message.WhichOneof("value")
    if field == "list_value":
        return [_decode(item) for item in message.list_value.items]
    if field == "map_value":
        items = message.map_value
        return dict(zip(items.keys, map(_decode, items.values), strict=True))
    return None if field is None else getattr(message, field)


def elements(stack: NonTensorStack) -> list[Any]:
    """Returns a stack's values in row-major order."""
    values: list[Any] = stack.tolist()
    for _ in stack.batch_size[1:]:
        values = [value for row in values for value in row]
    return values


def stack_of(values: Iterator[Any], shape: Sequence[int]) -> Any:
    """Takes the next values, in row-major order, as a stack of this shape."""
    if not shape:
        return NonTensorData(data=next(values))
    if shape[0] == 0:
        return NonTensorStack(stack_dim=0, batch_size=shape[1:])
    return NonTensorStack(*(stack_of(values, shape[1:]) for _ in range(shape[0])))
