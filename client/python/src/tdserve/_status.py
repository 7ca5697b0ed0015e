"""What a server reports about itself."""

from dataclasses import dataclass

from tdserve._proto import service as pb


@dataclass(frozen=True)
class MemoryUse:
    """The memory budget of one device, from `ServerStatus.memory`.

    Attributes:
        device: The device, as torch names it.
        used_bytes: What names, results, uploads under way and old versions still being read hold.
        max_bytes: The budget. Writes may fill seven eighths of it.
        name_bytes: The part of `used_bytes` that names hold. It is 0 without `with_holders`.
        result_bytes: The part that only results hold. It is 0 without `with_holders`.

    Example:
        >>> use = client.status().memory[0]
        >>> use.used_bytes < use.max_bytes
        True
    """

    device: str
    used_bytes: int
    max_bytes: int
    name_bytes: int
    result_bytes: int


@dataclass(frozen=True)
class ServerStatus:
    """What `Client.status` returns.

    Attributes:
        server_version: The server's release.
        memory: The budget of the server's device and then, if that is a GPU, of its host.
        metadata_bytes: An estimate of the memory that keys, shapes and non-tensor data take.
        max_metadata_bytes: The budget for those.
        name_count: How many names are stored.
        result_count: How many results are alive.
        waiter_count: How many calls are waiting for rows, a version or room.
        upload_count: How many uploads are under way.
        download_count: How many downloads are under way.
        largest_names: The bytes that each of the largest names holds. It is empty without
            `with_holders`.
        checkpoint_age: Seconds since the last checkpoint, or None without a data folder.
        checkpoint_error: Why the last checkpoint failed, or "" if it did not.
        reserved_bytes: The GPU memory that the allocator holds, in use or kept for reuse.
        durability: The server's `--durability`, or "" without a data folder.
        log_bytes: The size of the write-ahead log.
        log_error: Why the log has refused the last write or refuses all, or "" if it has not.

    Example:
        >>> status = client.status()
        >>> status.name_count, status.checkpoint_age
        (0, None)
    """

    server_version: str
    memory: tuple[MemoryUse, ...]
    metadata_bytes: int
    max_metadata_bytes: int
    name_count: int
    result_count: int
    waiter_count: int
    upload_count: int
    download_count: int
    largest_names: dict[str, int]
    checkpoint_age: float | None
    checkpoint_error: str
    reserved_bytes: int = 0
    durability: str = ""
    log_bytes: int = 0
    log_error: str = ""


@dataclass(frozen=True)
class Checkpointed:
    """What `Client.checkpoint` has saved, summed over the client's servers.

    Attributes:
        name_count: How many names the checkpoint holds.
        written_bytes: The size of the files that had to be written.

    Example:
        >>> with tdserve.local_server(data_dir="saved") as server:
        ...     tdserve.connect(server.address).checkpoint().name_count
        0
    """

    name_count: int
    written_bytes: int


def status_of(reply: pb.GetStatusResponse) -> ServerStatus:
    return ServerStatus(
        server_version=reply.server_version,
        memory=tuple(
            MemoryUse(use.device, use.used_bytes, use.max_bytes, use.name_bytes, use.result_bytes)
            for use in reply.memory
        ),
        metadata_bytes=reply.metadata_bytes,
        max_metadata_bytes=reply.max_metadata_bytes,
        name_count=reply.name_count,
        result_count=reply.result_count,
        waiter_count=reply.waiter_count,
        upload_count=reply.upload_count,
        download_count=reply.download_count,
        largest_names={holder.name: holder.held_bytes for holder in reply.largest_names},
        checkpoint_age=reply.checkpoint_age_ms / 1000
        if reply.HasField("checkpoint_age_ms")
        else None,
        checkpoint_error=reply.checkpoint_error,
        reserved_bytes=reply.reserved_bytes,
        durability=reply.durability,
        log_bytes=reply.log_bytes,
        log_error=reply.log_error,
    )
