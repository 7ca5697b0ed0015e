"""Data that other libraries wrote."""

import torch
from torchrl.envs import PendulumEnv, StepCounter, TransformedEnv

from tests.support.values import assert_same


def test_a_torchrl_rollout_round_trips(put):
    env = TransformedEnv(PendulumEnv(), StepCounter())
    env.set_seed(0)
    rollout = env.rollout(20)
    assert rollout.names == ["time"]
    assert_same(put(rollout).fetch(), rollout)


def test_a_bfloat16_state_dict_loads_back_into_its_model(put):
    def make_model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)).bfloat16()

    trained, loaded, filled = map(make_model, range(3))
    inputs = torch.rand(5, 4).bfloat16()
    trained(inputs)
    remote = put(trained.state_dict())
    loaded.load_state_dict(remote.fetch().to_dict())
    remote.fetch(out=filled.state_dict())
    for model in [loaded, filled]:
        assert_same(list(model.state_dict().items()), list(trained.state_dict().items()))
        assert_same(model.eval()(inputs), trained.eval()(inputs))
