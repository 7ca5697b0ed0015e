"""What a power cut leaves: only what was synced. A kill cannot show that: the page cache stays."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import tdserve
from tests.server.test_write_log import crashing, ids_in
from tests.support.every_write import every_write, rows, state_of
from tests.support.processes import WITH_METRICS, eventually, preloading


class Disk:
    """See support/power_cuts.cc."""

    def __init__(self, root):
        self.root, self.data, self.fault = root, root / "data", root / "syncs-fail"
        self.variables = preloading("power_cuts") | {"TDSERVE_TEST_DISK": str(root)}
        self._states = {}

    def sync_count(self):
        return len(list(self.root.glob("cuts/*")))

    def states_after(self, sync, read=state_of):
        """Returns what a server finds in each folder that a cut after that sync could leave."""
        states = []
        for folder in (self.root / "cuts" / str(sync)).iterdir():
            # The rest of a folder matters only through these, and a start takes long.
            files = [*folder.glob("checkpoint.json"), *folder.glob("log-*")]
            listed = "".join(file.read_text() for file in files if file.suffix == ".json")
            files += [file for file in folder.iterdir() if file.name in listed]
            key = frozenset((file.name, file.read_bytes()) for file in files)
            if key not in self._states:
                with crashing(shutil.copytree(folder, self.root / "restarted")) as client:
                    self._states[key] = read(client)
                shutil.rmtree(self.root / "restarted")
            states.append(self._states[key])
        return states


@pytest.mark.parametrize("durability", ["sync", "log"])
def test_a_cut_after_any_sync_leaves_a_prefix_and_with_sync_all_that_was_acknowledged(
    tmp_path, durability
):
    disk = Disk(tmp_path)
    history, syncs_by_then = [{}], [0]
    with crashing(disk.data, durability=durability, env=disk.variables) as client:
        for step, _ in enumerate(every_write(client)):
            syncs_by_then.append(disk.sync_count())
            history.append(state_of(client))
            if step in (10, 27, 38):
                client.checkpoint()
            if durability == "log" and step % 6 == 0:
                client.append("paced", rows(step))
                syncs_by_then.append(disk.sync_count())
                history.append(state_of(client))
                eventually(lambda: disk.sync_count() > syncs_by_then[-1])
        if durability == "log":  # Nothing asks for this sync.
            eventually(lambda: disk.states_after(disk.sync_count()) == [history[-1]] * 3)
    kept = 0
    for sync in range(1, disk.sync_count() + 1):
        if durability == "sync":
            kept = max(step for step, count in enumerate(syncs_by_then) if count <= sync)
        steps = [index_of(state, history, kept) for state in disk.states_after(sync)]
        assert None not in steps, f"after sync {sync}"
        kept = min(steps)
    assert history[kept] == history[-1]


def index_of(state, history, start):
    return next((i for i in range(start, len(history)) if history[i] == state), None)


@pytest.mark.parametrize("durability", ["sync", "log"])
def test_a_failed_sync_is_never_taken_for_a_success(tmp_path, durability, transport):
    disk = Disk(tmp_path)
    with (
        crashing(disk.data, durability=durability, env=disk.variables) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.append("t", rows(0))
        client.checkpoint()
        disk.fault.touch()
        patient = tdserve.connect(client.address, retry_for=60)
        doubtful = pool.submit(patient.append, "t", rows(1))
        eventually(lambda: "the checkpoint failed" in client.status().log_error)
        with pytest.raises(tdserve.LogError, match="cannot sync: Input/output error"):
            client.append("t", rows(7))
        assert ids_in(client) == [0, 1]
        assert durability == "log" or not doubtful.done()

        disk.fault.unlink()  # A second sync of that file would now succeed, without its bytes.
        assert doubtful.result().ids == range(1, 2)
        acknowledged_at = disk.sync_count()
        eventually(lambda: client.status().log_error == "")
        client.append("t", rows(2))
        eventually(lambda: disk.states_after(disk.sync_count(), ids_in) == [[0, 1, 2]] * 3)
    if durability == "sync":
        assert disk.states_after(acknowledged_at, ids_in) == [[0, 1]] * 3


def test_replies_wait_for_a_sync_which_they_share_and_reads_do_not(tmp_path, transport):
    disk = Disk(tmp_path)
    with (
        crashing(disk.data, WITH_METRICS, "--workers=1", env=disk.variables) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        client.append("t", rows(0))
        before = client.server.metrics()["tdserve_log_syncs_total"]
        (tmp_path / "syncs-wait").touch()
        writers = [pool.submit(client.append, "t", rows(i)) for i in range(16)]
        eventually(lambda: len(client["t"]) == 17)
        client.put("scratch", {}, durable=False)
        assert not any(writer.done() for writer in writers)
        (tmp_path / "syncs-wait").unlink()
        assert sorted(writer.result().ids.start for writer in writers) == [*range(1, 17)]
        assert client.server.metrics()["tdserve_log_syncs_total"] - before <= 2


def test_a_checkpoint_of_many_names_is_whole_or_absent_after_any_sync(tmp_path):
    disk = Disk(tmp_path)
    with crashing(disk.data, durability="checkpoint", env=disk.variables) as client:
        for number in range(20):
            client.put(str(number), rows(number))
        first = disk.sync_count()
        client.checkpoint()
    counts = [disk.states_after(sync, len_of) for sync in range(first, disk.sync_count() + 1)]
    assert {count for ways in counts for count in ways} == {0, 20}
    assert counts[-1] == [20] * 3


def len_of(client):
    return len(client.list())
