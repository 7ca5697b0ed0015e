"""Replay buffers as Python programs use them. The C++ tests have the statistics."""

import itertools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tdserve
from tests.support.processes import Server, eventually
from tests.support.values import as_lists, assert_same

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture
def open_replay(client):
    yield lambda **settings: client.replay("buffer", **{"max_rows": 10} | settings)
    client.delete("buffer")


def probabilities(replay):
    """By id, of the rows that can be drawn."""
    _, info = replay.sample(2000, seed=0, return_info=True, timeout=0)
    return dict(zip(info.ids.tolist(), info.probabilities.tolist(), strict=True))


def test_a_new_row_gets_the_largest_present_priority(client, open_replay):
    replay = open_replay(max_rows=3)
    replay.append({"x": [0, 1]}, priorities=np.array([9, 1]))
    replay.update_priorities([0], torch.tensor([3.0], requires_grad=True).bfloat16())
    client.append("buffer", {"x": [2]})
    assert probabilities(replay) == pytest.approx({0: 3 / 7, 1: 1 / 7, 2: 3 / 7})


def test_the_priority_of_a_row_that_has_gone_touches_no_other(open_replay):
    replay = open_replay(max_rows=2)
    old = replay.append({"x": [0, 1]})
    replay.append({"x": [2, 3]}, priorities=[1, 3])
    assert replay.update_priorities(old.ids, 100).skipped_count == 2
    assert probabilities(replay) == {2: 0.25, 3: 0.75}


def test_it_is_a_name_like_any_other(client, open_replay):
    client.put("buffer", {"x": torch.arange(4), "traj": list("abab")}, batch_size=[4])
    replay = pickle.loads(pickle.dumps(open_replay(episode="traj")))
    replay.update_priorities(range(4), [1, 1, 0, 0])
    replay["y"] = torch.ones(4)
    replay.update_rows([3], {"x": [30]})
    assert replay.take(1)["x"].tolist() == [0]
    assert replay.sample(1, slice_len=2, select=["x"]).to_dict()["x"].tolist() == [[1, 30]]
    assert type(replay.select("x")) is tdserve.RemoteTensorDict
    replay.clear()
    assert replay.append({"other": [1], "traj": 5}).ids == range(4, 5)
    assert (replay.counts().inserted, replay.counts().episodes) == (1, 1)


def test_slices_of_ragged_rows_strings_and_stacks(open_replay):
    replay = open_replay(episode=("meta", "traj"))
    replay.append({"meta": {"traj": [1, 2, 1]}, "tokens": [[1], [9], [2, 3]], "text": list("abc")})
    batch, lengths, info = replay.sample(
        2, slice_len=2, as_padded_tensor=True, return_lengths=True, return_info=True
    )
    assert batch["tokens"].tolist() == [[[1, 0], [2, 3]]] * 2
    assert lengths["tokens"].tolist() == [[1, 2]] * 2
    assert batch["text"] == [["a", "c"]] * 2
    replay.update_priorities(info.ids, [5.0, 5.0])
    assert probabilities(replay) == pytest.approx({0: 5 / 11, 1: 1 / 11, 2: 5 / 11})
    assert as_lists(replay.sample(1, slice_len=2)[0].get("tokens", as_list=True)) == [[1], [2, 3]]

    replay.clear()
    members = [TensorDict(meta={"traj": 0}, x=torch.ones(n)) for n in (1, 2)]
    replay.append(lazy_stack(members))
    assert as_lists(replay.sample(1, slice_len=2)[0].get("x", as_list=True)) == [[1], [1, 1]]


def test_without_replacement_it_waits_for_enough_rows_that_can_be_drawn(open_replay):
    replay = open_replay()
    replay.append({"x": [0, 1, 2]}, priorities=[1000, 0, 1])
    assert sorted(replay.sample(2, replacement=False)["x"].tolist()) == [0, 2]
    with pytest.raises(TimeoutError, match="fewer than 3 rows with a priority above 0"):
        replay.sample(3, replacement=False, timeout=0)
    assert_same(replay.sample(50, seed=1), replay.sample(50, seed=1))


BAD_INPUT = [
    (ValueError, "priority 1 is -1", lambda r: r.update_priorities([0, 1], [5, -1])),
    (ValueError, "priority 0 is nan", lambda r: r.append({"traj": [1]}, float("nan"))),
    (ValueError, "priority 0 is inf", lambda r: r.update_priorities([0], float("inf"))),
    (ValueError, "2 priorities for 1 rows", lambda r: r.append({"traj": [1]}, [1, 2])),
    (IndexError, "id 2", lambda r: r.update_priorities([0, 2], 5)),
    (TypeError, "ids are integers", lambda r: r.update_priorities([0.5], 5)),
    (RuntimeError, "other", lambda r: r.append({"other": [1]})),
    (KeyError, "typo", lambda r: r.sample(1, select=["typo"])),
    (ValueError, "no priorities", lambda r: r.append({"traj": [1]}, [])),
    (ValueError, "shape", lambda r: r.update_priorities([[0, 1]] * 3, torch.ones(2, 3))),
    (ValueError, "slice_len", lambda r: r.sample(1, slice_len=11)),
    (ValueError, "never end", lambda r: r.sample(11, replacement=False)),
    (ValueError, "prefetch", lambda r: r.batches(1, prefetch=-1)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_INPUT, ids=[c[1] for c in BAD_INPUT])
def test_bad_input_is_refused_and_changes_nothing(open_replay, error, message, call):
    replay = open_replay(episode="traj")
    replay.append({"traj": [0, 0]}, priorities=[1, 3])
    counts = replay.counts()
    with pytest.raises(error, match=message):
        call(replay)
    assert replay.counts() == counts
    assert probabilities(replay) == {0: 0.25, 1: 0.75}


def test_bad_settings_and_episodes_are_refused(client, open_replay):
    for settings in [{"alpha": -1}, {"min_rows": 11}, {"slack": 1}, {"samples_per_insert": 0}]:
        with pytest.raises(ValueError, match=next(iter(settings))):
            open_replay(**settings)
    replay = open_replay(episode="traj")
    with pytest.raises(ValueError, match=r"alpha 1, and not 0\.5"):
        open_replay(alpha=0.5)
    with pytest.raises(KeyError, match="traj"):
        replay.append({"x": [1]})
    with pytest.raises(TypeError, match=r"traj.*an integer or a string"):
        replay.append({"traj": [0.5]})
    with pytest.raises(ValueError, match="max_rows stays 10"):
        client.append("buffer", {"traj": [1]}, max_rows=5)
    assert len(replay) == 0


def test_actors_and_learners_of_unlike_batch_sizes_keep_the_ratio(open_replay):
    replay = open_replay(max_rows=100, min_rows=20, samples_per_insert=4, slack=0)

    def act(rows):
        for _ in range(300 // rows):
            replay.append({"x": torch.zeros(rows)}, timeout=60)

    def learn(count):
        while not finished.is_set():
            try:
                replay.sample(count, timeout=0.05)
            except TimeoutError:
                continue

    finished = threading.Event()
    with ThreadPoolExecutor(5) as pool:
        learners = [pool.submit(learn, count) for count in (3, 256)]
        try:
            list(pool.map(act, [1, 30, 150]))
        finally:
            finished.set()
        assert [learner.result() for learner in learners] == [None, None]
    assert -256 <= 4 * (900 - 20) - replay.counts().sampled <= 4 * 150


def test_a_sample_that_can_go_on_does_not_hold_back_the_appends_that_another_needs(open_replay):
    replay = open_replay(episode="traj", samples_per_insert=1, slack=0)
    replay.append({"traj": torch.arange(9)})
    with ThreadPoolExecutor() as pool:
        starved = pool.submit(replay.sample, 1, slice_len=2, timeout=60)
        eventually(lambda: replay.counts().waiting_samples == 1)
        replay.sample(1)
        replay.append({"traj": [8]}, timeout=0)
        assert starved.result()["traj"].tolist() == [[8, 8]]


def test_interleaved_episodes_are_counted_once_against_the_budget(client, open_replay):
    before = client.status().metadata_bytes
    open_replay(max_rows=2**16, episode="traj").append({"traj": torch.arange(2**16) % 4})
    assert client.status().metadata_bytes - before < 80 * 2**16


def test_a_sample_waits_longer_than_the_idle_timeout(server, open_replay):
    open_replay()
    with (
        tdserve.connect(server.address, idle_timeout=1, timeout=1) as hasty,
        pytest.raises(TimeoutError, match="waited for appends"),
    ):
        hasty.replay("buffer").sample(1, timeout=1.7)


def test_a_prefetching_iterator_draws_ahead_and_stops_when_it_is_dropped(open_replay):
    replay = open_replay()
    with pytest.raises(TimeoutError, match="waited for appends"):
        next(replay.batches(4, timeout=0.01))
    replay.append({"x": torch.arange(10)})
    batches = replay.batches(4, prefetch=3, seed=5, return_info=True)
    assert_same(next(batches)[0], replay.sample(4, seed=5))
    eventually(lambda: replay.counts().sampled == 4 * 5)
    replay.clear()
    assert len(list(itertools.islice(batches, 3))) == 3
    eventually(lambda: replay.counts().waiting_samples == 1)
    del batches
    eventually(lambda: "tdserve prefetch" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_go_once_through_one_version_of_any_handle(put, shuffle):
    remote = put({"x": torch.arange(11), "y": torch.ones(11)}, batch_size=[11])
    options = {"shuffle": shuffle, "seed": 3}
    shares = [remote.select("x").batches(2, part=(rank, 2), **options) for rank in range(2)]
    whole = [
        remote.batches(2, part=(rank, 2), drop_last=True, prefetch=0, **options)
        for rank in range(2)
    ]
    remote["x"] = torch.zeros(11)
    seen = torch.cat([batch["x"] for share in shares for batch in share]).tolist()
    assert sorted(seen) == [*range(11)]
    assert (seen != [*range(0, 11, 2), *range(1, 11, 2)]) == shuffle
    assert [[len(batch) for batch in share] for share in whole] == [[2, 2]] * 2


def test_priorities_episodes_and_counts_survive_a_crash(tmp_path, device):
    flags = ["--device", device, "--data-dir", tmp_path, "--metrics-listen=127.0.0.1:0"]
    server = Server(*flags)
    with tdserve.connect(server.address, retry_for=60) as client:
        replay = client.replay(
            "buffer", max_rows=4, alpha=2, episode="traj", samples_per_insert=9, slack=9999
        )
        client.replay("empty", max_rows=1)
        added = replay.append({"traj": list("aabab"), "step": torch.arange(5)})
        client.checkpoint()
        assert client.checkpoint().written_bytes == 0
        replay.update_priorities(added.ids, [7, 1, 2, 0, 0])
        before = probabilities(replay), replay.counts()
        client.checkpoint()
        lost = replay.append({"traj": ["b"], "step": [99]})
        server.kill()
        with Server(*flags, listen=server.address) as restarted:
            assert replay.counts() == before[1]
            assert probabilities(replay) == before[0] == {1: 0.2, 2: 0.8}
            replay.append({"traj": ["b"], "step": [5]}, priorities=0)
            assert replay.update_priorities([*lost.ids, 3], [9, 0]).skipped_count == 1
            assert replay.sample(1, slice_len=3)["step"].tolist() == [[2, 4, 5]]
            assert client.replay("empty").append({"x": [1]}).row_count == 1
            assert restarted.metrics()['tdserve_replay_inserted_rows_total{replay="buffer"}'] == 6
            assert "6 appended, 4003 drawn" in restarted.tdctl("show", "buffer").stdout
            assert (
                json.loads(restarted.tdctl("--json", "show", "buffer").stdout)["replay"]["alpha"]
                == 2
            )
