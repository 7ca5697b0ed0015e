"""Prints a remote tensordict's tree from its description."""

from collections.abc import Sequence

from tdserve._codec._decode import TORCH_DTYPES, dim_names
from tdserve._handles._keys import CLASSES
from tdserve._proto import service as pb

_INDENT = "    "


def tree(info: pb.TensorDictInfo, entries: Sequence[pb.EntryInfo]) -> str:
    lines = ["RemoteTensorDict(", f"{_INDENT}name={info.name!r},", f"{_INDENT}fields={{"]
    depth = 1

    def close_down_to(level: int) -> None:
        lines.extend(f"{_INDENT * open_level}}})," for open_level in range(depth, level, -1))

    for entry in entries:
        close_down_to(len(entry.key.parts))
        depth = len(entry.key.parts)
        name = entry.key.parts[-1]
        head = f"{_INDENT * (depth + 1)}{name if name.isprintable() else repr(name)}: "
        head += CLASSES[entry.kind].__name__
        size = f"torch.Size({entry.shape[:]})"
        if entry.dtype:
            dtype = TORCH_DTYPES.get(entry.dtype)
            lines.append(f"{head}(shape={size}, device={info.device}, dtype={dtype}),")
        elif "NonTensor" in CLASSES[entry.kind].__name__:
            lines.append(f"{head}(batch_size={size}),")
        else:
            lines.append(f"{head}(batch_size={size}, fields={{")
            depth += 1
    close_down_to(1)

    lines.append(f"{_INDENT}}},")
    fields = [f"batch_size=torch.Size({info.batch_size[:]})"]
    if any(name is not None for name in dim_names(info.dim_names)):
        fields.append(f"names={dim_names(info.dim_names)}")
    fields += [f"device={info.device}", f"version={info.version})"]
    return "\n".join(lines) + "\n" + ",\n".join(_INDENT + field for field in fields)
