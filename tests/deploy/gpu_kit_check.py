"""dist/gpu-kit/ on a host like the GPU's, but for the GPU. `./run test-gpu-kit` builds it first."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.gpu.kit import STAGE_SECONDS, STAGES
from tests.support.fresh_venv import FreshVenv
from tests.support.processes import ROOT

KIT = ROOT / "dist/gpu-kit"
HOST_PACKAGES = ["grpcio", "protobuf", "pytest", "hypothesis", "safetensors"]
WITHOUT_NETWORK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-ec",
    'ip link set lo up; "$@"',
    "-",
]


@pytest.fixture(scope="module")
def host():
    torch = f"torch=={json.loads((KIT / 'build.json').read_text())['torch']}"
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its gibibytes.
        yield FreshVenv(Path(folder), torch, *HOST_PACKAGES)


@pytest.fixture
def run_kit(host, tmp_path):
    kit = shutil.copytree(KIT, tmp_path / "the kit")

    def run(*arguments, **options):
        command = [*WITHOUT_NETWORK, kit / "run", "--output", tmp_path, *arguments]
        done = host.run(*command, timeout=len(STAGES) * STAGE_SECONDS, **options)
        return done, (tmp_path / "report.md").read_text()

    return run


def outcomes(report):
    return dict(re.findall(r"^\| ([a-z]+) \| .* \| (.*) \|[ \d]*\|$", report, re.MULTILINE))


def test_it_runs_to_its_end(run_kit, device):
    report = run_kit("--device", device, "--scale=1/256")[1]
    print(report)
    assert outcomes(report) == dict.fromkeys(STAGES, "passed") | {"sanitizer": "does not apply"}
    assert "Padded get by a server" in report


def test_stages_that_are_run_alone_make_one_report(run_kit):
    run_kit("--device=cpu", "--scale=1/1024", "leaf")
    report = run_kit("--device=cpu", "--scale=1/1024", "start")[1]
    assert outcomes(report) == dict.fromkeys(STAGES, "not run") | {
        "start": "passed",
        "leaf": "passed",
    }


def test_without_a_gpu_it_fails_and_says_why(run_kit):
    done, report = run_kit(env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert done.returncode == 1
    assert outcomes(report) == dict.fromkeys(STAGES, "not run") | {"start": "FAILED"}
    for text in (done.stdout, report):
        assert re.search("device cuda:0 is not available: .*(NVIDIA driver|No CUDA GPUs)", text)
