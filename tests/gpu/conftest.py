"""What the checks share. They print their figures, which the kit puts in its report."""

import pytest

from tests.gpu.scaled import Scaled


@pytest.fixture
def scaled(device, pytestconfig):
    return Scaled(device, pytestconfig.getoption("scale"))
