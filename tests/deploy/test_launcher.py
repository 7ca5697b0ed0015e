"""The wheel's launcher, around this build's server, beside a torch of any version or state."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run


@pytest.fixture
def site(tmp_path):
    package = shutil.copytree(ROOT / "deploy/wheel/src/tdserve_server", tmp_path / "tdserve_server")
    (package / "build.json").write_text(json.dumps({"torch": "2.11.0"}))
    (package / "bin").mkdir()
    (package / "bin/tdserve").symlink_to(shutil.which("tdserve"))
    return tmp_path


def install_torch(site, version):
    (site / "torch/lib").mkdir(parents=True)
    (site / f"torch-{version}.dist-info").mkdir()
    (site / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")


def launch(site, *arguments, **variables):
    env = {"PYTHONPATH": str(site), **variables}
    return run(sys.executable, "-S", "-m", "tdserve_server", *arguments, env=env, check=False)


def put_program(site, original):
    (site / "tdserve_server/bin/tdserve").unlink()
    return Path(shutil.copy(original, site / "tdserve_server/bin/tdserve"))


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0+cu130"])
def test_the_right_torch_starts_the_program(site, version):
    install_torch(site, version)
    assert launch(site, "--version").stdout.startswith("tdserve ")


@pytest.mark.parametrize("version", [None, "2.16.0", "2.11.1", "2.11.0a0+git1"])
def test_another_torch_is_refused_with_the_one_that_is_needed(site, version):
    if version:
        install_torch(site, version)
    done = launch(site, "--version")
    assert done.returncode == 1
    assert f"needs torch 2.11.0, but {version or 'none'} is installed" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_library_is_named_before_the_loader_fails(site):
    install_torch(site, "2.11.0")
    program = put_program(site, shutil.which("tdserve"))
    program.write_bytes(program.read_bytes().replace(b"libc10.so\0", b"libc11.so\0"))
    done = launch(site, "--version")
    assert done.returncode == 1
    assert "cannot be loaded (libc11.so => not found)" in done.stderr


def test_the_program_gets_torchs_libraries_first_and_the_users_own_settings(site):
    install_torch(site, "2.11.0")
    put_program(site, "/usr/bin/env")
    output = launch(site, LD_LIBRARY_PATH="/mine", OMP_WAIT_POLICY="ACTIVE").stdout
    variables = dict(line.split("=", 1) for line in output.splitlines())
    assert variables["LD_LIBRARY_PATH"] == f"{site}/torch/lib:/mine"
    assert (variables["OMP_WAIT_POLICY"], variables["OPENSSL_CONF"]) == ("ACTIVE", os.devnull)
