"""Small appends, which a start redoes together: what comes back, and the memory that it holds."""

import random
import shutil

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tests.server.test_write_log import crashing
from tests.support.every_write import plain, state_of


@pytest.mark.parametrize("seed", range(3))
def test_many_small_appends_among_other_writes_come_back_exactly(tmp_path, device, seed):
    chance, values = random.Random(seed), torch.Generator().manual_seed(seed)

    def some_rows():
        count = chance.randint(1, 5)
        obs = torch.rand(count, 3, generator=values)
        return {"next": {"obs": obs}, "done": obs[:, 0] > 0.5}

    def rebound():
        client.append("bounded", some_rows(), max_rows=chance.randint(1, 60))

    others = [
        rebound,
        lambda: client["plain"].take(1, save_as="taken"),
        lambda: client["plain"].__setitem__(slice(0, 1), client["bounded"][:1].fetch()),
        lambda: client.put("on host", client["bounded"].fetch(), on_host=True),
        lambda: client.checkpoint() if chance.random() < 0.3 else None,
    ]
    with crashing(tmp_path, device=device) as client:
        client.replay("replay", max_rows=50)
        client.append("plain", some_rows())
        rebound()
        for _ in range(600):
            client.append(chance.choice(["plain", "bounded", "on host", "replay"]), some_rows())
            if chance.random() < 0.03:
                chance.choice(others)()
        before = state_of(client)
    with crashing(tmp_path, device=device) as client:
        assert state_of(client) == before


@pytest.mark.parametrize("seed", range(3))
def test_many_small_appends_to_a_replay_buffer_come_back_exactly(tmp_path, device, seed):
    chance = random.Random(seed)

    def state(client):
        replay = client.replay("r")
        found = [replay.counts(), replay.version, replay.row_ids, plain(replay.fetch())]
        for length in [1, 2]:  # So many draws meet every slice.
            drawn = replay.sample(50_000, slice_len=length, seed=1, return_info=True)[1]
            starts, odds = drawn.ids.reshape(50_000, -1)[:, 0], drawn.probabilities.flatten()
            found.append(set(zip(starts.tolist(), odds.round(decimals=9).tolist(), strict=True)))
        return found

    with crashing(tmp_path / "data", device=device) as client:
        replay = client.replay("r", max_rows=[9, 90, 900][seed], alpha=0.7, episode="episode")
        for stretch in range(8):
            priority = chance.choice([None, None, 0, 0.5, 3]) if stretch < 7 else None
            for step in range(chance.randint(5, 40)):
                episodes = torch.full([chance.randint(2, 3)], stretch * 10 + step // 7)
                done = replay.append({"episode": episodes}, priorities=priority)
                if priority != 0 and chance.random() < 0.2:
                    replay.sample(2)
            if chance.random() < 0.5:
                replay.update_priorities(done.ids[:1], [chance.random() * 9])
        replay.append({"episode": torch.tensor([-1])})  # Samples count once a write follows them.
        with crashing(shutil.copytree(tmp_path / "data", tmp_path / "copy"), device=device) as copy:
            assert state(copy) == state(client)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_bounded_name_holds_no_more_after_a_start_than_before(tmp_path, is_lazy):
    bound, budget = 300 if is_lazy else 3000, "--max-bytes=6MiB"
    more = TensorDict(x=torch.ones(32, 32), batch_size=[32])
    with crashing(tmp_path, budget, durability="log") as client:
        client.append("t", lazy_stack(more.unbind(0)) if is_lazy else more, max_rows=bound)
        for _ in range(1900):  # Nearly all that a start reads at once.
            client.append("t", more)
    with crashing(tmp_path, budget, durability="log") as client:
        assert client.status().memory[0].used_bytes < 1.5 * bound * 128
        assert client.append("t", more).row_count == bound


def test_a_start_keeps_no_room_for_appends_that_the_budget_had_refused(tmp_path, device):
    row, budget = {"x": torch.ones(1, 1024)}, "--max-bytes=16MiB"
    with crashing(tmp_path, budget, durability="log", device=device) as client:
        for _ in range(3400):
            client.append("t", row)
    with crashing(tmp_path, budget, durability="log", device=device) as client:
        assert client.status(with_holders=True).largest_names["t"] == 3400 * 4096
        assert client.append("t", row).row_count == 3401
