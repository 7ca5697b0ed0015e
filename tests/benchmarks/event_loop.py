"""How long the async client holds up its event loop, and what awaiting a call costs."""

import asyncio
import time
from functools import partial

import torch

import tdserve
from tests.benchmarks.programs import HOST, TRANSPORTS, server
from tests.benchmarks.report import Figure, Row
from tests.support.processes import variables_for

MIB = 1 << 20
ROUNDS = 7


async def longest_stall_ms(call):
    """Returns the longest time between two ticks of a task that sleeps for a millisecond."""
    task = asyncio.ensure_future(call())
    longest, last = 0.0, time.perf_counter()
    while not task.done():
        await asyncio.sleep(0.001)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    task.result()
    return longest * 1000


async def stalls(address, transport):
    """Each figure is the worst of all its rounds."""
    tensor = torch.randint(2**62, (256, MIB // 8))
    data, out = {"x": tensor}, {"x": torch.zeros_like(tensor)}
    async with tdserve.aio.connect(address, transport=transport) as client:
        calls = {
            "put": partial(client.put, "td", data),
            "append": partial(client.append, "rows", data, max_rows=len(tensor)),
            "fetch": client["td"].fetch,
            "fetch(out=)": partial(client["td"].fetch, out=out),
        }
        rows = []
        for name, call in calls.items():
            worst = max([await longest_stall_ms(call) for _ in range(ROUNDS)])
            work = f"asyncio, longest stall in {name} of 256 MiB, {transport}"
            rows.append(Row(work, Figure(worst), "the target", Figure(20), 1))
        assert torch.equal(out["x"], tensor)
        assert torch.equal(await client["rows"]["x"], tensor)
    return rows


async def tiny_get(address, transport, calls=400):
    ours, theirs = [], []
    async with tdserve.aio.connect(address, transport=transport) as client:
        remote = await client.put("tiny", {"x": torch.arange(12)})
        with tdserve.connect(address, transport=transport) as blocking:
            same = blocking["tiny"]
            assert torch.equal(await remote.get("x"), same.get("x"))
            for _ in range(15):
                start = time.perf_counter()
                for _ in range(calls):
                    await remote.get("x")
                middle = time.perf_counter()
                for _ in range(calls):
                    same.get("x")
                ours.append((middle - start) * 1000 / calls)
                theirs.append((time.perf_counter() - middle) * 1000 / calls)
    work = f"asyncio tiny get, {transport}"
    return Row(work, Figure.median_of(ours), "the blocking client", Figure.median_of(theirs))


def measure(device):
    command = ["tdserve", "--listen", f"{HOST}:0", "--device", device, "--insecure"]
    with server(*command, env=variables_for(device)) as address:
        for transport in TRANSPORTS:
            yield from asyncio.run(stalls(address, transport))
            yield asyncio.run(tiny_get(address, transport))
