"""Virtual environments as users have them: on the system's Python, with nothing of conda's."""

import os
import shutil
from pathlib import Path

from tests.support.processes import ROOT, run

INSTALL_TIMEOUT = 1800


class FreshVenv:
    def __init__(self, folder, *packages):
        self.folder = folder
        self.python = folder / "bin/python"
        path = [
            entry
            for entry in os.environ["PATH"].split(os.pathsep)
            if not Path(entry).is_relative_to(ROOT) and not Path(entry, "../conda-meta").exists()
        ]
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CONDA", "PYTHON", "LD_", "TDSERVE"))
        }
        self.env["PATH"] = os.pathsep.join([str(folder / "bin"), *path])
        base = os.environ.get("TDSERVE_PYTHON") or shutil.which("python3", path=":".join(path))
        assert base, "a python3 that is not conda's is needed; TDSERVE_PYTHON may name it"
        run(base, "-m", "venv", folder, env=self.env)
        self.install(*packages)

    def run(self, *command, env=None, **options):
        return run(*command, env=self.env | (env or {}), **{"cwd": self.folder, **options})

    def install(self, *arguments):
        self.run(self.python, "-m", "pip", "install", *arguments, timeout=INSTALL_TIMEOUT)
