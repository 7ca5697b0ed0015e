"""fetch_torch.py VERSION FOLDER: takes what a build needs out of PyPI's wheel of torch."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# Not all of include/: it also has an old Protobuf's headers, which would hide ours.
_WANTED = (
    "torch/include/ATen/",
    "torch/include/c10/",
    "torch/include/torch/",
    "torch/lib/libc10.so",
    "torch/lib/libtorch_cpu.so",
)


def fetch(version: str, folder: Path) -> None:
    """`folder` appears whole or not at all."""
    print(f"run: downloading torch {version}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        download = [sys.executable, "-m", "pip", "download", *options, f"torch=={version}"]
        if subprocess.run(download, check=False).returncode != 0:
            sys.exit(f"run: cannot download torch {version}")
        (file,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(_WANTED)])
        Path(scratch, "torch").rename(folder)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
