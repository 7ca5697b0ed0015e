"""DQN on CartPole with TorchRL's collector and loss. tdserve holds the buffer and the weights.

pip install "tdserve[torchrl]" gymnasium
python dqn.py HOST:PORT [--plot returns.svg]
"""

import argparse
from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import tdserve
import tdserve.torchrl

COLLECTORS = 2
FRAMES_PER_ROUND = 500
STEPS_PER_ROUND = 125
EPISODES_PER_TEST = 5
EXPLORING_FRAMES = 10_000  # Over these the share of random actions falls to 5%.
SOLVED = 475  # The return at which Gymnasium counts the game as solved.


def make_env() -> Any:
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


def mean_return(env: Any, actor: Any) -> float:
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return (
            sum(len(env.rollout(500, actor)) for _ in range(EPISODES_PER_TEST)) / EPISODES_PER_TEST
        )


def train(client: tdserve.Client, frames: int) -> dict[int, float]:
    torch.manual_seed(0)
    env = make_env()
    env.set_seed(0)
    network = MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, annealing_num_steps=EXPLORING_FRAMES, eps_end=0.05)
    loss = DQNLoss(
        actor,
        action_space=env.action_spec,
        loss_function="l2",
        delay_value=True,
        double_dqn=True,
    )
    target = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

    # In place of TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(50_000), alpha=...).
    buffer = tdserve.torchrl.ReplayBuffer(
        client, "buffer", max_rows=50_000, alpha=0.6, beta=0.4, batch_size=128
    )
    collector = MultiSyncCollector(
        [make_env] * COLLECTORS,
        TensorDictSequential(actor, greedy),
        frames_per_batch=FRAMES_PER_ROUND,
        total_frames=frames,
        replay_buffer=buffer,  # The workers write to it themselves.
        weight_sync_schemes={"policy": tdserve.torchrl.WeightSyncScheme(client, "policy")},
    )
    collector.set_seed(1)

    returns = {}
    for done, _ in enumerate(collector, 1):
        for _ in range(STEPS_PER_ROUND):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            target.step()
            buffer.update_tensordict_priority(batch)
        greedy.step(FRAMES_PER_ROUND)
        collector.update_policy_weights_()
        if done % 2 == 0:
            returns[buffer.write_count] = mean_return(env, actor)
            print(
                f"{buffer.write_count} frames: return {returns[buffer.write_count]:.0f}", flush=True
            )
            if returns[buffer.write_count] >= SOLVED and buffer.write_count >= EXPLORING_FRAMES:
                break
    collector.shutdown()
    return returns


def plot(returns: dict[int, float], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(returns), list(returns.values()), marker="o")
    axes.set(xlabel="frames", ylabel=f"mean return of {EPISODES_PER_TEST} episodes", ylim=(0, 520))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a DQN on CartPole.")
    parser.add_argument("address", help="of a server without the names buffer and policy")
    parser.add_argument("--frames", type=int, default=40_000, help="the most to collect")
    parser.add_argument("--plot", help="an SVG file to draw the returns in; needs matplotlib")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    returns = train(tdserve.connect(arguments.address), arguments.frames)
    if arguments.plot:
        plot(returns, arguments.plot)


if __name__ == "__main__":
    main()
