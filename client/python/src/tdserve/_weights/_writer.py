"""The side of `torch.distributed.checkpoint` that publishes."""

from __future__ import annotations

import dataclasses
import io
import operator
import os
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from tdserve._errors import VersionConflictError
from tdserve._proto import service as pb
from tdserve._scheduling import uninterrupted
from tdserve._transport._connection import to_ms
from tdserve._weights._calls import WeightsCalls
from tdserve._weights._catalog import Catalog
from tdserve._weights._checks import check_can_send
from tdserve._weights._draft import Draft
from tdserve._weights._layout import Box, Entry, Layout, Piece
from tdserve._weights._transfers import Shard, Upload

_MAX_KEEP = 1000


class Writer(StorageWriter):
    """Publishes a new version of `name` with each `dcp.save`. Every rank makes its own.

    Args:
        client: Every rank's must list the same servers.
        name: As for `Client.publish`, like the other arguments.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> with tdserve.dcp.Writer(client, "run", keep=1) as writer:
        ...     metadata = dcp.save({"w": torch.ones(2)}, storage_writer=writer)
        >>> int(metadata.storage_meta.save_id) == client.versions("run")[0].version
        True
    """

    def __init__(
        self,
        client: WeightsCalls,
        name: str,
        *,
        keep: int = 2,
        lease: float = 30,
        on_host: bool = False,
        durable: bool = True,
    ) -> None:
        if not 1 <= operator.index(keep) <= _MAX_KEEP:
            raise ValueError(f"keep must be from 1 to {_MAX_KEEP}, got {keep}")
        if not lease >= 1:
            raise ValueError(f"lease must be at least 1 second, got {lease}")
        self._catalog = Catalog(client._connections, name)
        self._keep, self._lease, self._on_host = operator.index(keep), float(lease), on_host
        self._durable = None if durable else False  # As a request has it.
        self._draft: Draft | None = None  # On the coordinator, during a save.

    def close(self) -> None:
        """Removes what a failed save has uploaded, as leaving a `with` block does.

        Otherwise that expires once this writer is gone, or is removed by the next save.
        """
        draft, self._draft = self._draft, None
        if draft is not None:
            draft.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is called by torch, in this order.

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # A name alone does not say which servers have it.

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._catalog = Catalog(self._catalog.connections, os.fspath(checkpoint_id))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("ranks commit a version together, so use_collectives must be True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        destination = self._catalog.name, sorted(self._catalog.connections)
        return dataclasses.replace(plan, storage_data=destination)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        for plan in plans:
            if plan.storage_data != plans[0].storage_data:
                raise ValueError(
                    "all ranks must publish one name to the same servers, got "
                    f"{plans[0].storage_data} and {plan.storage_data}"
                )
        self.close()
        self._draft = draft = Draft(self._catalog, self._lease, self._durable)
        # Torch tells a writer of no failure, so the parts of one that is dropped must expire.
        self._on_drop = weakref.finalize(self, draft.stop_renewing)
        return [
            dataclasses.replace(plan, storage_data=(draft.folder, rank))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        folder, rank = plan.storage_data
        names = self._catalog.part_names(folder, rank)
        # Ranks start at different servers, so that their remainders even out too.
        parts = [self._catalog.handle(names[(rank + i) % len(names)]) for i in range(len(names))]
        values = [_value_of(item, planner) for item in plan.items]
        upload = Upload(parts, (value for value in values if isinstance(value, Shard)))
        results = []
        for item, value in zip(plan.items, values, strict=True):
            before = upload.dealt_bytes
            add = upload.add_shard if isinstance(value, Shard) else upload.add_value
            pieces = add(value)
            results.append(WriteResult(item.index, upload.dealt_bytes - before, pieces))
        placement = pb.PLACEMENT_HOST if self._on_host else None
        upload.send(
            pb.PutRequest(ttl_ms=to_ms(self._lease), placement=placement, durable=self._durable)
        )
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        pieces: dict[str, list[Piece]] = defaultdict(list)
        tensor_bytes = 0
        for result in (result for of_rank in results for result in of_rank):
            pieces[result.index.fqn] += result.storage_data
            tensor_bytes += result.size_in_bytes
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        entries = {}
        for key, stored in metadata.state_dict_metadata.items():
            entry = Entry(paths.get(key, (key,)), None, (), pieces[key])
            if isinstance(stored, TensorStorageMetadata):
                entry = entry._replace(dtype=stored.properties.dtype, shape=tuple(stored.size))
                _check_is_whole(key, entry)
            entries[key] = entry
        layout, draft = Layout(entries), self._draft
        if draft is None or not all(part.startswith(draft.folder) for part in layout.parts):
            raise VersionConflictError(
                "nothing was published: this writer was closed, or has begun another save since"
            )
        try:
            with uninterrupted():  # Half a commit leaves parts that never expire.
                version = draft.commit(layout, tensor_bytes, self._keep)
        finally:
            self._on_drop.detach()
            self.close()
        # Torch hands the metadata to every rank.
        metadata.storage_meta = StorageMeta(self._catalog.name, save_id=str(version))


def _value_of(item: WriteItem, planner: SavePlanner) -> Any:
    """Returns a Shard, or a value that is no tensor."""
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO):
        # The planner has just pickled it in this process. What is stored is the plain value.
        value = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
        check_can_send(item.index.fqn, value)
        return value
    check_can_send(item.index.fqn, data)
    assert item.tensor_data is not None
    box = Box.of(item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)
    if data.numel() and tuple(data.shape) != box.sizes:
        raise RuntimeError(
            f"key {item.index.fqn!r}: this rank holds {list(data.shape)}, and its sharding says "
            f"{list(box.sizes)}"
        )
    return Shard(data.detach(), box)


def _check_is_whole(key: str, entry: Entry) -> None:
    """Torch checks this only if there are several ranks."""
    sent, needed = sum(piece.box.numel for piece in entry.pieces), torch.Size(entry.shape).numel()
    if sent != needed:
        raise RuntimeError(
            f"key {key!r}: the ranks that publish hold {sent} of its {needed} elements; every rank "
            "that has a shard must take part"
        )
