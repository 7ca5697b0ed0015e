"""GRPO: actors append groups of ragged rollouts; the learner turns them into group advantages.

python grpo.py HOST:PORT
"""

import multiprocessing
import sys

import torch

import tdserve

ACTORS = 2
PROMPTS_PER_ACTOR = 6
GROUP_SIZE = 4
GROUPS_PER_STEP = 3


def act(client: tdserve.Client, actor: int) -> None:
    torch.manual_seed(actor)
    for prompt in range(PROMPTS_PER_ACTOR):
        completions = [
            torch.randint(1, 100, [n]) for n in torch.randint(3, 20, [GROUP_SIZE]).tolist()
        ]
        group = {
            "uid": f"actor{actor}/prompt{prompt}",  # One value counts for each row.
            "tokens": torch.nested.nested_tensor(completions, layout=torch.jagged),
            "reward": torch.stack([tokens.float().mean() for tokens in completions]),
        }
        # An append is atomic, so a group's rows stay together and a take never splits them.
        client.append("rollouts", group)


def learn(client: tdserve.Client) -> None:
    for _ in range(ACTORS * PROMPTS_PER_ACTOR // GROUPS_PER_STEP):
        with client["rollouts"].take(GROUPS_PER_STEP * GROUP_SIZE, timeout=60) as work:
            uids, groups = work.group_by("uid")
        for uid, group in zip(uids, groups, strict=True):
            batch, lengths = group.fetch(as_padded_tensor=True, return_lengths=True)
            reward = batch["reward"]
            advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
            mask = torch.arange(batch["tokens"].size(1)) < lengths["tokens"][:, None]
            per_token = advantage[:, None] * mask
            print(f"{uid}: {len(batch)} rollouts, advantages of std {per_token[:, 0].std():.2f}")


def main(address: str) -> None:
    client = tdserve.connect(address)
    with multiprocessing.get_context("spawn").Pool(ACTORS) as actors:
        acting = actors.starmap_async(act, [(client, actor) for actor in range(ACTORS)])
        learn(client)
        acting.get()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7340")
