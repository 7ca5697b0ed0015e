"""Makes the GPU kit from a build against PyPI's torch. `./run gpu-kit` runs it."""

import argparse
import hashlib
import json
import platform
import shutil
import sys
import tarfile
from pathlib import Path

from deploy.wheel.bundle import Bundle, output_of
from deploy.wheel.pack import ENVIRONMENT, ROOT, make_wheels

MAX_BYTES = 55 << 20
HOST_PYTHON = "3.12"
PROGRAMS = ("tdserve_tests", "tdserve_bench", "tdserve_interop")
# What torch does not install, and the environment for `./run test` takes from conda.
MORE_PACKAGES = ("numpy==2.3.5", "packaging==25.0")
# This one builds and installs packages, which takes a checkout and a network.
LEFT_OUT = ("tests/client/python/test_packaging.py",)


def download_packages(cache: Path) -> list[Path]:
    """Returns the wheels that the host lacks. They are downloaded once for each set of versions."""
    pinned = (ROOT / "tests/requirements.txt").read_text().splitlines()
    wanted = [line for line in pinned if not line.startswith(("#", "types-"))] + [*MORE_PACKAGES]
    folder = cache / f"packages-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={HOST_PYTHON}"]
        options += [f"--platform=manylinux_2_{n}_{platform.machine()}" for n in (17, 27, 28)]
        output_of(sys.executable, "-m", "pip", "download", *options, "--dest", partial, *wanted)
        partial.rename(folder)
    return sorted(folder.glob("*.whl"))


def pack_programs(build: Path, in_wheel: Bundle, archive: Path) -> None:
    """The archive is unpacked over the server's package, whose libraries it does not repeat."""
    folder = build / "kit-programs"
    shutil.rmtree(folder, ignore_errors=True)
    bundle = Bundle(folder, [build / "lib", ENVIRONMENT / "lib"])
    bundle.libraries.update(in_wheel.libraries)
    for program in PROGRAMS:
        bundle.add_program(build / "bin" / program)
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(folder, ".")


def copy_tests(kit: Path) -> None:
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    pages = [f"docs/{page}.md" for page in ("asyncio", "handle", "verl")]  # Tests read these.
    wanted = ["tests", "pytest.ini", "LICENSE", *pages]
    for name in output_of(*listed, *wanted, cwd=ROOT).split("\0"):
        if (ROOT / name).is_file() and not name.endswith((".cc", ".h", *LEFT_OUT)):
            (kit / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, kit / name)


def make_kit(build: Path, torch_version: str, kit: Path) -> int:
    """Replaces the folder `kit`, and returns its size in bytes."""
    shutil.rmtree(kit, ignore_errors=True)
    (kit / "wheels").mkdir(parents=True)
    in_wheel = make_wheels(build, torch_version, kit / "wheels")
    for wheel in download_packages(build.parent):
        shutil.copy(wheel, kit / "wheels")
    pack_programs(build, in_wheel, kit / "programs.tar.gz")
    copy_tests(kit)
    (kit / "tests/gpu/kit.py").rename(kit / "run")
    facts = json.loads((in_wheel.folder / "build.json").read_text())
    facts["commit"] = output_of("git", "describe", "--always", "--dirty", cwd=ROOT).strip()
    (kit / "build.json").write_text(json.dumps(facts))
    return sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="CMake's build folder")
    parser.add_argument("torch_version", help="of the torch that it was built against")
    parser.add_argument("kit", type=Path)
    arguments = parser.parse_args()
    size = make_kit(arguments.build.resolve(), arguments.torch_version, arguments.kit.resolve())
    print(f"{arguments.kit}: {size / (1 << 20):.1f} MiB")
    if size > MAX_BYTES:
        sys.exit(f"that is more than the {MAX_BYTES >> 20} MiB that the GPU host takes")


if __name__ == "__main__":
    main()
