"""Checks that a download fits the `out` of a fetch, and finds the place of each of its parts."""

from collections.abc import Iterator, Mapping, MutableMapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from tdserve._codec._inputs import Path, key_of, unwrap
from tdserve._codec._outline import Branch, Dense, Jagged, Node, NonTensor, Stack
from tdserve._codec._outputs import content_of


class Place(NamedTuple):
    """Names one tensor of `out`."""

    path: Path
    members: tuple[int, ...]  # Its position in each lazy stack above it.


class Target(NamedTuple):
    place: Place
    tensor: torch.Tensor  # Detached. All or part of what is at `place`, with the source's shape.
    source: Dense


def targets_in(
    out: Any, fetched: Node, path: Path = (), members: tuple[int, ...] = ()
) -> Iterator[Target]:
    """Raises KeyError or RuntimeError on reaching something that does not fit. Changes nothing."""
    assert isinstance(fetched, Branch | Stack)
    holder = unwrap(out)
    if isinstance(holder, LazyStackedTensorDict):
        dim, count = holder.stack_dim, len(holder.tensordicts)
        if dim >= len(fetched.shape) or count != fetched.shape[dim]:
            raise RuntimeError(
                f"out has batch size {holder.batch_size}, not {torch.Size(fetched.shape)}"
            )
        for index, part in enumerate(fetched.unbind(dim)):
            yield from targets_in(holder.tensordicts[index], part, path, (*members, index))
        return
    for name, source in fetched.entries.items():
        place = Place((*path, name), members)
        target = holder.get(name) if isinstance(holder, Mapping | TensorDictBase) else None
        kind = _kind_of(source, place)
        if kind is NonTensor:
            _check_takes_non_tensor(holder, target, source, place)
        elif target is None:
            raise KeyError(f"key {key_of(place.path)!r} is not in out")
        elif kind is Branch:
            yield from targets_in(target, source, *place)
        elif isinstance(source, Jagged):
            yield Target(place, _values_of(target, source, place), source.values)
        else:
            dtype = _dtype_of(source, place)
            is_dense = isinstance(target, torch.Tensor) and not target.is_nested
            if not is_dense or target.dtype != dtype or target.shape != tuple(source.shape):
                expected = f"{dtype} of shape {list(source.shape)}"
                raise _refusal(place, f"out holds {_form_of(target)}, expected {expected}")
            yield from _split_like(source, _writable(target, place), place)


def set_non_tensors(out: Any, fetched: Any) -> None:
    """`fetched` is a download without its tensors, which `targets_in` has accepted."""
    holder = unwrap(out)
    if isinstance(holder, LazyStackedTensorDict):
        for member, part in zip(holder.tensordicts, fetched.unbind(holder.stack_dim), strict=True):
            set_non_tensors(member, part)
        return
    for name, source in fetched.items():
        if not isinstance(source, NonTensorData | NonTensorStack):
            set_non_tensors(holder.get(name), source)
        elif isinstance(out, dict):
            out[name] = content_of(source)
        else:  # `holder` is only a copy of a tensorclass's tensordict.
            (out if holder is out else out._tensordict)[name] = source


def _kind_of(source: Node, place: Place) -> type:
    """Returns the class of what stacking a Stack's members would give, or the node's own."""
    if not isinstance(source, Stack):
        return type(source)
    kinds = {_kind_of(member, place) for member in source.members} or {Branch}
    if len(kinds) > 1 or Jagged in kinds:
        raise _refusal(place, "the members cannot be stacked, so out must be a lazy stack too")
    return kinds.pop()


def _dtype_of(source: Node, place: Place) -> torch.dtype:
    """Members of a lazy stack that fill one tensor are promoted, as by `torch.stack`."""
    if isinstance(source, Dense):
        return source.dtype
    assert isinstance(source, Stack)
    if any(member.shape != source.members[0].shape for member in source.members):
        raise _refusal(place, "the members differ in shape, so out must be a lazy stack too")
    return reduce(torch.promote_types, {_dtype_of(member, place) for member in source.members})


def _split_like(source: Node, tensor: torch.Tensor, place: Place) -> Iterator[Target]:
    if isinstance(source, Dense):
        yield Target(place, tensor, source)
        return
    assert isinstance(source, Stack)
    for member, part in zip(source.members, tensor.unbind(source.dim), strict=True):
        yield from _split_like(member, part, place)


def _check_takes_non_tensor(holder: Any, target: Any, source: Node, place: Place) -> None:
    is_writable = isinstance(holder, MutableMapping) and not getattr(holder, "is_locked", False)
    if not is_writable or isinstance(target, torch.Tensor):
        raise _refusal(place, "out cannot take non-tensor data there")
    if isinstance(holder, TensorDictBase) and not getattr(source, "is_shared", False):
        size = torch.Size(source.shape)
        if size[: holder.batch_dims] != holder.batch_size:
            raise _refusal(place, f"out has batch size {holder.batch_size}, not {size}")


def _values_of(target: Any, source: Jagged, place: Place) -> torch.Tensor:
    if not _has_the_offsets_of(target, source):  # Which spares making a tensor of every row.
        expected = f"{source.values.dtype} of shape {[row.shape for row in source.rows()]}"
        if _form_of(target) != expected or not target.is_nested:
            raise _refusal(place, f"out holds {_form_of(target)}, expected {expected}")
    values = target.values()
    if values.shape != tuple(source.values.shape):
        raise _refusal(place, "out holds a nested tensor whose rows are not packed as the fetched")
    return _writable(values, place)


def _has_the_offsets_of(target: Any, source: Jagged) -> bool:
    return (
        isinstance(target, torch.Tensor)
        and target.layout == torch.jagged
        and target.dtype == source.values.dtype
        and [size if isinstance(size, int) else -1 for size in target.shape] == source.shape
        and target.lengths() is None  # type: ignore[attr-defined]
        and torch.equal(target.offsets().to("cpu", torch.int64), source.offsets)  # type: ignore[attr-defined]
    )


def _writable(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise _refusal(place, "out holds a sparse tensor, which cannot be filled")
    strides = tensor.stride()
    if 0 in strides and any(
        stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True)
    ):
        raise _refusal(place, "out holds an expanded tensor, which cannot be filled")
    return tensor.detach()


def _form_of(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    shapes = (
        [list(row.shape) for row in tensor.unbind()] if tensor.is_nested else list(tensor.shape)
    )
    return f"{tensor.dtype} of shape {shapes}"


def _refusal(place: Place, problem: str) -> RuntimeError:
    return RuntimeError(f"key {key_of(place.path)!r}: {problem}")
