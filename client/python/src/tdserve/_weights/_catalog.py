"""The names that hold one set of weights: its manifest, and each version's layout and parts.

A version exists exactly when the manifest lists it. Its names lie in a folder that begins with the
*base*: the version of the manifest that its publisher read, and expects when it commits. So once
the manifest has moved past a base, a folder of that base which it does not list never will be
listed, and can be removed without asking anyone. docs/weights.md has the format.
"""

import contextlib
import itertools
import json
import math
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeVar

import torch

from tdserve._codec._encode import Encoded
from tdserve._codec._inputs import as_tensordict, key_message
from tdserve._errors import DeadlineExceededError, Error, NameNotFoundError
from tdserve._handles._handle import Handle
from tdserve._proto import service as pb
from tdserve._transport._connection import Connection
from tdserve._transport._placement import owner_of
from tdserve._weights._layout import Layout

_FORMAT = 1
_RESERVED = ".weights/"
_MANIFEST_KEY = "weights_manifest"
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "{": "%7B"})  # A brace would start a {tag}.
_NAMES_PER_PAGE = 64

_T = TypeVar("_T")


@dataclass(frozen=True)
class WeightsVersion:
    """One of the versions that published weights keep, from `Client.versions`.

    Attributes:
        version: What `publish` returned.
        published: When, by the publisher's clock.
        key_count: The number of entries in the state dict.
        tensor_bytes: The size of its tensors, with tied ones once.

    Example:
        >>> version = client.publish("policy", {"bias": torch.zeros(2)})
        >>> client.versions("policy")[-1].tensor_bytes
        8
    """

    version: int
    published: datetime
    key_count: int
    tensor_bytes: int


class Listed(NamedTuple):
    """A version in the manifest."""

    version: int | None  # None, as stored, if it is that of the manifest itself.
    folder: str
    published_unix_us: int
    key_count: int
    tensor_bytes: int

    def summary(self) -> WeightsVersion:
        assert self.version is not None
        published = datetime.fromtimestamp(self.published_unix_us / 1e6, timezone.utc)
        return WeightsVersion(self.version, published, self.key_count, self.tensor_bytes)


class Manifest(NamedTuple):
    name_version: int
    versions: list[Listed]  # Oldest first.


class Catalog:
    def __init__(self, connections: Mapping[str, Connection], name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, got {name!r}")
        if name.startswith(_RESERVED):
            raise ValueError(f"names that start with {_RESERVED!r} are the parts of weights")
        self.name = name
        self.connections = connections
        self._prefix = f"{_RESERVED}{name.translate(_ESCAPES)}/"

    def handle(self, name: str) -> Handle:
        connection = self.connections[owner_of(name, tuple(self.connections))]
        return Handle(connection, pb.View(name=name))

    def new_folder(self, base: int) -> str:
        return f"{self._prefix}{base}-{uuid.uuid4().hex[:12]}/"

    def part_names(self, folder: str, rank: int) -> list[str]:
        """Returns a name for each server, with a tag that makes it belong there."""
        addresses = tuple(self.connections)
        tags: dict[str, int] = {}
        for tag in itertools.takewhile(lambda _: len(tags) < len(addresses), itertools.count()):
            tags.setdefault(owner_of(str(tag), addresses), tag)
        return [f"{folder}rank{rank}-{{{tags[address]}}}" for address in sorted(addresses)]

    def read_manifest(self) -> Manifest:
        """Raises NameNotFoundError, or TypeError for another kind of name."""
        handle = self.handle(self.name)
        if not handle.stat().is_weights:
            raise TypeError(f"{self.name!r} is a tensordict or a queue, and not published weights")
        with self._parsing():
            name_version, content = _read_json(handle, _MANIFEST_KEY)
            if content["format"] != _FORMAT:
                raise Error(f"{self.name!r} was published by a later release of tdserve")
            listed = [Listed(**item) for item in content["versions"]]
        return Manifest(
            name_version, [item._replace(version=item.version or name_version) for item in listed]
        )

    def write_manifest(
        self, versions: Sequence[Listed], expected_version: int, durable: bool | None
    ) -> int:
        request = pb.PutRequest(
            name=self.name,
            expected_version=expected_version,
            metadata={"tdserve.weights": ""},
            durable=durable,
        )
        content = {"format": _FORMAT, "versions": [listed._asdict() for listed in versions]}
        return self._write_json(request, _MANIFEST_KEY, content)

    def read_layout(self, folder: str) -> Layout:
        with self._parsing():
            return Layout.from_json(_read_json(self.handle(folder + "layout"), "layout")[1])

    def write_layout(self, folder: str, layout: Layout, **options: Any) -> None:
        request = pb.PutRequest(name=folder + "layout", **options)
        self._write_json(request, "layout", layout.to_json())

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise Error(f"the weights {self.name!r} cannot be read: {error!r}") from error

    def _write_json(self, request: pb.PutRequest, key: str, content: Any) -> int:
        text = bytearray(json.dumps(content, separators=(",", ":")), "ascii")
        value = Encoded(as_tensordict({key: torch.frombuffer(text, dtype=torch.uint8)}))
        request.placement = pb.PLACEMENT_HOST
        return self.handle(request.name).connection.upload(request, value, pb.PutResponse).version

    def open_version(
        self,
        use: Callable[[Listed], _T],
        *,
        version: int | None,
        newer_than: int,
        timeout: float | None,
    ) -> _T:
        """Finds a version and has `use` read its names, which a publisher may drop meanwhile."""
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)

        def find() -> Listed:
            return self._await(newer_than, give_up) if version is None else self._find(version)

        wanted = find()
        while True:
            try:
                return use(wanted)
            except NameNotFoundError as error:
                tried, wanted = wanted, find()
                if wanted.folder == tried.folder:
                    raise NameNotFoundError(
                        f"version {wanted.version} of {self.name!r} lacks a part: a server has "
                        f"lost it, or the publisher listed other servers ({error.args[0]})"
                    ) from None

    def _find(self, version: int) -> Listed:
        kept = {listed.version: listed for listed in self.read_manifest().versions}
        if version not in kept:
            raise NameNotFoundError(f"{self.name!r} has no version {version}; it keeps {[*kept]}")
        return kept[version]

    def _await(self, newer_than: int, give_up: float) -> Listed:
        handle = self.handle(self.name)
        while True:  # Not every write of the manifest adds a version.
            seen = 0
            with contextlib.suppress(NameNotFoundError):
                seen, versions = self.read_manifest()
                if versions and (versions[-1].version or 0) > newer_than:
                    return versions[-1]
            request = pb.WaitRequest(name=self.name, newer_than=seen)
            left = max(give_up - time.monotonic(), 0)
            try:
                handle.to_result(handle.connection.wait(request, left, pb.WaitResponse).result)
            except DeadlineExceededError as error:
                if seen:
                    raise
                raise DeadlineExceededError(
                    f"{self.name!r} is not published, or its publisher lists other servers "
                    f"({error})"
                ) from None

    def stored(self, folder: str = "") -> Iterator[tuple[Connection, pb.TensorDictInfo]]:
        """Yields the names in one folder, or in all, as they lie on the servers."""
        for connection in self.connections.values():
            for info in _names_under(connection, folder or self._prefix):
                yield connection, info

    def base_of(self, stored_name: str) -> int:
        digits = stored_name.removeprefix(self._prefix).partition("-")[0]
        return int(digits) if digits.isascii() and digits.isdigit() else 0

    def remove_unlisted(self, name_version: int, listed: Collection[Listed]) -> None:
        """Removes the folders that a manifest of this version has ruled out."""
        folders = tuple(item.folder for item in listed)
        self.remove(lambda name: self.base_of(name) < name_version and not name.startswith(folders))

    def remove_after_delete(self, last_version: int) -> None:
        try:
            self.remove_unlisted(last_version + 1, [])
        except Error as error:
            raise type(error)(
                f"{self.name!r} is deleted, but some of its parts are left; delete the names that "
                f"start with {self._prefix!r} ({error})"
            ) from error

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        """A server that fails does not keep the others from freeing their memory."""
        failures = []
        for connection in self.connections.values():
            try:
                for info in _names_under(connection, self._prefix):
                    if is_unwanted(info.name):
                        with contextlib.suppress(NameNotFoundError):
                            connection.unary(pb.DeleteRequest(name=info.name), pb.DeleteResponse)
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]


def _names_under(connection: Connection, prefix: str) -> Iterator[pb.TensorDictInfo]:
    after = prefix  # A page starts after its token, in byte order.
    while after:
        request = pb.ListRequest(page_size=_NAMES_PER_PAGE, page_token=after)
        page = connection.unary(request, pb.ListResponse)
        for info in page.tensordicts:
            if not info.name.startswith(prefix):
                return
            yield info
        after = page.next_page_token


def _read_json(handle: Handle, key: str) -> tuple[int, Any]:
    """Returns the name's version, and the JSON in one of its tensors."""
    versions: list[int] = []
    request = pb.GetRequest(view=handle.view, key=key_message(key))
    text = handle.download(
        request, pb.GetResponse, "cpu", lambda first: versions.append(first.version)
    )
    if not isinstance(text, torch.Tensor):
        raise Error(f"{handle.name!r} has been overwritten, and has no tensor {key!r}")
    return versions[-1], json.loads(text.numpy().tobytes())
