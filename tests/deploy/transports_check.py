"""Lanes in surroundings that need namespaces or an old build. `./run test-transports` runs it."""

import os
import sys

import pytest

from tests.support.processes import ROOT, Server, run
from tests.support.two_hosts import on_first_host

# Moves data both ways from each SDK, and prints the way that Python's took.
ROUND_TRIP = """if True:
    import subprocess, sys, torch, tdserve
    large = torch.arange(1 << 23)
    with tdserve.connect(sys.argv[1]) as client:
        assert torch.equal(client.put("large", {"x": large})["x"], large)
        with client.pipeline() as calls:
            calls.append("log", {"step": [1, 2]})
            steps = calls.get("log", "step")
        assert steps.result().tolist() == [1, 2]
        subprocess.run(["tdserve_demo", sys.argv[1]], check=True, stdout=subprocess.DEVNULL)
        print(client.transport)
"""
# Starts the server that the arguments name, and runs that against it.
WITH_A_SERVER = f"""if True:
    import subprocess, sys
    with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            subprocess.run([sys.executable, "-c", {ROUND_TRIP!r}, address], check=True)
        finally:
            server.terminate()
"""


@pytest.fixture(autouse=True)
def _no_preference(monkeypatch):
    monkeypatch.delenv("TDSERVE_TRANSPORT", raising=False)


def test_a_tiny_dev_shm_changes_nothing():
    shrunk = 'mount -t tmpfs -o size=64k tmpfs /dev/shm; "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-ec", shrunk, "-"]
    server = ["tdserve", "--device=cpu", "--listen=127.0.0.1:0"]
    assert run(*container, sys.executable, "-c", WITH_A_SERVER, *server).stdout == "shared\n"


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [("true", "direct"), ("ip rule add sport 7342 blackhole", "grpc")],
    ids=["open", "packets dropped"],
)
def test_another_host_uses_the_direct_port_unless_it_is_blocked(set_up, expected):
    flags = '--listen "$TDSERVE_BENCH_HOST:0" --direct-listen "$TDSERVE_BENCH_HOST:7342"'
    flags += " --device=cpu --insecure"  # Only the first host can reach the second.
    enter = 'nsenter --net="$TDSERVE_BENCH_NETWORK"'
    server = ["sh", "-ec", f"{enter} {set_up}; exec {enter} tdserve {flags}"]
    done = run(*on_first_host(sys.executable, "-c", WITH_A_SERVER, *server), cwd=ROOT)
    assert done.stdout == f"{expected}\n"


def test_the_released_server_is_reached_over_grpc():
    programs = ROOT / "build/released/bin"
    assert "0.1.0" in run(programs / "tdserve", "--version").stdout
    with Server("--device=cpu", env={"PATH": f"{programs}:{os.environ['PATH']}"}) as server:
        assert run(sys.executable, "-c", ROUND_TRIP, server.address).stdout == "grpc\n"
