"""What was written against a release works with today's server and libraries.

Each archive holds a release's Python package, its tests and its C++ examples, unchanged.
CONTRIBUTING.md says how one is made.
"""

import os
import pickle
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.processes import Server, run

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases") / request.param.name.removesuffix(".tar.gz")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


def run_python_of(release, *arguments):
    env = os.environ | {"PYTHONPATH": str(release / "client/python/src")}
    return run(sys.executable, *arguments, env=env, cwd=release, timeout=900).stdout


def test_its_python_client_passes_its_own_tests(release):
    files = [f"tests/client/python/test_{name}.py" for name in ("handles", "rows", "values")]
    # That one test runs a script of the checkout, and no server.
    chosen = ["-k", "not sim and not descriptor"]
    run_python_of(release, "-m", "pytest", "-q", *chosen, "tests/conformance", *files)


def test_its_cpp_examples_run(release):
    with Server("--device=cpu") as server:
        assert "shape [64, 27]" in run(f"tdserve_{release.name}_demo", server.address).stdout
        replayed = run(f"tdserve_{release.name}_replay", server.address).stdout
    assert "learned a mean weight of 1" in replayed


def test_its_pickles_load(release, cpu_server):
    program = f"""if True:
        import pickle, tdserve
        client = tdserve.connect({cpu_server.address!r})
        handle = client.put("pickled", {{"text": "kept"}}).select("text")
        print(pickle.dumps((client, handle, client.status())).hex())
    """
    client, handle, status = pickle.loads(bytes.fromhex(run_python_of(release, "-c", program)))
    assert (handle["text"], "pickled" in client, status.reserved_bytes) == ("kept", True, 0)
    client.delete("pickled")
