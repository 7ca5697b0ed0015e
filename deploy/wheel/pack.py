"""Makes the two wheels from a build of the programs. `./run wheel` runs it."""

import argparse
import json
import platform
import shutil
import sys
from pathlib import Path

from deploy.wheel.bundle import GLIBC, Bundle, copy_licences, output_of

ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(sys.prefix).resolve()

# One file of each library that is all headers, and so is inside the programs.
_COMPILED_IN = ("include/CLI/CLI.hpp", "include/nlohmann/json.hpp")


def make_wheels(build: Path, torch_version: str, destination: Path) -> Bundle:
    """Replaces the wheels in `destination`, and returns what the server's holds."""
    project = build / "package"
    shutil.rmtree(project, ignore_errors=True)
    shutil.copytree(Path(__file__).parent, project, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "LICENSE", project)

    package = project / "src/tdserve_server"
    bundle = Bundle(package, [ENVIRONMENT / "lib"])
    for program in ("tdserve", "tdctl"):
        bundle.add_program(build / "bin" / program)
    headers = [ENVIRONMENT / header for header in _COMPILED_IN]
    copy_licences(ENVIRONMENT, [*bundle.libraries.values(), *headers], project / "licenses")
    facts = {
        "version": output_of("hatchling", "version", cwd=ROOT / "client/python").strip(),
        "torch": torch_version,
        "platform": f"manylinux_{GLIBC[0]}_{GLIBC[1]}_{platform.machine()}",
    }
    (package / "build.json").write_text(json.dumps(facts))

    for old in destination.glob("tdserve*.whl"):
        old.unlink()
    for source in (project, ROOT / "client/python"):
        output_of("hatchling", "build", "--target=wheel", "--directory", destination, cwd=source)
    return bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="CMake's build folder")
    parser.add_argument("torch_version", help="of the torch that it was built against")
    parser.add_argument("destination", type=Path)
    arguments = parser.parse_args()
    make_wheels(arguments.build.resolve(), arguments.torch_version, arguments.destination.resolve())
    print(*sorted(arguments.destination.glob("tdserve*.whl")), sep="\n")


if __name__ == "__main__":
    main()
