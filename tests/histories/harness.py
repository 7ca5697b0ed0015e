"""Runs clients against a real server while faults are done to it, and has the history checked."""

import bisect
import collections
import itertools
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import tdserve
from tests.histories.checker import UNKNOWN, Call, find_violation
from tests.histories.subjects import SUBJECTS
from tests.support.processes import TIMEOUT, Server, eventually, free_port
from tests.support.proxy import LossyProxy

# The server's own refusals, which promise that nothing has changed. The timeout is that of a take.
REFUSALS = (tdserve.LogError, tdserve.LeaseLostError, tdserve.DeadlineExceededError)


class Actor:
    """One client on one thread. An impatient one never retries, so some outcomes stay unknown."""

    def __init__(self, run, index, transport, is_patient):
        self.random = random.Random(f"{run.seed} {index}")
        self.own_name = f"taken by {index}"
        self.client = tdserve.connect(
            run.proxy.address, transport=transport, retry_for=60 if is_patient else 0
        )
        self.new_number = run.numbers.__next__
        self._run = run

    def call(self, name, step, argument, make):
        call = Call(name, step, argument, time.monotonic())
        try:
            call.result = make()
        except REFUSALS:
            self._run.counts["refused calls"] += 1
            raise
        except tdserve.Error:
            self._run.calls.append(call)
            raise
        finally:
            call.end = time.monotonic()
        self._run.calls.append(call)
        return call.result

    def act_until(self, has_ended):
        while not has_ended.is_set():
            name = self.random.choice(list(SUBJECTS))
            try:
                SUBJECTS[name].act(self, name)
            except REFUSALS:
                pass
            except KeyError as error:  # A stored name is gone, or a new key is there already.
                self._run.impossible_errors.append(f"{name}: {error}")
            except (tdserve.UnavailableError, tdserve.UnknownOutcomeError):
                # Each unknown outcome doubles the search, so it has one in a server's life.
                life = len(self._run.deaths)
                while len(self._run.deaths) == life and not has_ended.wait(0.01):
                    pass


class Run:
    """The seed fixes each client's calls and the faults, though not how they interleave."""

    def __init__(self, folder, durability, seed):
        self.seed, self.calls, self.deaths = seed, [], []
        self.impossible_errors = []
        self.numbers = itertools.count(2)
        self.counts = collections.Counter()
        self._folder = folder
        self._random = random.Random(seed)
        self._address = f"127.0.0.1:{free_port()}"
        self._flags = [
            *("--device=cpu", f"--data-dir={folder}", f"--durability={durability}"),
            *(f"--direct-listen=127.0.0.1:{free_port()}", "--max-log-bytes=4MiB"),
            "--checkpoint-interval=200ms",
        ]

    def go(self, kills):
        """Returns a description of each violation."""
        self._server = Server(*self._flags, listen=self._address)
        has_ended = threading.Event()
        with LossyProxy(self._server) as self.proxy, ThreadPoolExecutor(8) as pool:
            try:
                with tdserve.connect(self._address) as client:
                    for name, subject in SUBJECTS.items():
                        subject.create(client, name)
                    client.checkpoint()
                kinds = [*itertools.product(["grpc", "direct", "shared"], [True, True])]
                kinds += [("grpc", False), ("direct", False)]
                actors = [Actor(self, index, *kind) for index, kind in enumerate(kinds)]
                self._jobs = [pool.submit(actor.act_until, has_ended) for actor in actors]
                for _ in range(kills):
                    self._disturb()
                    self._kill()
                self._await_calls(100)
            finally:
                has_ended.set()
                pool.shutdown()
                self._server.kill()
        for job, actor in zip(self._jobs, actors, strict=True):
            actor.client.close()
            job.result()
        return self._check()

    def _await_calls(self, count):
        goal = len(self.calls) + count
        eventually(lambda: len(self.calls) >= goal or any(job.done() for job in self._jobs))

    def _disturb(self):
        self._await_calls(self._random.randrange(1, 80))
        for fault in (self._stop, self._cut_off, self._starve):
            if self._random.random() < 0.3:
                fault()
                self._await_calls(self._random.randrange(20))
        time.sleep(self._random.uniform(0, 0.02))

    def _stop(self):
        self.counts["stops"] += 1
        with self._server.frozen():
            time.sleep(self._random.uniform(0, 0.2))

    def _cut_off(self):
        for _ in range(4):
            self.proxy.lose_when = lambda: True
            self._await_calls(5)
        self.counts["cut connections"] = self.proxy.losses

    def _starve(self):
        self.counts["full disks"] += 1
        self._server.limit_files_to(self._random.choice([0, self._random.randrange(30_000)]))
        # Several checkpoints may fail meanwhile, and the kill often comes before the next.
        time.sleep(self._random.uniform(0, 0.6))
        self._server.limit_files_to()
        time.sleep(self._random.uniform(0, 0.02))

    def _kill(self):
        self._server.kill()
        self.deaths.append(time.monotonic())
        self.counts["kills"] += 1
        if self._random.random() < 0.1:
            self.counts["further kills during recovery"] += 1
            command = ["tdserve", "--listen", self._address, *self._flags]
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as own:
                own.stderr.readline()  # Its first line comes just before it opens the folder.
                time.sleep(self._random.uniform(0, 0.02))
                own.kill()
                own.wait(TIMEOUT)
            self.deaths.append(time.monotonic())
        self._server = Server(*self._flags, listen=self._address)

    def _check(self):
        deaths = [*self.deaths, float("inf")]
        for call in self.calls:
            if call.result is UNKNOWN:  # Its last attempt may have been under way until then.
                call.end = deaths[bisect.bisect(deaths, call.end)]
                self.counts["unknown outcomes"] += 1
        self.counts["calls"] = len(self.calls)
        found = [
            find_violation([call for call in self.calls if call.name == name], own.initial_state)
            for name, own in SUBJECTS.items()
        ]
        return [violation for violation in found if violation] + self.impossible_errors
