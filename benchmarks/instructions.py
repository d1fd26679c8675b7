"""Count the instructions of the CUDA kernels' hot loops, beside their budgets. Needs no GPU."""

from collections.abc import Iterator
from typing import Any

from tests.gpu import test_head_kernels
from tests.gpu.test_budgets import BUDGETS, DTYPES, compiled
from tests.support.cuda_on_host.driver import install
from tests.support.cuda_on_host.libraries import cupy_on_host

from . import tables


def of_heads(cupy: Any, driver: Any) -> Iterator[tables.Row]:
    yield ["The gradient of", "Instructions", "Budget", "Special"]
    for budget in test_head_kernels.BUDGETS:
        case = budget.name, budget.options, budget.dtype, budget.ids
        count = test_head_kernels.compiled(cupy, driver, *case).for_each_element
        yield [str(budget), f"{count():.0f}", str(budget.instructions), f"{count('MUFU'):.0f}"]


def of_losses(cupy: Any, driver: Any) -> Iterator[tables.Row]:
    yield ["Call", "Float32", "Budget", "Special", "Bfloat16", "Budget", "Special"]
    for budget in sorted(BUDGETS, key=lambda budget: budget.name):
        cells = [str(budget)]
        for dtype, limit in zip(DTYPES, budget.instructions, strict=True):
            count = compiled(cupy, driver, budget, dtype).for_each_element
            cells += [f"{count():.0f}", str(limit), f"{count('MUFU'):.0f}"]
        yield cells


def main() -> None:
    records = tables.parser_for(__doc__).parse_args().record
    cupy, driver = cupy_on_host(), install()
    driver.runs_kernels = False
    tables.show("instructions", of_losses(cupy, driver), records)
    tables.show("instructions of heads", of_heads(cupy, driver), records)


if __name__ == "__main__":
    main()
