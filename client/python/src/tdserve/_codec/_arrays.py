"""NumPy arrays of numbers as tensors."""

from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = "np.ndarray[Any, Any]"

NUMBER_KINDS = "biufc"
VALUE_KINDS = "OSTU"  # Objects and strings.


def tensor_of_array(array: Array) -> torch.Tensor:
    """Returns a tensor that must only be read. It is a view if torch can make one."""
    if array.dtype.kind not in NUMBER_KINDS or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"a {type(array).__name__} of {array.dtype} cannot be sent")
    if not torch_can_view(array):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    # NumPy has two types for some sizes of integer, and torch takes only the usual one.
    array = array.view(np.dtype(array.dtype.str))
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


def torch_can_view(array: Array) -> bool:
    """torch takes neither another byte order, nor strides that are negative or split an element."""
    has_plain_strides = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return bool(array.dtype.isnative and array.flags.aligned and has_plain_strides)


class _Writable:
    """Shows a read-only array as writable, or torch would warn of it. An upload only reads it."""

    def __init__(self, array: Array) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}
