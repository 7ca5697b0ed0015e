"""`fetch(out=...)`: writes a download into the caller's tensors as it arrives."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from tdserve._codec._decode import Builder, Received, children_by_parent
from tdserve._codec._effort import is_slow_to_build
from tdserve._codec._inputs import key_of
from tdserve._codec._outline import outline_of
from tdserve._codec._reply import Reply, next_message
from tdserve._codec._scatter import Scatter
from tdserve._codec._staging import WINDOW_BYTES
from tdserve._codec._targets import Fit, Place, Plan, Target
from tdserve._errors import VersionConflictError
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb
from tdserve._scheduling import offload, offloaded_if

_TENSOR_KINDS = (value_pb.KIND_TENSOR, value_pb.KIND_JAGGED_TENSOR)
_NON_TENSOR_KINDS = (value_pb.KIND_NON_TENSOR_DATA, value_pb.KIND_NON_TENSOR_STACK)
_PARTLY_WRITTEN = "out is partly written, so fetch again before you use it"


class Filler:
    """Fills one `out`, through all the attempts of one call.

    Each attempt checks everything before it writes anything, and then writes from the first byte.
    So the one that succeeds overwrites what the others left, even if it reads a newer version.
    """

    def __init__(self, out: Any, fit: Fit) -> None:
        if isinstance(out, torch.nn.Module):
            raise TypeError("out cannot be a module; pass its state_dict()")
        self._out = out
        self._fit = fit
        self._written: set[Place] = set()  # By any attempt.
        self._row_offsets = Received()
        self._row_offsets_version: int | None = None
        # Of the attempt that succeeded.
        self._plan = Plan(fit)
        self._values: dict[int, list[Any]] = {}  # Of each non-tensor entry, by its position.
        self._lengths: Any = None

    def read(self, messages: Iterator[bytes]) -> bool:
        """Consumes one FetchResponse stream, and returns whether it has filled the tensors.

        The lengths of jagged rows lie in the payload. If they come too late to hold back the bytes
        before them, this only notes them, and the same version must be read once more.
        """
        first = pb.FetchResponse.FromString(next_message(messages))
        reply = Reply(first.value, messages, pb.FetchResponse)
        if reply.payload_bytes <= WINDOW_BYTES:
            reply.hold(reply.payload_bytes)
            reply.finish()
        if not self._note_row_offsets(reply, first.version):
            return False
        # Padded content is the first item of a list, and the lengths are the second.
        root = int(reply.entries[0].kind == value_pb.KIND_LIST)
        self._plan = self._plan_for(reply.entries, root)
        self._check_overwrites_earlier_attempts(self._plan.targets)
        self._receive(reply, root, self._plan.targets)
        return True

    @offloaded_if(lambda filler: filler._values)
    def finish(self) -> Any:
        """Sets all that is no tensor in `out`. Returns the lengths of a padded fetch, or None."""
        for step in self._plan.last_steps:
            step(self._values)
        return self._lengths

    @contextlib.contextmanager
    def reporting_partial_writes(self) -> Iterator[None]:
        """Adds to the message of whatever is raised, and keeps its type for those who catch it."""
        try:
            yield
        except BaseException as error:
            if self._written:
                error.args = ("; ".join([*map(str, error.args), _PARTLY_WRITTEN]),)
            raise

    @offloaded_if(lambda _, entries, __: is_slow_to_build(entries))
    def _plan_for(self, entries: Sequence[value_pb.Entry], root: int) -> Plan:
        return Plan.of(self._out, outline_of(entries, root, self._row_offsets), self._fit)

    def _note_row_offsets(self, reply: Reply, version: int) -> bool:
        """Returns whether the reply can still be read from its start."""
        jagged = (entry for entry in reply.entries if entry.kind == value_pb.KIND_JAGGED_TENSOR)
        extents = [entry.row_offsets for entry in jagged]
        if not extents or version == self._row_offsets_version:
            return True
        end = extents[-1].offset + extents[-1].length
        if end <= WINDOW_BYTES:
            reply.hold(end)
        row_offsets = Received()
        for extent in extents:
            row_offsets.read(reply, extent)
        self._row_offsets, self._row_offsets_version = row_offsets, version
        return end <= WINDOW_BYTES

    def _check_overwrites_earlier_attempts(self, targets: Sequence[Target]) -> None:
        if self._written and (stale := self._written - {target.place for target in targets}):
            raise VersionConflictError(
                f"the download was cut after writing key {key_of(min(stale).path)!r}, which the "
                "newest version no longer has"
            )

    def _receive(self, reply: Reply, root: int, targets: Sequence[Target]) -> None:
        blocks: dict[int, list[Target]] = {}  # By offset.
        for target in targets:
            if target.tensor.numel():
                blocks.setdefault(target.source.offset, []).append(target)
        content = _entries_below(reply.entries, root)
        tensors = {index for index in content if reply.entries[index].kind in _TENSOR_KINDS}
        kept = {
            entry.data.offset: entry.data
            for index, entry in enumerate(reply.entries)
            if index not in tensors and entry.data.length
        }
        scatter, received = Scatter(reply), Received()
        for offset in sorted([*blocks, *kept]):
            if offset in kept:
                received.read(reply, kept[offset])
            else:
                self._written.update(target.place for target in blocks[offset])
                scatter.write(blocks[offset])
        scatter.finish()
        reply.finish()
        self._values = {
            index: offload(partial(received.values, reply.entries[index]))
            for index in content - tensors
            if reply.entries[index].kind in _NON_TENSOR_KINDS
        }
        if root:
            lengths = children_by_parent(reply.entries)[0][1]
            self._lengths = Builder(reply.entries, received, None).build(lengths)


def _entries_below(entries: Sequence[value_pb.Entry], root: int) -> set[int]:
    below = {root}
    for index in range(root + 1, len(entries)):
        if entries[index].parent in below:
            below.add(index)
    return below
