"""xarray arguments go by position, unless their names disagree with that."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import cylos
from tests.support.operators import flat

NONE = {"reduction": "none"}
MULTI = {"multi_output": True}

# Each letter is a dimension. The last dict swaps in dimensions that disagree, one at a time.
CALLS = [
    (cylos.mse_loss, {}, {"input": "xy", "target": "xy"}, {"target": "yx"}),
    (cylos.mse_loss.denominator, {}, {"input": "xy", "target": "xy"}, {"target": "yx"}),
    (
        cylos.binary_cross_entropy_with_logits.grad,
        NONE,
        {"input": "xy", "target": "xy", "weight": "y", "pos_weight": "y", "sample_weight": "x"},
        {"weight": "x", "pos_weight": "yx", "sample_weight": "y", "grad_output": "x"},
    ),
    (
        cylos.cross_entropy.value_and_grad,
        NONE | {"axis": 1},
        {"input": "ncx", "target": "nx", "weight": "c", "sample_weight": "n", "grad_output": "x"},
        {"target": "xn", "weight": "n", "sample_weight": "c", "grad_output": "n", "input": "cnx"},
    ),
    (cylos.multi_margin_loss, {}, {"input": "nc", "target": "n"}, {"input": "cn"}),
    (cylos.vmap(cylos.mse_loss, (0, 1)), {}, {"input": "bx", "target": "xb"}, {"target": "bx"}),
    (cylos.vmap(cylos.mse_loss, (0, None)), {}, {"input": "bx", "target": "x"}, {"target": "b"}),
    (cylos.addcmul, {"input": 1.0}, {"tensor1": "xy", "tensor2": "y"}, {"tensor2": "x"}),
    (cylos.addcdiv, {}, {"input": "xy", "tensor1": "xy", "tensor2": "y"}, {"tensor1": "yx"}),
    (
        cylos.softmax_output_backward,
        MULTI,
        {"output": "ncx", "label": "nx", "grad_output": "ncx"},
        {"label": "xn", "grad_output": "nxc"},
    ),
    (cylos.softmax_output_backward, {}, {"output": "nc", "label": "nc"}, {"label": "cn"}),
    (cylos.softmax_output_backward, {}, {"output": "ncx", "label": "n"}, {"label": "c"}),
    (
        cylos.linear_cross_entropy.value_and_grad,
        {},
        {"input": "nth", "linear_weight": "ch", "linear_bias": "c", "target": "nt", "weight": "c"},
        {"linear_weight": "hc", "linear_bias": "h", "target": "tn", "sample_weight": "t"},
    ),
]


def named(rng, name, dims):
    """Every length is the same, so that only the names can show a mistake."""
    values = rng.integers(0, 3, (3,) * len(dims))
    return xr.DataArray(values if name in ("target", "label") else values + 0.5, dims=[*dims])


@pytest.mark.parametrize(("function", "keywords", "agreeing", "disagreeing"), CALLS)
def test_names_must_agree_with_positions(rng, function, keywords, agreeing, disagreeing):
    arrays = {name: named(rng, name, dims) for name, dims in agreeing.items()}
    if "pos_weight" in arrays:
        arrays["target"] = arrays["target"] / 2
    wanted = flat(function(**{name: a.values for name, a in arrays.items()}, **keywords))
    for given in (
        arrays,
        {name: xr.DataArray(a.values) for name, a in arrays.items()},
        {name: a.rename({d: name + d for d in a.dims}) for name, a in arrays.items()},
    ):
        np.testing.assert_equal(flat(function(**given, **keywords)), wanted)
    for name, dims in disagreeing.items():
        for wrong in named(rng, name, dims), named(rng, name, dims).variable:
            with pytest.raises(ValueError, match=rf"(?=.*\b{name} has).*line up.*transpose"):
                function(**arrays | {name: wrong}, **keywords)


def test_default_names_show_a_transpose():
    square = xr.DataArray(np.eye(3, k=1))
    with pytest.raises(ValueError, match=r"target has dimensions \('dim_1', 'dim_0'\)"):
        cylos.mse_loss(square, square.T)
    labels = xr.DataArray([0, 0, 1])
    assert cylos.nll_loss(square.T, labels) == cylos.nll_loss(square.values.T, labels.values)


def test_a_dimension_of_length_one_may_be_anywhere():
    field = xr.DataArray(np.ones((2, 1, 3)), dims=["x", "t", "y"])
    weight = xr.DataArray([[1.0], [3.0]], dims=["x", "y"])
    assert cylos.mse_loss(field, 0 * field, sample_weight=weight, reduction="sum") == 12


def test_a_wrong_shape_is_traced_to_the_order():
    field = xr.DataArray(np.ones((2, 3)), dims=["lat", "lon"])
    with pytest.raises(ValueError, match=r"\('lon', 'lat'\) for target.*transpose"):
        cylos.mse_loss(field, field.T)


def test_ids_of_any_shape_keep_their_order():
    output = xr.DataArray(np.full((2, 2, 3), 0.5), dims=["n", "c", "x"])
    label = xr.DataArray([[0, 0, 1], [1, 0, 1]], dims=["n", "x"])
    wanted = cylos.softmax_output_backward(output.values, label.values, **MULTI)
    for ids in label.stack(flat=["n", "x"]), label.expand_dims("c", 1):
        np.testing.assert_equal(cylos.softmax_output_backward(output, ids, **MULTI), wanted)
    with pytest.raises(ValueError, match=r"label has dimensions \('x', 'n'\)"):
        cylos.softmax_output_backward(output, label.T, **MULTI)


def test_names_are_compared_beside_dask_arrays():
    target = xr.DataArray(np.ones((2, 2)), dims=["x", "y"])
    assert cylos.mse_loss(da.zeros((2, 2)), target, weight=target[0]).compute() == 1
    with pytest.raises(ValueError, match="expected 'x' to line up"):
        cylos.mse_loss(da.zeros((2, 2)), target, weight=target[:, 0])
