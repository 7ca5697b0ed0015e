"""Turns an index of the batch dimensions into the steps of a view.

The rules are torch's. Integers and slices pick along their own dimensions. Lists, tensors and masks
are *advanced*: one alone picks along its dimension too, while several are broadcast together and
pick single elements.
"""

import operator
import reprlib
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import torch

from tdserve._proto import service as pb

_Array: TypeAlias = np.ndarray[Any, Any]  # Of integers or booleans, with at least one dimension.
_Pick: TypeAlias = int | slice | _Array
_Element: TypeAlias = _Pick | EllipsisType | None

_INT64 = range(-(2**63), 2**63)


def steps_of(index: Any, ask_batch_size: Callable[[], Sequence[int]]) -> list[pb.Step]:
    """Returns the steps of `td[index]`, and asks for the batch size only if they depend on it."""
    elements = _elements_of(index)
    arrays = [element for element in elements if isinstance(element, np.ndarray)]
    is_pointwise = sum(map(_dims_used_by, arrays)) > 1
    if any(one is ... for one in elements) or (is_pointwise and any(map(_is_mask, arrays))):
        elements = _fitted(elements, ask_batch_size())
    if is_pointwise:
        return _pointwise_steps(elements)
    steps, array_dims = _steps_by_dimension(elements)
    return steps + (_shaping_steps(array_dims[0], arrays[0].shape) if arrays else [])


def row_step(index: Any) -> pb.Step:
    """Returns the step that picks the rows of `td[index] = value`."""
    first, *others = _elements_of(index) or [slice(None)]
    if (
        first is None
        or first is ...
        or (isinstance(first, np.ndarray) and first.ndim > 1)
        or not all(map(_is_whole, others))
    ):
        raise IndexError(
            "a write picks whole rows, along the first batch dimension: by an integer, a slice, or "
            f"a one-dimensional list, tensor or mask; got {reprlib.repr(index)}. To change part of "
            "a row, fetch the row, change it and write it back"
        )
    return pick_along(0, first)


def pick_along(dim: int, pick: _Pick) -> pb.Step:
    """An array of positions is read as a flat list."""
    if isinstance(pick, slice):
        start, stop, stride = map(_clamped, (pick.start, pick.stop, pick.step))
        step = pb.Step(slice=pb.Step.Slice(start=start, stop=stop, step=stride))
    elif isinstance(pick, int):
        step = pb.Step(row=pick)
    elif _is_mask(pick):
        step = pb.Step(mask=pb.Step.Mask(keep=pick.tolist()))
    else:
        step = pb.Step(rows=pb.Step.Rows(rows=pick.ravel().tolist()))
    return step if dim == 0 else pb.Step(along=pb.Step.Along(dim=dim, pick=step))


def _elements_of(index: Any) -> list[_Element]:
    """Checks and converts each element, and drops an Ellipsis at the end, which changes nothing."""
    elements = [*map(_element_of, index if isinstance(index, tuple) else [index])]
    if sum(element is ... for element in elements) > 1:
        raise IndexError("an index can have only one Ellipsis")
    return elements[:-1] if elements and elements[-1] is ... else elements


def _element_of(given: Any) -> _Element:
    if given is None or given is ... or isinstance(given, slice):
        return given
    try:
        if isinstance(given, torch.Tensor):  # To torch, uint8 makes a mask.
            array = (given.bool() if given.dtype == torch.uint8 else given).numpy(force=True)
        else:
            array = np.asarray(given)
    except (TypeError, ValueError):  # Such as a ragged list.
        array = np.asarray(None)
    if array.ndim and _is_mask(array):
        return array
    if array.size == 0 or (array.dtype.kind in "iu" and int(array.max()) in _INT64):
        return array.astype(np.int64, copy=False) if array.ndim else int(array)
    raise IndexError(
        "batch dimensions are indexed by 64-bit integers, slices, None, an Ellipsis, and lists or "
        f"tensors of integers or booleans; got {reprlib.repr(given)}"
    )


def _fitted(elements: Sequence[_Element], batch_size: Sequence[int]) -> list[_Element]:
    """Spells out the Ellipsis, and checks the shapes of masks."""
    spare_dims = len(batch_size) - sum(map(_dims_used_by, elements))
    if spare_dims < 0:
        raise IndexError(f"too many indices for the batch size {list(batch_size)}")
    fitted: list[_Element] = []
    for element in elements:
        if isinstance(element, np.ndarray) and _is_mask(element):
            dim = sum(map(_dims_used_by, fitted))
            sizes = zip(element.shape, batch_size[dim:], strict=False)
            if any(size not in (given, -1) for given, size in sizes):
                raise IndexError(
                    f"a mask of shape {list(element.shape)} does not fit the batch size "
                    f"{list(batch_size)} at dimension {dim}"
                )
        fitted += [slice(None)] * spare_dims if element is ... else [element]
    return fitted


def _steps_by_dimension(
    elements: Sequence[_Element], *, keep_arrays_whole: bool = False
) -> tuple[list[pb.Step], list[int]]:
    """Returns the steps, and the dimensions at which the arrays lie after them.

    Rows are picked before anything else, so that the server need not touch the others.
    """
    picks: list[pb.Step] = []
    additions: list[pb.Step] = []
    array_dims: list[int] = []
    remaining = sum(element is not None for element in elements)
    dim = 0
    for element in elements:
        if element is None or element is ...:
            additions.append(pb.Step(unsqueeze=dim + len(additions)))
            continue
        remaining -= 1
        is_array = isinstance(element, np.ndarray)
        if is_array:
            array_dims.append(dim + len(additions))
        # The last ":" is sent, so that the server notices an index with too many elements.
        if not (is_array and keep_arrays_whole) and not (_is_whole(element) and remaining):
            step = pick_along(dim, element)
            # Only a step with a dimension is an IndexError once integers have used them all up.
            picks.append(pb.Step(along=pb.Step.Along(pick=step)) if picks and not dim else step)
        dim += not isinstance(element, int)
    return picks + additions, array_dims


def _pointwise_steps(elements: Sequence[_Element]) -> list[pb.Step]:
    spelled: list[_Element] = []
    for element in elements:
        is_mask = isinstance(element, np.ndarray) and _is_mask(element)
        spelled += np.nonzero(element) if is_mask else [element]  # type: ignore[arg-type]
    arrays = [element for element in spelled if isinstance(element, np.ndarray)]
    first_steps = []
    if next(element for element in spelled if element is not None) is arrays[0] and arrays[0].size:
        rows, positions = np.unique(arrays[0], return_inverse=True)
        first_steps, arrays[0] = [pick_along(0, rows)], positions.reshape(arrays[0].shape)
    try:
        broadcast = np.broadcast_arrays(*arrays)
    except ValueError:
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        raise IndexError(f"indices of the shapes {shapes} cannot be broadcast together") from None
    steps, dims = _steps_by_dimension(spelled, keep_arrays_whole=True)
    lists = [pb.Step.Rows(rows=array.ravel().tolist()) for array in broadcast]
    steps.append(pb.Step(points=pb.Step.Points(dims=dims, positions=lists)))
    are_adjacent = dims[-1] - dims[0] == len(dims) - 1
    return first_steps + steps + _shaping_steps(dims[0] if are_adjacent else 0, broadcast[0].shape)


def _shaping_steps(dim: int, shape: Sequence[int]) -> list[pb.Step]:
    """Gives a flat dimension of picked elements the shape of their index.

    As in the library, its name survives only if just one of the new dimensions varies.
    """
    if len(shape) == 1:
        return []
    if sum(size != 1 for size in shape) == 1:
        return [pb.Step(unsqueeze=dim + at) for at, size in enumerate(shape) if size == 1]
    # Unflattening leaves the name on the last new dimension, so make one more and drop it.
    unflatten = pb.Step.Unflatten(dim=dim, sizes=[*shape, 1])
    return [pb.Step(unflatten=unflatten), pick_along(dim + len(shape), 0)]


def _dims_used_by(element: _Element) -> int:
    if isinstance(element, np.ndarray) and _is_mask(element):
        return element.ndim
    return int(element is not None and element is not ...)


def _is_mask(array: _Array) -> bool:
    return bool(array.dtype.kind == "b")


def _is_whole(element: _Element) -> bool:
    return isinstance(element, slice) and element.start is element.stop is element.step is None


def _clamped(bound: Any) -> int | None:
    return None if bound is None else min(max(operator.index(bound), _INT64[0]), _INT64[-1])
