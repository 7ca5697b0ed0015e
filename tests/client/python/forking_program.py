"""Run by test_forks.py with a server's address. It prints the name of each check that passes."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import tdserve
from tests.support.processes import TIMEOUT, eventually


def in_child(work):
    """Forks, and fails unless `work` returns in the child."""
    pid = os.fork()
    if pid == 0:
        signal.alarm(TIMEOUT // 2)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


class Rows(torch.utils.data.Dataset):
    def __init__(self, remote):
        self.remote = remote

    def __len__(self):
        return len(self.remote)

    def __getitem__(self, row):
        return self.remote[row]["x"]


def a_data_loader_reads_in_every_epoch(client):
    remote = client.put("rows", {"x": torch.arange(6)}, batch_size=[6])
    for source in [remote, remote.snapshot()] * 2:
        loader = torch.utils.data.DataLoader(
            Rows(source), batch_size=2, num_workers=2, multiprocessing_context="fork"
        )
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


def children_and_parent_never_share_a_retry_identity(client):
    def append():
        client.append("log", {"x": torch.zeros(1)})

    def append_and_fork_again():
        append()
        append()
        in_child(append)

    for _ in range(3):
        append()  # The server would refuse this number if a child had used the next.
        in_child(append_and_fork_again)
    assert len(client["log"]) == 12


def a_child_releases_only_its_own_results(client):
    eventually(lambda: client.status().result_count == 0)
    result = client.put("held", {"x": 1}).snapshot()

    def release_everything():
        own = result.snapshot()
        assert own["x"] == 1
        result.release()
        client.close()

    in_child(release_everything)
    assert (client.status().result_count, result["x"]) == (1, 1)


def the_parent_goes_on_renewing_its_results(client):
    result = client.put("timer", {"x": 1}, ttl=2.5).snapshot()
    while "timer" in client:
        in_child(client.list)
    assert result["x"] == 1


def other_threads_lose_no_call_and_no_row(client):
    stop = threading.Event()
    large = client.put("large", {"x": torch.zeros(1 << 20)})

    def produce():
        count = 0
        while not stop.is_set():
            client.append("queue", {"number": torch.tensor([count])})
            large.set("x", large["x"])
            count += 1
        client.append("queue", {"number": torch.tensor([-1])})
        return count

    def consume():
        return [*iter(lambda: int(client["queue"].take(1)["number"]), -1)]

    with ThreadPoolExecutor() as threads:
        waited = threads.submit(lambda: client.wait("late")["x"])
        produced, consumed = threads.submit(produce), threads.submit(consume)
        try:
            for _ in range(15):
                in_child(client.list)
        finally:
            stop.set()
            client.put("late", {"x": 7})
    assert waited.result() == 7
    assert consumed.result() == list(range(produced.result()))


def an_abandoned_download_does_not_keep_grpc_running(client):
    remote = client.put("abandoned", {"x": torch.zeros(1 << 22)})
    with pytest.raises(RuntimeError, match="shape"):
        remote.fetch(out={"x": torch.zeros(1)})
    in_child(client.list)


def another_user_of_grpc_gives_an_error_that_names_the_cure(client):
    def is_refused():
        with pytest.raises(tdserve.ForkError, match=r"another library.*context='spawn'"):
            client.list()

    in_child(client.list)
    with grpc.insecure_channel(client.address, [("grpc.enable_http_proxy", 0)]) as foreign:
        foreign.unary_unary("/tdserve.v1.TensorDictService/GetStatus")(b"")
        names = client.list()
        in_child(is_refused)
        assert client.list() == names
    in_child(client.list)


if __name__ == "__main__":
    with tdserve.connect(sys.argv[1]) as connected:
        for check in [
            a_data_loader_reads_in_every_epoch,
            children_and_parent_never_share_a_retry_identity,
            a_child_releases_only_its_own_results,
            the_parent_goes_on_renewing_its_results,
            other_threads_lose_no_call_and_no_row,
            an_abandoned_download_does_not_keep_grpc_running,
            another_user_of_grpc_gives_an_error_that_names_the_cure,
        ]:
            check(connected)
            print(check.__name__, flush=True)
