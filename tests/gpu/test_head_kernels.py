"""The kernel between a head's products, as NVRTC compiles it for sm_90.

benchmarks/instructions.py makes a table in docs/gpu.md from the same cases.
"""

from typing import NamedTuple

import numpy as np
import pytest

import cylos
from tests.gpu.test_budgets import largest_launch
from tests.support.arrays import BFLOAT16
from tests.support.sass import FLOAT64

ROWS, FEATURES, CLASSES = 64, 8, 128256
ADJUSTED = {"linear_bias": True, "logit_scale": 0.5, "softcap": 30.0}


class Budget(NamedTuple):
    name: str
    options: dict
    instructions: int  # for each logit
    special_functions: float
    dtype: np.dtype = BFLOAT16
    ids: tuple[int, ...] = ()

    def __str__(self):
        details = [f"`{name}`" for name in self.options] + [f"{k} ids" for k in self.ids]
        details += ["float16"] * (self.dtype == np.float16)
        return f"`{self.name}`" + f" with {', '.join(details)}" * bool(details)


BUDGETS = [
    Budget("linear_cross_entropy", {}, 28, 2),
    Budget("linear_cross_entropy", {}, 38, 3, np.dtype(np.float16)),
    Budget("linear_cross_entropy", {"z_loss": 0.1, "logit_scale": 0.5}, 32, 2),
    Budget("linear_cross_entropy", {"linear_bias": True}, 38, 2),
    Budget("linear_cross_entropy", {"softcap": 30.0}, 75, 7),
    Budget("linear_token_statistics", {}, 36, 2),
    Budget("linear_token_statistics", {}, 36, 2, ids=(128,)),
    Budget("linear_token_statistics", {"softcap": 30.0}, 165, 13),
    Budget("linear_distillation_loss", {}, 64, 4),
    Budget("linear_distillation_loss", {"beta": 0.5}, 84, 8),
]
# These have the longest code, which the compiler must still inline and keep in registers.
LONGEST = [
    ("linear_cross_entropy", ADJUSTED | {"label_smoothing": 0.1}, ()),
    ("linear_token_statistics", ADJUSTED, (128,)),
    ("linear_token_statistics", ADJUSTED | {"softcap": None}, (128,)),
    ("linear_distillation_loss", ADJUSTED | {"teacher_softcap": 50.0, "beta": 0.5}, ()),
]


def compiled(cupy, driver, name, options, dtype, ids):
    input, weight = (cupy.zeros((n, FEATURES), dtype) for n in (ROWS, CLASSES))
    options = {k: weight[:, 0] if v is True else v for k, v in options.items()} | {"check": False}
    rest = (input, weight) if "distillation" in name else (cupy.zeros((ROWS, *ids), int),)
    options |= {"grad_log_prob": 1.0} if "statistics" in name else {}
    driver.launches.clear()
    getattr(cylos, name).grad(input, weight, *rest, wrt="input", **options)
    return largest_launch(cupy, driver, elements=4)


@pytest.fixture(autouse=True)
def only_compiles(driver, monkeypatch):
    monkeypatch.setattr(driver, "runs_kernels", False)


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_instructions_for_each_logit(cupy, driver, budget):
    kernel = compiled(cupy, driver, budget.name, budget.options, budget.dtype, budget.ids)
    for_each_logit = kernel.for_each_element
    assert for_each_logit() <= budget.instructions
    assert 2 <= for_each_logit(r"MUFU\.EX2") <= for_each_logit("MUFU") <= budget.special_functions
    assert for_each_logit(FLOAT64) == 0
    assert for_each_logit(r"STG.*\.64") == 1 / 4
    assert kernel.machine_code.local_accesses == 0
    assert "warning" not in kernel.log


@pytest.mark.parametrize(("name", "options", "ids"), LONGEST, ids=[name for name, *_ in LONGEST])
def test_the_longest_kernels_stay_in_registers(cupy, driver, name, options, ids):
    kernel = compiled(cupy, driver, name, options, np.dtype(np.float16), ids)
    assert "MUFU.EX2" in kernel.machine_code.text
    assert kernel.machine_code.local_accesses == 0
    assert "warning" not in kernel.log
