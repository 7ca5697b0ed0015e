"""Three real servers, through the Python SDK and, by tdctl, the C++ one."""

import contextlib
import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import tdserve
from tests.support.processes import Server, run

NAMES = sorted(f"name{i}" for i in range(60))


@pytest.fixture
def servers(tmp_path):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(Server("--device=cpu", "--data-dir", tmp_path / str(i)))
            for i in range(3)
        ]
        yield {server.address: server for server in started}


def filled(addresses):
    client = tdserve.connect(list(addresses), retry_for=0)
    for name in NAMES:
        client.put(name, {"label": name, "x": torch.arange(4)}, batch_size=[4])
    return client


def tdctl(addresses, *arguments, **options):
    return run("tdctl", "--address", ",".join(addresses), *arguments, **options)


@pytest.mark.parametrize("case", json.loads(Path(__file__).with_name("placement.json").read_text()))
def test_both_sdks_place_names_as_the_vectors_say(case):
    client = tdserve.connect(case["addresses"][::-1])
    for name, owner in case["owners"].items():
        assert client.server_of(name).address == owner
        assert tdctl(case["addresses"], "locate", name).stdout == f"{owner}\n"


def test_names_are_spread_listed_and_saved_and_each_sdk_finds_the_others(servers):
    client = filled(servers)
    shares = [server.list() for server in client.servers]
    assert all(shares)
    assert sorted(name for share in shares for name in share) == client.list() == NAMES
    listed = json.loads(tdctl(servers, "--json", "ls").stdout)
    assert [(info["name"], info["server"]) for info in listed] == [
        (name, client.server_of(name).address) for name in NAMES
    ]
    for share in shares:
        assert tdctl(servers, "keys", share[0]).stdout == "label\nx\n"
        assert pickle.loads(pickle.dumps(client))[share[0]]["label"] == share[0]
    assert client.checkpoint().name_count == len(NAMES)
    assert tdctl(servers, "checkpoint").stdout.startswith("60 names")
    statuses = json.loads(tdctl(servers, "--json", "status").stdout)
    assert [status["name_count"] for status in statuses] == list(map(len, shares))
    with pytest.raises(ValueError, match=r"client\.servers"):
        client.status()


def test_results_stay_with_their_source_and_tags_keep_names_together(servers):
    client = tdserve.connect(",".join(servers))
    client.append("{run}queue", {"x": torch.arange(4)})
    queue = client["{run}queue"]
    queue.take(1, save_as="batch{run}")
    assert client["batch{run}"].group_by("x")[1][0].save_as("{run}group")["x"].tolist() == [0]
    with client.server_of("run") as home:
        at_home = home.list()
    assert at_home == client.list()
    elsewhere = next(name for name in NAMES if client.server_of(name).address != home.address)
    for misplace in [lambda: queue.save_as(elsewhere), lambda: queue.take(1, save_as=elsewhere)]:
        with pytest.raises(ValueError, match=r"the same {tag}"):
            misplace()
    for command in [
        ["take", queue.name, 1, "--save-as", elsewhere],
        ["flatten-keys", queue.name, "--save-as", elsewhere],
        ["split-keys", queue.name, "--part", "{run}part=x", "--rest", elsewhere],
    ]:
        assert "the same {tag}" in tdctl(servers, *command, check=False).stderr
    assert (len(queue), len(client.list())) == (3, 3)


def test_a_server_that_is_down_fails_only_its_own_names(servers):
    client = filled(servers)
    down, *up = client.servers
    lost = down.list()
    servers[down.address].kill()
    for name in NAMES:
        if name in lost:
            with pytest.raises(tdserve.UnavailableError, match=down.address):
                client.put(name, {})
        else:
            assert client[name]["label"] == name
    assert not set(lost) & {name for server in up for name in server}
    for call in [client.list, client.checkpoint]:
        with pytest.raises(tdserve.UnavailableError, match=down.address):
            call()
    assert down.address in tdctl(servers, "show", lost[0], check=False).stderr
    assert tdctl(servers, "show", up[0].list()[0]).returncode == 0


@pytest.mark.parametrize("address", ["a:1,a:1", "a:1,", "a:1,b"])
def test_a_bad_list_is_refused(address):
    with pytest.raises(ValueError, match=r"twice|HOST:PORT"):
        tdserve.connect(address)
    assert re.search("twice|HOST:PORT", tdctl([address], "locate", "x", check=False).stderr)
