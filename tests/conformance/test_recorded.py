"""Results recorded from the real MXNet and Caffe2. See data/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest

VECTORS = Path(__file__).parents[1] / "data/vectors"
TOLERANCE = 5e-6


def recorded(name):
    """Yield each case's description, options and arrays."""
    with np.load(VECTORS / f"{name}.npz") as file:
        stored = dict(file)
    for case in json.loads(str(stored["index"]))["cases"]:
        prefix = f"{case['id']}/"
        arrays = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        yield str(case), case["options"], arrays


def assert_matches(actual, wanted, case, scale=1):
    np.testing.assert_allclose(
        actual, wanted, TOLERANCE, TOLERANCE * scale, err_msg=case, strict=True
    )


@pytest.mark.parametrize("name", ["mxnet_softmax_output", "mxnet_softmax_output_out_grad"])
def test_mxnet(backend, name):
    for case, options, arrays in recorded(name):
        assert options.pop("out_grad") == ("grad_output" in arrays)
        mode = {key: options[key] for key in ("multi_output", "preserve_shape")}
        output = backend.softmax_output(arrays["data"], **mode)
        assert_matches(output, arrays["output"], case)
        grad = backend.softmax_output_backward(
            output, arrays["label"], grad_output=arrays.get("grad_output"), **options
        )
        assert_matches(grad, arrays["grad"], case, abs(options["grad_scale"]))


@pytest.mark.parametrize("name", ["caffe2_sigmoid_xent", "caffe2_weighted_sigmoid_xent"])
def test_caffe2(backend, name):
    for case, options, arrays in recorded(name):
        value, grad = backend.sigmoid_cross_entropy_with_logits.value_and_grad(
            arrays["logits"],
            arrays["targets"],
            weight=arrays.get("weights"),
            grad_output=arrays["grad_output"],
            **options,
        )
        assert_matches(value, arrays["output"], case)
        assert_matches(grad, arrays["grad"], case)
