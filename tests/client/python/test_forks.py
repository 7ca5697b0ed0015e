"""Clients in forked children, as a default DataLoader makes them.

The forks happen in a process of their own, since other tests may keep gRPC running in this one.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Server, run

PROGRAM = Path(__file__).with_name("forking_program.py")


@pytest.mark.parametrize("libraries", [[], [f"{sys.prefix}/oldest"]], ids=["installed", "oldest"])
def test_children_make_calls_and_leave_their_parent_alone(libraries):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([*libraries, *sys.path, str(ROOT)])}
    with Server("--device", "cpu", "--result-ttl", "2s") as server:
        output = run(sys.executable, PROGRAM, server.address, env=env).stdout
    assert output.split() == [
        "a_data_loader_reads_in_every_epoch",
        "children_and_parent_never_share_a_retry_identity",
        "a_child_releases_only_its_own_results",
        "the_parent_goes_on_renewing_its_results",
        "other_threads_lose_no_call_and_no_row",
        "an_abandoned_download_does_not_keep_grpc_running",
        "another_user_of_grpc_gives_an_error_that_names_the_cure",
    ]
