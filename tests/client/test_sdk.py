"""The README's C++ example, built outside the checkout in both ways that the manual gives."""

import os
import shutil
import sys
from pathlib import Path

from tests.support.processes import ROOT, Server, code_blocks, run

BUILD_TIMEOUT = 1200
FIND_PACKAGE, FETCH_CONTENT = code_blocks("docs/cpp.md", "cmake")
EMBEDDING = """
file(WRITE embedding.cc [[
#include <tdserve/server.h>
int main() { return !tdserve::Server::Start({.listen = "127.0.0.1:0"}).ok(); }
]])
add_executable(embedding embedding.cc)
target_link_libraries(embedding tdserve::server)
"""


def build_and_run(folder, cmake_lines, address, *prefixes):
    folder.mkdir()
    (folder / "app.cc").write_text(
        code_blocks("README.md", "cpp")[0].replace("localhost:7340", address)
    )
    head = "cmake_minimum_required(VERSION 3.25)\nproject(app CXX)\nadd_executable(app app.cc)\n"
    (folder / "CMakeLists.txt").write_text(head + cmake_lines)
    compiler = next(Path(sys.prefix, "bin").glob("*-conda-linux-gnu-g++"))
    paths = ";".join(map(str, [*prefixes, sys.prefix]))
    run(
        "cmake",
        "-GNinja",
        "-S",
        folder,
        "-B",
        folder / "build",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DCMAKE_PREFIX_PATH={paths}",
    )
    run("ninja", "-C", folder / "build", f"-j{len(os.sched_getaffinity(0))}", timeout=BUILD_TIMEOUT)
    return run(folder / "build/app").stdout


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
        lines = FIND_PACKAGE + EMBEDDING
        assert build_and_run(tmp_path / "app", lines, server.address, prefix) == "4\n"
        run(tmp_path / "app/build/embedding")
        assert "rollouts" in run(prefix / "bin/tdctl", "--address", server.address, "ls").stdout


def test_fetch_content_builds_the_client_alone(cpu_server, tmp_path):
    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    run("git", "init", "--initial-branch=main", repository)
    git = ["git", "-C", ROOT, f"--git-dir={repository}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test", "commit", "--message=Test")
    lines = FETCH_CONTENT.replace("URL", repository.as_uri())
    assert build_and_run(tmp_path / "app", lines, cpu_server.address) == "4\n"
    built = {library.name for library in (tmp_path / "app").rglob("libtdserve_*")}
    assert built == {"libtdserve_core.a", "libtdserve_proto.a", "libtdserve_client.a"}
