"""PyTorch's own sample inputs, good and bad."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import cylos.torch
from tests.peers.torch_ops.support import assert_same, ours, ran_kernels, value_and_grad

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using a target size",
    "ignore:reduction. 'mean' divides",
    "ignore:linear_cross_entropy. ..options.. ignored",
)


def name_of(op):
    return op.name.removeprefix("nn.functional.")


OPS = [op for op in op_db if name_of(op) in cylos.torch.__all__]
# The samples draw these losses' targets from anywhere, and cylos refuses ones out of range.
INTO_RANGE = {"binary_cross_entropy_with_logits": torch.sigmoid}


def calls(op, dtype):
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        *args, last = sample.args
        if torch.is_tensor(last):  # a variance may be a number
            last = INTO_RANGE.get(name_of(op), torch.as_tensor)(last.detach())
        kwargs = {k: v.detach() if torch.is_tensor(v) else v for k, v in sample.kwargs.items()}
        yield (sample.input, *args, last), kwargs


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.formatted_name)
def test_samples_give_pytorchs_results(op):
    function, through_kernels = ours(name_of(op)), []
    for args, kwargs in calls(op, torch.float64):
        assert_same(value_and_grad(function, *args, **kwargs), value_and_grad(op, *args, **kwargs))
        through_kernels.append(ran_kernels(function(*args, **kwargs)))
    # PyTorch keeps linear weights of more than two axes, and a target of (1,) for one sample.
    shares_with_pytorch = name_of(op) in ("linear_cross_entropy", "multi_margin_loss")
    assert sum(through_kernels) >= len(through_kernels) * (0.5 if shares_with_pytorch else 1) > 0


@pytest.mark.parametrize("op", [op for op in OPS if not op.variant_test_name], ids=name_of)
def test_samples_in_single_precision(op):
    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    for args, kwargs in calls(op, torch.float32):
        exact = value_and_grad(
            op, *map(widened, args), **{k: widened(v) for k, v in kwargs.items()}
        )
        actual = value_and_grad(ours(name_of(op)), *args, **kwargs)
        torch.testing.assert_close(actual, [result.float() for result in exact], equal_nan=True)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.formatted_name
)
def test_what_pytorch_refuses_is_refused(op):
    for error in op.error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises((error.error_type, ValueError)):
            ours(name_of(op))(sample.input, *sample.args, **sample.kwargs)
