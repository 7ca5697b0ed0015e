"""Checks that a download fits the `out` of a fetch, and finds the place of each of its parts."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection

from tdserve._codec._arrays import NUMBER_KINDS, Array, tensor_of_array, torch_can_view
from tdserve._codec._inputs import Path, at_key, key_of
from tdserve._codec._outline import Branch, Dense, Jagged, Node, NonTensor, Stack
from tdserve._codec._slots import Slot, Values
from tdserve._codec._staging import FOR_SHARDED, has_memory, is_sharded, is_wrapper
from tdserve._codec._tensorclasses import has_fields

_NUMBERS = (int, float, np.number, np.bool_)


class Place(NamedTuple):
    """Names one tensor of `out`."""

    path: Path
    members: tuple[int, ...]  # Its position in each lazy stack or list above it.

    def member(self, index: int) -> "Place":
        return Place(self.path, (*self.members, index))


class Target(NamedTuple):
    place: Place
    tensor: torch.Tensor  # Detached. All or part of what is at `place`, with the source's shape.
    source: Dense


class Fit(NamedTuple):
    """The ways in which a destination may differ from what is downloaded into it."""

    cast: bool = False
    allow_extra: bool = False

    def accepts(self, stored: torch.dtype, target: torch.dtype) -> bool:
        if stored == target or not self.cast:
            return stored == target
        is_packed = getattr(torch, "float4_e2m1fn_x2", None) in (stored, target)  # No kernel casts.
        return not is_packed and torch.can_cast(stored, target)


class Plan:
    """All that a download will do to `out`. Making it changes nothing, and finds every misfit.

    Tensors and arrays are written in place. Everything else is replaced once they all have been.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._first_skipped: Place | None = None
        self.targets: list[Target] = []
        self.last_steps: list[Callable[[Values], object]] = []

    @classmethod
    def of(cls, out: Any, fetched: Node, fit: Fit) -> "Plan":
        """Raises KeyError or RuntimeError if something does not fit."""
        plan = cls(fit)
        plan._add_tensordict(out, fetched, Place((), ()))
        if plan._first_skipped and not plan.targets:
            key = key_of(plan._first_skipped.path)
            raise KeyError(f"out has none of the tensors' keys, such as {key!r}")
        return plan

    def _add_tensordict(self, out: Any, source: Node, place: Place) -> None:
        assert isinstance(source, Branch | Stack)
        if isinstance(out, (list, tuple)):
            self._add_items(out, source, place)
        elif isinstance(out, LazyStackedTensorDict):
            self._add_members(out, source, place)
        elif has_fields(out):
            self._add_tensordict(out._tensordict, source, place)
            self.last_steps.append(lambda _: _forget_replaced_fields(out))
        else:
            for name, entry in source.entries.items():
                self._add(Slot(out, name), entry, Place((*place.path, name), place.members))
            for name in sorted(source.partial_keys) if isinstance(source, Stack) else ():
                if Slot(out, name).get() is not None:  # It would be left as it is, unnoticed.
                    problem = "only some members have it, so out must be a lazy stack too"
                    raise _refusal(Place((*place.path, name), ()), problem)

    def _add_members(self, out: LazyStackedTensorDict, source: Node, place: Place) -> None:
        dim = out.stack_dim
        if dim >= len(source.shape) or len(out.tensordicts) != source.shape[dim]:
            sizes = torch.Size(source.shape)
            raise _refusal(place, f"out has batch size {out.batch_size}, not {sizes}")
        for index, part in enumerate(source.unbind(dim)):
            self._add_tensordict(out.tensordicts[index], part, place.member(index))

    def _add_items(self, items: Sequence[Any], source: Node, place: Place) -> None:
        if not source.shape or len(items) != source.shape[0]:
            expected = list(source.shape)
            raise _refusal(place, f"out holds {len(items)} items, expected the shape {expected}")
        for index, part in enumerate(source.unbind(0)):
            self._add(Slot(items, index), part, place.member(index))

    def _add(self, slot: Slot, source: Node, place: Place) -> None:
        target = slot.get()
        kind = _kind_of(source, place)
        if target is None and kind is not NonTensor and self._fit.allow_extra:
            self._first_skipped = self._first_skipped or place
            return
        if kind is NonTensor:
            _check_takes_non_tensor(slot, target, source, place)
            self.last_steps.append(partial(slot.set_non_tensor, source))
        elif target is None:
            raise KeyError(f"key {key_of(place.path)!r} is not in out")
        elif kind is Branch:
            self._add_tensordict(target, source, place)
        elif isinstance(target, torch.Tensor):
            self._add_tensor(target, source, place)
        elif isinstance(target, np.ndarray) and target.dtype.kind in NUMBER_KINDS:
            self._add_array(target, source, place)
        elif isinstance(target, (list, tuple)) and _holds_tensors(target):
            self._add_items(target, source, place)
        elif isinstance(target, (list, tuple) if source.shape else _NUMBERS):
            self._add_numbers(slot, source, place)
        else:
            raise _misfit(target, source, place)

    def _add_tensor(self, target: torch.Tensor, source: Node, place: Place) -> None:
        if target.is_nested:
            self._add_nested_tensor(target, source, place)
            return
        if isinstance(source, Jagged) or not self._accepts(target, source, place):
            raise _misfit(target, source, place)
        self._split(writable(target, place), source, place)

    def _accepts(self, target: torch.Tensor, source: Node, place: Place) -> bool:
        fits = self._fit.accepts(_dtype_of(source, place), target.dtype)
        return fits and target.shape == tuple(source.shape)

    def _add_nested_tensor(self, target: Any, source: Node, place: Place) -> None:
        if target.layout == torch.jagged:
            writable(target._values, place)
        if isinstance(source, Jagged) and _is_packed_like(target, source):
            # Which spares making a tensor of every row.
            self._split(writable(target.values(), place), source.values, place)
            return
        rows, parts = target.unbind(), source.unbind(0) if source.shape else []
        if not source.shape or len(rows) != len(parts):
            raise _misfit(target, source, place)
        for row, part in zip(rows, parts, strict=True):
            if not self._accepts(row, part, place):
                raise _misfit(target, source, place)
            self._split(writable(row, place), part, place)

    def _add_array(self, array: Array, source: Node, place: Place) -> None:
        if not array.flags.writeable or isinstance(array, np.ma.MaskedArray):
            raise _refusal(place, "out holds a read-only or masked array, which cannot be filled")
        tensor = tensor_of_array(array)
        self._add_tensor(tensor, source, place)
        if not torch_can_view(array):  # Then `tensor` is a copy.
            self.last_steps.append(lambda _: np.copyto(array, tensor.numpy()))

    def _add_numbers(self, slot: Slot, source: Node, place: Place) -> None:
        """Replaces a number, or a list or tuple of them, whatever its length and types were."""
        held = slot.get()
        if not slot.is_replaceable:
            if isinstance(held, (list, tuple)) and len(held) == 0 == source.shape[0]:
                return
            raise _refusal(place, "out holds numbers in something that cannot be changed")
        is_ragged = isinstance(source, Jagged) or -1 in source.shape
        tensors = []
        for part in source.unbind(0) if is_ragged else [source]:
            dtype = _dtype_of(part, place)
            if dtype == getattr(torch, "float4_e2m1fn_x2", None):  # An element is two numbers.
                raise _misfit(held, source, place)
            tensors.append(torch.empty(list(part.shape), dtype=dtype, device="cpu"))
            self._split(tensors[-1], part, place)

        def replace(_: Values) -> None:
            numbers = [tensor.tolist() for tensor in tensors] if is_ragged else tensors[0].tolist()
            slot.set(tuple(numbers) if isinstance(held, tuple) else numbers)

        self.last_steps.append(replace)

    def _split(self, tensor: torch.Tensor, source: Node, place: Place) -> None:
        if isinstance(source, Dense):
            self.targets.append(Target(place, tensor, source))
            return
        assert isinstance(source, Stack)
        for member, part in zip(source.members, tensor.unbind(source.dim), strict=True):
            self._split(part, member, place)


def _forget_replaced_fields(out: Any) -> None:
    """A tensorclass may keep a field, such as one that was None, beside its tensordict."""
    for name in out._non_tensordict.keys() & set(out._tensordict.keys()):
        del out._non_tensordict[name]


def _holds_tensors(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        return any(map(_holds_tensors, item))
    if isinstance(item, _NUMBERS):
        return False
    return isinstance(item, (torch.Tensor, np.ndarray)) or is_tensor_collection(item)


def _kind_of(source: Node, place: Place) -> type:
    """Returns the class of what stacking a Stack's members would give, or the node's own."""
    if not isinstance(source, Stack):
        return type(source)
    kinds = {_kind_of(member, place) for member in source.members} or {Branch}
    if len(kinds) > 1 or Jagged in kinds or -1 in source.shape[: source.dim]:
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


def _check_takes_non_tensor(slot: Slot, target: Any, source: Node, place: Place) -> None:
    if not slot.is_replaceable or isinstance(target, torch.Tensor):
        raise _refusal(place, "out cannot take non-tensor data there")
    holder = slot.holder
    if isinstance(holder, TensorDictBase) and not getattr(source, "is_shared", False):
        size = torch.Size(source.shape)
        if size[: holder.batch_dims] != holder.batch_size:
            raise _refusal(place, f"out has batch size {holder.batch_size}, not {size}")


def _is_packed_like(target: Any, source: Jagged) -> bool:
    return (
        target.layout == torch.jagged
        and target.dtype == source.values.dtype
        and [size if isinstance(size, int) else -1 for size in target.shape] == source.shape
        and target.lengths() is None
        and target.values().shape == tuple(source.values.shape)
        and torch.equal(target.offsets().to("cpu", torch.int64), source.offsets)
    )


def writable(tensor: torch.Tensor, place: Place, holder: str = "out") -> torch.Tensor:
    """Returns it detached, or raises RuntimeError if writing into it would fail or do nothing."""
    if tensor.layout != torch.strided:
        raise _refusal(place, f"{holder} holds a sparse tensor, which cannot be filled")
    if is_sharded(tensor):
        raise _refusal(place, f"{holder} holds a {type(tensor).__name__}; {FOR_SHARDED}")
    if tensor.is_meta:
        raise _refusal(place, f"{holder} holds a meta tensor; give it memory first, with to_empty")
    if not tensor.numel():
        return tensor.detach()
    strides = tensor.stride()
    if 0 in strides and any(
        stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True)
    ):
        raise _refusal(place, f"{holder} holds an expanded tensor, which cannot be filled")
    if not (has_memory(tensor) or is_wrapper(tensor)):
        raise _refusal(place, f"{holder} holds a tensor with no memory behind it")
    return tensor.detach()


def _misfit(target: Any, source: Node, place: Place) -> RuntimeError:
    if isinstance(source, Jagged):
        expected = f"{source.values.dtype} of shape {[row.shape for row in source.rows()]}"
    else:
        expected = f"{_dtype_of(source, place)} of shape {list(source.shape)}"
    return _refusal(place, f"out holds {_form_of(target)}, expected {expected}")


def _form_of(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    shapes = (
        [list(row.shape) for row in tensor.unbind()] if tensor.is_nested else list(tensor.shape)
    )
    return f"{tensor.dtype} of shape {shapes}"


def _refusal(place: Place, problem: str) -> RuntimeError:
    return RuntimeError(at_key(place.path, problem))
