"""Writes blocks of a payload into tensors of any layout and device, a window at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import torch

from tdserve._codec._reply import Reply
from tdserve._codec._staging import (
    WINDOW_BYTES,
    bytes_of,
    is_host_bytes,
    is_wrapper,
    wait_for_devices,
)
from tdserve._codec._targets import Target
from tdserve._scheduling import offload, offloaded_if

# Consecutive elements of a row-major block, as a range in each dimension.
_Box: TypeAlias = tuple[range, ...]

_ALIGNMENT = 16  # The largest element.


class Scatter:
    """Blocks must be written in the payload's order, and `finish` called after the last.

    Bytes go straight into a row-major tensor on the host. For any other they are collected in one
    window, so that small tensors share a transfer to their device.
    """

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._window = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used_bytes = 0
        self._waiting: list[tuple[int, _Box, Sequence[Target]]] = []  # By start in the window.
        self._device_windows: dict[torch.device, torch.Tensor] = {}

    def write(self, targets: Sequence[Target]) -> None:
        """Writes one block, which is not empty, into all the targets that take a part of it."""
        _, tensor, source = targets[0]
        shape, itemsize = source.block_shape, source.dtype.itemsize
        if any(is_wrapper(target.tensor) for target in targets):
            self._write_whole(targets)
        elif _is_block(targets[0]):
            self._flush()  # Tensors may share memory, and then the later one must win.
            if not tensor.is_inference():  # Autograd must know, as of any write in place.
                torch.autograd.graph.increment_version(tensor)
            self._reply.read_into(source.offset, bytes_of(tensor))
        else:
            offset = source.offset
            for box in _boxes(shape, WINDOW_BYTES // itemsize):
                size = math.prod(map(len, box)) * itemsize
                start = self._reserve(size)
                self._reply.read_into(offset, bytes_of(self._window)[start : start + size])
                self._waiting.append((start, box, targets))
                offset += size

    @offloaded_if(lambda scatter: scatter._waiting or scatter._device_windows)
    def finish(self) -> None:
        """Returns once the tensors can be read from any thread or stream."""
        self._flush()
        wait_for_devices(self._device_windows.values())

    def _write_whole(self, targets: Sequence[Target]) -> None:
        """A subclass may not be able to take a part at a time."""
        self._flush()
        source = targets[0].source
        block = torch.empty(source.block_shape, dtype=source.dtype, device="cpu")
        self._reply.read_into(source.offset, bytes_of(block))
        for target in targets:
            offload(partial(_copy, block, tuple(map(range, block.shape)), target))

    def _reserve(self, size: int) -> int:
        if not len(self._window):
            self._window = self._window.new_empty(WINDOW_BYTES)
        if self._used_bytes + size > WINDOW_BYTES:
            self._flush()
        start = self._used_bytes
        self._used_bytes += size + -size % _ALIGNMENT
        return start

    @offloaded_if(lambda scatter: scatter._waiting)
    def _flush(self) -> None:
        if not self._waiting:
            return
        filled = self._window[: self._used_bytes]
        copies = {filled.device: filled}
        for start, box, targets in self._waiting:
            dtype, shape = targets[0].source.dtype, [len(span) for span in box]
            end = start + math.prod(shape) * dtype.itemsize
            for target in targets:
                if all(index in box[dim] for dim, index in target.source.fixed.items()):
                    device = target.tensor.device
                    if device not in copies:
                        copies[device] = self._send(filled, device)
                    _copy(copies[device][start:end].view(dtype).view(shape), box, target)
        self._waiting, self._used_bytes = [], 0

    def _send(self, filled: torch.Tensor, device: torch.device) -> torch.Tensor:
        if device not in self._device_windows:
            self._device_windows[device] = filled.new_empty(WINDOW_BYTES, device=device)
        return self._device_windows[device][: len(filled)].copy_(filled)


def _is_block(target: Target) -> bool:
    """Whether the tensor's memory is laid out exactly as the block."""
    _, tensor, source = target
    is_whole = not source.fixed and list(source.dims) == sorted(source.dims)
    return is_whole and tensor.dtype == source.dtype and is_host_bytes(tensor)


def _boxes(shape: Sequence[int], max_elements: int) -> Iterator[_Box]:
    """Cuts a block, in order."""
    inner = tuple(map(range, shape[1:]))
    if not shape:
        yield ()
    elif rows := max_elements // math.prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield range(start, min(start + rows, shape[0])), *inner
    else:
        for row in range(shape[0]):
            for box in _boxes(shape[1:], max_elements):
                yield range(row, row + 1), *box


def _copy(elements: torch.Tensor, box: _Box, target: Target) -> None:
    """Copies those of a box's `elements` that belong to `target`."""
    _, tensor, source = target
    for dim in sorted(source.fixed, reverse=True):
        elements = elements.select(dim, source.fixed[dim] - box[dim].start)
    for own_dim, dim in enumerate(source.dims):
        if len(box[dim]) < source.block_shape[dim]:
            tensor = tensor.narrow(own_dim, box[dim].start, len(box[dim]))
    # A model that was made in inference mode can be written only in that mode.
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        tensor.copy_(elements.permute([sorted(source.dims).index(dim) for dim in source.dims]))
