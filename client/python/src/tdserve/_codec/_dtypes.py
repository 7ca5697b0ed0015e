"""The dtypes that both the protocol and this torch have."""

from typing import Any

import torch

from tdserve._proto import value as pb

DTYPES: dict[torch.dtype, Any] = {
    dtype: number
    for name, number in pb.Dtype.items()
    if (dtype := getattr(torch, name.removeprefix("DTYPE_").lower(), None)) is not None
}


def number_of(dtype: torch.dtype) -> Any:
    """Raises TypeError for a dtype that the protocol lacks, such as a quantised one."""
    if dtype not in DTYPES:
        raise TypeError(f"a tensor of {dtype} cannot be sent")
    return DTYPES[dtype]
