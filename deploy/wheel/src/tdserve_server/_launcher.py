"""Starts the package's programs on the libtorch of the installed torch.

torch is never imported: that takes seconds, and this process is about to become another.
"""

import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

PACKAGE = Path(__file__).parent

_MAX_LISTED_PROBLEMS = 3
_DEFAULT_VARIABLES = {
    # Idle OpenMP threads would spin on the cores that the network needs. libgomp reads this as it
    # is loaded, which is too early for the program to set it.
    "OMP_WAIT_POLICY": "PASSIVE",
    # The bundled OpenSSL would read its settings from a folder of the machine that built it.
    "OPENSSL_CONF": os.devnull,
}


class UnusableTorchError(Exception):
    """The programs cannot run on the installed torch. The message gives the way out."""


def environment() -> dict[str, str]:
    """Returns this process's variables, with those that the programs need."""
    # The programs do not look for libtorch themselves, so they get the one that was checked.
    search_path = [str(_libtorch_folder()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        **_DEFAULT_VARIABLES,
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
    }


def tdserve() -> NoReturn:
    _become("tdserve")


def tdctl() -> NoReturn:
    _become("tdctl")


def _become(name: str) -> NoReturn:
    program = PACKAGE / "bin" / name
    try:
        variables = environment()
        _check_that_it_loads(program, variables)
        # Python ignores these, and a program inherits that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execve(program, [name, *sys.argv[1:]], variables)
    except (UnusableTorchError, OSError) as error:
        sys.exit(f"{name}: {error}")


def _needed_version() -> str:
    version: str = json.loads((PACKAGE / "build.json").read_text())["torch"]
    return version


def _libtorch_folder() -> Path:
    needed = _needed_version()
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        found = "none is installed"
    else:
        # What follows a "+" names the accelerator, such as cpu or cu130. Those share one interface.
        if torch.version.partition("+")[0] == needed:
            return Path(str(torch.locate_file("torch/lib")))
        found = f"{torch.version} is installed"
    raise UnusableTorchError(
        f"this build needs torch {needed}, but {found}. Run `pip install torch=={needed}`, or "
        "uninstall tdserve-server here and give it an environment of its own with pipx or uv; "
        "clients work with any torch."
    )


def _check_that_it_loads(program: Path, variables: dict[str, str]) -> None:
    """Has the loader find every library and symbol, as `ldd -r` does, without running anything."""
    tracing = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_BIND_NOW": "1", "LD_WARN": "1"}
    traced = subprocess.run(
        [program],
        env={**variables, **tracing},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    # A missing library makes its symbols undefined too, so it is the better explanation.
    problems = re.findall(r"\S.* not found.*", traced.stdout)
    problems = problems or re.findall(r"undefined symbol: \S+", traced.stdout)
    if not problems and traced.returncode != 0:
        problems = [traced.stdout.strip() or f"the loader ended with status {traced.returncode}"]
    if problems:
        listed = "; ".join(list(dict.fromkeys(problems))[:_MAX_LISTED_PROBLEMS])
        raise UnusableTorchError(
            f"the torch in {_libtorch_folder().parent} cannot be loaded ({listed}). This build "
            f"needs PyPI's, whole: run `pip install --force-reinstall torch=={_needed_version()}`."
        )
