"""Guesses whether converting a value takes too long for an event loop's thread."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase

from tdserve._codec._tensorclasses import unwrap
from tdserve._proto import value as pb

# A step is the handling of one entry or item, or a copy of so many bytes: about ten microseconds.
MAX_STEPS = 128
_BYTES_PER_STEP = 16 << 10
_TEXT_BYTES_PER_STEP = 64  # Non-tensor values may be as short as two bytes.


def is_slow_to_send(*values: Any) -> bool:
    """Takes no more than MAX_STEPS itself. A tensor on a device counts, since that may be busy."""
    steps = len(values)
    left: list[tuple[Any, bool]] = [(value, False) for value in values]
    while left:
        value, is_copied = left.pop()
        inner: Any = ()
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                return True
            if value.is_nested:
                steps += value.size(0)
            elif is_copied:
                steps += value.numel() * value.itemsize // _BYTES_PER_STEP
        elif isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            steps += value.nbytes // _BYTES_PER_STEP if is_numeric else value.size
        elif isinstance(value, (str, bytes)):
            steps += len(value) // _BYTES_PER_STEP
        elif isinstance(value, (list, tuple)):  # Its tensors are stacked.
            inner, is_copied = value, True
        elif isinstance(value, NonTensorData):
            inner, is_copied = [value.data], True
        elif isinstance(value := unwrap(value), LazyStackedTensorDict):
            inner = value.tensordicts
        elif isinstance(value, (Mapping, TensorDictBase)):
            inner = value.values()
        for item in inner:
            steps += 1
            if steps > MAX_STEPS:
                return True
            left.append((item, is_copied))
    return steps > MAX_STEPS


def is_slow_to_build(entries: Sequence[pb.Entry]) -> bool:
    """For a download. Its tensors are not copied, so their bytes do not count."""
    if len(entries) > MAX_STEPS:
        return True
    non_tensors = (pb.KIND_NON_TENSOR_DATA, pb.KIND_NON_TENSOR_STACK)
    text_bytes = sum(entry.data.length for entry in entries if entry.kind in non_tensors)
    instances = len(entries) * max(1, sum(entry.repeat for entry in entries))
    return instances + text_bytes // _TEXT_BYTES_PER_STEP > MAX_STEPS
