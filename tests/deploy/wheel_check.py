"""The wheels in dist/, as a user installs them. `./run test-wheel` builds them first."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support.fresh_venv import INSTALL_TIMEOUT, FreshVenv
from tests.support.processes import ROOT, code_blocks, run

GLIBC = re.compile(r"ld-.*|lib(c|dl|m|mvec|pthread|resolv|rt|util|nss_\w+)[.-].*")
OLDEST_GLIBC = ROOT / "build/wheel/environment/x86_64-conda-linux-gnu/sysroot/lib64"


@pytest.fixture(scope="module")
def venv():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its gibibytes.
        yield FreshVenv(Path(folder, "a venv"), *ROOT.glob("dist/*.whl"), "safetensors")


@pytest.fixture(scope="module")
def package(venv):
    (found,) = venv.folder.glob("lib/python*/site-packages/tdserve_server")
    return found


def libraries_of(command, env):
    """Runs the demo on the server that `command` starts, and returns what that has loaded."""
    flags = ["--listen=127.0.0.1:0", "--device=cpu"]
    with subprocess.Popen([*command, *flags], env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            run("tdserve_demo", server.stdout.readline().removeprefix("listening on ").strip())
            maps = Path(f"/proc/{server.pid}/maps").read_text()
        finally:
            server.terminate()
    assert server.returncode == 0
    return {Path(file) for file in re.findall(r" (/.*\.so\b.*)", maps)}


def test_distilgpt2_goes_through_the_five_operations_bit_for_bit(venv):
    file = ROOT / "build/wheel/distilgpt2.safetensors"
    if not file.exists():
        url = re.search(r"https://\S+/model.safetensors", (ROOT / "README.md").read_text())[0]
        shutil.move(urllib.request.urlretrieve(url)[0], file)
    output = venv.run(venv.python, Path(__file__).with_name("gpt2_job.py"), file).stdout
    assert output.startswith("82 tensors, 352816128 bytes")


def test_the_demo_and_the_readmes_example_run(venv):
    assert "shape [64, 27]" in venv.run("python", "-m", "tdserve.demo").stdout
    example = code_blocks("README.md", "python")[0]
    printed = venv.run("python", "-c", example).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)
    assert venv.run("tdctl", "--version").stdout.startswith("tdctl ")


def test_the_server_loads_nothing_of_the_machine_but_glibc(venv):
    loaded = libraries_of(["tdserve"], venv.env)
    assert any(file.name == "libtorch_cpu.so" for file in loaded)
    outside = {file.name for file in loaded if not file.is_relative_to(venv.folder)}
    assert [name for name in outside if not GLIBC.fullmatch(name)] == []


def test_the_server_runs_on_the_glibc_that_its_tag_claims(venv, package):
    assert json.loads((package / "build.json").read_text())["platform"].startswith("manylinux_2_28")
    search_path = f"{OLDEST_GLIBC}:{package.parent}/torch/lib"
    loader = [OLDEST_GLIBC / "ld-2.28.so", "--inhibit-cache", "--library-path", search_path]
    loaded = libraries_of([*loader, package / "bin/tdserve"], {})
    assert OLDEST_GLIBC / "libc-2.28.so" in loaded
    assert all(file.is_relative_to(venv.folder) or file.parent == OLDEST_GLIBC for file in loaded)


def test_it_carries_the_licences_of_what_it_bundles(package):
    (folder,) = package.parent.glob("tdserve_server-*.dist-info/licenses/licenses")
    listed = re.findall(r"^(\S+) \S+: ", (folder / "BUNDLED.txt").read_text(), re.MULTILINE)
    assert {"libgrpc", "libprotobuf", "libabseil", "openssl", "libstdcxx", "cli11"} <= set(listed)
    for name in listed:
        assert any(file.is_file() for file in (folder / name).rglob("*")), name


def test_the_client_installs_from_git_and_passes_its_tests_on_the_newest_libraries(venv):
    url = f"git+{ROOT.as_uri()}#subdirectory=client/python"
    venv.install("--force-reinstall", "--no-deps", url)
    venv.install("pytest", "hypothesis")
    venv.install("--no-deps", "torchrl", "hoptorch")  # Which would hold tensordict back.
    print(venv.run("python", "-m", "pip", "list").stdout)
    # The tests left out need the checkout's environment: its simulated device, which is built for
    # another torch, or its oldest libraries.
    tests = ["tests/client/python", "tests/conformance"]
    tests += [f"--ignore={tests[0]}/test_{name}.py" for name in ("packaging", "device_tensors")]
    tests += [
        f"--deselect={tests[0]}/{test}"
        for test in [
            "test_fetch_into.py::test_small_leaves_reach_a_device_together",
            "test_peak_memory.py::test_a_fetch_into_a_device_is_not_staged_whole",
            "test_forks.py::test_children_make_calls_and_leave_their_parent_alone[oldest]",
        ]
    ]
    # Some tests need programs that only the checkout has. local_server still takes the wheel's.
    path = os.pathsep.join([str(ROOT / "build/release/bin"), venv.env["PATH"]])
    options = {"env": {"PATH": path}, "cwd": ROOT, "timeout": INSTALL_TIMEOUT}
    print(venv.run(venv.python, "-m", "pytest", "-q", "--device=cpu", *tests, **options).stdout)
