"""What only lanes have: tickets, frames, shared memory, and the way back to gRPC.

The other suites cover the calls that they carry.
"""

import contextlib
import gc
import mmap
import os
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch
from tensordict import TensorDict

import tdserve
from tdserve._codec._encode import Encoded
from tdserve._proto import METHODS
from tdserve._proto import service as pb
from tdserve._transport import _lane
from tdserve._transport._lane import BrokenLane, Lane, frame, word_for
from tests.support.mixed_calls import holds_nothing
from tests.support.processes import TIMEOUT, Server, eventually, run
from tests.support.proxy import LossyProxy

MIB = 1 << 20
LARGE = torch.arange(4 * MIB + 3)  # Eight times a lane's shared memory, and a little.
each_lane = pytest.mark.parametrize("kind", ["shared", "direct"])


@pytest.fixture(autouse=True)
def _no_preference(monkeypatch):
    monkeypatch.delenv("TDSERVE_TRANSPORT", raising=False)


@pytest.fixture(scope="module")
def watched():
    with Server("--device=cpu", "--metrics-listen=127.0.0.1:0", "--idle-timeout=1s") as server:
        yield server


def offer_of(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        return pb.OpenLaneResponse.FromString(channel.unary_unary(METHODS["OpenLane"].path)(b""))


def dial(kind, offer):
    if kind == "direct":
        return socket.create_connection(("127.0.0.1", offer.direct_port), TIMEOUT)
    opened = socket.socket(socket.AF_UNIX)
    opened.settimeout(TIMEOUT)
    opened.connect(offer.shared_path.replace("@", "\0"))
    return opened


def hello_for(kind, ticket):
    return frame(_lane.HELLO, word_for(kind, ticket).encode())


def open_lane(kind, server):
    offer = offer_of(server)
    lane = Lane(dial(kind, offer))
    assert lane.greet(offer.ticket).decode() == offer.countersign
    return lane


def holdings_of(server):
    process = Path(f"/proc/{server.process.pid}")
    return {
        "files": len(os.listdir(process / "fd")),
        "shared": (process / "maps").read_text().count("tdserve lane"),
    }


@contextlib.contextmanager
def costing_nothing_lasting(server):
    offer_of(server)  # gRPC opens some files at its first call.
    before = holdings_of(server)
    yield
    eventually(lambda: holds_nothing(server))
    eventually(lambda: all(count <= before[what] for what, count in holdings_of(server).items()))


def transport_to(address, **options):
    """Moves data there and back, and returns the way that it took."""
    with tdserve.connect(address, **options) as client:
        assert torch.equal(client.put("td", {"x": LARGE})["x"], LARGE)
        client.delete("td")
        return client.transport


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "shared"),
        (["--max-shared-bytes=0"], "shared"),
        (["--shared-listen=off"], "direct"),
        (["--shared-listen=off", "--direct-listen=off"], "grpc"),
    ],
)
def test_a_client_takes_the_fastest_way_that_there_is(flags, expected):
    with Server("--device=cpu", *flags) as server:
        assert transport_to(server.address) == expected


@each_lane
def test_a_client_that_insists_says_what_is_missing(kind):
    with (
        Server("--device=cpu", "--shared-listen=off", "--direct-listen=off") as server,
        pytest.raises(tdserve.UnavailableError, match=f"{kind} lane.*the server offers none"),
    ):
        transport_to(server.address, transport=kind, retry_for=0)


@pytest.mark.parametrize(
    "flag", ["--shared-listen=unix:", "--shared-listen=x", "--direct-listen=OFF"]
)
def test_a_bad_address_for_lanes_stops_the_start(flag):
    refused = run("tdserve", "--listen=127.0.0.1:0", flag, check=False)
    assert f"{flag.partition('=')[0]} expects" in refused.stderr


def test_an_unknown_transport_is_refused(cpu_server):
    with pytest.raises(ValueError, match="transport must be one of auto, shared, direct, grpc"):
        tdserve.connect(cpu_server.address, transport="rdma")
    refused = cpu_server.tdctl("ls", check=False, env=os.environ | {"TDSERVE_TRANSPORT": "rdma"})
    assert "TDSERVE_TRANSPORT must be" in refused.stderr


@pytest.mark.parametrize("port", ["refuses", "is silent", "is another's"])
def test_a_blocked_port_costs_one_try(port):
    """Only gRPC's port is forwarded, as by a firewall or a container."""
    with (
        Server("--device=cpu", "--shared-listen=off") as server,
        LossyProxy(server, with_lanes=False) as proxy,
        socket.socket() as blocked,
        ThreadPoolExecutor() as threads,
    ):
        blocked.bind((proxy.address.partition(":")[0], offer_of(server).direct_port))
        if port != "refuses":
            blocked.listen()

        def answer_each_client():
            for _ in range(2):
                with blocked.accept()[0] as caller:
                    caller.sendall(frame(_lane.HELLO, b"a guess"))

        if port == "is another's":
            threads.submit(answer_each_client)
        assert transport_to(proxy.address) == "grpc"
        run("tdctl", "--address", proxy.address, "ls")
        if port == "is silent":
            blocked.setblocking(False)
            for _ in range(2):
                blocked.accept()[0].close()
            with pytest.raises(BlockingIOError):
                blocked.accept()


def test_a_server_that_knows_no_lanes_is_reached_over_grpc(cpu_server):
    class AllButOpenLane(grpc.GenericRpcHandler):
        def service(self, details):
            if details.method == METHODS["OpenLane"].path:
                return None
            headers = [pair for pair in details.invocation_metadata if "tdserve" in pair[0]]
            return grpc.stream_stream_rpc_method_handler(
                lambda requests, _: behind.stream_stream(details.method)(requests, metadata=headers)
            )

    older = grpc.server(ThreadPoolExecutor(), [AllButOpenLane()])
    address = f"127.0.0.1:{older.add_insecure_port('127.0.0.1:0')}"
    older.start()
    with grpc.insecure_channel(cpu_server.address, [("grpc.enable_http_proxy", 0)]) as behind:
        try:
            assert transport_to(address) == "grpc"
            run("tdctl", "--address", address, "ls")
        finally:
            older.stop(0).wait()


def test_past_the_most_lanes_clients_use_grpc():
    with (
        Server("--device=cpu", "--max-lanes=1") as server,
        tdserve.connect(server.address) as first,
    ):
        assert (first.transport, transport_to(server.address)) == ("shared", "grpc")
        with pytest.raises(tdserve.ResourceExhaustedError, match="--max-lanes"):
            transport_to(server.address, transport="shared")


def test_shared_memory_stays_within_its_budget():
    with Server("--device=cpu", "--max-shared-bytes=8MiB") as server:
        lanes = [open_lane("shared", server) for _ in range(3)]
        assert holdings_of(server)["shared"] == 2
        for lane in lanes:
            lane.close()
        eventually(lambda: holdings_of(server)["shared"] == 0)


def test_a_client_can_neither_shrink_its_memory_nor_change_stored_bytes_through_it(cpu_server):
    offer = offer_of(cpu_server)
    with dial("shared", offer) as opened:
        opened.sendall(hello_for("shared", offer.ticket))
        (file,) = socket.recv_fds(opened, 256, 1)[1]
        with pytest.raises(PermissionError):
            os.ftruncate(file, 0)
        with mmap.mmap(file, 0) as memory:
            assert not any(memory[:])
        os.close(file)
    with tdserve.connect(cpu_server.address, transport="shared") as client:
        remote = client.put("kept", {"x": LARGE[: MIB // 8]})
        for lane in client._connections[cpu_server.address]._lanes._idle:
            for slot in lane._slots:
                slot[:] = bytes(len(slot))
        assert torch.equal(remote["x"], LARGE[: MIB // 8])
        client.delete("kept")


@each_lane
@pytest.mark.parametrize("ticket", ["wrong", "used", "overheard", "absent", "a call"])
def test_a_socket_without_a_good_ticket_is_closed(watched, kind, ticket):
    with costing_nothing_lasting(watched):
        offer = offer_of(watched)
        if ticket == "used":
            assert Lane(dial(kind, offer)).greet(offer.ticket)
        first = {
            "wrong": hello_for(kind, offer.countersign),
            "used": hello_for(kind, offer.ticket),
            "overheard": hello_for("shared" if kind == "direct" else "direct", offer.ticket),
            "absent": b"",
            "a call": frame(_lane.CALL, b"List") + frame(_lane.LAST_MESSAGE, b""),
        }
        with dial(kind, offer) as opened:
            opened.sendall(first[ticket])
            assert opened.recv(256) == b""


@each_lane
@pytest.mark.parametrize("method", ["Nothing", "OpenLane", "Wait"])
def test_a_method_that_no_lane_carries_is_refused_and_the_lane_lives_on(watched, kind, method):
    lane = open_lane(kind, watched)
    lane.write(frame(_lane.CALL, method.encode()) + frame(_lane.LAST_MESSAGE, b""))
    assert lane.receive() == (_lane.END, f'12\n\na lane does not carry "{method}"'.encode())
    lane.write(frame(_lane.CALL, b"GetStatus") + frame(_lane.LAST_MESSAGE, b""))
    assert pb.GetStatusResponse.FromString(lane.receive()[1]).instance_id


@each_lane
@pytest.mark.parametrize(
    "bad",
    [
        frame(_lane.LAST_MESSAGE, b"", 1, slot=5),
        frame(_lane.LAST_MESSAGE, b"", MIB + 1, slot=1),
        frame(_lane.LAST_MESSAGE, b"", 1 << 63),
        frame(_lane.FREED, b""),
        frame(99, b""),
        bytes([_lane.LAST_MESSAGE, 0, 0, 0, 255, 255, 255, 255, *bytes(8)]),
    ],
    ids=["slot", "past a slot", "payload", "freed", "kind", "message"],
)
def test_a_frame_out_of_bounds_closes_the_lane(watched, kind, bad):
    with costing_nothing_lasting(watched):
        lane = open_lane(kind, watched)
        lane.write(frame(_lane.CALL, b"GetStatus") + bad)
        with pytest.raises(BrokenLane):
            lane.receive()


def begin_put(lane, stalls):
    """Sends all of an upload but its payload."""
    value = Encoded(TensorDict(x=LARGE))
    parts = value.outlines(pb.PutRequest(name="cut").SerializeToString())
    lane.write(frame(_lane.CALL, b"Put") + b"".join(frame(_lane.MESSAGE, p) for p in parts))
    if stalls == "in a frame":
        lane.write(frame(_lane.LAST_MESSAGE, b"", value.size))


@each_lane
@pytest.mark.parametrize("stalls", ["in a frame", "between frames"])
def test_an_upload_that_stalls_is_refused_and_freed(watched, kind, stalls):
    with costing_nothing_lasting(watched):
        lane = open_lane(kind, watched)
        begin_put(lane, stalls)
        assert b"--idle-timeout" in lane.receive()[1]
        eventually(lambda: holds_nothing(watched))
        lane.close()


@each_lane
def test_a_download_that_stalls_lets_go_of_its_version(watched, kind):
    with costing_nothing_lasting(watched), tdserve.connect(watched.address) as client:
        client.put("stalled", {"x": LARGE})
        lane = open_lane(kind, watched)
        request = pb.FetchRequest(view={"name": "stalled"}).SerializeToString()
        lane.write(frame(_lane.CALL, b"Fetch") + frame(_lane.LAST_MESSAGE, request))
        assert lane.receive()[0] == _lane.MESSAGE
        client.delete("stalled")


@each_lane
def test_a_client_that_is_killed_in_its_transfers_leaves_nothing(watched, kind):
    program = f"""if True:
        import threading, torch, tdserve
        client = tdserve.connect({watched.address!r}, transport={kind!r})
        data = {{"x": torch.ones(1 << 24)}}
        remote = client.put("killed", data)
        threading.Thread(target=lambda: [remote.fetch() is None for _ in iter(int, 1)]).start()
        while True:
            client.put("killed", data)
            print(flush=True)
    """
    with costing_nothing_lasting(watched):
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as killed:
            assert killed.stdout.read(3) == b"\n\n\n"
            killed.kill()
        eventually(
            lambda: holdings_of(watched)["shared"] == 0 and not watched.metrics()["tdserve_uploads"]
        )
        with tdserve.connect(watched.address) as client:
            assert client["killed"]["x"].all()
            client.delete("killed")


@each_lane
def test_a_client_that_is_dropped_closes_its_lanes_at_once(watched, kind):
    gc.disable()
    try:
        client = tdserve.connect(watched.address, transport=kind)
        assert "absent" not in client
        (lane,) = map(weakref.ref, client._connections[watched.address]._lanes._idle)
        del client
        assert lane() is None
    finally:
        gc.enable()


def test_a_download_outlives_a_server_that_has_sent_it_all():
    with Server("--device=cpu") as server, tdserve.connect(server.address) as client:
        client.put("td", {"x": LARGE[: MIB // 4]})
        lane = open_lane("shared", server)
        request = pb.FetchRequest(view={"name": "td"}).SerializeToString()
        lane.write(frame(_lane.CALL, b"Fetch") + frame(_lane.LAST_MESSAGE, request))
        received = bytearray()
        kind = lane.receive()[0]
        server.stop()
        while kind == _lane.MESSAGE:
            part = bytearray(lane.payload_left)
            lane.read_payload(memoryview(part))
            received += part
            kind = lane.receive()[0]
    assert received == LARGE[: MIB // 4].numpy().tobytes()


def test_lanes_leave_descriptors_for_everything_else():
    flags = ["--device=cpu", "--listen=127.0.0.1:0"]
    command = ["prlimit", "--nofile=64:200", "tdserve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as limited:
        first_line = limited.stderr.readline().decode()
        limited.terminate()
    assert "--max-lanes is lowered to 100" in first_line


def test_a_socket_file_is_replaced_after_a_crash_and_removed_at_a_stop(socket_file):
    flags = ["--device=cpu", "--shared-listen", socket_file]
    Server(*flags).kill()
    with Server(*flags) as server:
        second = run("tdserve", "--listen=127.0.0.1:0", *flags, check=False)
        assert "cannot listen for shared lanes" in second.stderr
        assert transport_to(server.address) == "shared"
    assert not Path(socket_file.removeprefix("unix:")).exists()
