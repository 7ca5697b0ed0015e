"""A version on its way to being published, as the rank that coordinates it sees it."""

import contextlib
import threading
import time
from typing import Any

from tdserve._errors import Error, NameNotFoundError, ResourceExhaustedError, VersionConflictError
from tdserve._proto import service as pb
from tdserve._transport._connection import to_ms
from tdserve._weights._catalog import Catalog, Listed, Manifest
from tdserve._weights._layout import Layout

_RENEWALS_PER_LEASE = 3


class Draft:
    """Parts are uploaded into `folder` with a time to live, which a thread here renews.

    Servers share no transaction, so `commit` first makes the parts last and then lists them. A
    publisher that dies in between leaves parts that only the next one removes. The other order
    could lose the parts of a version that readers have seen.
    """

    def __init__(self, catalog: Catalog, lease: float, durable: bool | None) -> None:
        self._catalog = catalog
        self._lease = lease
        self._durable = durable
        self._may_be_listed = False
        self._base = self._take_over()
        self.folder = catalog.new_folder(self._base.name_version)
        self._stopped = threading.Event()
        try:  # A part shows only once it has arrived, and a later publisher must see this one now.
            catalog.write_layout(self.folder, Layout({}), ttl_ms=to_ms(lease), durable=durable)
        except BaseException:
            self.close()
            raise
        self._renewer = threading.Thread(target=self._renew, name="tdserve-publish", daemon=True)
        self._renewer.start()

    def _take_over(self) -> Manifest:
        """Frees what earlier publishers have left, since this one may need the room."""
        catalog = self._catalog
        try:
            name_version, versions = catalog.read_manifest()
        except NameNotFoundError:
            name_version, versions = 0, []
        folders = tuple(listed.folder for listed in versions)
        left = [info.name for _, info in catalog.stored() if not info.name.startswith(folders)]
        # Their publisher may be alive. Rewriting the manifest makes its commit fail.
        if not name_version or any(catalog.base_of(name) >= name_version for name in left):
            durable = None if versions else self._durable  # This publish may yet fail.
            name_version = catalog.write_manifest(versions, name_version, durable)
        if left:
            catalog.remove_unlisted(name_version, versions)
        return Manifest(name_version, versions)

    def _renew(self) -> None:
        while not self._stopped.wait(min(self._lease / _RENEWALS_PER_LEASE, threading.TIMEOUT_MAX)):
            with contextlib.suppress(Error):  # If a part is lost for it, the commit says so.
                for _, info in self._catalog.stored(self.folder):
                    # With the version, a renewal that arrives after the commit is refused.
                    self._save(info.name, expected_version=info.version, ttl_ms=to_ms(self._lease))

    def _save(self, name: str, **options: Any) -> None:
        """Saving a name as itself copies nothing, and replaces its time to live."""
        handle = self._catalog.handle(name)
        request = pb.SaveAsRequest(view=handle.view, name=name, durable=self._durable, **options)
        handle.connection.unary(request, pb.SaveAsResponse)

    def stop_renewing(self) -> None:
        self._stopped.set()

    def commit(self, layout: Layout, tensor_bytes: int, keep: int) -> int:
        catalog = self._catalog
        self.stop_renewing()
        self._renewer.join()
        now_us = time.time_ns() // 1000
        new = Listed(None, self.folder, now_us, len(layout.entries), tensor_bytes)
        versions = [*self._base.versions, new][-keep:]
        try:
            for name in [*layout.parts, self.folder + "layout"]:
                self._save(name)
            catalog.write_layout(self.folder, layout, durable=self._durable)
            self._may_be_listed = True
            version = catalog.write_manifest(versions, self._base.name_version, self._durable)
        except (NameNotFoundError, VersionConflictError):
            self._may_be_listed = False
            raise VersionConflictError(
                f"nothing was published: another publisher has taken {catalog.name!r} over, it was "
                "deleted, or a part was lost because a server restarted or the lease ran out"
            ) from None
        except ResourceExhaustedError:
            self._may_be_listed = False
            raise
        with contextlib.suppress(Error):  # The version stands, and the next publish tries again.
            catalog.remove_unlisted(version, versions)
        return version

    def close(self) -> None:
        """Unless the version may have been committed, removes all of it that can be reached."""
        self.stop_renewing()
        if self._may_be_listed:
            return
        with contextlib.suppress(Error):
            self._catalog.remove(lambda name: name.startswith(self.folder))
        if not self._base.versions:
            name = self._catalog.name
            request = pb.DeleteRequest(name=name, expected_version=self._base.name_version)
            with contextlib.suppress(Error):
                self._catalog.handle(name).connection.unary(request, pb.DeleteResponse)
