"""NVIDIA's own compiler, called by CuPy, accepts the kernels. Needs no GPU."""

import re

import numpy as np

import cylos
from cylos.gpu._source import ENTRY
from tests.conformance.test_custom import any_function, scaled_huber
from tests.support.cuda_on_host.driver import DEVICES
from tests.support.gpu_kernels import every_kernel
from tests.support.sass import disassemble


def name_of(kernel):
    """Such as nll<float> or elementwise<float>hinge."""
    return kernel.call.partition("(")[0] + (kernel.formula.name if kernel.formula else "")


KERNELS = {name_of(kernel): kernel for kernel in every_kernel()}
KERNELS["cluster"] = KERNELS["whole_rows<EntropyRow<float, IDS, false>>"]._replace(cluster=8)
for _label, _loss in ("functions", any_function), ("arrays", cylos.custom_loss(scaled_huber)):
    KERNELS[f"custom_{_label}"] = every_kernel([_loss._formula])[-1]
# Where registers are scarcest, and each driver that test_budgets.py does not reach.
SAMPLE = re.compile(
    r"elementwise<double>gau|whole_rows<EntropyRow<(__half, IDS|double, LEARNED)"
    r"|split_rows<\w+<float, (IDS|true)"
    r"|(?!elementwise|multi_margin|softmax_backward)\w+(<float(, true)?>)?$"
)
ON_OTHER_GPUS = {
    75: "whole_rows<EntropyRow<__nv_bfloat16, IDS, false>>",
    80: "elementwise<__half>logistic",
    100: "cluster",
}


def pytest_generate_tests(metafunc):
    if "capability" not in metafunc.fixturenames:
        return
    names = KERNELS if metafunc.config.getoption("every_kernel") else filter(SAMPLE.match, KERNELS)
    metafunc.parametrize(
        ("capability", "name"), [*((90, n) for n in names), *ON_OTHER_GPUS.items()]
    )


def test_no_warnings_and_no_spills(cupy, driver, capability, name):
    with cupy.cuda.Device(list(DEVICES).index(capability)), driver.compiling() as results:
        cupy.RawKernel(KERNELS[name].source, ENTRY, KERNELS[name].options).compile()
    [(_, cubin, log)] = results
    assert "warning" not in log
    machine_code = disassemble(cubin)
    assert f"sm_{capability}" in machine_code.text
    assert not machine_code.uses_local_memory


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
