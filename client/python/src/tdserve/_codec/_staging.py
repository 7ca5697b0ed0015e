"""The bytes of tensors, on the host. Those that need a copy get it only as they are sent."""

import ctypes
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from tdserve._scheduling import offloaded_if

# Part of a payload: bytes on the host, or a tensor that is on a device or not row-major.
Piece: TypeAlias = memoryview | torch.Tensor

# The most that is copied at a time, to or from a device or between layouts. It bounds the memory
# that an upload, or a download into the caller's tensors, needs beside those tensors.
WINDOW_BYTES = 4 << 20

FOR_SHARDED = "use client.publish and client.load, which take DTensors"


def piece_of(tensor: torch.Tensor) -> Piece:
    """Stands for the row-major bytes. Copies nothing."""
    tensor = readable(tensor)
    if tensor.numel() == 0:
        return memoryview(b"")
    return bytes_of(tensor) if is_host_bytes(tensor) else tensor.detach()


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose elements lie in memory, or raises TypeError.

    Every tensor passes through here before it is read, since reading one without memory would end
    the process.
    """
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError("a sparse or meta tensor cannot be sent")
    if is_sharded(tensor):
        raise TypeError(f"a {type(tensor).__qualname__} cannot be sent; {FOR_SHARDED}")
    if tensor.numel() == 0:
        return tensor
    if is_wrapper(tensor):
        raise TypeError(f"a {type(tensor).__qualname__} cannot be sent; pass a plain tensor")
    if has_memory(tensor):
        return tensor
    if tensor._is_zerotensor():  # As autograd gives for a gradient that is zero everywhere.
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    raise TypeError(
        "a tensor with no memory behind it cannot be sent; if FSDP has freed it, gather the full "
        "parameters first"
    )


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether all the elements of a plain tensor, which is not empty, lie within its storage."""
    try:
        storage = tensor.untyped_storage()
        if not storage.data_ptr():
            return False
    except RuntimeError:  # It stands for other tensors, as within vmap.
        return False
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
    return bool((tensor.storage_offset() + span) * tensor.itemsize <= storage.nbytes())


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass, such as DTensor, that decides for itself where its elements lie."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor or a ShardedTensor, told without their slow imports."""
    return hasattr(type(tensor), "to_local") or hasattr(type(tensor), "local_shards")


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Is equal for tensors that are the same view of the same memory, as tied weights are."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), layout


def is_host_bytes(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's memory is on the host, and holds its elements as they travel."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the work that this thread has queued, so that another can read the tensors.

    Each thread has its own current stream, and gRPC reads an upload on a thread of its own.
    """
    for tensor in {tensor.device: tensor for tensor in tensors}.values():
        tensor[(0,) * tensor.dim()].cpu()  # Unlike the calls for streams, this suits any device.


def on_host(pieces: Iterable[Piece]) -> Iterator[memoryview]:
    """Yields the bytes in order. Small tensors share a transfer, since each one costs a wait."""
    window: list[Piece] = []
    room = WINDOW_BYTES
    for piece in pieces:
        if isinstance(piece, memoryview):
            if window:
                window.append(piece)
            else:
                yield piece
            continue
        for part in _parts_of(piece):
            if part.nbytes > room:
                yield from _transfer(window)
                window, room = [], WINDOW_BYTES
            window.append(part)
            room -= part.nbytes
    yield from _transfer(window)


def _parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields views that fit a window, in row-major order."""
    if tensor.nbytes <= WINDOW_BYTES:
        yield tensor
    elif rows := WINDOW_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _parts_of(row)


def _transfer(window: list[Piece]) -> Iterator[memoryview]:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for piece in window:
        if isinstance(piece, torch.Tensor) and not piece.is_cpu:
            # Only a last stride of 1 can be viewed as bytes, and reshape leaves a lone element's.
            flat = _plain(piece).as_strided([piece.numel()], [1])
            by_device.setdefault(piece.device, []).append(flat.view(torch.uint8))
    unsent = {device: _copy_to_host(parts) for device, parts in by_device.items()}
    for piece in window:
        if isinstance(piece, memoryview):
            yield piece
        elif piece.is_cpu:
            yield _row_major_copy(piece)
        else:
            yield unsent[piece.device][: piece.nbytes]
            unsent[piece.device] = unsent[piece.device][piece.nbytes :]


@offloaded_if(bool)
def _copy_to_host(parts: list[torch.Tensor]) -> memoryview:
    return bytes_of((parts[0] if len(parts) == 1 else torch.cat(parts)).cpu())


@offloaded_if(lambda tensor: tensor.nbytes > WINDOW_BYTES // 16)
def _row_major_copy(tensor: torch.Tensor) -> memoryview:
    # glibc seldom reuses torch's aligned blocks here, which would raise the peak by many windows.
    copy = np.empty(tensor.nbytes, np.uint8)
    torch.from_numpy(copy).view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return copy.data


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    # Tensor.numpy() lacks some dtypes, and would make the caller's storage unresizable for good.
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")
