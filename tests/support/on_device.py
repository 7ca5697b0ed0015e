"""Runs a function in a Python of its own, in which torch can use a device.

The simulated device must be loaded before torch, and a GPU's memory is freed only with the process.
"""

import ctypes
import inspect
import json
import runpy
import sys
import types

import torch

from tests.support.processes import ROOT, TIMEOUT, run, variables_for


def run_on(device, function, *arguments, timeout=TIMEOUT):
    """Returns what `function(device, *arguments)` prints. The arguments travel as JSON."""
    call = [inspect.getfile(function), function.__name__, json.dumps([device, *arguments])]
    env = variables_for(device)
    return run(sys.executable, "-m", __name__, *call, env=env, cwd=ROOT, timeout=timeout).stdout


class Counters(ctypes.Structure):
    """As in tests/sim/sim_device.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ["to_device_bytes", "to_host_bytes", "transfers", "syncs", "kernels"]
    )


def take_sim_counters():
    counters = Counters()
    ctypes.CDLL(None).TdserveSimTakeCounters(ctypes.byref(counters))
    return counters


def _main(file, name, arguments):
    device, *others = json.loads(arguments)
    if device.startswith("sim"):
        module = types.ModuleType("sim")
        module.is_available = lambda: True
        module.current_device = lambda: 0
        torch._register_device_module("sim", module)
    runpy.run_path(file)[name](device, *others)


if __name__ == "__main__":
    _main(*sys.argv[1:])
