"""Rebuilds TorchRL's extension, which has its sum trees, from the sources in its own package.

PyPI's is built for a newer torch than the one that matches our libtorch, and does not load. The
tests and the benchmark need it to compare with TorchRL's prioritised buffer.
"""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

package = Path(importlib.util.find_spec("torchrl").origin).parent
(compiler,) = Path(sys.prefix, "bin").glob("*-conda-linux-gnu-g++")
includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
subprocess.run(
    [
        compiler,
        *("-O3", "-std=c++17", "-shared", "-fPIC", "-w", "-DTORCH_EXTENSION_NAME=_torchrl"),
        *(f"-I{folder}" for folder in includes),
        *sorted(package.glob("csrc/*.cpp")),
        *(f"-L{folder}" for folder in cpp_extension.library_paths()),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *("-o", package / f"_torchrl{sysconfig.get_config_var('EXT_SUFFIX')}"),
    ],
    check=True,
)
