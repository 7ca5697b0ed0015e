"""Mixed calls, cancelled uploads and abandoned downloads must leave the process as it was."""

import os
import re
from pathlib import Path

import tdserve
from tests.support.mixed_calls import LARGE, holds_nothing, run_clients
from tests.support.processes import Server, eventually

ROUNDS = int(os.environ.get("TDSERVE_SOAK_ROUNDS", "4"))


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (
        int(re.search(rf"{f}:\s+(\d+)", status)[1]) for f in ["RssAnon", "Threads"]
    )
    return {"MiB": resident >> 10, "threads": threads, "files": len(os.listdir(f"/proc/{pid}/fd"))}


def test_memory_threads_and_descriptors_stay_flat(tmp_path, device, transport):
    # With a fixed threshold glibc returns freed messages, so resident memory shows what is held.
    env = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}
    flags = ["--device", device, "--data-dir", tmp_path, "--metrics-listen=127.0.0.1:0"]
    with Server(*flags, env=env) as server, tdserve.connect(server.address) as client:
        footprints = []
        for round_number in range(ROUNDS):
            client.put("large", LARGE)
            run_clients(server.address, range(4 * round_number, 4 * round_number + 4))
            for name in client:
                client.delete(name)
            eventually(lambda: holds_nothing(server))
            footprints.append(footprint(server.process.pid))
        print(footprints)
        # A leak of one chunk, thread or socket for each broken transfer would be a hundred a round.
        for measure, slack in {"MiB": 24, "threads": 8, "files": 4}.items():
            eventually(
                lambda m=measure, s=slack: footprint(server.process.pid)[m] <= footprints[0][m] + s
            )
