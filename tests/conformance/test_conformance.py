import pytest

from tests.conformance.cases import CASES, check


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(client, case):
    check(case, lambda td: client.put("conformance", td))
