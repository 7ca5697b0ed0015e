"""Runs the programs that `./run test` has built and put on the PATH."""

import contextlib
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 120
WITH_METRICS = "--metrics-listen=127.0.0.1:0"


def run(*command, check=True, timeout=TIMEOUT, **options):
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def eventually(condition):
    """Waits for what happens in the background."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def eventually_equal(read, expected):
    """As `eventually`, but a failure shows the last value that was read."""
    deadline = time.monotonic() + TIMEOUT
    while (value := read()) != expected:
        assert time.monotonic() < deadline, f"{value} never became {expected}"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder, *command):
    with (
        (folder / f"{command[0]}.log").open("w") as log,
        subprocess.Popen(command, stderr=log, cwd=folder) as process,
    ):
        try:
            yield
        finally:
            process.kill()


def http_get(address_and_path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address_and_path}", timeout=TIMEOUT) as reply:
        return reply.read().decode()


def variables_for(*devices):
    """Returns the variables for a process that uses those: the simulated device is preloaded."""
    if not any(str(device).startswith("sim") for device in devices):
        return dict(os.environ)
    return os.environ | preloading("sim")


def preloading(library):
    """Returns the variable that puts one of the tests' libraries into a process."""
    build = Path(shutil.which("tdserve")).parents[1]
    return {"LD_PRELOAD": str(build / "lib" / f"libtdserve_{library}.so")}


class Server:
    """A tdserve process on loopback, with the simulated device loaded if it is asked for."""

    def __init__(self, *flags, listen="127.0.0.1:0", env=None):
        env = variables_for(*flags) | (env or {})
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            ["tdserve", "--listen", listen, *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=env,
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.stop()
        self.address = line.removeprefix("listening on ").strip()

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def side_address(self, kind):
        """Returns where it serves "health", "metrics", "direct lanes" or "shared lanes"."""
        return re.search(f"serving {kind} on (.*)", self.log())[1]

    def metrics(self):
        """Returns each series' value by its name and labels."""
        text = http_get(self.side_address("metrics") + "/metrics")
        lines = [line for line in text.splitlines() if line[0] != "#"]
        return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}

    def sent_bytes(self):
        """Over all methods. The server needs WITH_METRICS."""
        series = self.metrics().items()
        return sum(value for name, value in series if name.startswith("tdserve_sent_bytes_total"))

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)  # Its threads may run on until then.
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def limit_files_to(self, size=resource.RLIM_INFINITY):
        """Stands in for a full disk. Without a size, there is room again."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=TIMEOUT)

    def stop(self):
        """Sends SIGTERM and returns what the server logged."""
        self.process.terminate()
        self.process.communicate(timeout=TIMEOUT)
        return self.log()

    def tdctl(self, *arguments, **options):
        return run("tdctl", "--address", self.address, *arguments, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            log = self.stop()
            assert self.process.returncode == 0, log
