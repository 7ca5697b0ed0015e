"""The plugin behind `--client=aio`: it reruns tests/client/python with `tdserve.aio`."""

from tests.support import blocking_aio

_ELSEWHERE = "it makes its calls in other processes, which have no adapter"

# The tests that cannot apply, by the start of their names.
LEFT_OUT = {
    "test_aio": "they use the async client themselves",
    "test_device_tensors.py": _ELSEWHERE,
    "test_fetch_into.py::test_it_fills_every_layout_on_every_device": _ELSEWHERE,
    "test_fetch_into.py::test_small_leaves_reach_a_device_together": _ELSEWHERE,
    "test_forks.py": _ELSEWHERE,
    "test_local_server.py": "it tests how a server is started",
    "test_notebook.py": "an async handle shows nothing that needs a call",
    "test_packaging.py": "it tests the package, and no client",
    "test_peak_memory.py": _ELSEWHERE,
    "test_processes.py": _ELSEWHERE,
    "test_rows.py::test_memory_returns_after_clients_are_killed": _ELSEWHERE,
    "test_torchrl.py": "TorchRL's interfaces block",
    "test_transfer_queue": "it tests its own async forms",
    "test_weights.py::test_a_publisher_killed": _ELSEWHERE,
    "test_weights_ranks.py": _ELSEWHERE,
}


def pytest_configure():
    blocking_aio.stand_in_for_the_blocking_client()


def pytest_collection_modifyitems(config, items):
    starts = tuple(f"tests/client/python/{name}" for name in LEFT_OUT)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid.startswith(starts)])
    items[:] = [item for item in items if not item.nodeid.startswith(starts)]
