"""Sizes and servers for the checks, on a real GPU or in miniature."""

import contextlib
import mmap
import time
from dataclasses import dataclass
from fractions import Fraction

import torch

import tdserve
from tests.support.processes import Server

MIB = 1 << 20
GIB = 1 << 30
GPU_BYTES = 78 * GIB  # What the CPU and the simulated device stand in for, at scale 1.
LONG_TIMEOUT = 400  # Under the kit's for a stage, so that a check can still say what it waited for.


@dataclass(frozen=True)
class Scaled:
    device: str
    scale: Fraction

    def size(self, full_size):
        return int(full_size * self.scale) // 8 * 8

    @contextlib.contextmanager
    def serving(self, *flags, env=None):
        """Yields a server whose device is taken to have the scaled memory, and a client."""
        env = {"TDSERVE_SIM_CAPACITY": str(self.size(GPU_BYTES)), **(env or {})}
        if self.device == "cpu" or self.scale < 1:
            flags = (*flags, "--max-bytes", self.size(GPU_BYTES) // 5 * 4)
        with (
            Server("--device", self.device, *flags, env=env) as server,
            tdserve.connect(server.address) as client,
        ):
            yield server, client


def device_bytes(client):
    """Returns the memory of a scaled server's device, of which the budget is four fifths."""
    return client.status().memory[0].max_bytes // 4 * 5


def marked_zeros(size, mark=1):
    """Returns bytes that take no memory but for their first and their last, which are `mark`."""
    tensor = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    tensor[0] = tensor[-1] = mark
    return tensor


@contextlib.contextmanager
def timed(what, size):
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"{what}: {size / GIB:.2f} GiB in {seconds:.2f} s, {size / GIB / seconds:.2f} GiB/s")
