"""The bytes of tensors, on the host. Those on a device are brought over only as they are sent."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

# Part of a payload: bytes on the host, or a tensor on a device.
Piece: TypeAlias = memoryview | torch.Tensor

# What one transfer from a device brings, and so about the most that an upload holds of the host.
_WINDOW_BYTES = 4 << 20


def piece_of(tensor: torch.Tensor) -> Piece:
    """Stands for the row-major bytes. Copies nothing but a host tensor that lies otherwise."""
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError("a sparse or meta tensor cannot be sent")
    if tensor.numel() == 0:
        return memoryview(b"")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__qualname__} cannot be sent; pass a plain tensor")
    if not tensor.is_cpu:
        return tensor.detach()
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = _plain(tensor.detach())
    return _view_of(tensor)


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the work that this thread has queued, so that another can read the tensors.

    Each thread has its own current stream, and gRPC reads an upload on a thread of its own.
    """
    for tensor in {tensor.device: tensor for tensor in tensors}.values():
        tensor[(0,) * tensor.dim()].cpu()  # Unlike the calls for streams, this suits any device.


def on_host(pieces: Iterable[Piece]) -> Iterator[memoryview]:
    """Yields the bytes in order. Small tensors share a transfer, since each one costs a wait."""
    window: list[Piece] = []
    room = _WINDOW_BYTES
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
                window, room = [], _WINDOW_BYTES
            window.append(part)
            room -= part.nbytes
    yield from _transfer(window)


def _parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields views that fit a window, in row-major order."""
    if tensor.nbytes <= _WINDOW_BYTES:
        yield tensor
    elif rows := _WINDOW_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _parts_of(row)


def _transfer(window: list[Piece]) -> Iterator[memoryview]:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for piece in window:
        if isinstance(piece, torch.Tensor):
            # Only a last stride of 1 can be viewed as bytes, and reshape leaves a lone element's.
            flat = _plain(piece).as_strided([piece.numel()], [1])
            by_device.setdefault(piece.device, []).append(flat.view(torch.uint8))
    unsent = {
        device: _view_of((parts[0] if len(parts) == 1 else torch.cat(parts)).cpu())
        for device, parts in by_device.items()
    }
    for piece in window:
        if isinstance(piece, memoryview):
            yield piece
        else:
            yield unsent[piece.device][: piece.nbytes]
            unsent[piece.device] = unsent[piece.device][piece.nbytes :]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _view_of(tensor: torch.Tensor) -> memoryview:
    # Tensor.numpy() lacks some dtypes, and would make the caller's storage unresizable for good.
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")
