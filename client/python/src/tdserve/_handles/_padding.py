"""The padding arguments that `get`, `fetch`, `sample` and groups share."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tdserve._codec._inputs import Path, at_key, key_message, path_of
from tdserve._proto import service as pb

PaddingValue: TypeAlias = float | Mapping[Any, Any]


def padding_of(side: str, value: PaddingValue) -> pb.Padding:
    if side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', got {side!r}")
    if isinstance(value, Mapping):
        return pb.Padding(left=side == "left", by_key=_values_by_key(value, ()))
    return pb.Padding(left=side == "left", value=float(value))


def optional_padding(
    as_padded_tensor: bool, side: str, value: PaddingValue, return_lengths: bool
) -> pb.Padding | None:
    if return_lengths and not as_padded_tensor:
        raise ValueError("return_lengths needs as_padded_tensor")
    return padding_of(side, value) if as_padded_tensor else None


def _values_by_key(values: Mapping[Any, Any], parent: Path) -> Iterator[pb.Padding.ForKey]:
    for key, value in values.items():
        path = parent + path_of(key)
        if isinstance(value, Mapping):
            yield from _values_by_key(value, path)
            continue
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise TypeError(at_key(path, f"padding_value needs a number, got {value!r}")) from None
        yield pb.Padding.ForKey(key=key_message(path), value=number)
