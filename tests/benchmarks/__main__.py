"""Runs the benchmarks. docs/benchmarks.md describes the method."""

import argparse
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path

import torch

from tests.benchmarks import report
from tests.benchmarks.programs import HOST, in_cpp, rows_from
from tests.support.two_hosts import on_first_host

# These functions' modules, peers.py and page.py are imported only when they are
# needed, so that the C++ rows run on a host without the peers' packages.
IN_PYTHON = {
    "py-transfer": "workloads.transfer",
    "py-leaves": "workloads.leaves",
    "py-rows": "workloads.random_rows",
    "py-strings": "workloads.strings",
    "py-group": "workloads.group_by",
    "py-padded": "workloads.padded",
    "py-queue": "workloads.queue",
    "py-replay": "workloads.replay",
    "py-weights": "weights.publish_and_load",
    "py-log": "durability.appends",
    "py-recovery": "recovery.recovery",
    "py-tiny": "small_calls.tiny",
    "py-tail": "small_calls.tail",
    "py-clients": "small_calls.clients",
    "py-loop": "event_loop.measure",
}
ALL = ["transfer", *IN_PYTHON, "redis", "tiny", "group", "sample", "padded", "clients"]
ALL += ["keys", "buffers", "row_writes", "ragged", "writers", "waiters", "queues", "large", "hosts"]
BETWEEN_HOSTS = ["transfer", "py-transfer", "redis", "py-tiny"]


def run(name, device):
    if name == "hosts":
        again = [sys.executable, "-m", __package__, "--json", "--device", device, *BETWEEN_HOSTS]
        rows = rows_from(*on_first_host(*again))
        return [replace(row, work=f"{row.work}, between namespaces") for row in rows]
    if name == "redis":
        from tests.benchmarks import peers

        with peers.redis_server() as port:
            return in_cpp(name, device, TDSERVE_BENCH_REDIS=f"{HOST}:{port}")
    if name not in IN_PYTHON:
        return in_cpp(name, device)
    workload = pkgutil.resolve_name(f"{__package__}.{IN_PYTHON[name]}")
    torch.manual_seed(0)
    return workload(device)


def main():
    parser = argparse.ArgumentParser("./run bench", description="Measures tdserve and its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {' '.join(ALL)}")
    parser.add_argument("--device", default="cpu", help="the server's device")
    parser.add_argument("--page", type=Path, help="a page whose table and chart to rewrite")
    parser.add_argument("--json", action="store_true", help="print each row as a line of JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL):
        parser.error(f"no such benchmark: {' '.join(unknown)}")
    in_cpp("check", arguments.device)
    rows = []
    if not arguments.json:
        print(report.line(report.HEADER))
    for name in arguments.names or ALL:
        for row in run(name, arguments.device):
            rows.append(row)
            print(row.to_json() if arguments.json else report.line(row.cells()), flush=True)
    if arguments.page:
        from tests.benchmarks import page

        page.rewrite(arguments.page, rows)


if __name__ == "__main__":
    main()
