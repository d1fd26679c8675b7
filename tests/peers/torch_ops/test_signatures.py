"""A change to the public names or signatures of cylos.torch is seen."""

import cylos.torch
from tests.support.signatures import check_snapshot


def test_public_names_and_signatures_are_as_released(pytestconfig):
    check_snapshot(pytestconfig, "torch_signatures.txt", cylos.torch)
