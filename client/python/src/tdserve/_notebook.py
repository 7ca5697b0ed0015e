"""The HTML as which a notebook shows handles, queues and replay buffers.

It is a plain table, with no script, colour or style sheet: it takes the theme's colours, and stays
readable where a viewer strips styles. Whatever a user wrote passes through `_code`.
"""

import html
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tdserve._codec._decode import TORCH_DTYPES, dim_names
from tdserve._errors import CALL_FAILURES
from tdserve._handles._handle import Handle
from tdserve._handles._keys import BRANCH_KINDS, CLASSES
from tdserve._proto import queue as queue_pb
from tdserve._proto import replay as replay_pb
from tdserve._proto import service as pb
from tdserve._proto import value as value_pb
from tdserve._transport._connection import Connection

MAX_ENTRIES = 100
MAX_TEXT_LENGTH = 80
MAX_ERROR_LENGTH = 400
# The size of a ragged entry does not follow from its shape, and takes a call of its own.
MAX_MEASURED_ENTRIES = 16
_MEASURING_SECONDS = 1.0

_ENTRY_TITLES = ["key", "shape", "type", "bytes"]
_CONSUMER_TITLES = ["consumer", "pending", "leased", "failed"]


@dataclass
class _Node:
    """An entry, with those inside it."""

    entry: pb.EntryInfo
    children: list["_Node"] = field(default_factory=list)
    known_bytes: int | None = None  # A tensor's own. None while it is unknown.
    is_shown: bool = False

    def count_bytes(self) -> tuple[int, bool]:
        """Returns the bytes of the tensors in it, and whether all of them were known."""
        if self.entry.dtype:
            return self.known_bytes or 0, self.known_bytes is not None
        counts = [child.count_bytes() for child in self.children]
        return sum(size for size, _ in counts), all(is_exact for _, is_exact in counts)


def handle_html(handle: Handle, kind: str) -> str:
    """`kind` is the name of the handle's class."""
    return _block(kind, handle.name, lambda: _tensordict(handle))


def queue_html(connection: Connection, name: str) -> str:
    return _block("Queue", name, lambda: _queue(connection, name))


def _block(kind: str, name: str, describe: Callable[[], str]) -> str:
    try:
        body = describe()
    except CALL_FAILURES as error:
        text = f"{type(error).__name__}: {error}"
        body = f"<p>{_code(text, MAX_ERROR_LENGTH)}</p>"
    return f"<div><p><strong>{kind}</strong> {_code(name)}</p>{body}</div>"


def _describe(handle: Handle) -> list[pb.DescribeResponse]:
    return handle.connection.glance(pb.DescribeRequest(view=handle.view), pb.DescribeResponse)


def _tensordict(handle: Handle) -> str:
    replies = _describe(handle)
    info = replies[0].info
    roots = _tree_of(entry for reply in replies for entry in reply.entries)
    _measure_ragged(handle, _choose_shown(roots))

    facts = [f"batch size {_shape(info.batch_size)}"]
    if any(name is not None for name in dim_names(info.dim_names)):
        facts.append(f"names {_code(str(dim_names(info.dim_names)))}")
    facts += [f"{_size(info.tensor_bytes)} on {_code(info.device)}", f"version {info.version}"]
    if info.locked:
        facts.append("locked")
    summary = _facts(facts)
    if info.is_replay and not handle.view.steps:
        summary += _replay(handle)
    return summary + _table(_ENTRY_TITLES, _tree_rows(roots))


def _replay(handle: Handle) -> str:
    request = replay_pb.CountReplayRequest(name=handle.name)
    (counts,) = handle.connection.glance(request, replay_pb.CountReplayResponse)
    rows = f"{counts.rows:,} of {counts.settings.max_rows:,} rows"
    return _facts([rows, f"{counts.inserted:,} inserted", f"{counts.sampled:,} sampled"])


def _queue(connection: Connection, name: str) -> str:
    request = queue_pb.CountQueueRequest(name=name)
    (counts,) = connection.glance(request, queue_pb.CountQueueResponse)
    settings = counts.settings
    bound = f" of {settings.max_rows:,}" if settings.HasField("max_rows") else ""
    facts = [f"{counts.rows:,}{bound} rows", f"key {_path(settings.key.parts)}"]
    facts.append(f"{_size(sum(own.held_bytes for own in counts.columns))} held")
    if counts.finished:
        facts.append("finished")

    columns = [
        [
            _path(own.entry.key.parts),
            _shape(own.entry.shape),
            _type(own.entry),
            _size(own.held_bytes),
        ]
        for own in counts.columns[:MAX_ENTRIES]
    ]
    consumers = [
        [_code(own.name), f"{own.pending:,}", f"{own.leased:,}", f"{own.failed:,}"]
        for own in counts.consumers[:MAX_ENTRIES]
    ]
    return (
        _facts(facts)
        + _table(_ENTRY_TITLES, columns + _row_for_rest(len(counts.columns)))
        + _table(_CONSUMER_TITLES, consumers + _row_for_rest(len(counts.consumers)))
    )


def _row_for_rest(count: int) -> list[list[str]]:
    """Returns the row, if one is needed, that ends a table which was cut from `count` rows."""
    return [[f"… {count - MAX_ENTRIES:,} more", "", "", ""]] if count > MAX_ENTRIES else []


def _tree_of(entries: Iterable[pb.EntryInfo]) -> list[_Node]:
    """Returns the outermost entries. A tensordict comes just before those inside it."""
    open_levels: list[list[_Node]] = [[]]
    for entry in entries:
        node = _Node(entry)
        if (dtype := TORCH_DTYPES.get(entry.dtype)) is not None and -1 not in entry.shape:
            node.known_bytes = math.prod(entry.shape) * dtype.itemsize
        del open_levels[len(entry.key.parts) :]
        open_levels[-1].append(node)
        open_levels.append(node.children)
    return open_levels[0]


def _choose_shown(roots: list[_Node]) -> list[_Node]:
    """Goes level by level, so that one huge branch cannot hide the keys beside it."""
    chosen = roots[:MAX_ENTRIES]
    for node in chosen:  # The list grows meanwhile.
        node.is_shown = True
        chosen += node.children[: MAX_ENTRIES - len(chosen)]
    return chosen


def _measure_ragged(handle: Handle, nodes: list[_Node]) -> None:
    deadline = time.monotonic() + _MEASURING_SECONDS
    ragged = [node for node in nodes if node.entry.dtype and node.known_bytes is None]
    for node in ragged[:MAX_MEASURED_ENTRIES]:
        if time.monotonic() > deadline:
            return
        alone = handle.then(pb.Step(select=pb.Step.Select(keys=[node.entry.key])))
        try:
            node.known_bytes = _describe(alone)[0].info.tensor_bytes
        except CALL_FAILURES:  # It has just gone, or the server has. The tree is still of use.
            return


def _tree_rows(nodes: list[_Node], indent: str | None = None) -> Iterator[list[str]]:
    """`indent` holds the lines of the outer levels, and is None for the outermost."""

    def lines(text: str) -> str:
        return "" if indent is None else indent + text

    shown = [node for node in nodes if node.is_shown]
    for node in shown:
        is_last = node is nodes[-1]
        key = _code(node.entry.key.parts[-1], before=lines("└─ " if is_last else "├─ "))
        yield [key, _shape(node.entry.shape), _type(node.entry), _bytes_of(node)]
        yield from _tree_rows(node.children, lines("   " if is_last else "│  "))
    if len(shown) < len(nodes):
        more = _code("…", before=lines("└─ "))
        yield [f"{more} {len(nodes) - len(shown):,} more", "", "", ""]


def _bytes_of(node: _Node) -> str:
    if not node.entry.dtype and node.entry.kind not in BRANCH_KINDS:
        return ""  # Non-tensor data is not in the device's memory.
    size, is_exact = node.count_bytes()
    if is_exact:
        return _size(size)
    return f"≥ {_size(size)}" if size else "?"


def _type(entry: pb.EntryInfo) -> str:
    if not entry.dtype:
        return CLASSES[entry.kind].__name__
    dtype = str(TORCH_DTYPES.get(entry.dtype)).removeprefix("torch.")
    return f"jagged {dtype}" if entry.kind == value_pb.KIND_JAGGED_TENSOR else dtype


def _shape(sizes: Sequence[int]) -> str:
    return _code(f"[{', '.join('*' if size < 0 else str(size) for size in sizes)}]")


def _size(count: int) -> str:
    for power, unit in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def _path(parts: Sequence[str]) -> str:
    return _code(parts[0] if len(parts) == 1 else str(tuple(parts)))


def _code(text: str, max_length: int = MAX_TEXT_LENGTH, before: str = "") -> str:
    """Returns text as HTML. In <code>, since elsewhere MathJax would typeset what is between $s."""
    shown = text[:max_length]
    # Quotes and escapes show what would be invisible, or would turn the text's direction.
    if not text or text != text.strip() or not shown.isprintable():
        shown = repr(shown)
    if len(text) > max_length:
        shown += "…"
    lines = before.replace(" ", "&nbsp;")
    return f"<code>{lines}{html.escape(shown)}</code>"


def _facts(facts: list[str]) -> str:
    return f"<p>{' · '.join(facts)}</p>"


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    """The cells are HTML. Without rows there is no table."""

    def row_of(tag: str, cells: list[str]) -> str:
        # Notebooks align every cell to the right, which would break up the tree's lines.
        sides = ["left"] * (len(cells) - 1) + ["right"]
        cells = [
            f'<{tag} style="text-align: {side}">{cell}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        ]
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row_of("td", row) for row in rows)
    return body and f"<table><thead>{row_of('th', titles)}</thead><tbody>{body}</tbody></table>"
