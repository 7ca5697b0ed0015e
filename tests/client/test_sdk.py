"""The README's C++ example, built outside the checkout in both ways that the manual gives."""

import re
import shutil
import sys
from pathlib import Path

from tests.support.outside_project import FIND_PACKAGE, build_and_run, configure, fetching_from
from tests.support.processes import ROOT, Server, run

EMBEDDING = """
file(WRITE embedding.cc [[
#include <tdserve/server.h>
int main() { return !tdserve::Server::Start({.listen = "127.0.0.1:0"}).ok(); }
]])
add_executable(embedding embedding.cc)
target_link_libraries(embedding tdserve::server)
"""


def test_an_installed_and_moved_prefix_has_working_programs_and_a_package(tmp_path):
    build = Path(shutil.which("tdserve")).parents[1]
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")
    for program in ["tdserve", "tdctl"]:
        assert str(build) not in run("ldd", prefix / "bin" / program).stdout
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text().replace(sys.prefix, "")
    for header in prefix.rglob("*.h"):
        assert not any(word in header.read_text() for word in ["<grpc", "protobuf/", '"core/'])
    with Server("--device=cpu", env={"PATH": str(prefix / "bin")}) as server:
        configure(tmp_path / "app", FIND_PACKAGE + EMBEDDING, server.address, prefix)
        assert build_and_run(tmp_path / "app") == "4\n"
        run(tmp_path / "app/build/embedding")
        assert "rollouts" in run(prefix / "bin/tdctl", "--address", server.address, "ls").stdout


def test_fetch_content_would_build_the_client_alone(tmp_path):
    """tests/deploy/fetch_content_check.py does build it, which takes minutes."""
    configure(tmp_path / "app", fetching_from(tmp_path / "repository"), "localhost:7340")
    commands = run("ninja", "-C", tmp_path / "app/build", "-t", "commands").stdout
    assert set(re.findall(r"libtdserve_(\w+)\.", commands)) == {"core", "proto", "client"}
