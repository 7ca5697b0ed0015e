"""Runs the benchmarks. docs/benchmarks.md describes the method."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

from tests.benchmarks import report
from tests.support.processes import variables_for

# The functions of workloads.py. That module, peers.py and page.py are imported only when they are
# needed, so that the C++ rows run on a host without the peers' packages.
IN_PYTHON = {
    "py-transfer": "transfer",
    "py-leaves": "leaves",
    "py-rows": "random_rows",
    "py-strings": "strings",
    "py-group": "group_by",
    "py-padded": "padded",
    "py-queue": "queue",
    "py-replay": "replay",
    "py-tiny": "tiny",
}
ALL = ["transfer", *IN_PYTHON, "redis", "tiny", "group", "sample", "padded", "clients"]
ALL += ["keys", "buffers", "row_writes", "ragged", "writers", "waiters", "queues", "large"]


def in_cpp(name, device, **variables):
    done = subprocess.run(
        ["tdserve_bench", name, device],
        capture_output=True,
        text=True,
        check=False,
        env=variables_for(device) | variables,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [report.Row(**json.loads(line)) for line in done.stdout.splitlines()]


def run(name, device):
    if name == "redis":
        from tests.benchmarks import peers

        with peers.redis_server() as port:
            return in_cpp(name, device, TDSERVE_BENCH_REDIS=f"127.0.0.1:{port}")
    if name not in IN_PYTHON:
        return in_cpp(name, device)
    from tests.benchmarks import workloads

    torch.manual_seed(0)
    return getattr(workloads, IN_PYTHON[name])(device)


def main():
    parser = argparse.ArgumentParser("./run bench", description="Measures tdserve and its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {' '.join(ALL)}")
    parser.add_argument("--device", default="cpu", help="the server's device")
    parser.add_argument("--page", type=Path, help="a page whose table and chart to rewrite")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL):
        parser.error(f"no such benchmark: {' '.join(unknown)}")
    in_cpp("check", arguments.device)
    rows = []
    print(report.line(report.HEADER))
    for name in arguments.names or ALL:
        for row in run(name, arguments.device):
            rows.append(row)
            print(report.line(row.cells()), flush=True)
    if arguments.page:
        from tests.benchmarks import page

        page.rewrite(arguments.page, rows)


if __name__ == "__main__":
    main()
