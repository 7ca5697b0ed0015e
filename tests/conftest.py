"""Real server processes, for the tests that are written in Python."""

import itertools

import pytest

import tdserve
from tests.support.processes import Server


@pytest.fixture(scope="session", params=["cpu", "sim:0"])
def server(request):
    with Server("--device", request.param) as running:
        yield running


@pytest.fixture(scope="session")
def cpu_server():
    with Server("--device", "cpu") as running:
        yield running


@pytest.fixture
def client(server):
    with tdserve.connect(server.address) as connected:
        yield connected


@pytest.fixture
def put(client):
    """Stores data under a new name."""
    names = itertools.count()
    return lambda data, **options: client.put(f"td{next(names)}", data, **options)
