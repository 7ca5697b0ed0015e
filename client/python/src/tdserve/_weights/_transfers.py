"""Moves one rank's shards to the servers' parts, and boxes of parts into its tensors."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from random import SystemRandom
from typing import Any, NamedTuple

import torch
from tensordict import NonTensorData, TensorDict

from tdserve import _scheduling
from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import key_message
from tdserve._codec._staging import identity_of, is_wrapper, wait_for_devices
from tdserve._codec._targets import Fit
from tdserve._handles._handle import Handle
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection
from tdserve._weights._layout import Box, Piece

# Each transfer has buffers of its own, so this bounds a rank's extra memory. gRPC's are so much
# larger than a lane's that its transfers go one at a time.
_MAX_SERVERS_AT_ONCE = 4
# A smaller tensor is not cut for the sake of evenness.
_MIN_CUT_BYTES = 1 << 20
# The server copies a box that is not contiguous before it sends it, in the share of its budget that
# is kept for reads. One call asks for at most this much of that.
_MAX_GATHERED_BYTES = 8 << 20
# gRPC reads far ahead of a busy caller, and each of its threads keeps the memory that this took. So
# there a call asks for at most this much of anything.
_MAX_GRPC_BYTES = 4 << 20


class Shard(NamedTuple):
    """A rank's own box of a tensor."""

    tensor: torch.Tensor
    box: Box


class Upload:
    """Deals one rank's values to its parts, so that every server gets as many bytes."""

    def __init__(self, parts: Sequence[Handle], shards: Iterable[Shard]) -> None:
        self._parts = parts
        self._contents: list[dict[str, Any]] = [{} for _ in parts]
        self._dealt: dict[Hashable, list[Piece]] = {}
        self._total_bytes = sum(
            {_identity(shard): shard.tensor.nbytes for shard in shards}.values()
        )
        self.dealt_bytes = 0

    def add_value(self, value: Any) -> list[Piece]:
        return [self._add(0, NonTensorData(value, batch_size=[]), Box((), ()))]

    def add_shard(self, shard: Shard) -> list[Piece]:
        """A shard that is tied to an earlier one gets the same pieces."""
        identity = _identity(shard)
        if identity not in self._dealt:
            self._dealt[identity] = list(self._deal(shard))
        return self._dealt[identity]

    def _deal(self, shard: Shard) -> Iterator[Piece]:
        """The rank's bytes fill one part after another, and a tensor is cut where a part ends."""
        count, itemsize, rest = len(self._parts), shard.tensor.itemsize, shard.box
        while rest.numel:
            part = self.dealt_bytes * count // self._total_bytes
            room = -(-(part + 1) * self._total_bytes // count) - self.dealt_bytes
            box, dim = rest, None
            if rest.numel * itemsize > max(room, _MIN_CUT_BYTES):
                dim = rest.cut_dim
                row_bytes = rest.numel // rest.sizes[dim] * itemsize
                box = rest.narrowed(dim, 0, -(-room // row_bytes))
            self.dealt_bytes += box.numel * itemsize
            yield self._add(part, box.view_of(shard.tensor, shard.box), box)
            if dim is None:
                return
            rest = rest.narrowed(dim, box.sizes[dim], rest.sizes[dim] - box.sizes[dim])

    def _add(self, part: int, value: Any, box: Box) -> Piece:
        entry = str(len(self._contents[part]))
        self._contents[part][entry] = value
        return Piece(self._parts[part].name, entry, box)

    def send(self, options: pb.PutRequest) -> None:
        calls: dict[Connection, list[Callable[[], object]]] = {}
        for part, content in zip(self._parts, self._contents, strict=True):
            if content:
                request = pb.PutRequest(name=part.name)
                request.MergeFrom(options)
                value = Encoded(TensorDict(content))  # On this thread, whose stream it waits for.
                calls[part.connection] = [
                    partial(part.connection.upload, request, value, pb.PutResponse)
                ]
        _run_by_server(calls)


def _identity(shard: Shard) -> Hashable:
    tensor = shard.tensor  # A wrapper has no address by which to tell that it is tied.
    return id(tensor) if is_wrapper(tensor) else identity_of(tensor), shard.box


class _Read(NamedTuple):
    piece: Piece
    box: Box  # Within the piece's.
    target: torch.Tensor
    share: float  # Of what one call may ask for.


class _Wanted(NamedTuple):
    target: Shard
    stored_dtype: torch.dtype
    pieces: Sequence[Piece]


class Download:
    """Collects what one rank needs, and then fetches it straight into its tensors."""

    def __init__(self, parts: Mapping[str, Handle]) -> None:
        self._parts = parts
        self._wanted: dict[Hashable, _Wanted] = {}

    def add(self, target: Shard, stored_dtype: torch.dtype, pieces: Sequence[Piece]) -> None:
        """Of targets that are tied, the last counts, as in `load_state_dict`."""
        self._wanted[_identity(target)] = _Wanted(target, stored_dtype, pieces)

    def values(self, pieces: Sequence[Piece]) -> list[Any]:
        """Downloads values that are no tensors."""
        by_part: dict[str, dict[str, Any]] = defaultdict(dict)
        for piece in pieces:
            by_part[piece.part][piece.entry] = None
        for part, entries in by_part.items():
            self._parts[part].then(_selecting(entries)).download_into(entries, None, Fit())
        return [by_part[piece.part][piece.entry] for piece in pieces]

    def run(self) -> None:
        wanted = self._wanted.values()
        self._fill(own for own in wanted if not is_wrapper(own.target.tensor))
        # A quantised tensor, say, can only be written whole, and may not keep what it is given.
        for (tensor, box), dtype, pieces in wanted:
            if is_wrapper(tensor):
                plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                self._fill([_Wanted(Shard(plain, box), dtype, pieces)])
                _copy(tensor, plain)

    def _fill(self, wanted: Iterable[_Wanted]) -> None:
        reads: dict[str, list[_Read]] = defaultdict(list)
        is_grpc = cache(lambda connection: connection.transport() == "grpc")
        first_targets: dict[Hashable, torch.Tensor] = {}
        copies = []  # What was published tied travels once, even into tensors that are not.
        for (tensor, box), dtype, pieces in wanted:
            source = box, tensor.dtype, tuple(pieces)
            if source in first_targets:
                copies.append((tensor, first_targets[source]))
                continue
            first_targets[source] = tensor
            for piece in pieces:
                if piece.box.overlap(box).numel:
                    over_grpc = is_grpc(self._parts[piece.part].connection)
                    reads[piece.part] += _reads_of(piece, dtype, Shard(tensor, box), over_grpc)
        calls: dict[Connection, list[Callable[[], object]]] = defaultdict(list)
        for name, part_reads in reads.items():
            part = self._parts[name]
            calls[part.connection] += (
                partial(_fetch, part, some) for some in _calls_of(part_reads)
            )
        # Other threads write on other streams, and this one's kernels may still read the tensors.
        wait_for_devices(tensor for tensor in first_targets.values() if not tensor.is_cpu)
        _run_by_server(calls)
        for tensor, first in copies:
            _copy(tensor, first)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        target.copy_(source)


def _reads_of(piece: Piece, dtype: torch.dtype, target: Shard, over_grpc: bool) -> Iterator[_Read]:
    overlap = piece.box.overlap(target.box)
    if not over_grpc and overlap.is_contiguous_in(piece.box):
        yield _Read(piece, overlap, overlap.view_of(target.tensor, target.box), share=0)
        return
    max_elements = (_MAX_GRPC_BYTES if over_grpc else _MAX_GATHERED_BYTES) // dtype.itemsize
    for box in overlap.cut(max_elements):
        yield _Read(piece, box, box.view_of(target.tensor, target.box), box.numel / max_elements)


def _calls_of(reads: Iterable[_Read]) -> Iterator[dict[str, _Read]]:
    """Groups the reads of one part. A call can ask for one box of each entry."""
    call: dict[str, _Read] = {}
    room = 1.0
    for read in reads:
        if read.piece.entry in call or read.share > room:
            yield call
            call, room = {}, 1.0
        call[read.piece.entry] = read
        room -= read.share
    if call:
        yield call


def _fetch(part: Handle, reads: Mapping[str, _Read]) -> None:
    ranges = [
        pb.Step.Narrow.Range(key=key_message(entry), dim=dim, start=start, length=length)
        for entry, read in reads.items()
        for dim, start, length in read.box.ranges_in(read.piece.box)
    ]
    view = part.then(_selecting(reads), pb.Step(narrow=pb.Step.Narrow(ranges=ranges)))
    out = {entry: read.target for entry, read in reads.items()}
    view.download_into(out, None, Fit(cast=True))


def _selecting(entries: Iterable[str]) -> pb.Step:
    return pb.Step(select=pb.Step.Select(keys=map(key_message, entries)))


def _run_by_server(calls: Mapping[Connection, Sequence[Callable[[], object]]]) -> None:
    """Makes each server's calls in turn, and several servers' at once."""

    def run(own: Sequence[Callable[[], object]]) -> None:
        for call in own:
            call()

    # Or all ranks would start at the same servers. This leaves the caller's seeded generator alone.
    shuffled = SystemRandom().sample(list(calls.values()), len(calls))
    is_awaited = _scheduling.current.get() is not None  # Other threads would miss a cancellation.
    if len(calls) == 1 or is_awaited or any(own.transport() == "grpc" for own in calls):
        for own in shuffled:  # Without a thread, so that Ctrl-C ends it at once.
            run(own)
        return
    with ThreadPoolExecutor(_MAX_SERVERS_AT_ONCE, "tdserve-weights") as threads:
        list(threads.map(run, shuffled))
