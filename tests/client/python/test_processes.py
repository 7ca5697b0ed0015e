"""Pickling, interrupts, and servers that are down."""

import pickle
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
import torch

import tdserve
from tests.support.processes import TIMEOUT, Server, run


def script(tmp_path, address, body):
    """Returns the command that runs `body` with a `client`, in a process of its own."""
    path = tmp_path / "script.py"
    path.write_text(
        "import multiprocessing, operator, torch, tdserve\n"
        "if __name__ == '__main__':\n"
        f"    client = tdserve.connect({address!r})\n"
        + textwrap.indent(textwrap.dedent(body), "    ")
    )
    return [sys.executable, path]


def test_clients_and_views_of_names_pickle_as_address_and_name_but_results_do_not(put, client):
    remote = put({"n": {"x": torch.arange(3)}}, batch_size=[3])
    assert pickle.loads(pickle.dumps(remote.at("n")[1:]))["x"].tolist() == [1, 2]
    assert remote.name in pickle.loads(pickle.dumps(client))
    pickled = pickle.dumps(remote)
    remote["large"] = torch.zeros(3, 1000)
    assert len(pickle.dumps(remote)) == len(pickled) < 3 * 1000
    with pytest.raises(TypeError, match="save_as"):
        pickle.dumps(remote.snapshot())


def test_handles_work_in_spawned_workers_and_in_forks_before_the_first_call(cpu_server, tmp_path):
    tdserve.connect(cpu_server.address).put("shared", {"s": "text"})
    body = """
        for method in ["fork", "spawn"]:
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(operator.getitem, (client["shared"], "s")), client["shared"]["s"])
    """
    assert run(*script(tmp_path, cpu_server.address, body)).stdout == "text text\n" * 2


def test_ctrl_c_interrupts_each_shape_of_call(cpu_server, tmp_path):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        remote = client.put("blocked", {"x": 1})
        print("ready", flush=True)
        input()
        large = {"x": torch.zeros(1 << 24)}
        for call in [client.list, remote.fetch, lambda: client.put("never", large)]:
            try:
                print("calling", flush=True)
                call()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
    """
    command = script(tmp_path, cpu_server.address, body)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "ready\n"
        with cpu_server.frozen():
            print(file=child.stdin, flush=True)
            for _ in range(3):
                assert child.stdout.readline() == "calling\n"
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.5)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "interrupted\n"
        assert child.wait(TIMEOUT) == 0
    assert "never" not in tdserve.connect(cpu_server.address)


def test_a_silent_server_times_calls_out_and_does_not_block_dropping_handles(cpu_server):
    with tdserve.connect(cpu_server.address, idle_timeout=1) as client:
        remote = client.put("silent", {"x": 1})
        results = [remote.snapshot() for _ in range(3)]
        with cpu_server.frozen():
            for call in [client.list, remote.fetch, lambda: remote.set("y", torch.zeros(1 << 24))]:
                with pytest.raises(TimeoutError):
                    call()
            results.clear()
    with pytest.raises(tdserve.Error, match="closed"):
        remote.fetch()


def test_a_server_that_is_down_fails_the_call_and_names_its_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(tdserve.UnavailableError, match=address):
            tdserve.connect(address, timeout=2)["td"].fetch()


def test_exiting_releases_results_and_is_quiet_even_if_the_server_has_gone(tmp_path):
    with Server("--device", "cpu") as server:
        run(*script(tmp_path, server.address, "held = client.put('td', {}).snapshot()"))
        assert tdserve.connect(server.address).status().result_count == 0
        body = f"""
            held = client["td"].snapshot()
            import os; os.kill({server.process.pid}, 15)
        """
        assert "Traceback" not in run(*script(tmp_path, server.address, body)).stderr
