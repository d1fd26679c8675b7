"""The hot loops are vectorised at every SIMD level, whether or not this processor runs it."""

import platform
import re
from importlib.util import find_spec

import pytest

from cylos._core.declarations.formula import formulas
from tests.support.disassembly import functions_of, innermost_loops, is_built_by_clang

REGISTERS = {"baseline": "xmm", "avx2": "ymm", "avx512": "zmm"}
ARITHMETIC = r"v?(add|sub|mul|div|sqrt|max|min|u?comi|cmp\w*|fn?m(add|sub)\d+)"

# The least number of loops that each function must have in full-width vectors. The formulas'
# gradients alone are sometimes plain copies, so they are not counted on.
HOT_LOOPS = {
    **{f"sweep_{formula.name}": 2 for formula in formulas() if formula.arguments},
    "sweep_one_weight": 1,  # it has no derivatives, and so only its sum
    # With the functions into which they may be inlined:
    ("exponentiate", "walk_exponentials"): 3,
    ("load_logits", "find_maxima"): 2,
    ("measure_soft_targets", "measure_sums", "measure_general"): 1,
    ("subtract_coefficients", "find_grad_numerators"): 1,
    ("sum_class_terms", "find_class_terms"): 2,
    ("cap_logits", "adjust_logits"): 2,
    "store_tile": 4,
    "measure_tokens": 3,
    "write_tokens": 1,
    "add_all": 2,
    "hinges_directly": 1,
    "write_band": 4,
}

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 instructions"),
    pytest.mark.parametrize("c_type", ["float", "double"]),
    pytest.mark.parametrize("level", [x for x in REGISTERS if find_spec(f"cylos._kernels_{x}")]),
]


def count(loop, pattern):
    return sum(bool(re.match(pattern, instruction)) for instruction in loop)


@pytest.mark.parametrize("name", HOT_LOOPS, ids=str)
def test_hot_loops_use_the_widest_vectors(level, c_type, name):
    if is_built_by_clang(level):
        pytest.skip("clang inlines these functions, and lays out their loops in its own way")
    packed = rf"{ARITHMETIC}p{'s' if c_type == 'float' else 'd'} .*%{REGISTERS[level]}"
    # By its name's start, since a function's helpers may or may not be inlined into it.
    found = [f for (n, t), f in functions_of(level).items() if n.startswith(name) and t == c_type]
    loops = [loop for function in found for loop in innermost_loops(function)]
    assert sum(count(loop, packed) > 0 for loop in loops) >= HOT_LOOPS[name]


def test_no_formula_has_a_scalar_loop_or_calls_a_function(level, c_type):
    # A formula that branches leaves no innermost loop to look at, but cannot hide its arithmetic.
    # Only what follows from the options is computed singly, before the loops.
    scalar, singly = rf"{ARITHMETIC}s[sd] ", {}
    # Before the loops, clang copies the block's description with a call.
    call = "call(?!.*(stack_chk|<memcpy@))" if is_built_by_clang(level) else "call(?!.*stack_chk)"
    for formula in formulas():
        sweep = functions_of(level)[f"sweep_{formula.name}", c_type]
        assert not [text for _, text in sweep if re.match(call, text)], formula
        for loop in innermost_loops(sweep):
            assert not count(loop, f"{scalar}|call.*<memcpy@"), formula
        singly[formula.name] = count((text for _, text in sweep), scalar)
    assert sum(singly.values()) <= 2 * len(singly), singly
