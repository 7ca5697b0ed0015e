"""Runs the five operations on a batch of rollouts: `python -m tdserve.demo`."""

import argparse
import contextlib
import sys
import uuid

import torch
from tensordict import TensorDict, is_leaf_nontensor

import tdserve

__all__: list[str] = []

_ROLLOUTS = 256
_PROMPTS = 4


def _make_rollouts() -> TensorDict:
    """Returns four prompts' worth of rollouts, with flat keys as an actor might log them."""
    torch.manual_seed(0)
    tokens = [torch.randint(50_000, (5 + row % 23,)) for row in range(_ROLLOUTS)]
    entries = {
        "uid": [f"prompt-{row % _PROMPTS}" for row in range(_ROLLOUTS)],
        "tokens": torch.nested.nested_tensor(tokens, layout=torch.jagged),
        "obs.pixels": torch.randint(256, (_ROLLOUTS, 3, 84, 84), dtype=torch.uint8),
        "obs.state": torch.rand(_ROLLOUTS, 17),
        "next.reward": torch.rand(_ROLLOUTS),
    }
    return TensorDict(entries, batch_size=[_ROLLOUTS])


def _leaves(td: tdserve.RemoteTensorDict) -> list[object]:
    return list(td.keys(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor))


def _show(call: str, *results: object) -> None:
    print(f"\n>>> {call}", *results, sep="\n")


def _run(client: tdserve.Client) -> None:
    name = f"demo-{uuid.uuid4().hex[:8]}"  # A shared server may hold someone's "rollouts".
    rollouts = client.put(name, _make_rollouts(), ttl=600)
    device = client.server_of(name).status().memory[0].device
    _show(f'rollouts = client.put("{name}", td)', f"{len(rollouts)} rollouts, on {device}")
    _show("rollouts.keys()", list(rollouts.keys()))

    nested = rollouts.unflatten_keys()
    _show("nested = rollouts.unflatten_keys()", _leaves(nested))

    obs, rest = nested.split_keys(["obs"])
    _show('obs, rest = nested.split_keys(["obs"])', _leaves(obs), _leaves(rest))

    uids, groups = rest.group_by("uid")
    sizes = [f"{uid}: {len(group)} rollouts" for uid, group in zip(uids, groups, strict=True)]
    _show('uids, groups = rest.group_by("uid")', *sizes)

    reward = groups[0].get(("next", "reward"))
    _show('groups[0].get(("next", "reward"))', f"{len(reward)} rewards, mean {reward.mean():.3f}")
    padded = groups[0].get("tokens", as_padded_tensor=True)
    _show('groups[0].get("tokens", as_padded_tensor=True)', f"shape {list(padded.shape)}")
    client.delete(name)


def _main() -> None:
    parser = argparse.ArgumentParser("python -m tdserve.demo", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="auto", help="of the server that the demo starts")
    where.add_argument("--address", help="HOST:PORT of a running server, to use instead")
    arguments = parser.parse_args()
    try:
        with contextlib.ExitStack() as stack:
            address = arguments.address
            if address is None:
                address = stack.enter_context(tdserve.local_server(arguments.device)).address
                print(f"Started a server on {address}.")
            _run(stack.enter_context(tdserve.connect(address)))
    except (tdserve.Error, ValueError) as error:
        sys.exit(f"tdserve.demo: {error}")


if __name__ == "__main__":
    _main()
