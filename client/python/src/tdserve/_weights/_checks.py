"""What a state dict must be, to be published or loaded into. Each refusal names its key."""

from typing import Any

import torch

from tdserve._codec import _non_tensor
from tdserve._codec._dtypes import number_of
from tdserve._codec._inputs import at_key
from tdserve._codec._staging import readable
from tdserve._codec._targets import Fit, Place, writable


def check_can_send(key: str, value: Any) -> None:
    """`value` is no DTensor, but may be the local tensor of one."""
    try:
        if not isinstance(value, torch.Tensor):
            _non_tensor.encode([value])
        elif value.is_nested:
            raise TypeError("a nested tensor cannot be published")
        else:
            number_of(readable(value).dtype)
    except (TypeError, ValueError) as error:  # The latter from a lazy module's parameter.
        raise TypeError(at_key((key,), error)) from None


def checked_target(key: str, tensor: torch.Tensor, dtype: torch.dtype, fit: Fit) -> torch.Tensor:
    """Returns a local tensor, detached, if elements of `dtype` may be written into it."""
    if not fit.accepts(dtype, tensor.dtype):
        can_cast = Fit(cast=True).accepts(dtype, tensor.dtype)
        hint = "pass cast=True" if can_cast else "that cast is not allowed"
        problem = f"it was published as {dtype}, and is {tensor.dtype} here; {hint}"
        raise RuntimeError(at_key((key,), problem))
    return writable(tensor, Place((key,), ()), holder="the state dict")
