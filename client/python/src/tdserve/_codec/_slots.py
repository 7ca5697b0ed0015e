"""The containers in the `out` of a fetch: how to look into them, and how to replace a value."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tensordict import NonTensorData, TensorDictBase

from tdserve._codec import _stacks
from tdserve._codec._inputs import Path, is_key, path_of
from tdserve._codec._outline import Node, NonTensor, Stack

# The values of a download's non-tensor entries, by each entry's position.
Values: TypeAlias = Mapping[int, Sequence[Any]]


class Slot(NamedTuple):
    """Where one value lies, or would lie."""

    holder: Any  # A dense tensordict, a mapping, a list or a tuple.
    key: Any

    @property
    def is_replaceable(self) -> bool:
        holder = self.holder.whole if isinstance(self.holder, _Prefixed) else self.holder
        is_locked = isinstance(holder, TensorDictBase) and holder.is_locked
        return isinstance(holder, (MutableMapping, list)) and not is_locked

    def get(self) -> Any:
        """Returns None if there is nothing."""
        holder, key = self
        if isinstance(holder, (list, tuple)):
            return holder[key]
        if not isinstance(holder, Mapping):
            return None
        value = holder.get(key)
        if value is None and not isinstance(holder, TensorDictBase):
            return _Prefixed(holder, (key,)) or None
        return value

    def set(self, value: Any) -> None:
        self.holder[self.key] = value

    def set_non_tensor(self, source: Node, values: Values) -> None:
        """A tensordict gets the library's entry, and any other holder what `td[key]` would give."""
        is_tensordict = isinstance(self.holder, TensorDictBase)
        if isinstance(source, NonTensor) and source.is_shared:
            value = values[source.entry][int(source.positions)]
            if is_tensordict:
                fits = tuple(source.shape[: self.holder.batch_dims]) == self.holder.batch_size
                shape = source.shape if fits else self.holder.batch_size
                value = NonTensorData(data=value, batch_size=shape)
        else:
            value = _nested_lists(source, values)
            if is_tensordict:
                shape = _stacks.regular_part(source.shape)
                value = _stacks.stack_of(iter(_stacks.flattened(value, len(shape))), shape)
        self.set(value)


class _Prefixed(MutableMapping[str, Any]):
    """The part of a dict whose keys are tuples that start with a prefix, as a nested dict."""

    def __init__(self, whole: Any, prefix: Path) -> None:
        if isinstance(whole, _Prefixed):
            whole, prefix = whole.whole, whole._prefix + prefix
        self.whole: Any = whole
        self._prefix: Path = prefix
        paths = ((path_of(key), key) for key in whole if isinstance(key, tuple) and is_key(key))
        self._keys = {path: key for path, key in paths if path[: len(prefix)] == prefix}

    def __getitem__(self, name: str) -> Any:
        return self.whole[self._keys[(*self._prefix, name)]]

    def __setitem__(self, name: str, value: Any) -> None:
        path = (*self._prefix, name)
        self.whole[self._keys.setdefault(path, path)] = value

    def __delitem__(self, name: str) -> None:
        del self.whole[self._keys.pop((*self._prefix, name))]

    def __iter__(self) -> Iterator[str]:
        depth = len(self._prefix)
        return iter({path[depth]: None for path in self._keys if len(path) > depth})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _nested_lists(source: Node, values: Values) -> Any:
    if isinstance(source, Stack):
        return [_nested_lists(row, values) for row in source.unbind(0)]
    assert isinstance(source, NonTensor)
    return _pick(values[source.entry], np.broadcast_to(source.positions, source.shape).tolist())


def _pick(values: Sequence[Any], positions: Any) -> Any:
    if isinstance(positions, list):
        return [_pick(values, position) for position in positions]
    return values[positions]
