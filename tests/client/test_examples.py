"""The three jobs under client/examples, with their real worker processes."""

import sys

import tdserve
from tests.support.processes import ROOT, Server, eventually, run

EXAMPLES = ROOT / "client" / "examples"


def test_grpo_sees_every_group_once_and_whole(server, client):
    lines = run(sys.executable, EXAMPLES / "grpo.py", server.address).stdout.splitlines()
    uids = [f"actor{actor}/prompt{prompt}" for actor in range(2) for prompt in range(6)]
    assert sorted(lines) == [f"{uid}: 4 rollouts, advantages of std 1.00" for uid in uids]
    assert len(client["rollouts"]) == 0


def test_weight_sync_delivers_the_last_version_and_frees_the_others():
    with Server("--device", "sim:0", "--result-ttl", "5s") as server:
        output = run(sys.executable, EXAMPLES / "weight_sync.py", server.address).stdout
        assert output == "actors with the final weights: 2\n"
        with tdserve.connect(server.address) as client:
            one_version = 257 * 256 * 4 + 8
            eventually(lambda: client.status().memory[0].used_bytes == one_version)


def test_replay_learns_from_a_buffer_that_stays_bounded(server):
    assert run("tdserve_replay", server.address).stdout.splitlines() == [
        "learned a mean weight of 1",
        "the buffer holds 2000 rows, from id 2800",
    ]
