"""The example of asynchronous GRPO, on distilgpt2. `./run test-training` runs it."""

import sys

import pytest

import tdserve
from tests.support.processes import ROOT, Server, run

STEPS = 20


@pytest.mark.parametrize("kills", [[], ["--kill-every=6"]], ids=["calm", "killed"])
def test_the_reward_rises_and_each_row_is_trained_on_once(kills):
    with Server("--device=cpu") as server, tdserve.connect(server.address) as client:
        example = ROOT / "client/examples/async_grpo.py"
        output = run(
            sys.executable, example, server.address, f"--steps={STEPS}", *kills, timeout=1500
        ).stdout
        print(output)
        uids = [f"{prompt}/{row}" for prompt in range(4 * STEPS) for row in range(8)]
        assert sorted(client["policy"]["trained"].split()) == sorted(uids)
        assert client.queue("rollouts").counts().rows == 0
        rewards = client["policy"]["rewards"]
        assert rewards[-4:].mean() > 2 * rewards[:4].mean()
        assert (output.count("restarting") >= 3) == bool(kills)
