"""Queues as Python programs use them. The C++ tests have the rules for rows and for time."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import tdserve
from tdserve import col, has
from tests.support.processes import Server, eventually
from tests.support.values import as_lists, assert_same, jagged

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture
def open_queue(client):
    yield lambda **settings: client.queue("queue", **{"key": "uid"} | settings)
    client.delete("queue")


@pytest.fixture
def queue(open_queue):
    queue = open_queue()
    queue.append({"uid": ["a", "b"], "tokens": [[1, 2], [3]], "obs": torch.ones(2, 3), "policy": 1})
    return queue


def test_a_with_block_acknowledges_and_an_exception_gives_the_rows_back(queue):
    with pytest.raises(ZeroDivisionError), queue.take(2):
        _ = 1 / 0
    assert queue.counts().consumers["default"].pending == 2
    with queue.take(1) as work:
        work.reject()
    with queue.take(1) as work:
        with work.unflatten_keys() as nested, work.select("uid") as view:
            assert {type(nested), type(view)} == {tdserve.RemoteTensorDict}
        assert queue.counts().consumers["default"].leased == 1
    assert queue.rows()["uid"] == queue.failed()["uid"] == ["a"]
    with pytest.raises(tdserve.LeaseLostError):
        work.ack()


def test_a_short_lease_is_renewed_beside_longer_ones(queue):
    short = queue.take(1, lease=2)
    longer = queue.take(1, lease=600)
    with pytest.raises(TimeoutError, match="2 rows are leased"):
        queue.take(1, timeout=3)
    short.ack()
    longer.ack()


def test_the_rows_of_a_killed_worker_are_offered_again(queue):
    program = """if True:
        import pickle, sys, time
        work = pickle.loads(bytes.fromhex(sys.argv[1])).take(2, lease=0.5)
        print("taken", flush=True)
        time.sleep(600)
    """
    command = [sys.executable, "-c", program, pickle.dumps(queue).hex()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        line = worker.stdout.readline()
        worker.kill()
    assert line == "taken\n"
    assert queue.take(2, timeout=60)["uid"] == ["a", "b"]


def test_a_pipeline_of_threads_delivers_every_group_once_and_whole(open_queue):
    queue = open_queue(consumers=["reward", "train"], max_rows=24)

    def act(member):
        for prompt in range(50):
            queue.append(
                {
                    "uid": [4 * prompt + member],
                    "prompt": f"p{prompt}",
                    "tokens": [[prompt] * (1 + member)],
                }
            )

    def drain(handle, count, **query):
        while True:
            try:
                with queue.take(count, **query) as work:
                    handle(work)
            except tdserve.EndOfQueueError:
                return

    def score(work):
        work.ack({"reward": work["uid"] * 2})

    groups = []

    def train(work):
        groups.extend(work.group_by("prompt")[1].fetch())

    grouped = {"select": ["tokens", "reward"], "group_by": "prompt", "group_size": 4}
    with ThreadPoolExecutor(8) as pool:
        takers = [pool.submit(drain, score, 1, consumer="reward") for _ in range(2)]
        takers += [pool.submit(drain, train, 3, consumer="train", **grouped) for _ in range(2)]
        list(pool.map(act, range(4)))
        queue.finish()
        assert [taker.result() for taker in takers] == [None] * 4
    uids = sorted(sorted(group["uid"].tolist()) for group in groups)
    assert uids == torch.arange(200).view(50, 4).tolist()
    assert all(group["reward"].equal(group["uid"] * 2) for group in groups)
    assert queue.counts().rows == 0


def test_a_large_append_waits_for_room_longer_than_the_idle_timeout(server, open_queue):
    queue = open_queue(max_rows=1)
    queue.append({"uid": [1]})
    with tdserve.connect(server.address, idle_timeout=1, timeout=1) as hasty:
        for size in (1, 2_000_000):
            with pytest.raises(TimeoutError, match="no room for 1 rows"):
                hasty.queue("queue").append({"uid": [2], "x": torch.ones(1, size)}, timeout=1.7)


def test_a_column_comes_back_ragged_if_it_ever_was(open_queue):
    queue = open_queue(consumers=[])
    queue.append({"uid": [1, 2], "tokens": torch.ones(2, 2), "positions": torch.ones(2, 3, 2)})
    queue.append(
        {
            "uid": [3, 4],
            "tokens": [torch.ones(1), torch.ones(3)],
            "positions": [torch.ones(3, 1), torch.ones(3, 5)],
        }
    )
    queue.append({"uid": [5], "tokens": torch.ones(1, 7), "positions": torch.ones(1, 3, 4)})
    assert_same(queue.rows([2, 1])["tokens"], jagged([1.0, 1], [1.0, 1]))
    shapes = [row.shape for row in queue.rows()["positions"].unbind()]
    assert shapes == [(3, 2), (3, 2), (3, 1), (3, 5), (3, 4)]


def test_images_that_only_some_rows_have(open_queue):
    queue = open_queue(consumers=[])
    images = [{"pixels": torch.ones(2, 3)}, {"pixels": torch.ones(4, 3)}, None, {}]
    queue.append({"uid": [1, 2], "images": images[:2]})
    queue.append({"uid": [3, 4], "images": images[2:]})
    assert as_lists(queue.rows()["images"]) == as_lists(images)

    members = [TensorDict(uid=5, audio={"wave": torch.ones(2)}), TensorDict(uid=6)]
    queue.append(lazy_stack(members))
    assert queue.where(has("audio"))["uid"].tolist() == [5]
    assert list(queue.rows([5, 6]).keys()) == ["uid"]


def test_a_selected_tensordict_keeps_the_columns_that_only_some_rows_have(open_queue):
    queue = open_queue()
    rows = [
        {"grid": torch.ones(3), "image": torch.ones(2)},
        {"grid": torch.ones(4), "video": torch.zeros(5)},
    ]
    for uid, media in enumerate(rows):
        queue.append({"uid": [uid], "media": {key: value[None] for key, value in media.items()}})
    media = queue.take(2, select=[("media", "grid"), "media"]).fetch()["media"]
    assert as_lists([member.to_dict() for member in media.tensordicts]) == as_lists(rows)


def test_a_field_that_is_still_none_is_a_column_to_come(open_queue):
    @tensorclass
    class Rollout:
        uid: torch.Tensor
        reward: torch.Tensor = None

    queue = open_queue()
    queue.append(Rollout(uid=torch.arange(2), batch_size=[2]))
    assert queue.counts().columns == {"uid": 2}


def test_values_computed_group_by_group_land_on_their_rows(open_queue):
    queue = open_queue(consumers=["score", "train"])
    queue.append({"uid": [0, 1, 2, 3], "prompt": ["z", "a", "z", "a"]})
    with queue.take(2, consumer="score", group_by="prompt", group_size=2) as work:
        work.ack({"copy": torch.cat([group["uid"] for group in work.group_by("prompt")[1]])})
    assert queue.rows()["copy"].tolist() == [0, 1, 2, 3]


def test_a_key_is_refused_if_its_column_would_make_a_list_of_it(open_queue):
    queue = open_queue()
    queue.append({"uid": ["a"]})
    queue.delete(["a"])
    with pytest.raises(TypeError, match='"uid"'):
        queue.append({"uid": [[5]]})


def test_a_new_row_gets_nothing_of_one_that_went_before_a_restart(tmp_path):
    for run in range(3):
        with Server("--data-dir", tmp_path) as server, tdserve.connect(server.address) as client:
            queue = client.queue("queue", key="uid")
            if run == 0:
                queue.append({"uid": torch.arange(10), "reward": torch.ones(10)})
                client.checkpoint()
                queue.delete([9])
            elif run == 1:
                queue.append({"uid": [100]})
            else:
                assert queue.counts().columns == {"uid": 10, "reward": 9}


def test_appends_that_wait_keep_no_column_out():
    with (
        Server("--max-uploads=1") as server,
        tdserve.connect(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        queue = client.queue("queue", key="uid", max_rows=1)
        queue.append({"uid": [1]})
        waiting = pool.submit(queue.append, {"uid": [2]}, timeout=60)
        eventually(lambda: queue.counts().waiting_appends == 1)
        queue.take(1).ack({"reward": 1.0})
        assert waiting.result() == 1


def test_keys_are_taken_in_every_form_in_which_they_are_held(open_queue):
    queue = open_queue(consumers=[])
    queue.append({"uid": torch.tensor([[1], [2]], dtype=torch.int32)})
    for keys in [queue.rows()["uid"], np.array([1, 2]), range(1, 3), [np.int8(1), torch.tensor(2)]]:
        assert queue.rows(keys)["uid"].tolist() == [[1], [2]]
    queue.update([3], {"score": torch.tensor([1001.0]).bfloat16()}, create=True)
    assert queue.where(col("score") == 1001)["uid"].tolist() == [[3]]
    assert len(queue.rows([])) == queue.delete([]) == 0


def test_update_creates_rows_and_takes_handles_and_lone_values(client, queue):
    assert queue.update(["b", "c"], {"policy": 5}, create=True).skipped_count == 0
    queue.update(queue.rows().fetch().get("uid"), client.put("scores", {"score": [1.0, 2, 3]}))
    assert as_lists(queue.rows().fetch().to_dict()) == {
        "uid": ["a", "b", "c"],
        "policy": [1, 5, 5],
        "score": [1, 2, 3],
    }


def test_conditions_select_as_they_read(open_queue):
    queue = open_queue(consumers=[])
    queue.append({"uid": [1, 2, 3], "split": ["x", "y", None], "score": [0.1, 0.5, float("nan")]})
    queue.append({"uid": [4], "done": True})
    for condition, uids in [
        (col("score") == 0.1, [1]),
        (np.float32(0.3) < col("score"), [2]),
        (col("split") != "x", [2, 3]),
        (col("split") >= "y", [2]),
        (col("uid").isin(torch.tensor([4, 1, 9])), [1, 4]),
        (col("done") == True, [4]),  # noqa: E712
        (~(col("score") > 0.3) | ~has("score"), [1, 3, 4]),
        ((col("uid") > 1.5) & (col("uid") <= 3) & has("split"), [2, 3]),
        (col("absent") < 1, []),
    ]:
        assert queue.where(pickle.loads(pickle.dumps(condition)))["uid"].tolist() == uids, condition


BAD_INPUT = [
    (KeyError, '"uid" "a" already', lambda q: q.append({"uid": ["c", "a"]})),
    (KeyError, '"uid" "c" is given twice', lambda q: q.append({"uid": ["c", "c"]})),
    (KeyError, 'needs the key, "uid"', lambda q: q.append({"policy": [1]})),
    (TypeError, '"uid"', lambda q: q.append({"uid": [1]})),
    (TypeError, '"uid"', lambda q: q.append({"uid": ["c", None]})),
    (
        RuntimeError,
        '"obs".*float32',
        lambda q: q.append({"uid": ["c"], "new": [1], "obs": torch.ones(1, 3).half()}),
    ),
    (RuntimeError, '"policy"', lambda q: q.update(["a"], {"new": [1], "policy": torch.ones(1)})),
    (RuntimeError, '"new".*expected 2 rows', lambda q: q.update(["a", "b"], {"new": [1]})),
    (KeyError, '"obs"', lambda q: q.update(["a"], {"obs": {"under": [1]}})),
    (ValueError, '"uid"', lambda q: q.update(["a"], {"uid": ["z"]})),
    (ValueError, 'no consumer "typo".*"default"', lambda q: q.take(1, consumer="typo")),
    (ValueError, 'no consumer "typo"', lambda q: q.failed(consumer="typo")),
    (TypeError, '"obs"', lambda q: q.take(1, where=col("obs") > 0)),
    (TypeError, '"tokens"', lambda q: q.delete(col("tokens") == 3)),
    (TypeError, '"tokens"', lambda q: q.take(1, group_by="tokens", group_size=1)),
    (TypeError, '"policy"', lambda q: q.where(col("policy") == "1")),
    (TypeError, "&, | and ~", lambda q: q.where(0 < col("policy") < 3)),
    (TypeError, "expected a condition", lambda q: q.take(1, where=col("policy"))),
    (TypeError, "a list of keys", lambda q: q.delete("a")),
    (TypeError, "a list of keys", lambda q: q.delete(None)),
    (TypeError, "all integers or all strings", lambda q: q.delete(["a", 1])),
    (TypeError, "select is a list", lambda q: q.take(1, select="tokens")),
    (KeyError, '"uid" "z"', lambda q: q.rows(["z"])),
    (KeyError, 'no column "reward"', lambda q: q.rows(["a"], select=["reward"])),
    (ValueError, "count", lambda q: q.take(0)),
    (ValueError, "group_size", lambda q: q.take(1, group_by="policy")),
    (ValueError, "lease", lambda q: q.take(1, lease=float("inf"))),
    (ValueError, "part and step", lambda q: q.take(2, part=(0, 2))),
    (ValueError, "rank", lambda q: q.take(2, part=(2, 2), step=0)),
    (ValueError, "timeout", lambda q: q.take(1, timeout=-1)),
]


@pytest.mark.parametrize(
    ("error", "message", "call"), BAD_INPUT, ids=[case[1] for case in BAD_INPUT]
)
def test_bad_input_is_refused_by_name_and_changes_nothing(queue, error, message, call):
    counts, rows = queue.counts(), queue.rows().fetch()
    with pytest.raises(error, match=message):
        call(queue)
    assert queue.counts() == counts
    assert_same(queue.rows().fetch(), rows)


def test_a_refused_ack_keeps_the_lease(queue):
    with queue.take(2) as work:
        with pytest.raises(RuntimeError, match='"policy"'):
            work.ack({"policy": torch.ones(2)})
        assert queue.counts().consumers["default"].leased == 2
    assert queue.counts().rows == 0


def test_opening_checks_the_settings_that_are_given(client, open_queue):
    open_queue(consumers=["a", "b"], max_rows=5)
    assert client.queue("queue", consumers=["b", "a"]).counts().max_rows == 5
    with pytest.raises(ValueError, match="max_rows 5, and not 6"):
        client.queue("queue", max_rows=6)
    with pytest.raises(tdserve.NameNotFoundError, match="absent"):
        client.queue("absent")
    assert "queue" in client


def test_a_taker_waits_through_a_crash_and_an_old_lease_is_lost(tmp_path):
    flags = ["--device=cpu", "--data-dir", tmp_path]
    server = Server(*flags)
    with tdserve.connect(server.address, retry_for=60) as client, ThreadPoolExecutor() as pool:
        queue = client.queue("queue", key="uid")
        queue.append({"uid": [1]})
        old = queue.take(1)
        client.checkpoint()
        waiting = pool.submit(queue.take, 1)
        eventually(lambda: queue.counts().consumers["default"].waiting_takers == 1)
        server.kill()
        with Server(*flags, listen=server.address):
            assert waiting.result()["uid"].tolist() == [1]
            with pytest.raises(tdserve.LeaseLostError):
                old.ack()
            waiting.result().ack()


def test_tdctl_and_the_metrics_say_why_a_pipeline_is_stuck():
    with (
        Server("--device=cpu", "--metrics-listen=127.0.0.1:0") as server,
        tdserve.connect(server.address) as client,
    ):
        consumers = ["--consumer=reward", "--consumer=train"]
        server.tdctl("queue", "create", "rollouts", "--key=uid", *consumers, "--max-rows=8")
        server.tdctl("queue", "create", "scratch", "--key=uid", "--not-durable")
        assert (client["rollouts"].is_durable, client["scratch"].is_durable) == (True, False)
        client.delete("scratch")
        queue = client.queue("rollouts")
        queue.append({"uid": [*range(8)], "prompt": [0, 0, 1, 1, 2, 2, 3, 3]})
        queue.take(3, consumer="reward").ack({"reward": 1.0})
        queue.take(1, consumer="reward").reject()
        held = queue.take(2, consumer="reward")
        with pytest.raises(TimeoutError):
            queue.take(
                2, consumer="train", select=["reward"], group_by="prompt", group_size=2, timeout=0
            )
        report = """\
rollouts: queue of 8 rows by uid, at most 8
CONSUMER  PENDING  READY  GROUPS  LEASED  FAILED  TAKERS  HELD UP
reward    2        2      -       2       1       0       -
train     8        3      1       0       0       0       5 lack reward; 1 are in incomplete groups
"""
        assert report in server.tdctl("status").stdout
        assert server.tdctl("show", "rollouts").stdout.startswith(report)
        train = json.loads(server.tdctl("--json", "show", "rollouts").stdout)["consumers"][1]
        assert train["lacking"] == [{"column": ["reward"], "rows": 5}]
        series = 'tdserve_queue_consumer_rows{consumer="reward",queue="rollouts",state="leased"}'
        assert server.metrics()[series] == len(held) == 2

        def printed(*command):
            return json.loads(server.tdctl("--json", *command).stdout)

        assert printed("ls")[0]["kind"] == "queue"
        assert printed("head", "rollouts", "-n1") == [{"uid": 0, "prompt": 0, "reward": 1.0}]
        assert printed("queue", "failed", "rollouts", "--consumer=reward") == [
            {"uid": 3, "prompt": 1}
        ]
        assert printed("queue", "retry", "rollouts", "--consumer=reward", "3") == {"count": 1}
        assert printed("queue", "delete", "rollouts", "0", "9") == {"count": 1}
        assert (
            "are integers" in server.tdctl("queue", "delete", "rollouts", "x", check=False).stderr
        )
        assert printed("queue", "finish", "rollouts")["finished"]


def test_a_column_that_is_assigned_to_work_is_refused_and_its_rows_come_back(client):
    queue = client.queue("assigned to", key="uid")
    queue.append({"uid": [1, 2]})
    with pytest.raises(tdserve.ReadOnlyError, match=r"ack\(values\)"), queue.take(2) as work:
        work["reward"] = torch.ones(2)
    work = queue.take(2, timeout=0)
    assert work.snapshot().set("reward", torch.ones(2))["uid"].tolist() == [1, 2]
    work.ack()
    with pytest.raises(tdserve.LeaseLostError, match="already been acknowledged"):
        work.ack()
    client.delete("assigned to")
