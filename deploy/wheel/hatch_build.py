"""Gives the wheel what only a build knows: its platform, and the torch that it needs."""

import json
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformAndTorch(BuildHookInterface):  # type: ignore[misc]  # The lint has no hatchling.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = json.loads(Path(self.root, "src/tdserve_server/build.json").read_text())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{build['platform']}"
        # libtorch's C++ interface changes with every release.
        build_data["dependencies"].append(f"torch=={build['torch']}")
