"""The manual's table and chart."""

import re

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.benchmarks.report import HEADER

PEERS = (
    "raw socket",
    "Arrow Flight",
    "TensorDictStore",
    "PyTorch",
    "tensordict",
    "empty gRPC",
    "Redis",
    "TorchRL",
    "shared-memory",
)


def rewrite(page, rows):
    """Replaces the page's first table, and draws the chart beside it."""
    table = [HEADER, ("---", "--:", "---", "--:", "--:", "---"), *(row.cells() for row in rows)]
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in table)
    page.write_text(re.sub(r"(?m)(^\|.*\n)+", text, page.read_text(), count=1))
    draw([row for row in rows if row.peer.startswith(PEERS)], page.with_suffix(".svg"))


def draw(rows, path):
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.work} \N{MIDDLE DOT} {row.peer}" for row in rows]
    colours = ["#2a7ab0" if row.ratio < 1 else "#d9822b" for row in rows]
    axes.barh(labels, [1 / row.ratio - 1 for row in rows], left=1, color=colours)
    targets = [
        (1 / row.at_most, label) for row, label in zip(rows, labels, strict=True) if row.at_most
    ]
    axes.scatter(
        *zip(*targets, strict=True), marker="|", color="black", s=150, label="target", zorder=3
    )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="tdserve's speed relative to the other's", ylim=(len(rows) - 0.4, -0.6)
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tdserve"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
