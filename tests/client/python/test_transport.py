"""Proxies, requests that are too large, cancelled downloads, and `repr` when no server answers."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tdserve
from tdserve._proto import service as pb
from tdserve._transport._addresses import is_local
from tests.support.processes import TIMEOUT, Server, eventually, free_port

PROXY_VARIABLES = ["grpc_proxy", "https_proxy", "http_proxy"]


@pytest.fixture(params=PROXY_VARIABLES)
def proxy(request, monkeypatch):
    """A listener that never answers, and that one variable names as the proxy."""
    for name in [*PROXY_VARIABLES, "no_proxy", "no_grpc_proxy"]:
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv(request.param, f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield listener


@pytest.fixture(scope="module")
def unix_server(tmp_path_factory):
    with Server("--device", "cpu", listen=f"unix:{tmp_path_factory.mktemp('unix')}/s") as server:
        yield server


def test_local_addresses_bypass_the_proxy(cpu_server, unix_server, proxy):
    by_name = cpu_server.address.replace("127.0.0.1", "localhost")
    for address in [cpu_server.address, by_name, f"dns:///{by_name}", unix_server.address]:
        with tdserve.connect(address, retry_for=0) as client:
            assert "absent" not in client
    proxy.setblocking(False)
    with pytest.raises(BlockingIOError):
        proxy.accept()


def test_other_addresses_go_to_the_proxy(proxy):
    proxy.settimeout(TIMEOUT)
    with ThreadPoolExecutor() as threads, tdserve.connect("td.invalid:1", retry_for=0) as client:
        listed = threads.submit(client.list)
        with proxy.accept()[0] as connection:
            assert connection.recv(100).startswith(b"CONNECT td.invalid:1 ")
        assert isinstance(listed.exception(), tdserve.UnavailableError)


def test_local_addresses_are_known_in_every_spelling():
    local = ["127.9.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "0.0.0.0:1", "LocalHost.:1"]
    local += ["a.localhost:1", "ipv4:127.0.0.1:1", "ipv6:[::1]:1", "unix:///a", "unix-abstract:a"]
    others = ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.example:1", "127.example:1", "dns:1"]
    assert [address for address in local + others if is_local(address)] == local


def test_a_request_that_is_too_large_is_refused_before_it_is_sent():
    remote = tdserve.connect(f"127.0.0.1:{free_port()}")["td"]
    rows = np.full(7_000_000, -(2**63))  # Ten bytes each.
    with pytest.raises(
        tdserve.ResourceExhaustedError, match=r"7,000,000 listed rows.*64 MiB.*slice"
    ):
        remote[rows].fetch()
    with pytest.raises(tdserve.ResourceExhaustedError, match=r"7,000,000 row ids.*fewer rows"):
        remote.update_rows(rows, {})
    with pytest.raises(tdserve.ResourceExhaustedError, match="default_value"):
        remote.split_keys(["a"], strict=False, default=torch.zeros(17 << 20))


def test_a_download_that_the_server_cancels_names_the_flag(transport):
    with (
        Server("--device", "cpu", "--idle-timeout", "500ms") as server,
        tdserve.connect(server.address, retry_for=0) as client,
    ):
        handle = client.put("large", {"x": torch.zeros(1 << 24)})._handle

        def stall(_):
            eventually(lambda: client.status().download_count == 0)

        with pytest.raises(tdserve.Error, match="--idle-timeout"):
            handle.download(pb.FetchRequest(view=handle.view), pb.FetchResponse, None, stall)


def test_repr_gives_up_on_a_server_that_is_down_or_hung(cpu_server, monkeypatch):
    with (
        tdserve.connect(f"127.0.0.1:{free_port()}", retry_for=60) as client,
        monkeypatch.context() as patch,
    ):
        patch.setattr("time.sleep", lambda _: pytest.fail("repr backed off, to try again"))
        assert "UnavailableError" in repr(client["td"])
        assert "UnavailableError" in repr(client["td"].keys())
    with tdserve.connect(cpu_server.address, idle_timeout=float("inf")) as client:
        remote = client.put("hung", {})
        with cpu_server.frozen():
            assert "DeadlineExceededError" in repr(remote)
            assert "DeadlineExceededError" in repr(remote.keys())


def test_repr_escapes_text_that_would_garble_a_terminal(client):
    text = "a\u2028\u202e\x1b"
    remote = client.put(text, TensorDict({text: {text: torch.zeros(1)}}, [1], names=[text]))
    for shown in map(repr, [remote, remote.keys(True), remote.at(text + "?"), client[text + "?"]]):
        assert shown.replace("\n", "").isprintable(), shown
    assert repr(remote).count(r"a\u2028\u202e\x1b") == 4
    client.delete(text)
