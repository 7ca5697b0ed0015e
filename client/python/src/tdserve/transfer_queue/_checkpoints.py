"""All partitions to and from one file, which verl keeps beside each checkpoint of its model.

The server's own checkpoint cannot serve: it is one moment's, holds every name, and is only read
when the server starts.

The file is a ZIP archive, for its checksums. "manifest.json" lists the partitions and their
batches, each of which is some keys that have the same fields. For the partition numbered P:

    P/tags          for each key, oldest first: the key, a list of its tags' names, and each value
    P/B/F.outlines  the offsets and outlines of field number F in batch number B; see `_fields`
    P/B/F.bytes     its bytes

A batch may also have keys that are not in P/tags, which were cleared during the save.

Tags and outlines are `NonTensorList` messages, in which each value is an item of its own: nested
any deeper, one that a put had accepted could pass the limit on nesting. Nothing is pickled.
"""

import json
import os
import sys
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tdserve._codec import _non_tensor
from tdserve.transfer_queue import _session
from tdserve.transfer_queue._fields import PackedField
from tdserve.transfer_queue._partitions import Partitions, Tag, checked_name
from tdserve.transfer_queue._values import Packer, tensor_of, value_of

_FILE = "partitions.zip"
_MANIFEST = "manifest.json"
_VERSION = 1
# Bounds the memory that a batch takes, here and on the server. A row may have many pictures.
_KEYS_PER_BATCH = 64


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    *,
    include_storage: bool = True,
    metadata: dict[str, Any] | None = None,
) -> None:
    """Saves every partition in a folder on this machine, replacing its last checkpoint at once.

    Others may write meanwhile. A partition's keys and tags are those of one moment, and the fields
    are read after that. Keys that are cleared meanwhile are left out, all of a clear or none.

    Args:
        checkpoint_dir: The folder, which is made if need be.
        include_storage: Ignored. The fields are always saved.
        metadata: JSON data for people to read, which goes into the file's manifest.

    Example:
        >>> meta = tq.kv_put("a", "train", tag={"status": "pending"})
        >>> tq.save_checkpoint("step_10", metadata={"global_steps": 10})
    """
    json.dumps(metadata)  # Fails before the long part.
    partitions = _session.partitions()
    folder = Path(checkpoint_dir)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{_FILE}.{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                saved = [
                    _save_partition(partitions, partition, archive, number)
                    for number, partition in enumerate(partitions.names())
                ]
                manifest = {"version": _VERSION, "metadata": metadata or {}, "partitions": saved}
                archive.writestr(_MANIFEST, json.dumps(manifest))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / _FILE)
        _sync_folder(folder)
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """verl takes a missing checkpoint for an empty one, so the rename must outlast a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _save_partition(
    partitions: Partitions, partition: str, archive: zipfile.ZipFile, number: int
) -> dict[str, Any]:
    tags = partitions.tags(partition) or {}
    batches: list[dict[str, list[str]]] = []
    for keys, fields in _batches_of(partitions, partition, list(tags)):
        for index, field in enumerate(fields.values()):
            stem = f"{number}/{len(batches)}/{index}"
            archive.writestr(
                f"{stem}.outlines", _non_tensor.encode([field.offsets, *field.outlines])
            )
            archive.writestr(f"{stem}.bytes", field.data.numpy().tobytes())
        batches.append({"keys": keys, "fields": list(fields)})
    saved = {key for batch in batches for key in batch["keys"]}
    # Or a clear between two reads could save a finished prompt without its trajectories.
    saved.intersection_update(partitions.tags(partition) or ())
    items = _items_of({key: tag for key, tag in tags.items() if key in saved})
    archive.writestr(f"{number}/tags", _non_tensor.encode(items))
    return {"id": partition, "batches": batches}


def _items_of(tags: dict[str, Tag]) -> Iterator[Any]:
    for key, tag in tags.items():
        yield from (key, list(tag))
        yield from map(Packer(sys.maxsize).outline_of, tag.values())


def _tags_of(archive: zipfile.ZipFile, number: int) -> dict[str, Tag]:
    """Undoes `_items_of`."""
    no_bytes = tensor_of(b"")
    items = iter(_non_tensor.decode(archive.read(f"{number}/tags")))
    return {
        key: {checked_name("tag", name): value_of(next(items), no_bytes) for name in next(items)}
        for key in items
    }


def _batches_of(
    partitions: Partitions, partition: str, keys: list[str]
) -> Iterator[tuple[list[str], dict[str, PackedField]]]:
    pending = [keys[at : at + _KEYS_PER_BATCH] for at in range(0, len(keys), _KEYS_PER_BATCH)]
    while pending:
        alike = defaultdict(list)
        for key, names in partitions.field_names(partition, pending.pop()).items():
            alike[names].append(key)
        for names, group in alike.items():
            try:
                fields = partitions.read(partition, group, names)
            except KeyError:  # One has just been cleared, so look at them again.
                pending.append(group)
            else:
                yield group, fields


def load_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> None:
    """Replaces all partitions with those that `save_checkpoint` saved. Nobody may write meanwhile.

    It takes many commits. If one fails, as for lack of memory, the partitions are incomplete until
    a load succeeds.

    Raises:
        FileNotFoundError: The folder has no such checkpoint. TransferQueue's own cannot be read.
        ValueError: The file is damaged or of a newer format. Nothing has been changed.

    Example:
        >>> meta = tq.kv_put("a", "train", tag={"status": "pending"})
        >>> tq.save_checkpoint("step_10")
        >>> tq.kv_clear("a", "train")
        >>> tq.load_checkpoint("step_10")
        >>> tq.kv_list()
        {'train': {'a': {'status': 'pending'}}}
    """
    path = Path(checkpoint_dir) / _FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no {path}; a checkpoint that TransferQueue itself saved cannot be loaded"
        )
    with path.open("rb") as file:  # Once, so that what is loaded is what was checked.
        manifest = _checked_manifest(file)
        partitions = _session.partitions()
        partitions.delete_all()
        with zipfile.ZipFile(file) as archive:
            for number, saved in enumerate(manifest["partitions"]):
                _load_partition(partitions, saved, archive, number)


def _checked_manifest(file: BinaryIO) -> Any:
    """Reads all that a load will, so that damage shows before anything is deleted."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:  # It could expand to any size.
                    raise ValueError(f"{member.filename} is compressed, which a save never does")
            manifest = json.loads(archive.read(_MANIFEST))  # Each read tests a checksum.
            if (version := manifest["version"]) == _VERSION:
                for number, saved in enumerate(manifest["partitions"]):
                    _check_partition(saved, archive, number)
    except Exception as error:  # A damaged header can make zipfile raise nearly any kind.
        raise ValueError(f"{file.name} is damaged: {error!r}") from error
    if version != _VERSION:
        raise ValueError(f"{file.name} has the format {version}; upgrade tdserve")
    return manifest


def _check_partition(saved: dict[str, Any], archive: zipfile.ZipFile, number: int) -> None:
    keys = [key for keys, _ in _saved_batches(saved, archive, number) for key in keys]
    if not all(isinstance(text, str) for text in [saved["id"], *keys]):
        raise ValueError(f"the id or a key of partition {number} is no string")
    if len(set(keys)) < len(keys) or not _tags_of(archive, number).keys() <= set(keys):
        raise ValueError(f"the batches of partition {number} do not have each of its keys once")


def _saved_batches(
    saved: dict[str, Any], archive: zipfile.ZipFile, number: int
) -> Iterator[tuple[list[str], dict[str, PackedField]]]:
    for position, batch in enumerate(saved["batches"]):
        keys, fields = batch["keys"], {}
        for index, name in enumerate(batch["fields"]):
            stem = f"{number}/{position}/{index}"
            offsets, *outlines = _non_tensor.decode(archive.read(f"{stem}.outlines"))
            data = tensor_of(archive.read(f"{stem}.bytes"))
            has_each_row = len(keys) == len(outlines) == len(offsets) - 1
            has_each_byte = (offsets[0], offsets[-1]) == (0, len(data))
            if not (has_each_row and has_each_byte and offsets == sorted(offsets)):
                raise ValueError(f"the keys, outlines and bytes of {stem} do not fit each other")
            fields[checked_name("field", name)] = PackedField(outlines, data, offsets)
        yield keys, fields


def _load_partition(
    partitions: Partitions, saved: dict[str, Any], archive: zipfile.ZipFile, number: int
) -> None:
    tags = _tags_of(archive, number)
    if tags:  # First and all at once, which restores the order of the keys.
        partitions.write(saved["id"], list(tags), {}, list(tags.values()))
    for keys, fields in _saved_batches(saved, archive, number):
        partitions.write_to_present(saved["id"], keys, fields)
