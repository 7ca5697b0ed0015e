"""The lazy view of a remote tensordict's keys."""

from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from torch.nested._internal.nested_tensor import NestedTensor

from tdserve._codec._inputs import NestedKey, is_key, key_message, key_of
from tdserve._errors import CALL_FAILURES
from tdserve._handles._handle import Handle
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb

CLASSES: dict[value_pb.Kind, type] = {
    value_pb.KIND_TENSOR: torch.Tensor,
    value_pb.KIND_JAGGED_TENSOR: NestedTensor,
    value_pb.KIND_NON_TENSOR_DATA: NonTensorData,
    value_pb.KIND_NON_TENSOR_STACK: NonTensorStack,
    value_pb.KIND_TENSORDICT: TensorDict,
    value_pb.KIND_LAZY_STACK: LazyStackedTensorDict,
}
BRANCH_KINDS = (value_pb.KIND_TENSORDICT, value_pb.KIND_LAZY_STACK)


class KeysView(AbstractSet[NestedKey]):
    """The keys of a remote tensordict, from `RemoteTensorDict.keys`.

    It asks the server each time it is used, so it shows later changes, and raises NameNotFoundError
    if the name has gone. It compares and combines as a set does, with one call each time.

    Example:
        >>> remote = client.put("batch", {"a": 1})
        >>> keys = remote.keys()
        >>> remote["b"] = 2
        >>> keys
        KeysView(['a', 'b'])
        >>> keys == {"b", "a"}, keys - {"a"}
        (True, {'b'})
    """

    def __init__(
        self,
        handle: Handle,
        include_nested: bool,
        leaves_only: bool,
        is_leaf: Callable[[type], bool] | None,
        sort: bool,
    ) -> None:
        self._handle = handle
        self._sort = bool(sort)
        self._filter = pb.KeyFilter(
            include_nested=bool(include_nested), leaves_only=bool(leaves_only)
        )
        if leaves_only and is_leaf is not None:
            kinds = [kind for kind, cls in CLASSES.items() if is_leaf(cls)]
            self._filter.leaf_kinds.CopyFrom(pb.KeyFilter.Kinds(kinds=kinds))

    def __iter__(self) -> Iterator[NestedKey]:
        """Downloads the keys. A top-level key is a string, and a nested one is a tuple.

        Example:
            >>> list(client.put("batch", {"next": {"reward": 1}}).keys(include_nested=True))
            [('next', 'reward'), 'next']
        """
        return _keys_in(self._handle.connection.collect(self._request(), pb.KeysResponse))

    def __len__(self) -> int:
        """Downloads the keys and counts them.

        Example:
            >>> len(client.put("batch", {"a": 1, "b": 2}).keys())
            2
        """
        return sum(1 for _ in self)

    def __contains__(self, key: Any) -> bool:
        """Tests for one key, in one small call however many keys there are.

        Raises:
            TypeError: `key` is not a string or a non-empty tuple of strings.

        Example:
            >>> "a" in client.put("batch", {"a": 1}).keys()
            True
        """
        if not is_key(key):
            raise TypeError(f"a key is a string or a non-empty tuple of strings, got {key!r}")
        request = pb.ContainsKeyRequest(
            view=self._handle.view, filter=self._filter, key=key_message(key)
        )
        return self._handle.connection.unary(request, pb.ContainsKeyResponse).contains

    def isdisjoint(self, other: Iterable[Any]) -> bool:
        """Returns whether none of `other` is among the keys.

        Example:
            >>> client.put("batch", {"a": 1}).keys().isdisjoint(["b"])
            True
        """
        return set(self).isdisjoint(other)

    # The base class's operators would make a call for each key, and so could mix versions.

    def __eq__(self, other: object) -> bool:
        return set(self) == set(other) if isinstance(other, AbstractSet) else NotImplemented

    __hash__ = object.__hash__  # The keys may change, and so cannot decide it.

    def __le__(self, other: AbstractSet[Any]) -> bool:
        return set(self) <= set(other) if isinstance(other, AbstractSet) else NotImplemented

    def __lt__(self, other: AbstractSet[Any]) -> bool:
        return set(self) < set(other) if isinstance(other, AbstractSet) else NotImplemented

    def __ge__(self, other: AbstractSet[Any]) -> bool:
        return set(self) >= set(other) if isinstance(other, AbstractSet) else NotImplemented

    def __gt__(self, other: AbstractSet[Any]) -> bool:
        return set(self) > set(other) if isinstance(other, AbstractSet) else NotImplemented

    def __and__(self, other: Iterable[Any]) -> set[Any]:
        return set(self) & set(other)

    def __or__(self, other: Iterable[Any]) -> set[Any]:
        return set(self) | set(other)

    def __xor__(self, other: Iterable[Any]) -> set[Any]:
        return set(self) ^ set(other)

    def __sub__(self, other: Iterable[Any]) -> set[Any]:
        return set(self) - set(other)

    def __rsub__(self, other: Iterable[Any]) -> set[Any]:
        return set(other) - set(self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __repr__(self) -> str:
        try:
            replies = self._handle.connection.glance(self._request(), pb.KeysResponse)
        except CALL_FAILURES as error:
            return f"KeysView(error={error!r})"
        return f"KeysView({list(_keys_in(replies))})"

    def _request(self) -> pb.KeysRequest:
        return pb.KeysRequest(view=self._handle.view, filter=self._filter, sort=self._sort)


def _keys_in(replies: Iterable[pb.KeysResponse]) -> Iterator[NestedKey]:
    return (key_of(key.parts) for reply in replies for key in reply.keys)
