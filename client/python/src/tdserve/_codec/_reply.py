"""Reads the value in a download's messages, from front to back."""

import abc
from collections.abc import Iterator
from typing import Protocol

from tdserve._codec import _framing
from tdserve._errors import Error
from tdserve._proto import value as pb

_CUT_OFF = "the server's reply was cut off"
_NOTHING = memoryview(b"")


class _CarriesValue(Protocol):
    @property
    def value(self) -> pb.ValueChunk: ...
    def ParseFromString(self, serialized: bytes, /) -> int: ...


def next_message(messages: Iterator[bytes]) -> bytes:
    message = next(messages, None)
    if message is None:
        raise Error(_CUT_OFF)
    return message


class PayloadApart(Iterator[bytes]):
    """Messages whose payload is not in them, but is read straight into its place."""

    __slots__ = ()

    @abc.abstractmethod
    def read_payload(self, target: memoryview) -> None:
        """Fills `target` with the next bytes."""

    @abc.abstractmethod
    def read_small_payload(self, size: int) -> bytearray:
        """Returns the next bytes."""


class Reply:
    """Has all the entries once it is made, and keeps one chunk of the payload at a time."""

    def __init__(
        self, value: pb.ValueChunk, messages: Iterator[bytes], response_type: type[_CarriesValue]
    ) -> None:
        """`value` is that of the first message, and `messages` are the rest."""
        self._messages = messages
        self._response_type = response_type
        entry_count = value.entry_count
        self.payload_bytes = value.payload_bytes
        self.entries = list(value.entries)
        while len(self.entries) < entry_count:
            value = self._parse(next_message(self._messages))
            self.entries += value.entries
        if not self.entries or len(self.entries) != entry_count:
            raise Error(_CUT_OFF)
        self._chunk = memoryview(value.payload)
        self._chunk_offset = 0  # In the payload.
        self._apart = messages if isinstance(messages, PayloadApart) else None

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fills `target` from the payload. Earlier bytes can no longer be read, unless held."""
        while target:
            start = offset - self._chunk_offset
            if start >= len(self._chunk) and self._apart is not None:
                self._skip_to(self._apart, offset)
                self._apart.read_payload(target)
                self._chunk, self._chunk_offset = _NOTHING, offset + len(target)
                return
            if start >= len(self._chunk):
                self._chunk_offset += len(self._chunk)
                self._chunk = self._payload_of(next_message(self._messages))
                continue
            part = self._chunk[start : start + len(target)]
            target[: len(part)] = part
            offset, target = offset + len(part), target[len(part) :]

    def hold(self, size: int) -> None:
        """Receives the payload's first `size` bytes, which can then be read in any order."""
        if size <= len(self._chunk):
            return
        if self._apart is not None:
            held = memoryview(bytearray(size))
            self.read_into(0, held)
            self._chunk, self._chunk_offset = held, 0
            return
        chunks = [self._chunk]
        missing = size - len(self._chunk)
        while missing > 0:
            chunks.append(self._payload_of(next_message(self._messages)))
            missing -= len(chunks[-1])
        if len(chunks) > 1:
            self._chunk = memoryview(b"".join(chunks))

    def finish(self) -> None:
        """Waits for the end of the call, and raises unless the whole payload came."""
        if self._apart is not None:
            self._skip_to(self._apart, self.payload_bytes)
        rest = sum(len(self._payload_of(message)) for message in self._messages)
        if self._chunk_offset + len(self._chunk) + rest != self.payload_bytes:
            raise Error(_CUT_OFF)

    def _skip_to(self, apart: PayloadApart, offset: int) -> None:
        """Keeps what is held if there is nothing to skip, since `finish` may precede its use."""
        position = self._chunk_offset + len(self._chunk)
        while position < offset:
            skipped = memoryview(bytearray(min(offset - position, 1 << 20)))
            apart.read_payload(skipped)
            position += len(skipped)
            self._chunk, self._chunk_offset = _NOTHING, position

    def _payload_of(self, message: bytes) -> memoryview:
        payload = _framing.bare_payload(message)
        return memoryview(self._parse(message).payload) if payload is None else payload

    def _parse(self, message: bytes) -> pb.ValueChunk:
        response = self._response_type()
        response.ParseFromString(message)
        return response.value
