"""The plugin behind `--client=aio`: it reruns tests/client/python with `tdserve.aio`."""

from tests.support import blocking_aio

# The tests that cannot apply, by the start of their names.
LEFT_OUT = {
    "test_aio": "they use the async client themselves",
    "test_device_tensors.py": "its calls are made in other processes",
    "test_forks.py": "its calls are made in other processes",
    "test_notebook.py": "an async handle shows nothing that needs a call",
    "test_packaging.py": "it tests the package, and no client",
    "test_peak_memory.py": "its calls are made in other processes",
    "test_torchrl.py": "TorchRL's interfaces block",
    "test_transfer_queue.py": "it tests its own async forms",
    "test_weights_ranks.py": "its calls are made in other processes",
}


def pytest_configure():
    blocking_aio.stand_in_for_the_blocking_client()


def pytest_collection_modifyitems(config, items):
    starts = tuple(f"tests/client/python/{name}" for name in LEFT_OUT)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid.startswith(starts)])
    items[:] = [item for item in items if not item.nodeid.startswith(starts)]
