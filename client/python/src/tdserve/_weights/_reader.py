"""The side of `torch.distributed.checkpoint` that loads."""

from __future__ import annotations

import dataclasses
import io
import operator
import os
import traceback
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from tdserve._codec._targets import Fit
from tdserve._errors import VersionConflictError
from tdserve._handles._handle import Handle
from tdserve._weights._calls import WeightsCalls
from tdserve._weights._catalog import Catalog, Listed
from tdserve._weights._checks import checked_target
from tdserve._weights._layout import Box, Entry, Layout
from tdserve._weights._transfers import Download, Shard


class _Agreed(NamedTuple):
    """What the coordinator tells every rank."""

    version: int
    layout: Layout
    results: dict[str, str]  # The name of the snapshot of each part.


class Reader(StorageReader):
    """Loads one version of `name` with each `dcp.load`, the same on every rank.

    Each rank plans against the keys and shapes that it finds, with every tensor as one chunk. Those
    plans fit any sharding, so the coordinator can then choose the version and pin it for all.

    Tensors are cast to the state dict's dtypes, as far as `torch.can_cast` allows.

    Args:
        client: Every rank's must list the publisher's servers.
        name: As for `Client.load`, like the other arguments.

    Attributes:
        version: The version that the last load read, or None.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> version = client.publish("run", {"w": torch.ones(2)})
        >>> with tdserve.dcp.Reader(client, "run", timeout=30) as reader:
        ...     dcp.load({"w": torch.zeros(2)}, storage_reader=reader)
        >>> reader.version == version
        True
    """

    def __init__(
        self,
        client: WeightsCalls,
        name: str,
        *,
        newer_than: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if version is not None and newer_than:
            raise ValueError("version and newer_than exclude each other")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must not be negative, got {timeout}")
        self._catalog = Catalog(client._connections, name)
        self._wanted = None if version is None else operator.index(version)
        self._newer_than = 0 if newer_than is None else operator.index(newer_than)
        self._timeout = None if timeout is None else float(timeout)
        self._seen: tuple[str, Layout] | None = None  # The last folder whose layout was read.
        self._pins: list[Handle] = []  # On the coordinator.
        self._is_alone = False
        self.version: int | None = None

    def close(self) -> None:
        """Lets go of the version, as leaving a `with` block or dropping the reader does.

        Torch does not tell the coordinator's reader when the other ranks have finished, so until
        then it keeps the version's memory in use.
        """
        self._pins.clear()

    def __enter__(self) -> Reader:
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

    def read_metadata(self) -> Metadata:
        self.close()
        try:
            return self._catalog.open_version(
                self._metadata_of,
                version=self._wanted,
                newer_than=self._newer_than,
                timeout=self._timeout,
            )
        except Exception as error:
            # Torch would swallow an Exception here, and report only that it has no metadata.
            failures = {0: (error, traceback.extract_tb(error.__traceback__))}
            raise CheckpointException("read metadata", dict(failures)) from None

    def _metadata_of(self, listed: Listed) -> Metadata:
        entries = self._layout_of(listed).entries
        return Metadata(
            {key: _as_one_chunk(entry) for key, entry in entries.items()},
            planner_data={key: entry.path for key, entry in entries.items()},
            storage_meta=StorageMeta(self._catalog.name, save_id=str(listed.version)),
        )

    def _layout_of(self, listed: Listed) -> Layout:
        if self._seen is None or self._seen[0] != listed.folder:
            self._seen = listed.folder, self._catalog.read_layout(listed.folder)
        return self._seen[1]

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        assert self._seen is not None
        asked = self._catalog.name, self._wanted, sorted(self._catalog.connections)
        return dataclasses.replace(plan, storage_data=(asked, self._seen[1].form()))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        asked, forms = zip(*(plan.storage_data for plan in plans), strict=True)
        if other := next((own for own in asked if own != asked[0]), None):
            raise ValueError(
                f"all ranks must load one name and version from the same servers, got {asked[0]} "
                f"and {other}"
            )
        # Every rank has waited, so the newest version is new enough for all.
        agreed = self._catalog.open_version(
            self._pin, version=self._wanted, newer_than=self._newer_than, timeout=0
        )
        if set(forms) != {agreed.layout.form()}:
            raise VersionConflictError(
                f"version {agreed.version} of {self._catalog.name!r} came during this load, with "
                "other keys, shapes or dtypes; nothing was written"
            )
        self._is_alone = len(plans) == 1
        return [dataclasses.replace(plan, storage_data=agreed) for plan in plans]

    def _pin(self, listed: Listed) -> _Agreed:
        assert listed.version is not None
        layout = self._layout_of(listed)
        pins = {part: self._catalog.handle(part).snapshot() for part in layout.parts}
        self._pins = list(pins.values())
        return _Agreed(listed.version, layout, {part: pin.name for part, pin in pins.items()})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        version, layout, results = plan.storage_data
        download = Download(
            {part: self._catalog.handle(part).to_name(name) for part, name in results.items()}
        )
        value_items, targets = [], []
        for item in plan.items:
            key = item.storage_index.fqn
            entry = layout.entries[key]
            if item.type == LoadItemType.BYTE_IO:
                value_items.append((item, entry.pieces[0]))
                continue
            tensor = planner.resolve_tensor(item)
            targets.append((item, tensor))
            target = checked_target(key, tensor, entry.dtype, Fit(cast=True))
            if target.numel():
                box = Box.of(item.storage_offsets, item.lengths)
                download.add(Shard(target, box), entry.dtype, entry.pieces)
        values = download.values([piece for _, piece in value_items])
        download.run()
        for item, tensor in targets:
            planner.commit_tensor(item, tensor)
        for (item, _), value in zip(value_items, values, strict=True):
            pickled = io.BytesIO()  # As planners expect. It never leaves this process.
            torch.save(value, pickled)
            pickled.seek(0)
            planner.load_bytes(item, pickled)
        self.version = version
        if self._is_alone:
            self.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _as_one_chunk(entry: Entry) -> STORAGE_TYPES:
    if entry.dtype is None:
        return BytesStorageMetadata()
    shape = torch.Size(entry.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    return TensorStorageMetadata(TensorProperties(dtype=entry.dtype), shape, [chunk])
