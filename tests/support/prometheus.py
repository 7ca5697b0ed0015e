"""A real Prometheus on loopback, which scrapes real servers."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.parse

from tests.support.processes import eventually, http_get

INTERVAL = "500ms"


@contextlib.contextmanager
def reserved_address():
    """Yields an address that only a server that is told of it can get, also across restarts."""
    with socket.socket() as holder:
        # Sockets with this option may share a port while at most one of them listens.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def prometheus_in(folder):
    """Runs on the folder's prometheus.yml."""
    with (
        reserved_address() as address,
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen(
            ["prometheus", f"--web.listen-address={address}"], stderr=log, cwd=folder
        ) as process,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "prometheus.log").read_text()
            with contextlib.suppress(OSError):
                return http_get(f"{address}/-/ready")
            return False

        try:
            eventually(is_ready)
            yield Prometheus(process, address)
        finally:
            process.kill()


class Prometheus:
    def __init__(self, process, address):
        self._process = process
        self._address = address

    def ask(self, path, **arguments):
        url = f"{self._address}/api/v1/{path}?{urllib.parse.urlencode(arguments)}"
        return json.loads(http_get(url))["data"]

    def query(self, expression):
        """Returns the labels and the value of each series."""
        result = self.ask("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def wait_for(self, expression):
        """Returns the first answer that has a series. A scrape that is too slow leaves a gap."""
        found = []

        def has_series():
            found.extend(self.query(expression))
            return found

        eventually(has_series)
        return found

    def wait_for_none(self, expression):
        eventually(lambda: not self.query(expression))

    def wait_for_scrape(self, instance):
        """Returns once the rules have seen a scrape that began after this call."""
        now = self.ask("query", query="time()")["result"][0]
        self.wait_for(f'timestamp(tdserve_start_time_seconds{{instance="{instance}"}}) > {now}')
        # An evaluation's time is its slot's, which may be long before it ran. The second one that
        # ends from here on has certainly begun after the scrape.
        for _ in range(2):
            before = self._evaluations()
            eventually(lambda before=before: not before & self._evaluations())

    def _evaluations(self):
        return {(group["name"], group["lastEvaluation"]) for group in self.ask("rules")["groups"]}

    @contextlib.contextmanager
    def frozen(self):
        """Whatever happens inside, happens between two scrapes."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)
