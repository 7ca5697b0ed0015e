"""What happens to fetched data on its way to the caller."""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from tdserve._codec._decode import JaggedMaker


def content_of(entry: Any) -> Any:
    """Returns an entry as `td[key]` does, which unwraps non-tensor data."""
    if isinstance(entry, NonTensorStack):
        return entry.tolist()
    return entry.data if isinstance(entry, NonTensorData) else entry


def row_range(value: Any, start: int, stop: int, jagged: JaggedMaker) -> Any:
    """Returns `value[start:stop]` as views. torch cannot slice a jagged tensor's rows that way."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        offsets = value.offsets()[start : stop + 1].cpu()  # type: ignore[attr-defined]
        dim = [isinstance(size, int) for size in value.shape].index(False)
        values = value.values().narrow(dim - 1, int(offsets[0]), int(offsets[-1] - offsets[0]))
        return jagged.make(values, offsets - offsets[0], dim)
    if isinstance(value, LazyStackedTensorDict) or not isinstance(value, TensorDictBase):
        return value[start:stop]
    entries = {name: row_range(entry, start, stop, jagged) for name, entry in value.items()}
    batch_size = [stop - start, *value.batch_size[1:]]
    return type(value)(entries, batch_size=batch_size, device=value.device, names=value.names)
