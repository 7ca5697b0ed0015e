"""A CMake project outside the checkout, with the README's C++ example."""

import os
import sys
from pathlib import Path

from tests.support.processes import ROOT, code_blocks, run

BUILD_TIMEOUT = 1800
FIND_PACKAGE, FETCH_CONTENT = code_blocks("docs/cpp.md", "cmake")


def configure(folder, cmake_lines, address, *prefixes):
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


def build_and_run(folder):
    run("ninja", "-C", folder / "build", f"-j{len(os.sched_getaffinity(0))}", timeout=BUILD_TIMEOUT)
    return run(folder / "build/app").stdout


def fetching_from(repository):
    """Returns the manual's lines, for a repository of the working tree with its changes."""
    run("git", "init", "--initial-branch=main", repository)
    git = ["git", "-C", ROOT, f"--git-dir={repository}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test", "commit", "--message=Test")
    return FETCH_CONTENT.replace("URL", repository.as_uri())
