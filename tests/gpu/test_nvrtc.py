"""NVIDIA's own compiler, called by CuPy, accepts the kernels that calls run. Needs no GPU."""

import re
from itertools import product

import numpy as np

import cylos
from cylos.gpu._launches import ADD_PIECES
from cylos.gpu._source import ENTRY
from tests.conformance.test_custom import any_function, scaled_huber
from tests.support.arrays import FLOATS
from tests.support.cuda_on_host.driver import DEVICES
from tests.support.sass import disassemble

SHAPES = {
    "unrolled": (2**12, 3),
    "few classes": (2**12, 10),
    "image": (4, 21, 64, 64),
    "short": (2**10, 100),
    "medium": (64, 1000),
    "wide": (16, 128256),
    "streamed": (2, 2**20),
    "split": (2, 2**25),
}
FREE = {"check": False}
ROWS = {"axis": 1, **FREE}


def listed(ids):
    return type(ids)((*ids.shape, 8), int)


def dice_with_every_option(x, target, **own):
    own |= {"per_sample": True, "include_background": False, "cross_entropy_weight": 1.0}
    weight = type(x)(x.shape[1:2], np.float32)
    return cylos.dice_loss.value_and_grad(x, target, weight=weight, **own, **ROWS)


# Each takes scores with the classes on axis 1, and class ids.
OF_SOFTMAXES = {
    "cross-entropy": lambda x, ids: cylos.cross_entropy.value_and_grad(x, ids, **ROWS),
    "smoothed": lambda x, ids: cylos.cross_entropy.value_and_grad(
        x, ids, label_smoothing=0.1, z_loss=0.1, **ROWS
    ),
    "capped": lambda x, ids: cylos.cross_entropy.value_and_grad(x, ids, softcap=30.0, **ROWS),
    "learned probabilities": lambda x, _: cylos.cross_entropy.value_and_grad(
        x, x, wrt=("input", "target"), label_smoothing=0.1, softcap=30.0, **ROWS
    ),
    "Hessian": lambda x, ids: cylos.cross_entropy.grad_and_hessian_diag(x, ids, **ROWS),
    "product": lambda x, ids: cylos.cross_entropy.hessian_vector_product(x, ids, vector=x, **ROWS),
    "focal": lambda x, ids: cylos.softmax_focal_loss.value_and_grad(x, ids, **ROWS),
    "log-softmax": lambda x, _: cylos.log_softmax(x, axis=1),
    "statistics": lambda x, ids: cylos.token_statistics(x, ids, **ROWS),
    "their gradient": lambda x, ids: cylos.token_statistics.grad(x, ids, grad_entropy=1.0, **ROWS),
    "several ids": lambda x, ids: cylos.token_statistics(x, listed(ids), softcap=30.0, **ROWS),
    "the gradient of several": lambda x, ids: cylos.token_statistics.grad(
        x, listed(ids), grad_log_prob=1.0, **ROWS
    ),
    "capped KL": lambda x, _: cylos.distillation_loss.value_and_grad(
        x, x, softcap=30.0, teacher_softcap=50.0, **ROWS
    ),
    "KL": lambda x, _: cylos.distillation_loss.value_and_grad(x, x, **ROWS),
    "reverse KL": lambda x, _: cylos.distillation_loss.value_and_grad(x, x, beta=1.0, **ROWS),
    "JSD": lambda x, _: cylos.distillation_loss.value_and_grad(x, x, beta=0.5, **ROWS),
    "Dice": lambda x, ids: cylos.dice_loss.value_and_grad(x, ids, **ROWS),
    "Dice and more": dice_with_every_option,
    "soft Dice": lambda x, _: dice_with_every_option(x, x),
    "binary Dice": lambda x, _: dice_with_every_option(x, x, activation="sigmoid"),
}
OTHERS = {
    "NLL": lambda x, ids: cylos.nll_loss.value_and_grad(x, ids, **ROWS),
    "sparsemax": lambda x, ids: cylos.sparsemax_loss.value_and_grad(x, ids, **ROWS),
    "margin": lambda x, ids: cylos.multi_margin_loss.value_and_grad(x, ids, **FREE),
    "multilabel": lambda x, _: cylos.multilabel_margin_loss.value_and_grad(
        x, x.astype(int), **FREE
    ),
    "softmax_output": lambda x, ids: cylos.softmax_output_backward(x, ids, **FREE),
    "listed classes": lambda x, _: cylos.multilabel_margin_loss.is_target(x.astype(int)),
    "triplet": lambda x, _: cylos.triplet_margin_loss.value_and_grad(x, x, x, p=3.0, **FREE),
    "CTC": lambda x, ids: cylos.ctc_loss.value_and_grad(
        x[None], ids[:, None], ids, ids, from_logits=True, **FREE
    ),
    "Gaussian": lambda x, _: cylos.gaussian_nll_loss.value_and_grad(x, x, x, **FREE),
    "shifted": lambda x, _: cylos.sigmoid_focal_loss.value_and_grad(
        x.ravel()[1:], x.ravel()[:-1], **FREE
    ),
    "Caffe2's": lambda x, _: cylos.sigmoid_cross_entropy_with_logits.value_and_grad(
        x, x, reduction="none", **FREE
    ),
    "addcdiv": lambda x, _: cylos.addcdiv(x, x, x),
    "complex addcdiv": lambda x, _: cylos.addcdiv(x.astype(np.complex64), x, x),
    "integer addcmul": lambda _, ids: cylos.addcmul(ids, ids, ids, value=2),
    "custom functions": lambda x, _: any_function.value_and_grad(x, x, which=1, **FREE),
    "custom arrays": lambda x, _: cylos.custom_loss(scaled_huber).value_and_grad(*[x] * 6, **FREE),
}
CALLS = OF_SOFTMAXES | OTHERS
# Where registers are scarcest, and each driver that test_budgets.py does not reach.
SAMPLE = [
    *((90, "cross-entropy", shape, "bfloat16") for shape in SHAPES),
    *((90, name, "wide", "bfloat16") for name in ("smoothed", "capped", "JSD", "capped KL")),
    *((90, name, "wide", "bfloat16") for name in ("several ids", "the gradient of several")),
    *((90, name, "few classes", "float32") for name in OTHERS if name != "Gaussian"),
    (90, "Gaussian", "short", "float64"),
    (90, "learned probabilities", "wide", "float64"),
    (90, "triplet", "medium", "bfloat16"),
    (90, "Dice and more", "image", "float16"),
    (90, "soft Dice", "image", "float64"),
    (90, "binary Dice", "image", "float32"),
    (90, "JSD", "split", "float32"),
    (75, "cross-entropy", "wide", "bfloat16"),
    (80, "KL", "wide", "bfloat16"),
    (100, "cross-entropy", "wide", "float32"),
]
# Without these few, a kernel would leave a multiprocessor room for one block less.
SPILLS = {
    (call, "streamed", "float32"): 16
    for call in ("JSD", "cross-entropy", "focal", "their gradient")
}
SPILLS |= {("smoothed", "streamed", half): 16 for half in ("bfloat16", "float16")}
SPILLS |= {("capped KL", "streamed", half): 32 for half in ("bfloat16", "float16")}


def pytest_generate_tests(metafunc):
    if "capability" not in metafunc.fixturenames:
        return
    cases, dtypes = SAMPLE, [dtype.name for dtype in FLOATS]
    if metafunc.config.getoption("every_kernel"):
        cases = [*cases, *product([90], OF_SOFTMAXES, SHAPES, dtypes)]
        cases += product([90], OTHERS, ["few classes", "short", "medium"], dtypes)
    metafunc.parametrize(("capability", "call", "shape", "dtype"), dict.fromkeys(cases))


def test_no_warnings_and_no_spills(cupy, driver, monkeypatch, capability, call, shape, dtype):
    monkeypatch.setattr(driver, "runs_kernels", False)
    rows, _, *rest = SHAPES[shape]
    with cupy.cuda.Device(list(DEVICES).index(capability)):
        CALLS[call](cupy.empty(SHAPES[shape], dtype), cupy.empty((rows, *rest), int))
        sources = {launch.kernel.source for launch in driver.launches}
        with driver.compiling() as results:
            for source in sources:
                cupy.RawKernel(source, ENTRY, ADD_PIECES.options).compile()
    assert results
    for _, cubin, log in results:
        assert "warning" not in log
        machine_code = disassemble(cubin)
        assert f"sm_{capability}" in machine_code.text
        assert machine_code.local_accesses <= SPILLS.get((call, shape, dtype), 0)


def test_a_custom_formula_s_products_are_not_fused_with_its_sums(cupy, driver, monkeypatch):
    """The host's compiler runs the other tests of this, and it is not the one that would fuse."""

    def fused_operations(formula):
        x = cupy.empty(64, np.float32)
        with driver.compiling() as results:
            cylos.custom_loss(formula)(x, x, reduction="none", check=False)
        [cubin] = [result.cubin for result in results if "formula_custom" in result.source]
        return len(re.findall(r"\bFFMA\b", disassemble(cubin).text))

    monkeypatch.setattr(driver, "runs_kernels", False)
    assert fused_operations(lambda a, b: a * a + b * b) == fused_operations(lambda a, b: a + b)
