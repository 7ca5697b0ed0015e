"""The layers of docs/internals.md hold, so that the code can be read from the bottom up."""

import graphlib
import re
import shutil
import sys
from pathlib import Path

from tests.support.processes import ROOT, run

# A folder may include only from itself and those before it. The SDK may not from the server.
CORE = ["include", "base", "memory", "device", "model", "ops", "table", "queue", "replay"]
CORE = [f"core/{name}" for name in CORE]
PROTO = [f"proto/{name}" for name in ["include", "codec", "files", "rpc", "lane"]]
SERVER = ["include", "runtime", "store", "durability", "monitoring", "handlers", "rpc", "lanes"]
STACKS = [
    [*CORE, *PROTO, *(f"server/{name}" for name in SERVER), "server"],
    [*CORE, *PROTO, "client/cpp", "client/cli"],
]


def folder_of(path):
    return "/".join(Path(path).parent.parts[:2])


def test_a_folder_includes_only_from_those_below_it():
    files = [f for top in ["core", "proto", "server", "client"] for f in (ROOT / top).rglob("*")]
    sources = [file for file in files if file.suffix in (".h", ".cc")]
    assert len(sources) > 100
    for file in sources:
        own = folder_of(file.relative_to(ROOT))
        if own == "client/examples":  # They use the installed headers alone.
            continue
        (stack, *_) = (stack for stack in STACKS if own in stack)
        for header in re.findall(r'#include "((?!tdserve/).*)"', file.read_text()):
            assert folder_of(header) in stack[: stack.index(own) + 1], f"{file} includes {header}"


def test_the_files_of_core_do_not_call_each_other_in_a_circle():
    library = Path(shutil.which("tdserve")).parents[1] / "core/libtdserve_core.a"
    nm = next(Path(sys.prefix, "bin").glob("*-nm"))
    symbols = re.findall(r"\[(\w+)\.cc\.o\]: (\S+) ([TU])", run(nm, "-PA", library).stdout)
    owners = {symbol: file for file, symbol, kind in symbols if kind == "T"}
    calls = graphlib.TopologicalSorter()
    for file, symbol, kind in symbols:
        if kind == "U" and symbol in owners:
            calls.add(file, owners[symbol])
    order = list(calls.static_order())  # Raises CycleError, with the circle.
    assert order.index("node") < order.index("get") < order.index("table")
