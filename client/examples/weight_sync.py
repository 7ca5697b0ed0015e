"""Weight sync: a trainer publishes its state dict; actors load each new version that they see.

python weight_sync.py HOST:PORT
"""

import multiprocessing
import sys

import torch

import tdserve

ACTORS = 2
STEPS = 20


def make_policy() -> torch.nn.Module:
    return torch.nn.Linear(256, 256)


def act(client: tdserve.Client) -> float:
    policy = make_policy()
    seen = 0
    while True:
        # The handle is pinned, so the weights and the step below are from one version.
        with client.wait("policy", newer_than=seen, timeout=60) as published:
            published.at("weights").fetch(out=policy.state_dict())
            step, seen = published["step"], published.version
        if step == STEPS:
            return float(policy(torch.ones(256)).sum().item())


def train(client: tdserve.Client) -> float:
    policy = make_policy()
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        policy(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        # The old version is freed as soon as the last actor has let go of it.
        client.put("policy", {"weights": policy.state_dict(), "step": step})
    return float(policy(torch.ones(256)).sum().item())


def main(address: str) -> None:
    client = tdserve.connect(address)
    with multiprocessing.get_context("spawn").Pool(ACTORS) as actors:
        acting = actors.map_async(act, [client] * ACTORS)
        output = train(client)
        print("actors with the final weights:", acting.get().count(output))
        actors.close()
        actors.join()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7340")
