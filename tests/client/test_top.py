"""tdctl top, on real servers."""

import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tdserve
from tests.support.every_write import rows
from tests.support.processes import Server, eventually, free_port, run

QUICKLY = ["top", "--interval=100ms"]


@pytest.fixture
def fresh():
    with Server("--device=cpu", "--max-bytes=1GiB") as server:
        yield server


def report_on(*addresses):
    return json.loads(
        run("tdctl", "--address", ",".join(addresses), "--json", *QUICKLY, "-n1").stdout
    )


@contextlib.contextmanager
def watching(address):
    """Yields the reports on one server as they come."""
    words = ["tdctl", "--address", address, "--json", *QUICKLY]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            yield (json.loads(line)[0] for line in process.stdout)
        finally:
            process.kill()


def test_it_shows_memory_names_and_how_full_queues_and_buffers_are(fresh):
    with tdserve.connect(fresh.address) as client:
        client.put("large", {"x": torch.ones(1 << 20)})
        client.replay("buffer", max_rows=7).append(rows(1, 2))
        queue = client.queue("work", key="id", consumers=["judge"], max_rows=9)
        queue.append(rows(1, 2, 3, 4, 5, 6))
        queue.take(1, consumer="judge").reject()
        with queue.take(2, consumer="judge"):
            (report,) = report_on(fresh.address)
            text = fresh.tdctl(*QUICKLY, "-n1").stdout

    assert (report["error"], report["name_count"]) == (None, 3)
    assert report["memory"][0]["max_bytes"] == 1 << 30
    assert report["memory"][0]["used_bytes"] >= 4 << 20
    assert report["largest_names"][0] == {"name": "large", "held_bytes": 4 << 20}
    judge = {"name": "judge", "pending": 3, "leased": 2, "failed": 1, "waiting_takers": 0}
    assert report["queues"] == [
        {"name": "work", "rows": 6, "max_rows": 9, "waiting_appends": 0, "consumers": [judge]}
    ]
    assert [(one["name"], one["rows"], one["max_rows"]) for one in report["replays"]] == [
        ("buffer", 2, 7)
    ]
    lines = [line.split() for line in text.splitlines()]
    assert ["work", "6", "9", "0", "judge", "3/2/1"] in lines
    assert ["buffer", "2", "7", "0", "0"] in lines
    assert "of 1.0 GiB" in text


def test_the_rates_add_up_to_the_calls_that_were_made(fresh):
    with tdserve.connect(fresh.address) as client, watching(fresh.address) as reports:
        last = next(reports)
        for _ in range(20):
            client.put("t", {"x": torch.ones(1000)})
        for _ in range(3):
            with pytest.raises(tdserve.NameNotFoundError):
                client.delete("absent")
        client.put("the end", {})

        totals = {"calls": 0, "errors": 0, "received_bytes": 0}
        quiet_reports = 0
        while quiet_reports < 2:
            report = next(reports)
            seconds = report["uptime_seconds"] - last["uptime_seconds"]
            for method in report["methods"]:
                if method["method"] in {"Put", "Delete"}:
                    for total in totals:
                        totals[total] += method[f"{total}_per_second"] * seconds
            quiet_reports += report["name_count"] == 2 and not report["methods"]
            last = report
    assert (round(totals["calls"]), round(totals["errors"])) == (24, 3)
    assert 80_000 < totals["received_bytes"] < 90_000


def test_a_slow_call_is_listed_and_one_that_waits_is_not(fresh):
    with (
        tdserve.connect(fresh.address, transport="grpc") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        with pytest.raises(TimeoutError):
            client.wait("never", timeout=0.2)
        upload = pool.submit(client.put, "slow", {"x": torch.ones(64 << 20)})
        eventually(lambda: upload.done() or client.status().upload_count)
        with fresh.frozen():
            time.sleep(0.2)
        upload.result()
    (report,) = report_on(fresh.address)
    calls = {call["method"]: call for call in report["slow_calls"]}
    assert "Wait" not in calls
    assert (calls["Put"]["name"], calls["Put"]["code"]) == ("slow", "OK")
    assert calls["Put"]["seconds"] >= 0.1
    assert "127.0.0.1" in calls["Put"]["client"]


def test_it_goes_on_while_a_server_is_down_and_through_its_restart(fresh):
    address = f"127.0.0.1:{free_port()}"
    up, down = report_on(fresh.address, address)
    assert (up["address"], up["error"], down["address"]) == (fresh.address, None, address)
    assert down["error"]
    text = run("tdctl", "--address", f"{fresh.address},{address}", *QUICKLY, "-n1").stdout
    assert [address, "no", "answer"] in [line.split() for line in text.splitlines()]
    assert run("tdctl", "--address", address, *QUICKLY, "-n1", check=False).returncode != 0

    with watching(address) as reports:
        for _ in range(2):
            next(report for report in reports if report["error"])
            with Server("--device=cpu", listen=address), tdserve.connect(address) as client:
                client.put("t", {})
                report = next(report for report in reports if report.get("name_count"))
                assert all(method["calls_per_second"] >= 0 for method in report["methods"])


def test_on_a_terminal_a_report_fits_and_names_cannot_steer_it(fresh):
    with tdserve.connect(fresh.address) as client:
        for i in range(20):
            client.queue(f"\x1b]0;title\x07\n{i}{'é' * 200}", key="id").append(rows(1))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 10, 80, 0, 0))
    with subprocess.Popen(["tdctl", "--address", fresh.address, *QUICKLY, "-n2"], stdout=theirs):
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError):  # A terminal ends with EIO.
            while part := os.read(ours, 1 << 16):
                drawn += part
    os.close(ours)
    screens = drawn.decode().split("\x1b[H\x1b[2J\x1b[?7l")[1:]
    assert len(screens) == 2
    for screen in screens:
        text = screen.removesuffix("\x1b[?7h")
        assert "title" in text
        assert text.count("\n") == 9
        assert not {"\x1b", "\x07"} & set(text)


@pytest.mark.parametrize("flag", ["--interval=99ms", "--interval=2h", "--interval=x", "--count=0"])
def test_a_bad_flag_is_named(cpu_server, flag):
    done = cpu_server.tdctl("top", flag, check=False)
    assert done.returncode != 0
    assert flag.partition("=")[0] in done.stderr
