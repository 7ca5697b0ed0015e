"""Runs a function on several real `torch.distributed` ranks, over gloo on loopback."""

import inspect
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.processes import ROOT, TIMEOUT, run


def run_ranks(count, function, *arguments, timeout=2 * TIMEOUT):
    """Returns what `function(*arguments)` returns on each rank. Both travel as JSON."""
    call = [inspect.getfile(function), function.__name__, json.dumps(arguments)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = run(sys.executable, "-m", __name__, count, *call, env=env, cwd=ROOT, timeout=timeout)
    return json.loads(done.stdout.splitlines()[-1])


def _rank(rank, count, folder, function, arguments):
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo",
        f"file://{folder}/store",
        timedelta(seconds=TIMEOUT),
        world_size=count,
        rank=rank,
    )
    Path(folder, f"{rank}.json").write_text(json.dumps(function(*arguments)))
    dist.barrier()


def _main(count, file, name, arguments):
    function = runpy.run_path(file)[name]
    with tempfile.TemporaryDirectory() as folder:
        shared = int(count), folder, function, json.loads(arguments)
        # Forked, so that the imports are paid for once.
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=_rank, args=(rank, *shared)) for rank in range(int(count))]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert not any(rank.exitcode for rank in ranks)
        outputs = [Path(folder, f"{rank}.json").read_text() for rank in range(len(ranks))]
        print(json.dumps([json.loads(output) for output in outputs]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
