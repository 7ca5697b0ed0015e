"""Real server processes, for the tests that are written in Python."""

import itertools
import os
from fractions import Fraction

import pytest

import tdserve
from tests.support.processes import Server

os.environ["TDSERVE_CHECK_INVARIANTS"] = "1"  # For every server that the tests start.


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="the servers' device, such as cuda:0; may be repeated (default: cpu and sim:0)",
    )
    parser.addoption(
        "--client",
        choices=["blocking", "aio"],
        default="blocking",
        help="aio makes the calls of tests/client/python with tdserve.aio (default: blocking)",
    )
    parser.addoption(
        "--scale",
        type=Fraction,
        default=Fraction(1, 512),
        help="of the sizes in tests/gpu, where 1 suits a GPU of 80 GB (default: 1/512)",
    )


def pytest_configure(config):
    if config.getoption("client") == "aio":
        config.pluginmanager.import_plugin("tests.support.over_aio")


def devices_of(config):
    is_aio = config.getoption("client") == "aio"  # The server's device is nothing to a client.
    return config.getoption("device") or (["cpu"] if is_aio else ["cpu", "sim:0"])


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices_of(metafunc.config), scope="session")


@pytest.fixture(scope="session")
def devices(pytestconfig):
    """For a test that goes through them itself. One that takes `device` runs once for each."""
    return devices_of(pytestconfig)


@pytest.fixture(scope="session")
def server(device):
    with Server("--device", device) as running:
        yield running


@pytest.fixture(scope="session")
def cpu_server():
    with Server("--device", "cpu") as running:
        yield running


@pytest.fixture(params=["shared", "direct", "grpc"])
def transport(request, monkeypatch):
    """Runs a test on each transport: the clients that it makes, in any process, insist on that."""
    monkeypatch.setenv("TDSERVE_TRANSPORT", request.param)
    return request.param


@pytest.fixture
def socket_file(tmp_path_factory):
    """For --shared-listen. The path of `tmp_path` can be too long for a socket."""
    return f"unix:{tmp_path_factory.mktemp('lanes')}/socket"


@pytest.fixture
def client(server):
    with tdserve.connect(server.address) as connected:
        yield connected


@pytest.fixture
def put(client):
    """Stores data under a new name."""
    names = itertools.count()
    return lambda data, **options: client.put(f"td{next(names)}", data, **options)
