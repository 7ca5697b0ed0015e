"""What a server reports about itself."""

from dataclasses import dataclass

from tdserve._proto import service as pb


@dataclass(frozen=True)
class MemoryUse:
    device: str
    used_bytes: int
    max_bytes: int
    # With holders only: the parts of `used_bytes` that names hold, and that only results do.
    name_bytes: int
    result_bytes: int


@dataclass(frozen=True)
class ServerStatus:
    server_version: str
    memory: tuple[MemoryUse, ...]  # The server's device first.
    metadata_bytes: int  # Keys, shapes and non-tensor data.
    max_metadata_bytes: int
    name_count: int
    result_count: int
    waiter_count: int
    upload_count: int
    download_count: int
    largest_names: dict[str, int]  # With holders only: the bytes that each holds.
    checkpoint_age: float | None  # In seconds; None without a data folder.
    checkpoint_error: str  # Empty unless the last one failed.
    # What the allocator holds of the accelerator: in use, or freed and kept for reuse.
    reserved_bytes: int = 0


@dataclass(frozen=True)
class Checkpointed:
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
    )
