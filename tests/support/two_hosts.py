"""Two hosts on one machine: network namespaces that are joined to each other and to nothing else.

Run as a program, it runs a command on the first. TDSERVE_BENCH_HOST then has the address of the
second, and TDSERVE_BENCH_NETWORK its namespace, for nsenter. It needs util-linux and iproute2.
"""

import os
import subprocess
import sys

from tests.support.processes import run

FIRST, SECOND = "192.0.2.1", "192.0.2.2"  # Set aside for documentation.


def on_first_host(*command):
    """Returns the command line that runs `command` there."""
    return ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__, *command]


def main():
    holder = ["unshare", "--net", "sh", "-c", "echo; read -r _"]  # It ends with its input.
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        second.stdout.readline()
        network = f"/proc/{second.pid}/ns/net"
        pair = ["name", "wire", "type", "veth", "peer", "name", "wire", "netns", second.pid]
        run("ip", "link", "add", *pair)
        for enter, address in [([], FIRST), (["nsenter", f"--net={network}"], SECOND)]:
            run(*enter, "ip", "address", "add", f"{address}/24", "dev", "wire")
            for link in ("wire", "lo"):
                run(*enter, "ip", "link", "set", link, "up")
        env = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
        env |= {"TDSERVE_BENCH_HOST": SECOND, "TDSERVE_BENCH_NETWORK": network}
        return subprocess.run(sys.argv[1:], env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
