"""Copies programs out of a build, with the libraries and licences that they need elsewhere."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

# torch's own floor. packages.yml picks the C library's headers to match.
GLIBC = (2, 28)

# What every machine that can run the programs has: glibc, and the libraries in torch's package.
_PROVIDED = re.compile(r"ld-linux.*|lib(c|dl|m|pthread|resolv|rt|c10|torch_cpu)\.so.*")


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


class Bundle:
    """A folder with bin/ and lib/, whose programs find their libraries wherever it is moved."""

    def __init__(self, folder: Path, library_folders: Iterable[Path]) -> None:
        self.folder = folder
        self._library_folders = list(library_folders)
        self.libraries: dict[
            str, Path
        ] = {}  # The original of each copy, by the name it is asked by.

    def add_program(self, program: Path) -> None:
        self._copy(program, self.folder / "bin" / program.name, "$ORIGIN/../lib")

    def add_library(self, name: str) -> None:
        if name in self.libraries or _PROVIDED.fullmatch(name):
            return
        candidates = (folder / name for folder in self._library_folders)
        original = next(filter(Path.exists, candidates), None)
        if original is None:
            raise SystemExit(f"{name} is needed, and is not in {self._library_folders}")
        self.libraries[name] = original.resolve()
        self._copy(original, self.folder / "lib" / name, "$ORIGIN")

    def _copy(self, original: Path, copy: Path, search_path: str) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Stripping comes first: it damages a file that patchelf has rearranged.
        output_of("strip", "--strip-unneeded", "-o", copy, original)
        copy.chmod(0o755)
        # An RPATH, unlike a RUNPATH, wins over another gRPC on the user's LD_LIBRARY_PATH.
        output_of("patchelf", "--force-rpath", "--set-rpath", search_path, copy)
        _check_glibc(copy)
        for needed in output_of("patchelf", "--print-needed", copy).split():
            self.add_library(needed)


def _check_glibc(file: Path) -> None:
    """auditwheel cannot make this check: it takes the bundled libstdc++ for the system's."""
    needs = output_of("readelf", "--version-info", "--wide", file).partition("Version needs")[2]
    for version in re.findall(r"Name: GLIBC_(\S+)", needs):
        numbers = version.split(".")
        if not all(map(str.isdigit, numbers)) or tuple(map(int, numbers)) > GLIBC:
            raise SystemExit(f"{file.name} needs GLIBC_{version}, which the wheel's tag rules out")


def copy_licences(environment: Path, used_files: Iterable[Path], folder: Path) -> None:
    """Gives `folder` the licences, and a list, of the conda packages that own `used_files`."""
    records = [json.loads(file.read_text()) for file in environment.glob("conda-meta/*.json")]
    packages = {record["name"]: record for record in records}

    def cached_texts(name: str) -> Path:
        # conda installs no licences. They stay in its cache of packages.
        texts = Path(packages[name]["extracted_package_dir"], "info/licenses")
        if not texts.is_dir():
            raise SystemExit(f"{texts} is gone; remove {environment} to install it again")
        return texts

    unowned = {str(file.relative_to(environment)) for file in used_files}
    rows = []
    for name, package in sorted(packages.items()):
        if unowned.isdisjoint(package["files"]):
            continue
        unowned.difference_update(package["files"])
        rows.append(f"{name} {package['version']}: {package['license']}\n")
        if "GCC-exception" not in package["license"]:
            shutil.copytree(cached_texts(name), folder / name)
            continue
        # GCC's libraries come with their exception, but not with the GPL that it amends.
        (exception,) = (file for file in package["files"] if file.endswith("LIBRARY.EXCEPTION"))
        (folder / name).mkdir(parents=True)
        for text in (environment / exception, cached_texts("binutils") / "COPYING3"):
            shutil.copy(text, folder / name)
    if unowned:
        raise SystemExit(f"no package, and so no licence, is known for {sorted(unowned)}")
    heading = "This wheel holds code of these packages, as conda-forge builds them.\n\n"
    (folder / "BUNDLED.txt").write_text(heading + "".join(rows))
