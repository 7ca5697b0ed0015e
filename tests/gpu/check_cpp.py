"""The C++ suites, which always cover the CPU and the simulated device, with a GPU added."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.gpu.scaled import LONG_TIMEOUT

# It reports no errors of the API, because libtorch makes and handles some on purpose.
SANITIZER = ["--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no", "--padding=32"]


def run_shard(command, env):
    """Returns the exit status, or None if time ran out, and the output up to then."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            status = subprocess.call(
                command, env=env, stdout=output, stderr=output, timeout=LONG_TIMEOUT
            )
        except subprocess.TimeoutExpired:
            status = None
        output.seek(0)
        return status, output.read()


def run_in_shards(command, device, variables):
    """Fails unless all of the tests pass. Prints what each shard that failed says beside those."""
    count = min(len(os.sched_getaffinity(0)), 8)
    variables = os.environ | variables | {"GTEST_TOTAL_SHARDS": str(count)}
    if device.startswith("cuda"):
        variables["TDSERVE_TEST_DEVICE"] = device
    envs = [variables | {"GTEST_SHARD_INDEX": str(index)} for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        shards = list(pool.map(run_shard, [command] * count, envs))
    for index, (status, output) in enumerate(shards):
        if status != 0:
            print(
                f"Shard {index}", "ran out of time:" if status is None else f"ended with {status}:"
            )
            print(re.sub(r"\[ RUN +\].*\n\[ +OK \].*\n|\[-+\].*\n+", "", output))
    passed = sum(output.count("[       OK ]") for _, output in shards)
    print(f"{passed} tests passed")
    assert [status for status, _ in shards] == [0] * count
    assert passed > 0


def test_the_suites_pass(device):
    run_in_shards([shutil.which("tdserve_tests")], device, {})  # Death tests need the path.


def test_compute_sanitizer_finds_nothing(device):
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    assert sanitizer, "compute-sanitizer, which is part of the CUDA toolkit, is not on the PATH"
    command = [sanitizer, *SANITIZER, shutil.which("tdserve_tests"), "--gtest_filter=*cuda*"]
    # The cache would hide an access past a tensor's end inside a larger block.
    run_in_shards(command, device, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
