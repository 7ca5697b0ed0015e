"""The manual's shell examples run as they are written, and its links lead somewhere."""

import os
import re
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.processes import ROOT, code_blocks, run


def test_the_readmes_shell_example_runs_on_a_small_model(cpu_server, tmp_path):
    download, script = code_blocks("README.md", "sh")[2].split("\n", 1)
    assert download.endswith("/model.safetensors")
    keys = [f"transformer.h.{block}.part{i}" for block in range(3) for i in range(13)]
    save_file(
        {key: torch.full([2], float(i)) for i, key in enumerate(keys)},
        tmp_path / "model.safetensors",
    )
    env = os.environ | {"TDSERVE_ADDRESS": cpu_server.address}
    output = run("bash", "-ec", script, cwd=tmp_path, env=env).stdout
    assert output.splitlines()[-1] == script.rpartition("# ")[2].strip()


def test_the_protocols_grpcurl_example_runs(cpu_server):
    script = code_blocks("docs/protocol.md", "sh")[0].replace("localhost:7340", cpu_server.address)
    assert '"payload": "AACAPwAAAEA="' in run("bash", "-ec", script).stdout


@pytest.mark.parametrize("page", ["durability", "pipelines", "queues", "replay", "weights"])
def test_the_first_example_of_a_guide_prints_what_it_says(page):
    example = code_blocks(f"docs/{page}.md", "python")[0]
    printed = run(sys.executable, "-c", example).stdout.splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", example)


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"`[^`]*`", "", page.read_text())
        for path, heading in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [
                    re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles
                ]
