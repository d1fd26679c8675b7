"""A formula becomes a straight-line program, which prints as Cython and as CUDA."""

import math

import pytest

from cylos._core.declarations.formula import Formula, Terms
from cylos._core.declarations.kernel import KERNELS, Kernel
from cylos._core.tracing.primitives import exp, where
from cylos._core.tracing.printing import CUDA, CYTHON, statements
from cylos._core.tracing.program import Traced, program_for

X, SCALE = Traced("argument", 0), Traced("option", 1)


@pytest.fixture(autouse=True)
def _forget_new_kernels():
    known = set(KERNELS)
    yield
    for name in KERNELS.keys() - known:
        del KERNELS[name]


def operations(*outputs):
    return [step.operation for step in program_for(outputs).steps]


def test_equal_expressions_are_computed_once():
    program = program_for([exp(X - 1) * 2, exp(X - 1.0)])
    assert [step.operation for step in program.steps].count("exp_any") == 1
    assert program.outputs[1] in program.steps[program.outputs[0]].operands


def test_zeros_of_either_sign_stay_apart():
    assert operations(0.0, -0.0, 0) == ["constant", "constant"]


def test_a_value_that_is_used_twice_is_visited_once():
    value = X
    for _ in range(100):
        value = value * value
    assert len(operations(value)) == 101


def test_both_languages_keep_the_order_of_operands_and_the_type_of_constants():
    program = program_for([where(X < SCALE, 1 - X, -math.inf)])
    assert statements(program, CYTHON) == (
        [
            "cdef simd v0 = arguments[0]",
            "cdef simd v1 = options[1]",
            "cdef simd v3 = like(arguments[0], 1.0)",
            "cdef simd v4 = v3 - v0",
            "cdef simd v5 = like(arguments[0], -INFINITY)",
            "cdef simd v6 = where((less(v0, v1)), v4, v5)",
        ],
        ["v6"],
    )
    assert statements(program, CUDA)[0][2:] == [
        "real v3 = real(1.0);",
        "real v4 = v3 - v0;",
        "real v5 = real(-infinity());",
        "real v6 = (v0 < v1) ? v4 : v5;",
    ]


def test_a_branch_on_an_element_is_refused():
    with pytest.raises(TypeError, match="use where"):
        max(X, 0)


def test_gradients_follow_the_order_of_the_arguments():
    @Formula
    def product(left, right):
        return Terms(left * right, {"right": left, "left": right})

    steps, (_, _, by_left, by_right, _) = product.trace()
    assert (steps[by_left].literal, steps[by_right].literal) == ("1", "0")


def test_what_a_job_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="expected 6 at most"):
        Formula(lambda a, b, c, d, e, f, g: Terms(a, {}))
    nowhere = {"cpu": "", "gpu": None, "reads": []}
    with pytest.raises(ValueError, match="9 options, expected 8 at most"):
        Kernel("crowded", **nowhere, options="abcdefghi")
    with pytest.raises(ValueError, match="4 dimensions, expected 3 at most"):
        Kernel("crowded", **nowhere, dims="abcd")
    with pytest.raises(ValueError, match="already a kernel named nll"):
        Kernel("nll", **nowhere)
