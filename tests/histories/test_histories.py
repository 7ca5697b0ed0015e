"""A short run finds no fault in the product, and finds each that is planted."""

import pytest

import tdserve
from tdserve._transport._connection import Connection
from tests.histories.checker import Call, find_violation
from tests.histories.harness import Run
from tests.histories.subjects import Register


@pytest.mark.parametrize("durability", ["sync", "log"])
def test_histories_with_kills_stops_cuts_and_full_disks_are_linearizable(tmp_path, durability):
    run = Run(tmp_path, durability, seed=0)
    assert run.go(kills=10) == []
    assert all(run.counts[fault] for fault in ["stops", "cut connections", "full disks"])


def retries_that_apply_again(monkeypatch):
    retry = Connection.retry

    def without_request_ids(self, attempt, **options):
        return retry(self, attempt, **options | {"writes": False})

    monkeypatch.setattr(Connection, "retry", without_request_ids)


def a_condition_that_is_ignored(monkeypatch):
    put = tdserve.Client.put

    def regardless(*arguments, **options):
        return put(*arguments, **options | {"expected_version": None})

    monkeypatch.setattr(tdserve.Client, "put", regardless)


def appends_in_two_commits(monkeypatch):
    append = tdserve.Client.append

    def torn(self, name, rows, **options):
        append(self, name, {key: value[:2] for key, value in rows.items()}, **options)
        return append(self, name, {key: value[2:] for key, value in rows.items()})

    monkeypatch.setattr(tdserve.Client, "append", torn)


def is_caught(folder, durability):
    """Whether a planted fault shows depends on timing, so it gets several histories."""
    return any(Run(folder / str(seed), durability, seed).go(kills=3) for seed in range(10))


@pytest.mark.parametrize(
    "plant", [retries_that_apply_again, a_condition_that_is_ignored, appends_in_two_commits]
)
def test_a_planted_fault_is_caught(tmp_path, monkeypatch, plant):
    plant(monkeypatch)
    assert is_caught(tmp_path, "sync")


def test_the_lost_writes_of_a_server_without_a_log_are_caught(tmp_path):
    assert is_caught(tmp_path, "checkpoint")


def test_a_read_may_see_a_write_that_overlaps_it_but_may_not_go_back():
    def history(first, second):
        return [
            Call("a", Register.put, 1, start=0, end=9, result=True),
            Call("a", Register.fetch, None, start=1, end=2, result=first),
            Call("a", Register.fetch, None, start=3, end=4, result=second),
        ]

    assert find_violation(history((), (1,)), ()) is None
    assert "fetch(None) gave ()" in find_violation(history((1,), ()), ())
