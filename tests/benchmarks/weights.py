"""Weights from two sharded ranks back into them, beside the ways that torch itself has."""

import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

import tdserve
from tests.benchmarks.report import Figure, Row
from tests.benchmarks.workloads import serving
from tests.support.ranks import run_ranks
from tests.support.sharding import assert_same_bits, whole_mesh, wiped

ROUNDS = 7
WIDTH = 768


def gpt2_shapes():
    """Those of distilgpt2 without its tied head, which a file would hold twice: 312 MiB."""
    shapes = {"wte": (50257, WIDTH), "wpe": (1024, WIDTH), "ln_f.w": (WIDTH,), "ln_f.b": (WIDTH,)}
    matrices = {"attn": (1, 3), "proj": (1, 1), "fc": (1, 4), "out": (4, 1)}
    for block in range(6):
        for name, (inputs, outputs) in matrices.items():
            shapes[f"{block}.{name}.w"] = (inputs * WIDTH, outputs * WIDTH)
            shapes[f"{block}.{name}.b"] = (outputs * WIDTH,)
        shapes |= {f"{block}.ln{i}.{part}": (WIDTH,) for i in (1, 2) for part in "wb"}
    return shapes


def measure(address, by_columns):
    """Returns each contender's milliseconds in each round, from one barrier to the next."""
    client, mesh = tdserve.connect(address), whole_mesh()
    whole = {key: torch.rand(shape) for key, shape in gpt2_shapes().items()}

    def sharded(dim):
        return {k: distribute_tensor(v.clone(), mesh, [Shard(dim)]) for k, v in whole.items()}

    source, target = sharded(0), sharded(-1 if by_columns else 0)
    flat = torch.cat([tensor.flatten() for tensor in whole.values()])

    def through_tdserve():
        client.publish("policy", source)
        client.load("policy", target)

    def through_files(folder):
        dcp.save(source, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        dcp.load(target, storage_reader=dcp.FileSystemReader(folder))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        contenders = [through_tdserve, lambda: through_files(*folders)]
        for contender in contenders:
            wiped(target)
            contender()
            assert_same_bits(target, whole)
        contenders.append(lambda: dist.broadcast(flat, 0))
        times = [[] for _ in contenders]
        for _ in range(ROUNDS + 1):
            for samples, contender in zip(times, contenders, strict=True):
                dist.barrier()
                start = time.perf_counter()
                contender()
                dist.barrier()
                samples.append((time.perf_counter() - start) * 1000)
    return [samples[1:] for samples in times]


def publish_and_load(device):
    with serving(device) as client:
        for by_columns, work in [(False, "same sharding"), (True, "rows to columns")]:
            times = run_ranks(2, measure, client.address, by_columns)[0]
            ours, files, broadcast = map(Figure.median_of, times)
            work = f"Publish and load 312 MiB on 2 ranks, {work}"
            yield Row(work, ours, "PyTorch checkpoint in /dev/shm", files, at_most=0.5)
            yield Row(work, ours, "gloo broadcast", broadcast)
