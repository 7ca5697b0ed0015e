"""What `inplace=True` does to new values: they take the dtypes and shapes of the stored tensors."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from tensordict import TensorDictBase

from tdserve._codec._decode import TORCH_DTYPES
from tdserve._codec._inputs import Path, at_key, path_of
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb

Layouts: TypeAlias = dict[Path, tuple[torch.dtype, torch.Size]]


def layouts_of(entries: Iterable[pb.EntryInfo]) -> Layouts:
    """Returns the dtype and shape of each dense tensor."""
    return {
        tuple(entry.key.parts): (TORCH_DTYPES[entry.dtype], torch.Size(entry.shape))
        for entry in entries
        if entry.kind == value_pb.KIND_TENSOR and -1 not in entry.shape
    }


def fitted_to(stored: Layouts, values: TensorDictBase, batch_dims: int) -> TensorDictBase:
    """Casts and broadcasts as `Tensor.copy_` does. `values` itself is left as it is."""
    fitted = values.copy()
    for key in values.keys(include_nested=True, leaves_only=True):
        path = path_of(key)
        if path not in stored:
            continue
        (dtype, shape), value = stored[path], values.get(key)
        if value.is_nested:
            raise ValueError(at_key(path, f"cannot write ragged rows in place of {list(shape)}"))
        # The batch dimensions are never broadcast: the server refuses a value that lacks them.
        if (value.dtype, value.shape) == (dtype, shape) or (
            value.shape[:batch_dims] != shape[:batch_dims]
        ):
            continue
        try:
            fitted.set(key, torch.empty(shape, dtype=dtype, device=value.device).copy_(value))
        except RuntimeError:
            problem = f"cannot write the shape {list(value.shape)} in place of {list(shape)}"
            raise ValueError(at_key(path, problem)) from None
    return fitted
