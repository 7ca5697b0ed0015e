"""Runs the programs that `./run test` has built and put on the PATH."""

import os
import shutil
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 120


def run(*command, check=True, **options):
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def eventually(condition):
    """Waits for what happens in the background."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """A tdserve process on loopback, with the simulated device loaded if it is asked for."""

    def __init__(self, *flags, listen="127.0.0.1:0", env=None):
        env = os.environ | (env or {})
        if any(flag.startswith("sim") for flag in flags):
            build = Path(shutil.which("tdserve")).parents[1]
            env["LD_PRELOAD"] = str(build / "lib" / "libtdserve_sim.so")
        self.process = subprocess.Popen(
            ["tdserve", "--listen", listen, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=env,
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.stop()
        self.address = line.removeprefix("listening on ").strip()

    def stop(self):
        """Sends SIGTERM and returns what the server logged."""
        self.process.terminate()
        return self.process.communicate(timeout=TIMEOUT)[1]

    def tdctl(self, *arguments, **options):
        return run("tdctl", "--address", self.address, *arguments, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            log = self.stop()
            assert self.process.returncode == 0, log
