"""The package as users install it."""

import os
import re
import sys
from pathlib import Path

import tomllib

import tdserve
from tdserve._proto import service
from tests.support.processes import ROOT, code_blocks, run

PROJECT = ROOT / "client" / "python"


def test_the_installed_package_runs_the_readmes_example(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, PROJECT)
    assert (tmp_path / "tdserve" / "py.typed").exists()
    example = code_blocks("README.md", "python")[0]
    program = example + "print(tdserve.__file__)"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    *printed, where = run(sys.executable, "-c", program, env=env, cwd=tmp_path).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)
    assert Path(where).is_relative_to(tmp_path)


def test_the_package_the_programs_and_the_chart_have_one_version():
    for program in ["tdserve", "tdctl"]:
        assert run(program, "--version").stdout == f"{program} {tdserve.__version__}\n"
    assert (
        f"appVersion: {tdserve.__version__}\n"
        in (ROOT / "deploy/helm/tdserve/Chart.yaml").read_text()
    )


def test_it_works_with_the_oldest_versions_that_it_declares():
    env = os.environ | {"PYTHONPATH": f"{sys.prefix}/oldest:{os.environ['PYTHONPATH']}"}
    declared = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = dict(requirement.split(">=") for requirement in declared if ">=" in requirement)
    modules = {"grpcio": "grpc", "protobuf": "google.protobuf"}
    program = "".join(
        f"import {modules.get(name, name)} as module; print(module.__version__)\n"
        for name in bounds
    )
    imported = run(sys.executable, "-c", program, env=env).stdout.split()
    assert imported == [f"{version}.0" for version in bounds.values()]
    files = [Path(__file__).with_name(name) for name in ["test_values.py", "test_handles.py"]]
    run(sys.executable, "-m", "pytest", "-q", "-k", "cpu", *files, env=env, cwd=ROOT)


def test_the_committed_descriptor_and_stubs_are_current(tmp_path):
    run(ROOT / "client/python/generate.sh", tmp_path)
    for name in ["descriptor.binpb", "value.pyi", "service.pyi"]:
        committed = ROOT / "client/python/src/tdserve/_proto" / name
        assert committed.read_bytes() == (tmp_path / name).read_bytes(), "run ./run format"
    assert service.DESCRIPTOR.package == "tdserve.v1"
