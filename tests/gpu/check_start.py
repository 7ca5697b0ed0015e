"""The server starts on the device, as a user would start it."""

import os
import sys

import pytest
import torch

import tdserve
from tests.support.processes import run, variables_for


def test_the_server_starts_on_the_device(device, monkeypatch):
    monkeypatch.setattr(os, "environ", variables_for(device))
    try:
        server = tdserve.local_server(device)
    except tdserve.Error as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with server, tdserve.connect(server.address) as client:
        assert client.status().memory[0].device == device
        assert client.put("td", {"x": torch.arange(3)})["x"].tolist() == [0, 1, 2]
        demo = run(sys.executable, "-m", "tdserve.demo", "--address", server.address).stdout
        assert "shape [64, 27]" in demo
        print(f"torch {torch.__version__}", server.log(), sep="\n")
