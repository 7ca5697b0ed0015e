"""The methods of Client for published weights.

They import `torch.distributed.checkpoint` only when they are called, because that takes a second.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tdserve._codec._targets import Fit
from tdserve._transport._connection import Connection
from tdserve._weights._catalog import Catalog, WeightsVersion

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.checkpoint.stateful import Stateful


class WeightsCalls:
    _connections: dict[str, Connection]

    def publish(
        self,
        name: str,
        state_dict: Mapping[str, Any] | Stateful,
        *,
        keep: int = 2,
        on_host: bool = False,
        durable: bool = True,
        lease: float = 30,
        process_group: ProcessGroup | None = None,
        no_dist: bool = False,
    ) -> int:
        """Stores `state_dict` as the newest version of `name`, over all servers, and returns that.

        If `torch.distributed` is initialised, every rank calls it, and all succeed or all fail.
        Readers see the last version until this one is whole.

        Args:
            name: As for `put`. `list`, `delete` and `in` work on weights too.
            state_dict: Tensors, DTensors and plain values, perhaps in nested dicts and lists; or
                a module or an optimizer. What several ranks have as a plain tensor is taken from
                the first of them.
            keep: How many versions stay, from 1 to 1,000. The servers need room for one more.
            on_host: Keep the tensors in the servers' host memory instead of on their devices.
            durable: If False, they are left out of logs and checkpoints, and end with the servers.
            lease: If the publisher dies, what it has uploaded goes after this many seconds.
            process_group: The ranks that call it. By default, all.
            no_dist: This process calls it alone, and has whole tensors.

        Raises:
            TypeError: A value cannot be sent, or `name` holds a tensordict or a queue.
            ValueError: No rank has anything to publish.
            RuntimeError: The ranks disagree on a key's shape, or lack some of its shards.
            VersionConflictError: Another publisher has started since, and so wins.

        Example:
            >>> version = client.publish("policy", torch.nn.Linear(4, 2).state_dict())
            >>> version == client.versions("policy")[-1].version
            True
        """
        from tdserve._weights import _sync, _writer

        writer = _writer.Writer(
            self, name, keep=keep, lease=lease, on_host=on_host, durable=durable
        )
        return _sync.publish(state_dict, writer, process_group, no_dist)

    def load(
        self,
        name: str,
        state_dict: Mapping[str, Any] | Stateful,
        *,
        newer_than: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
        cast: bool = False,
        allow_extra: bool = False,
        allow_missing: bool = False,
        process_group: ProcessGroup | None = None,
        no_dist: bool = False,
    ) -> int:
        """Writes the newest version of `name` into the tensors of `state_dict`, and returns that.

        It waits if there is none yet. If `torch.distributed` is initialised, every rank calls it,
        gets the same version, and downloads only its own shards, however the publisher's were cut.
        Every rank's keys, shapes and dtypes are checked before any writes a byte.

        Args:
            name: What was published.
            state_dict: As for `publish`. Values that are no tensors are replaced, so pass an
                optimizer itself: its `state_dict()` has only a copy of the learning rate.
            newer_than: Wait for a version above this one.
            version: Load this version instead, and do not wait.
            timeout: The most seconds to wait. By default there is no limit.
            cast: Allow other dtypes, as far as `torch.can_cast` does.
            allow_extra: Skip published keys that no rank has.
            allow_missing: Leave entries that were not published as they are.
            process_group: The ranks that call it. By default, all.
            no_dist: This process calls it alone.

        Raises:
            KeyError: One side lacks a key of the other.
            RuntimeError: A shape or dtype differs, or a tensor, such as a meta one, has no memory.
            DeadlineExceededError: `timeout` has passed. It is a TimeoutError.
            NameNotFoundError: `version` is not kept, or a server has lost a part of it.
            TypeError: `name` holds a tensordict or a queue.
            VersionConflictError: A version with other keys, shapes or dtypes came during the call.

        Example:
            >>> published = client.publish("policy", {"bias": torch.ones(2)})
            >>> state = {"bias": torch.zeros(2, dtype=torch.bfloat16)}
            >>> client.load("policy", state, cast=True, timeout=30) == published
            True
            >>> state
            {'bias': tensor([1., 1.], dtype=torch.bfloat16)}
        """
        from tdserve._weights import _reader, _sync

        reader = _reader.Reader(self, name, newer_than=newer_than, version=version, timeout=timeout)
        fit = Fit(cast=cast, allow_extra=allow_extra)
        return _sync.load(state_dict, reader, fit, allow_missing, process_group, no_dist)

    def versions(self, name: str) -> list[WeightsVersion]:
        """Returns the versions of published weights that are kept, oldest first.

        Raises:
            NameNotFoundError: There is no such name.
            TypeError: `name` holds a tensordict or a queue.

        Example:
            >>> published = [client.publish("policy", {"step": step}, keep=2) for step in range(3)]
            >>> [kept.version for kept in client.versions("policy")] == published[1:]
            True
        """
        manifest = Catalog(self._connections, name).read_manifest()
        return [listed.summary() for listed in manifest.versions]
