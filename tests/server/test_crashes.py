"""Checkpoints against kill -9, a full disk, and the folders that each format version wrote."""

import contextlib
import itertools
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

import tdserve
from tests.support.processes import Server, eventually
from tests.support.values import assert_same, jagged

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")
AFTER_CRASHES = Path(__file__).with_name("format-1-after-crashes")


def rows(ids):
    """Each row is a function of its number."""
    entries = {
        "id": torch.tensor(ids),
        "wide": torch.tensor(ids).float().unsqueeze(1).repeat(1, 2000),
        "ragged": jagged(*([i] * (1 + i % 3) for i in ids)),
        "text": NonTensorStack(*(f"row {i}" for i in ids)),
    }
    return TensorDict(entries, batch_size=[len(ids)])


class Workload:
    """Writes and checkpoints until the server dies, noting what has been acknowledged."""

    def __init__(self):
        self.written = {}
        self.durable = {}
        self.checkpoints = 0
        self.next_id = 0

    def replace(self, client):
        for start in itertools.count():
            self.written["replaced"] = client.put(
                "replaced", rows(range(start, start + 50))
            ).version

    def append(self, client):
        start = int(client["buffer"]["id"][-1]) + 1 if "buffer" in client else 0
        for first in itertools.count(start, 7):
            done = client.append("buffer", rows(range(first, first + 7)), max_rows=300)
            assert done.ids.start >= self.next_id
            self.written["buffer"], self.next_id = done.version, done.ids.stop

    def checkpoint(self, client):
        while True:
            before = dict(self.written)
            client.checkpoint()
            self.durable = before
            self.checkpoints += 1

    def check(self, client):
        assert set(self.durable) <= set(client.list())
        if "buffer" not in client:  # Its ids have gone with it.
            self.next_id = 0
        for name in client:
            remote = client[name]
            assert remote.version >= self.durable.get(name, 0)
            stored = remote.fetch()
            first = int(stored["id"][0])
            count = len(remote.row_ids) if name == "buffer" else 50
            assert_same(stored, rows(range(first, first + count)))
        self.written = {name: client[name].version for name in client}


def test_fifty_kills_during_writes_and_checkpoints_lose_nothing_acknowledged(tmp_path, devices):
    pauses, work = random.Random(0), Workload()
    interrupted = 0
    for round_number in range(51):
        device = devices[-1 if round_number % 5 == 0 else 0]
        server = Server("--device", device, "--data-dir", tmp_path, "--checkpoint-interval=5ms")
        with tdserve.connect(server.address, retry_for=0) as client, ThreadPoolExecutor() as pool:
            try:
                work.check(client)
                goal = work.checkpoints + round_number % 3
                jobs = [
                    pool.submit(job, client) for job in (work.replace, work.append, work.checkpoint)
                ]
                eventually(lambda goal=goal: work.checkpoints >= goal)
                time.sleep(pauses.uniform(0, 0.1))
            finally:
                server.kill()
            assert all(isinstance(job.exception(), tdserve.Error) for job in jobs)
        interrupted += any(tmp_path.glob(".*.tmp"))
    assert set(work.durable) == {"replaced", "buffer"}
    assert interrupted > 0


@contextlib.contextmanager
def crashing(folder, device):
    """A client of a server that is killed at the end."""
    server = Server("--device", device, "--data-dir", folder, "--checkpoint-interval=0")
    try:
        with tdserve.connect(server.address) as client:
            yield client
    finally:
        server.kill()


def test_no_id_is_given_twice_however_often_the_server_crashes(tmp_path, device):
    given = []
    for saves in [True, False, False, True, False]:
        with crashing(tmp_path, device) as client:
            given += client.append("buffer", {"id": torch.zeros(2)}).ids
            if saves:
                client.checkpoint()
            given += client.append("buffer", {"id": torch.zeros(3)}).ids
    assert given == sorted(set(given))

    with crashing(tmp_path, device) as client:
        buffer = client["buffer"]
        assert list(buffer.row_ids)[2:] == given[15:17]
        newest = client.append("buffer", {"id": torch.zeros(1)}).ids
        # Each id of a row that survived still finds it, and no other id finds any.
        done = buffer.update_rows([*given, *newest], {"id": torch.arange(26.0)})
        assert (buffer["id"].tolist(), done.skipped_count) == ([0, 1, 15, 16, 25], 21)
        assert buffer.row_ids == range(newest.stop - 5, newest.stop)


def test_ids_that_came_from_another_name_are_not_given_again_after_a_crash(tmp_path, device):
    with crashing(tmp_path, device) as client:
        client.append("old", {"id": torch.zeros(5)})
        client.checkpoint()
    with crashing(tmp_path, device) as client:
        client.append("old", {"id": torch.zeros(5)})
        client.put("fresh", {"id": torch.zeros(5)}, batch_size=[5])
        client.checkpoint()
        given = client["old"].save_as("fresh").row_ids
    with crashing(tmp_path, device) as client:
        assert client.append("fresh", {"id": torch.zeros(5)}).ids.start >= given.stop


def test_a_folder_that_two_crashes_left_opens_with_its_ids(tmp_path, device):
    with crashing(shutil.copytree(AFTER_CRASHES, tmp_path / "data"), device) as client:
        buffer, skip = client["buffer"], 1 << 40
        assert buffer.row_ids == range(skip, skip + 3)
        assert client.append("buffer", {"id": torch.tensor([3])}).ids.start == 3 * skip + 3
        buffer.update_rows([1, skip + 2], {"id": torch.tensor([11, 12])})
        assert buffer["id"].tolist() == [0, 11, 12, 3]


def test_a_full_disk_leaves_the_last_checkpoint_and_a_working_server(tmp_path, device):
    server = Server("--device", device, "--data-dir", tmp_path)
    with tdserve.connect(server.address) as client:
        client.put("a", rows([1]))
        assert server.tdctl("checkpoint").stdout.startswith("1 names are durable; wrote ")
        server.limit_files_to(100_000)
        before = sorted(tmp_path.iterdir())
        client.put("a", rows([2]))
        client.put("b", rows(range(100)))
        with pytest.raises(tdserve.CheckpointError, match=r'saving "b".*cannot write'):
            client.checkpoint()
        assert sorted(tmp_path.iterdir()) == before
        assert "the checkpoint failed" in server.tdctl("status").stdout
        assert len(client["b"]) == 100
    assert "the checkpoint failed" in server.stop()
    assert server.process.returncode == 1
    with Server("--device", device, "--data-dir", tmp_path) as server:
        client = tdserve.connect(server.address)
        assert client.list() == ["a"]
        assert_same(client["a"].fetch(), rows([1]))


LOSSES = {
    "file cut": lambda folder: os.truncate(next(folder.glob("*.safetensors")), 100),
    "file written to": lambda folder: os.pwrite(
        os.open(next(folder.glob("*.safetensors")), os.O_WRONLY), b"!", 0
    ),
    "file removed": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "index removed": lambda folder: (folder / "checkpoint.json").unlink(),
    "index cut": lambda folder: os.truncate(folder / "checkpoint.json", 10),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_checkpoint_writes_again_what_has_been_lost(tmp_path, loss):
    server = Server("--device=cpu", "--data-dir", tmp_path)
    with tdserve.connect(server.address) as client:
        client.put("a", rows([1, 2]))
        client.checkpoint()
        time.sleep(0.02)  # Past a tick of the clock that stamps files.
        LOSSES[loss](tmp_path)
        client.checkpoint()
    server.kill()
    with Server("--device=cpu", "--data-dir", tmp_path) as server:
        assert_same(tdserve.connect(server.address)["a"].fetch(), rows([1, 2]))


def test_a_checkpoint_fails_once_its_folder_is_gone(tmp_path):
    server = Server("--device=cpu", "--data-dir", tmp_path / "data")
    with tdserve.connect(server.address) as client:
        client.put("a", rows([1]))
        client.checkpoint()
        shutil.rmtree(tmp_path / "data")
        with pytest.raises(tdserve.CheckpointError, match="No such file"):
            client.checkpoint()
    server.kill()


def every_kind():
    """What format-1/ holds under the name "every kind". Neither may ever change."""
    members = [TensorDict(x=torch.arange(n), tag=f"m{n}") for n in (1, 3, 2)]
    members.append(TensorDict(other=torch.tensor(1.5)))
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.complex128, torch.float8_e4m3fn]
    entries = {
        **{str(dtype): torch.arange(4).to(dtype) for dtype in dtypes},
        "empty": torch.zeros(4, 0),
        "jagged": jagged([1], [2, 3], [4], [5, 6, 7]),
        "shared": NonTensorData(data={"k": [None, True, 1, 2.5, "é", b"\xff"]}, batch_size=[4]),
        "strings": NonTensorStack("a", "b", "", "d"),
        "nested": {"a.b": torch.ones(4, 2), "nothing": {}},
        "stack": lazy_stack(members),
    }
    return TensorDict(entries, batch_size=[4], names=["row"])


def test_a_folder_of_format_version_1_opens_whole(tmp_path, device):
    folder = shutil.copytree(FORMAT_1, tmp_path / "data")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server("--device", device, "--data-dir", folder))
        client = stack.enter_context(tdserve.connect(server.address))
        assert client.list() == ["buffer", "every kind", "scalar on host"]
        assert_same(client["every kind"].fetch(), every_kind())
        assert client["every kind"].is_locked
        assert_same(client["scalar on host"]["x"], torch.tensor(7))
        assert client["scalar on host"].device.type == "cpu"
        assert '"expires_in_ms":null' not in server.tdctl("--json", "show", "scalar on host").stdout
        assert client["buffer"]["id"].tolist() == list(client["buffer"].row_ids) == [*range(1, 12)]
        assert client.append("buffer", {"id": torch.tensor([12])}).row_count == 11
    assert all(load_file(file) for file in FORMAT_1.glob("*.safetensors"))


def test_a_folder_of_format_version_2_opens_whole(tmp_path, device):
    folder = shutil.copytree(FORMAT_2, tmp_path / "data")
    with (
        Server("--device", device, "--data-dir", folder) as server,
        tdserve.connect(server.address) as client,
    ):
        assert client.list() == ["empty", "model", "replay", "rollouts"]
        model = client["model"].fetch()
        assert model["head"].tolist() == model["embedding"].tolist() == [1, 2]
        assert model["betas"] == (0.9, 0.99)
        assert client["model"].metadata == {"format": "pt"}
        empty = client.queue("empty").counts()
        assert (empty.rows, empty.consumers, empty.is_finished, empty.key) == (
            0,
            {},
            True,
            ("a", "id"),
        )

        queue = client.queue("rollouts", key="uid", max_rows=9, max_deliveries=2)
        rows = queue.rows().fetch()
        assert rows["uid"] == ["a", "c", "d"]
        assert_same(rows["tokens"], jagged([1], [4, 5, 6], [7]))
        assert_same(rows["image"][0]["pixels"], torch.ones(2, 2))
        assert rows["image"][1:] == [None, None]
        assert queue.where(tdserve.col("reward") > 0)["reward"].tolist() == [0.75]
        assert queue.failed(consumer="reward")["uid"] == ["c"]
        queue.take(1, consumer="reward", timeout=0).release()  # It had been given out once before.
        assert queue.failed(consumer="reward")["uid"] == ["c", "d"]
        assert queue.counts().consumers["train"].pending == 3

        replay = client.replay(
            "replay", max_rows=3, alpha=2, min_rows=2, samples_per_insert=1, slack=50
        )
        assert (replay.counts().inserted, replay.counts().sampled) == (4, 5)
        assert replay.sample(1, slice_len=2)["step"].tolist() == [[1, 2]]
        assert replay.sample(1, return_info=True)[1].min_probability == 0.2
