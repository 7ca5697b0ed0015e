"""The package as users install it."""

import os
import pickle
import re
import sys
import tarfile
from pathlib import Path

import tomllib

import tdserve
from tdserve._proto import service
from tests.support.processes import ROOT, code_blocks, run

PROJECT = ROOT / "client" / "python"


def test_the_installed_package_runs_the_readmes_example(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, PROJECT)
    assert (tmp_path / "tdserve" / "py.typed").exists()
    source = PROJECT / "src"
    modules = [file.relative_to(source) for file in source.rglob("*.py")]
    assert [module for module in modules if not (tmp_path / module).exists()] == []
    example = code_blocks("README.md", "python")[0]
    program = example + "print(tdserve.__file__)"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    *printed, where = run(sys.executable, "-c", program, env=env, cwd=tmp_path).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)
    assert Path(where).is_relative_to(tmp_path)


def test_everything_that_the_release_could_pickle_loads(tmp_path, cpu_server):
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    program = f"""if True:
        import pickle, tdserve
        client = tdserve.connect({cpu_server.address!r})
        added = client.append("old", {{"x": [1]}})
        updated = client["old"].update_rows(added.ids, {{"x": [2]}})
        values = client["old"].keys(), tdserve.group_by, added, updated, tdserve.ForkError("why")
        print(pickle.dumps((client, *values)).hex())
    """
    env = os.environ | {"PYTHONPATH": str(tmp_path / "client/python/src")}
    pickled = bytes.fromhex(run(sys.executable, "-c", program, env=env).stdout)
    client, keys, group_by, *others = pickle.loads(pickled)
    assert (list(keys), group_by) == (["x"], tdserve.group_by)
    assert [*map(type, others)] == [tdserve.Appended, tdserve.UpdatedRows, tdserve.ForkError]
    client.delete("old")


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
