"""What happens to fetched data on its way to the caller."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from tdserve._decode import JaggedMaker
from tdserve._inputs import Path, key_of, unwrap


def content_of(entry: Any) -> Any:
    """Returns an entry as `td[key]` does, which unwraps non-tensor data."""
    if isinstance(entry, NonTensorStack):
        return entry.tolist()
    return entry.data if isinstance(entry, NonTensorData) else entry


def fill(out: Any, fetched: TensorDictBase) -> None:
    """Copies `fetched` into the tensors of `out`, after checking that all of it fits."""
    for holder, name, target, source in list(_destinations(out, fetched, ())):
        if not isinstance(source, torch.Tensor):
            holder[name] = content_of(source) if isinstance(holder, dict) else source
        elif source.is_nested:
            target.values().detach().copy_(source.values())
        else:
            target.detach().copy_(source)


def _destinations(out: Any, fetched: Any, path: Path) -> Iterator[tuple[Any, str, Any, Any]]:
    holder = unwrap(out)
    if isinstance(holder, LazyStackedTensorDict):
        if len(holder.tensordicts) != fetched.batch_size[holder.stack_dim]:
            raise RuntimeError(f"out has batch size {holder.batch_size}, not {fetched.batch_size}")
        for member, part in zip(holder.tensordicts, fetched.unbind(holder.stack_dim), strict=True):
            yield from _destinations(member, part, path)
        return
    for name, source in fetched.items():
        key = key_of((*path, name))
        target = holder.get(name) if isinstance(holder, (Mapping, TensorDictBase)) else None
        if isinstance(source, (NonTensorData, NonTensorStack)):
            writable = isinstance(holder, MutableMapping) and not getattr(
                holder, "is_locked", False
            )
            if not writable or isinstance(target, torch.Tensor):
                raise RuntimeError(f"key {key!r}: out cannot take non-tensor data there")
            yield (
                out if isinstance(out, TensorDictBase | dict) else out._tensordict,
                name,
                target,
                source,
            )
        elif target is None:
            raise KeyError(f"key {key!r} is not in out")
        elif isinstance(source, TensorDictBase):
            yield from _destinations(target, source, (*path, name))
        elif _form(target) != _form(source):
            raise RuntimeError(f"key {key!r}: out holds {_form(target)}, expected {_form(source)}")
        elif not target.is_nested and any(
            stride == 0 and size > 1
            for stride, size in zip(target.stride(), target.shape, strict=True)
        ):
            raise RuntimeError(f"key {key!r}: out holds an expanded tensor, which cannot be filled")
        else:
            yield holder, name, target, source


def _form(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    shapes = (
        [list(row.shape) for row in tensor.unbind()] if tensor.is_nested else list(tensor.shape)
    )
    return f"{tensor.dtype} of shape {shapes}"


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
