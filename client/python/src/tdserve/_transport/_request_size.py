"""Refuses a request that the protocol cannot carry, and says which part of it is too large."""

from typing import Any

from google.protobuf.message import Message

from tdserve._errors import ResourceExhaustedError

_MAX_BYTES = 64 << 20

# By the name of a repeated field: what it lists, and the way out.
_LISTS = {
    "rows": ("listed rows", "use a slice or a mask, or list fewer rows in each call"),
    "keep": ("elements of a mask", "use a slice first, or list the rows"),
    "ids": ("row ids", "update fewer rows in each call"),
    "keys": ("keys", "name fewer keys in each call"),
}


def serialized(request: Message, reserved_bytes: int = 0) -> bytes:
    """Returns the request's bytes. `reserved_bytes` of a value will share the message."""
    data = request.SerializeToString()
    if len(data) + reserved_bytes <= _MAX_BYTES:
        return data
    name, value = _largest_field(request)
    if name in _LISTS:
        what, way_out = f"{len(value):,} {_LISTS[name][0]}", _LISTS[name][1]
    else:
        what, way_out = f"its {name}", "make that smaller"
    raise ResourceExhaustedError(
        f"with {what}, the request would take {(len(data) + reserved_bytes) / 2**20:.1f} MiB, and "
        f"the protocol allows {_MAX_BYTES >> 20} MiB; {way_out}"
    )


def _largest_field(message: Any) -> tuple[str, Any]:
    """Descends to the list or the value that takes most of a message."""
    field, value = max(message.ListFields(), key=lambda pair: _weight(pair[1]))
    if field.message_type is None or field.name in ("keys", "default_value"):
        return field.name, value
    return _largest_field(value if isinstance(value, Message) else max(value, key=_weight))


def _weight(value: Any) -> int:
    if isinstance(value, Message):
        return value.ByteSize()
    if not hasattr(value, "__len__"):
        return 1
    return sum(map(_weight, value)) if value and isinstance(value[0], Message) else len(value)
