#!/usr/bin/env python3
"""Checks and measures tdserve on a GPU, with no network, and writes one report.

It installs the kit in a temporary folder, and leaves nothing behind but the report. It needs
Python 3.12 with pip, torch, grpcio, protobuf, pytest, hypothesis and safetensors.
"""

import argparse
import contextlib
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path

KIT = Path(__file__).resolve().parent
STAGE_SECONDS = 450  # With the installation, under eight minutes.
MAX_KEPT_CHARACTERS = 500_000  # Of a stage's output. The first error is the one that helps.
INTERRUPTED = "INTERRUPTED"

# What each stage shows, and the arguments for pytest. None stands for the benchmark.
STAGES = {
    "start": ("The server starts", "gpu/check_start.py"),
    "cpp": ("The C++ suites", "gpu/check_cpp.py -k suites"),
    "sanitizer": ("The C++ suites under compute-sanitizer", "gpu/check_cpp.py -k sanitizer"),
    "dtypes": ("Every dtype through every operation, against the CPU", "gpu/check_dtypes.py"),
    "fragmentation": ("A large put after a small one", "gpu/check_memory.py -k fragment"),
    "sampling": ("Sampling after a put and after many appends", "gpu/check_load.py -k sampling"),
    "clients": ("64 mixed clients, with cancellations", "gpu/check_load.py -k clients"),
    "leaf": ("A leaf of more than 2^31 elements", "gpu/check_sizes.py -k leaf"),
    "weights": ("14 GB of device tensors, in both clients", "gpu/check_sizes.py -k weights"),
    "neighbour": ("A full budget beside another process", "gpu/check_memory.py -k beside"),
    "checkpoint": ("A checkpoint and restore of 50 GiB", "gpu/check_sizes.py -k checkpoint"),
    "bench": ("The benchmark", None),
    # TorchRL's own buffer, on which some tests also run, needs an extension built for this torch.
    "python": (
        "The Python suite",
        "client/python -k 'not ([torchrl] or test_weights or test_inputs or test_against"
        " or test_aio or test_transfer_queue)'",
    ),
    "async": (
        "Its tests of asyncio, and of the module for verl",
        "client/python -k 'test_aio or test_transfer_queue'",
    ),
    "inputs": (
        "Its tests of inputs, and against the tensordict library",
        "client/python conformance -k 'test_inputs or test_against or test_conformance'",
    ),
    "publishing": ("Its tests of published weights", "client/python -k test_weights"),
    "crashes": ("The crash suite", "server/test_crashes.py"),
    "log": (
        "The write-ahead log",
        "server/test_write_log.py -k 'every_kind or version_3 or large_writes'",
    ),
    "soak": ("The soak", "server/test_soak.py"),
}
BENCHMARKS = ["transfer", "group", "sample", "padded", "tiny"]


@dataclass
class Result:
    outcome: str  # "passed", or what happened instead.
    seconds: float
    output: str

    @property
    def is_failure(self) -> bool:
        return self.outcome not in ("passed", "does not apply")


def install(folder: Path) -> dict[str, str]:
    """Returns the variables with which the kit's programs and packages are used."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    options += ["--disable-pip-version-check", "--no-warn-conflicts", "--target", str(folder)]
    wheels = sorted(map(str, KIT.glob("wheels/*.whl")))
    output_of([sys.executable, "-m", "pip", "install", *options, *wheels], dict(os.environ))
    package = folder / "tdserve_server"
    with tarfile.open(KIT / "programs.tar.gz") as programs:
        programs.extractall(package, filter="data")
    shutil.copytree(KIT / "tests", folder / "tests")
    shutil.copytree(KIT / "docs", folder / "docs")
    shutil.copy(KIT / "pytest.ini", folder)
    # Variables that are meant for the host's own servers and clients would reach the tests'.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("TDSERVE_")}
    variables |= {
        "PATH": os.pathsep.join([str(package / "bin"), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HYPOTHESIS_STORAGE_DIRECTORY": str(folder / "hypothesis"),
        "TDSERVE_TESTS_DIR": str(folder / "tests"),
    }
    output_of([sys.executable, "-m", "tdserve_server", "--version"], variables)
    ask = "import json, tdserve_server._launcher as it; print(json.dumps(it.environment()))"
    return dict(json.loads(output_of([sys.executable, "-c", ask], variables)))


def output_of(command: list[str], variables: dict[str, str]) -> str:
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"the kit cannot be installed here: {done.stderr.strip()}")
    return done.stdout


def run_stage(name: str, device: str, scale: Fraction, variables: dict[str, str]) -> Result:
    if name == "sanitizer" and not device.startswith("cuda"):
        return Result("does not apply", 0, "compute-sanitizer checks only CUDA.")
    tests = Path(variables["TDSERVE_TESTS_DIR"])
    # A folder for each stage, so that one's checkpoints do not fill the next one's disk.
    with tempfile.TemporaryDirectory() as folder:
        if (selection := STAGES[name][1]) is None:
            command = ["tests.benchmarks", *BENCHMARKS]
        else:
            command = [
                "pytest",
                "-q",
                "-s",
                "--tb=short",
                f"--scale={scale}",
                *shlex.split(selection),
            ]
        command = [sys.executable, "-m", *command, f"--device={device}"]
        return run_for_a_while(command, tests, variables | {"TMPDIR": folder})


def run_for_a_while(command: list[str], folder: Path, variables: dict[str, str]) -> Result:
    """Ends every process that the command has started, whether or not it finishes in time."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "passed" if process.wait(STAGE_SECONDS) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "RAN OUT OF TIME"
        except KeyboardInterrupt:
            outcome = INTERRUPTED
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return Result(outcome, time.monotonic() - start, output.read(MAX_KEPT_CHARACTERS).strip())


def describe_run(device: str, scale: Fraction) -> dict[str, str]:
    facts = json.loads((KIT / "build.json").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gpus = "none found"
    if shutil.which("nvidia-smi"):
        query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=False)
        gpus = "; ".join(listed.stdout.strip().splitlines())
    return {
        "tdserve": f"{facts['version']}, at {facts['commit']}, on torch {facts['torch']}",
        "Device": device,
        "Scale": str(scale),
        "GPUs": gpus,
        "Host": f"{len(os.sched_getaffinity(0))} cores, {memory >> 30} GiB, "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}",
    }


class Report:
    """report.md, and results.json, through which later runs of other stages add to it."""

    def __init__(self, folder: Path, facts: dict[str, str]) -> None:
        self.page = folder / "report.md"
        self._saved = folder / "results.json"
        self._facts = facts
        self._results: dict[str, Result] = {}
        folder.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(self._saved.read_text()) if self._saved.exists() else {}
        if earlier.get("facts") == facts:
            self._results = {name: Result(**one) for name, one in earlier["results"].items()}
        elif self.page.exists():  # One forgotten option must not cost hours of results.
            kept = folder / f"report-{time.strftime('%Y%m%d-%H%M%S')}.md"
            self.page.rename(kept)
            self._saved.unlink(missing_ok=True)
            print(
                f"The earlier report was of another kit, device, scale or host. It is now {kept}."
            )

    def add(self, name: str, result: Result) -> None:
        self._results[name] = result
        results = {name: asdict(result) for name, result in self._results.items()}
        self._saved.write_text(json.dumps({"facts": self._facts, "results": results}, indent=1))
        self.page.write_text(self._text(), encoding="utf-8")

    def _text(self) -> str:
        lines = ["# tdserve's GPU kit", ""]
        lines += [f"- {name}: {value}" for name, value in self._facts.items()]
        lines += [
            "",
            "| Stage | Shows, at scale 1 | Outcome | Seconds |",
            "| --- | --- | --- | --: |",
        ]
        details = []
        for name, (title, _) in STAGES.items():
            result = self._results.get(name)
            if result is None:
                lines.append(f"| {name} | {title} | not run | |")
                continue
            lines.append(f"| {name} | {title} | {result.outcome} | {result.seconds:.0f} |")
            details += ["", f"## {name}", "", *(f"    {row}" for row in result.output.splitlines())]
        return "\n".join([*lines, *details, ""])


def scale_of(text: str) -> Fraction:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if Fraction(1, 1024) <= Fraction(text) <= 1:
            return Fraction(text)
    raise argparse.ArgumentTypeError(f"expected a number from 1/1024 to 1, got {text!r}")


def parse_arguments() -> argparse.Namespace:
    stages = "\n".join(f"  {name:<15} {title}" for name, (title, _) in STAGES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, cpu or sim:0 (default: cuda:0)")
    parser.add_argument(
        "--scale",
        type=scale_of,
        default="1",
        help="of the large checks, such as 1/256 (default: 1)",
    )
    parser.add_argument(
        "--output", type=Path, default=Path(), help="the report's folder (default: this one)"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"no such stage: {' '.join(unknown)}")
    if arguments.device == "cuda":
        arguments.device = "cuda:0"
    if arguments.device != "cpu" and not arguments.device.startswith(("cuda:", "sim:")):
        parser.error(f"--device must be cuda:N, cpu or sim:0, got {arguments.device!r}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if sys.version_info[:2] != (3, 12):
        sys.exit(f"the kit needs Python 3.12, and {sys.executable} is {platform.python_version()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    report = Report(arguments.output, describe_run(arguments.device, arguments.scale))
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        variables = install(Path(folder))
        for name in arguments.stages or STAGES:
            result = run_stage(name, arguments.device, arguments.scale, variables)
            report.add(name, result)
            print(f"{name}: {result.outcome}, {result.seconds:.0f} s", flush=True)
            if result.is_failure:
                failures.append(name)
                print(result.output, flush=True)
                # After a failed start, every other stage would fail for the same cause.
                if name == "start" or result.outcome == INTERRUPTED:
                    break
    print(f"The report is {report.page}.", *(["Failed:", *failures] if failures else []))
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (KeyboardInterrupt, OSError) as error:
        sys.exit(f"the kit has stopped: {str(error) or 'interrupted'}")
