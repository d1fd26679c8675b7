"""Count the instructions of the CUDA kernels' hot loops, beside their budgets. Needs no GPU."""

from collections.abc import Iterator

from tests.gpu.test_budgets import BUDGETS, DTYPES, compiled
from tests.support.cuda_on_host.driver import install
from tests.support.cuda_on_host.libraries import cupy_on_host

from . import tables


def rows() -> Iterator[tables.Row]:
    cupy, driver = cupy_on_host(), install()
    driver.runs_kernels = False
    yield ["Call", "Float32", "Budget", "Special", "Bfloat16", "Budget", "Special"]
    for budget in sorted(BUDGETS, key=lambda budget: budget.name):
        cells = [str(budget)]
        for dtype, limit in zip(DTYPES, budget.instructions, strict=True):
            count = compiled(cupy, driver, budget, dtype).for_each_element
            cells += [f"{count():.0f}", str(limit), f"{count('MUFU'):.0f}"]
        yield cells


if __name__ == "__main__":
    tables.show("instructions", rows(), tables.parser_for(__doc__).parse_args().record)
