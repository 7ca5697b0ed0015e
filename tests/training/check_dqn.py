"""The example of DQN, on CartPole. `./run test-training` runs it."""

import re
import sys

import tdserve
from tests.support.processes import ROOT, Server, run


def test_it_learns_and_the_collectors_act_on_what_it_has_learned():
    with Server("--device=cpu") as server, tdserve.connect(server.address) as client:
        output = run(
            sys.executable, ROOT / "client/examples/dqn.py", server.address, timeout=900
        ).stdout
        print(output)
        # A random policy lasts about 22 steps.
        assert max(map(int, re.findall(r"return (\d+)", output))) >= 195
        assert client["buffer"][-2000:]["next", "done"].sum() < 2000 / 44
