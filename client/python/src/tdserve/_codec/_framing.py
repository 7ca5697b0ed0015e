"""Puts payload bytes into messages, and takes them out, without passing them through protobuf.

Protobuf would copy them twice more each way. In every message that carries a value, the value is
field 15, and the payload is the value's field 15.
"""

from collections.abc import Sequence

_TAG = 15 << 3 | 2  # Length-delimited.


def _field_head(length: int) -> bytes:
    head = bytearray([_TAG])
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)


def frame(fields: bytes, chunk_fields: bytes, payload: Sequence[memoryview]) -> bytes:
    """Joins a message's other fields, its chunk's other fields and the payload, in one copy."""
    size = sum(map(len, payload))
    payload_head = _field_head(size)
    chunk_head = _field_head(len(chunk_fields) + len(payload_head) + size)
    return b"".join([fields, chunk_head, chunk_fields, payload_head, *payload])


def bare_payload(message: bytes) -> memoryview | None:
    """Returns the payload of a message that holds nothing else, or None."""
    position = 0
    for _ in range(2):
        if message[position : position + 1] != bytes([_TAG]):
            return None
        length = shift = 0
        more = True
        while more:
            position += 1
            length |= (message[position] & 0x7F) << shift
            more = message[position] > 0x7F
            shift += 7
        position += 1
        if position + length != len(message):
            return None
    return memoryview(message)[position:]
