"""The hot loops that large calls run on sm_90 stay within their instructions for each element.

benchmarks/instructions.py makes the table in docs/gpu.md from the same cases.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import cylos
from cylos.gpu._launches import ADD_PIECES
from tests.reference import LOSSES
from tests.support.sass import FLOAT64, Loop, MachineCode, disassemble, hot_loops

SHAPE = 4096, 32768
DTYPES = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
ARRAY, ROW = "an array like the input", "a row like the input's"
LOGISTIC = "binary_cross_entropy_with_logits"


class Budget(NamedTuple):
    name: str
    instructions: tuple[int, int]  # in float32, and in bfloat16
    special_functions: tuple[float, float] = (
        0,
        0,
    )  # An H100 has one unit for them to eight others.
    exponentials: int = 0  # at least, lest a loop be missed
    options: dict = {}  # noqa: RUF012
    method: str = "value_and_grad"
    has_probabilities: bool = False
    in_float64: int = 1  # operations and conversions

    def __str__(self):
        method = "" if self.method in ("value_and_grad", "__call__") else f".{self.method}"
        details = [
            f"`{name}`" if value in (ARRAY, ROW) else f"`{name}={value!r}`"
            for name, value in self.options.items()
        ]
        details += ["probabilities"] * self.has_probabilities
        return f"`{self.name}{method}`" + f" with {' and '.join(details)}" * bool(details)


BUDGETS = [
    Budget("cross_entropy", (26, 20), (2, 2), 2),
    Budget(LOGISTIC, (53, 52), (2, 2), 1),
    Budget("mse_loss", (20, 15)),
    Budget("cross_entropy", (26, 20), (2, 2), 2, {"weight": ROW}),
    Budget("cross_entropy", (37, 20), (2, 2), 2, {"z_loss": 0.1}),
    Budget("cross_entropy", (40, 24), (2, 2), 2, {"label_smoothing": 0.1, "z_loss": 0.1}),
    Budget("cross_entropy", (140, 36), (10, 6), 4, {"softcap": 30.0}),
    Budget("cross_entropy", (62, 52), (2, 2), 2, has_probabilities=True),
    Budget("softmax", (26, 20), (2, 2), 2, method="__call__"),
    Budget("distillation_loss", (165, 40), (6, 4), 4),
    Budget("distillation_loss", (315, 64), (8, 8), 6, {"beta": 0.5}),
    Budget("token_statistics", (26, 16), (1, 1), 1, method="__call__"),
    Budget("token_statistics", (33, 22), (2, 2), 2, {"grad_entropy": 1.0}, "grad"),
    Budget("softmax_focal_loss", (26, 20), (2, 2), 2),
    Budget("cosine_embedding_loss", (47, 45)),
    Budget("triplet_margin_loss", (85, 85)),
    Budget("multi_margin_loss", (30, 25)),
    Budget("sparsemax_loss", (70, 62)),
    Budget(LOGISTIC, (60, 57), (2, 2), 1, {"weight": ARRAY}),
    Budget(LOGISTIC, (70, 60), (2.25, 2.25), 1, {"pos_weight": ROW}),
    Budget(LOGISTIC, (55, 55), (3, 3), 1, {"sample_weight": ARRAY}, "grad_and_hessian_diag"),
    Budget("mse_loss", (25, 22), options={"sample_weight": ARRAY}),
    Budget(
        "mse_loss", (28, 28), options={"reduction": "none", "grad_output": ARRAY}, method="grad"
    ),
    Budget("l1_loss", (23, 18)),
    Budget("huber_loss", (22, 20)),
    Budget("smooth_l1_loss", (36, 33), (1, 1)),
    Budget("pinball_loss", (24, 22)),
    Budget("log_cosh_loss", (100, 54), (3, 5), 1),
    Budget("binary_cross_entropy", (98, 56), (1, 2)),
    Budget("sigmoid_focal_loss", (92, 60), (3, 4), 1),
    Budget("sigmoid_cross_entropy_with_logits", (55, 52), (2, 2), 1),
    Budget("soft_margin_loss", (52, 50), (2, 2), 1),
    Budget("multilabel_soft_margin_loss", (55, 52), (2, 2), 1),
    Budget("hinge_embedding_loss", (30, 28)),
    Budget("margin_ranking_loss", (34, 32)),
    Budget("kl_div", (48, 46)),
    Budget("poisson_nll_loss", (33, 31), (1, 1), 1),
    Budget("tweedie_loss", (70, 68), (4, 4), 1),
    Budget("tweedie_loss", (125, 122), (3, 3), 1, {"power": 1.2}),
    Budget("gaussian_nll_loss", (88, 44), (2, 2), in_float64=2),
    Budget("negative_binomial_nll_loss", (1000, 1000), (33, 33), 1),
]
WITHOUT_PACKS = {"nll_loss", "multilabel_margin_loss"}  # they read single elements
_UNLISTED = LOSSES.keys() - WITHOUT_PACKS - {budget.name for budget in BUDGETS}
BUDGETS += [Budget(name, (115, 115), (6, 6)) for name in sorted(_UNLISTED)]


def pytest_generate_tests(metafunc):
    """Each compilation takes a second, so most are left at the dtype that has less time."""
    if "budget" in metafunc.fixturenames:
        in_both = BUDGETS if metafunc.config.getoption("every_kernel") else BUDGETS[:3]
        cases = [(budget, 0) for budget in in_both] + [(budget, 1) for budget in BUDGETS]
        metafunc.parametrize(("budget", "column"), cases, ids=str)


def call(cupy, budget, dtype):
    input = cupy.empty(SHAPE, dtype)
    given = {ARRAY: input, ROW: input[0]}
    options = {name: given.get(value, value) for name, value in budget.options.items()}
    if entry := LOSSES.get(budget.name):
        has_ids = entry.over_classes and not budget.has_probabilities
        rest = [cupy.empty(SHAPE[0], int)] if has_ids else [input] * (len(entry.positional) - 1)
        if budget.name == "cosine_embedding_loss":
            rest[-1] = cupy.empty(SHAPE[0], dtype)
        getattr(entry.loss, budget.method)(input, *rest, check=False, **options)
    elif budget.name == "token_statistics":
        method = getattr(cylos.token_statistics, budget.method)
        method(input, cupy.empty(SHAPE[0], int), check=False, **options)
    else:
        getattr(cylos, budget.name)(input)


class HotLoops(NamedTuple):
    loops: list[Loop]
    elements: float  # in a round
    machine_code: MachineCode
    log: str

    def for_each_element(self, pattern=""):
        return sum(loop.count(pattern) for loop in self.loops) / self.elements


def compiled(cupy, driver, budget, dtype):
    driver.launches.clear()
    call(cupy, budget, dtype)
    packs = 4 if budget.name == "multi_margin_loss" else 1  # in a round
    return largest_launch(cupy, driver, packs * 16 / dtype.itemsize)


def largest_launch(cupy, driver, elements):
    """Return its hot loops."""
    main = max(reversed(driver.launches), key=lambda launch: launch.grid).kernel
    with driver.compiling() as results:
        cupy.RawKernel(main.source, main.name, ADD_PIECES.options).compile()
    machine_code = disassemble(results[0].cubin)
    return HotLoops(hot_loops(machine_code.text), elements, machine_code, results[0].log)


def test_instructions_for_each_element(cupy, driver, monkeypatch, budget, column):
    monkeypatch.setattr(driver, "runs_kernels", False)
    kernel = compiled(cupy, driver, budget, DTYPES[column])
    for_each_element, machine_code = kernel.for_each_element, kernel.machine_code
    print(f"{budget}: {for_each_element():.1f} instructions, {machine_code.registers} registers")
    assert for_each_element() <= budget.instructions[column]
    assert for_each_element("MUFU") <= budget.special_functions[column]
    assert for_each_element(FLOAT64) <= budget.in_float64
    assert for_each_element(r"MUFU\.EX2") >= budget.exponentials
    writes = (budget.name, budget.method) != ("token_statistics", "__call__")
    for access in [r"LDG.*\.128", r"STG.*\.128"][: 1 + writes]:
        assert for_each_element(access) >= DTYPES[column].itemsize / 16
    assert machine_code.local_accesses == 0
    assert "warning" not in kernel.log
