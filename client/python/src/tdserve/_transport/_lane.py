"""One end of a socket that carries one call at a time. docs/transports.md has the frames."""

import contextlib
import hashlib
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable

import numpy as np

HELLO, CALL, MESSAGE, LAST_MESSAGE, END, ALIVE, FREED = range(1, 8)

_HEAD = struct.Struct("<BBxxIQ")  # The kind, the slot from 1, and the bytes of message and payload.
_FREED = _HEAD.pack(FREED, 0, 0, 0)
_SLOT_COUNT = 4
_SLOT_BYTES = 1 << 20
# Up to here a copy through a buffer costs less than a system call, or the return of a slot.
_BUFFER_BYTES = 64 << 10
_MAX_PARTS = 512  # In one write, of which the system allows 1,024.
_WRITE_BYTES = 4 << 20  # After so much, an upload looks whether it has been refused.
_TICK = struct.pack("@ll", 0, 50_000)  # A timeval: how late a timeout may be noticed.


class BrokenLane(Exception):
    """The lane cannot be used any more. The call on it may or may not have been applied."""


def frame(kind: int, message: bytes, payload_bytes: int = 0, slot: int = 0) -> bytes:
    return _HEAD.pack(kind, slot, len(message), payload_bytes) + message


def wait_on(_has_moved: bool) -> None:
    """The `on_tick` of a lane between calls."""


def word_for(kind: str, ticket: str) -> str:
    """What opens a lane of that kind. Whoever overhears it cannot open one of the other."""
    return f"{kind}:" + hashlib.sha256(f"{kind}:{ticket}".encode()).hexdigest()


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _BUFFER_BYTES:
        target[:] = source
    else:  # NumPy lets other threads run meanwhile.
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class Lane:
    """For one thread at a time. After any exception it must be closed."""

    def __init__(self, opened: socket.socket) -> None:
        self.socket = opened
        self.is_shared = opened.family == socket.AF_UNIX
        self.kind = "shared" if self.is_shared else "direct"
        self.last_used = time.monotonic()
        # Called whenever the socket has waited for a while, and now and then during a transfer. It
        # is told whether bytes have moved, and raises to give up.
        self.on_tick: Callable[[bool], None] = wait_on
        self.payload_left = 0
        # With the kernel's own timeouts, a read is one system call. Python's would add a poll.
        opened.settimeout(None)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)
        if not self.is_shared:
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A host that has gone is noticed about as soon as gRPC would.
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 15_000)
        self._hang_ups = select.poll()
        self._hang_ups.register(opened, select.POLLRDHUP)
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._read = self._filled = 0  # What is buffered lies between these two.
        self._had_long_payload = False
        self._slots: list[memoryview] = []
        self._next_slot = 0
        self._slots_in_use = 0
        self._in_slot: memoryview | None = None  # What is left of the present frame's payload.

    def greet(self, ticket: str) -> bytes:
        """Returns the server's answer, and maps the memory that may come with it."""
        self.write(frame(HELLO, word_for(self.kind, ticket).encode()))
        while self.is_shared and not self._filled:
            self.on_tick(False)
            with contextlib.suppress(BlockingIOError):
                data, files, *_ = socket.recv_fds(self.socket, 256, 1, socket.MSG_CMSG_CLOEXEC)
                for file in files:
                    self._map(file)
                if not data:
                    raise BrokenLane("the server has closed it")
                self._buffer[: len(data)], self._filled = data, len(data)
        self._fill(_HEAD.size)
        kind, _, size, _ = _HEAD.unpack_from(self._buffer, self._read)
        return self.receive()[1] if kind == HELLO and size <= 256 else b""

    def has_hung_up(self) -> bool:
        return bool(self._hang_ups.poll(0))

    def close(self) -> None:
        self.socket.close()
        self._slots, self._in_slot, self.on_tick = [], None, wait_on

    def __del__(self) -> None:
        self.socket.close()

    def write(self, data: bytes) -> None:
        try:
            sent = self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            self._write_parts([memoryview(data)[sent:]])

    def write_payload(self, start: bytes, pieces: Iterable[memoryview], size: int) -> bool:
        """Ends a request with `start`, some frames, and then a payload of `size` bytes.

        Returns False if the server has answered before it was all sent.
        """
        if size <= _BUFFER_BYTES:
            self.write(b"".join([start, frame(LAST_MESSAGE, b"", size), *pieces]))
            return True
        if self._slots:
            self.write(start)
            return self._write_through_slots(pieces, size)
        parts, room = [memoryview(start + frame(LAST_MESSAGE, b"", size))], _WRITE_BYTES
        for piece in pieces:
            while piece:
                if not room or len(parts) == _MAX_PARTS:
                    self._write_parts(parts)
                    parts, room = [], _WRITE_BYTES
                    if self._has_frame():
                        return False
                parts.append(piece[:room])
                piece, room = piece[room:], max(room - len(piece), 0)
        self._write_parts(parts)
        return True

    def receive(self) -> tuple[int, bytes]:
        """Returns the next frame's kind and message. The last one's payload must have been read."""
        kind, slot, size, payload = self._next_head()
        while kind == FREED:
            self._slots_in_use -= 1
            kind, slot, size, payload = self._next_head()
        end = self._read + size
        if end <= self._filled:
            message = bytes(self._buffer[self._read : end])
            self._read = end
        else:
            whole = bytearray(size)
            self._read_into(memoryview(whole))
            message = bytes(whole)
        self.payload_left = payload
        self._had_long_payload = payload > _BUFFER_BYTES
        if slot:
            if slot > len(self._slots) or not 0 < payload <= _SLOT_BYTES:
                raise BrokenLane("a frame is out of bounds")
            self._in_slot = self._slots[slot - 1][:payload]
        return kind, message

    def read_payload(self, target: memoryview) -> None:
        """Fills `target`, which is no longer than what is left of the present frame's payload."""
        self.payload_left -= len(target)
        if self._in_slot is None:
            self._read_into(target)
            return
        _copy(target, self._in_slot[: len(target)])
        self._in_slot = self._in_slot[len(target) :] if self.payload_left else None
        if self._in_slot is None:
            with contextlib.suppress(ConnectionError):  # A stopping server has sent all, and gone.
                self.write(_FREED)
            self.on_tick(True)

    def take_buffered(self, size: int) -> bytearray | None:
        """Returns the present frame's payload, if it has `size` bytes and is all buffered."""
        start, end = self._read, self._read + size
        if size != self.payload_left or end > self._filled or self._in_slot is not None:
            return None
        self._read, self.payload_left = end, 0
        return bytearray(self._buffer[start:end])

    def _map(self, file: int) -> None:
        try:
            memory = memoryview(mmap.mmap(file, _SLOT_COUNT * _SLOT_BYTES))
        except ValueError as error:
            raise BrokenLane(error) from None
        finally:
            os.close(file)
        self._slots = [memory[i * _SLOT_BYTES :][:_SLOT_BYTES] for i in range(_SLOT_COUNT)]

    def _write_parts(self, parts: list[memoryview]) -> None:
        while parts:
            try:
                sent = self.socket.sendmsg(parts, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            self.on_tick(sent > 0)
            done = 0
            while done < len(parts) and sent >= len(parts[done]):
                sent -= len(parts[done])
                done += 1
            parts = parts[done:]
            if sent:
                parts[0] = parts[0][sent:]

    def _write_through_slots(self, pieces: Iterable[memoryview], left: int) -> bool:
        filled = 0
        for piece in pieces:
            while piece:
                while self._slots_in_use == _SLOT_COUNT:
                    if not self._take_freed():
                        return False
                part, piece = piece[: _SLOT_BYTES - filled], piece[_SLOT_BYTES - filled :]
                _copy(self._slots[self._next_slot][filled : filled + len(part)], part)
                filled += len(part)
                if filled in (_SLOT_BYTES, left):
                    left -= filled
                    self.write(
                        frame(MESSAGE if left else LAST_MESSAGE, b"", filled, self._next_slot + 1)
                    )
                    self.on_tick(True)
                    self._next_slot = (self._next_slot + 1) % _SLOT_COUNT
                    self._slots_in_use += 1
                    filled = 0
        return True

    def _take_freed(self) -> bool:
        """Waits for a frame, and takes it if it returns a slot."""
        self._fill(_HEAD.size)
        if self._buffer[self._read] != FREED:
            return False
        self._read += _HEAD.size
        self._slots_in_use -= 1
        return True

    def _has_frame(self) -> bool:
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        return self._read < self._filled or bool(readable.poll(0))

    def _next_head(self) -> tuple[int, int, int, int]:
        if self._filled - self._read < _HEAD.size:
            # Another long payload is likely, and reading ahead into it would cost a copy.
            self._fill(
                _HEAD.size,
                _HEAD.size if self._had_long_payload and not self._slots else _BUFFER_BYTES,
            )
        self._read += _HEAD.size
        return _HEAD.unpack_from(self._buffer, self._read - _HEAD.size)

    def _fill(self, size: int, most: int = _BUFFER_BYTES) -> None:
        """Until `size` bytes are buffered. It reads ahead, up to `most` in all."""
        kept = self._filled - self._read
        if kept >= size:
            return
        if kept:
            self._buffer[:kept] = self._buffer[self._read : self._filled]
        self._read, self._filled = 0, kept
        while self._filled < size:
            self._filled += self._read_some(self._buffer[self._filled : most], 0)

    def _read_into(self, target: memoryview) -> None:
        while target:
            if self._read == self._filled and len(target) >= _BUFFER_BYTES // 2:
                target = target[self._read_some(target, socket.MSG_WAITALL) :]
                self.on_tick(True)
                continue
            self._fill(1)
            count = min(len(target), self._filled - self._read)
            target[:count] = self._buffer[self._read : self._read + count]
            self._read += count
            target = target[count:]

    def _read_some(self, target: memoryview, flags: int) -> int:
        while True:
            try:
                count = self.socket.recv_into(target, 0, flags)
            except BlockingIOError:
                self.on_tick(False)
                continue
            if not count:
                raise BrokenLane("the server has closed it")
            return count
