"""The first release's signatures, pickles and exported programs keep working."""

import pickle
from pathlib import Path

import pytest
import torch

import cylos.torch
from cylos.torch._modules import MODULES
from tests.peers.torch_ops.support import assert_same, sample, value_and_grad
from tests.support.signatures import DATA, check_snapshot

# As that release printed them. Never regenerate this.
SCHEMAS = (Path(__file__).parent / "released_schemas.txt").read_text().splitlines()


def test_public_names_and_signatures_are_as_released(pytestconfig):
    check_snapshot(pytestconfig, "torch_signatures.txt", cylos.torch)


def test_a_stored_module_opens():
    stored = pickle.loads((DATA / "cross_entropy_module.pickle").read_bytes())
    options = {"reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
    call = sample("cross_entropy")
    assert type(stored) is cylos.torch.CrossEntropyLoss
    assert "reduce_axes" not in vars(stored)
    assert torch.equal(stored(*call), cylos.torch.cross_entropy(*call, axis=-1, **options))


@pytest.mark.parametrize("name", MODULES)
def test_pickles_name_the_released_modules(name):
    for thing, home in (MODULES[name], "_modules"), (getattr(cylos.torch, name), "_functional"):
        assert thing.__module__ == f"cylos.torch.{home}"
        assert pickle.loads(pickle.dumps(thing)) is thing


def test_operators_take_what_they_did():
    for released in map(torch._C.parse_schema, SCHEMAS):
        operator = getattr(torch.ops.cylos, released.name.removeprefix("cylos::")).default
        assert operator._schema.is_backward_compatible_with(released), released


def test_operators_give_what_they_did():
    input, target = sample("huber_loss")
    arguments, operators = (0, input, target, 0.5, None, "sum", None, None, True), torch.ops.cylos
    value, grad = value_and_grad(torch.nn.HuberLoss("sum", 0.5), input, target)
    assert_same(value_and_grad(operators.huber_loss.default, *arguments), (value, grad))
    assert_same(operators.huber_loss_grad.default(*arguments, torch.tensor(0.5)), grad)
    assert_same(operators.huber_loss_value_and_grad.default(*arguments), (value, 2 * grad))
