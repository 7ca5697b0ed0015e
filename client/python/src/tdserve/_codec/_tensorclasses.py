"""A tensorclass as the tensordict of its fields."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDictBase,
    UnbatchedTensor,
    is_non_tensor,
    is_tensorclass,
)


def unwrap(value: Any) -> Any:
    """Returns a tensorclass as a new tensordict with all its fields, and anything else as it is."""
    if isinstance(value, (torch.Tensor, TensorDictBase, NonTensorData)):
        return value
    if has_fields(value):
        fields = {name: value._non_tensordict.get(name) for name in value.__dataclass_fields__}
        return _with_fields(value._tensordict, fields)
    if is_tensorclass(value) and not isinstance(value, type) and is_non_tensor(value):  # MetaData.
        return NonTensorData(data=value.data, batch_size=value.batch_size)
    return value


def has_fields(value: Any) -> bool:
    """Whether it is a user's tensorclass. Some of the library's leaves are tensorclasses too."""
    return (
        is_tensorclass(value)
        and not isinstance(value, (type, UnbatchedTensor))
        and not is_non_tensor(value)
    )


def _with_fields(inner: Any, fields: Mapping[str, Any]) -> Any:
    """A field that is None has no entry. Each member of a lazy stack may lack other ones.

    `to_tensordict` would copy the tensors, and fail on a ragged stack.
    """
    if isinstance(inner, LazyStackedTensorDict):
        if not inner.tensordicts:
            return inner
        members = [_with_fields(unwrap(member), fields) for member in inner.tensordicts]
        return LazyStackedTensorDict(
            *members, stack_dim=inner.stack_dim, stack_dim_name=inner._td_dim_name
        )
    complete = inner.copy()
    stored = set(complete.keys())
    for name, value in fields.items():
        if name not in stored:
            complete.set(name, NonTensorData(data=value, batch_size=complete.batch_size))
    return complete
