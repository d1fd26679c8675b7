"""Fit the polynomials behind the kernels' functions, and print them as Cython or CUDA.

    python tools/fit_polynomials.py > cylos/cpu/kernels/math/polynomials.pxi
    python tools/fit_polynomials.py --cuda > cylos/gpu/kernels/math/polynomials.cuh

Each fit minimises the largest error that the polynomial causes in the function
built on it, relative to that function's value, by the Remez exchange.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

GRID_POINTS = 600
EXCHANGES = 8
ON_THE_GPU = {
    "exp_remainder": ["float"],
    "exp_remainder_to_one": ["float", "double"],
    "log1p_remainder_to_one": ["float"],
    "log1p_remainder_from_minus_half": ["float"],
    "log_gamma_near_two": ["float", "double"],
    "normal_excess_fit": ["float", "double"],
}

Function = Callable[[mpf], mpf]


class Fit(NamedTuple):
    name: str
    summary: str
    function: Function
    sensitivity: Function  # relative error of the result per unit of error in the polynomial
    interval: tuple[float, float]
    degrees: dict[str, int]  # by C type
    single_steps: int = 0  # how many of the lowest terms are added one by one, which rounds less


def exp_remainder(r: mpf) -> mpf:
    return (mp.exp(r) - 1 - r) / r**2


def log1p_remainder(f: mpf) -> mpf:
    return (mp.log1p(f) - f) / f**2


def log1p_sensitivity(f: mpf) -> mpf:
    return abs(f**2 / mp.log1p(f))


def atanh_remainder(z: mpf) -> mpf:
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def atanh_sensitivity(z: mpf) -> mpf:
    return z / 2


def log_gamma_ratio(r: mpf) -> mpf:
    return mp.loggamma(2 + r) / r


def normal_excess_ratio(t: mpf) -> mpf:
    y = 3 * (1 + t) / (1 - t)
    return (y + 3) * (mp.npdf(y) / mp.ncdf(-y) - y)


FITS = [
    Fit(
        "exp_remainder",
        "(exp(x) - 1 - x) / x^2 for |x| <= log(2) / 2",
        exp_remainder,
        lambda r: r**2 / mp.exp(r),
        (-0.3467, 0.3467),
        {"float": 4, "double": 9},
    ),
    Fit(
        "short_exp_remainder",
        "As exp_remainder, in fewer steps and registers",
        exp_remainder,
        lambda r: r**2 / mp.exp(r),
        (-0.3467, 0.3467),
        {"float": 3},
        single_steps=3,
    ),
    Fit(
        "exp_remainder_to_one",
        "(exp(x) - 1 - x) / x^2 for |x| <= 1",
        exp_remainder,
        lambda r: 1 / exp_remainder(r),
        (-1, 1),
        {"float": 7, "double": 13},
    ),
    Fit(
        "log1p_remainder_near_zero",
        "(log1p(x) - x) / x^2 for 1 + x in [sqrt(1/2), sqrt(2)]",
        log1p_remainder,
        log1p_sensitivity,
        (-0.2930, 0.4143),
        {"float": 7},
    ),
    Fit(
        "log1p_remainder_to_one",
        "(log1p(x) - x) / x^2 for x in [0, 1]",
        log1p_remainder,
        log1p_sensitivity,
        (0, 1),
        {"float": 7},
        single_steps=2,
    ),
    Fit(
        "log1p_remainder_from_minus_half",
        "(log1p(x) - x) / x^2 for x in [-1/2, 0]",
        log1p_remainder,
        log1p_sensitivity,
        (-0.5, 0),
        {"float": 7},
    ),
    Fit(
        "atanh_remainder_near_zero",
        "(2 atanh(s) - 2 s) / s^3 at x = s^2, for |s| <= 3 - 2 sqrt(2)",
        atanh_remainder,
        atanh_sensitivity,
        (0, 0.02945),
        {"double": 6},
    ),
    Fit(
        "atanh_remainder_to_third",
        "(2 atanh(s) - 2 s) / s^3 at x = s^2, for |s| <= 1/3",
        atanh_remainder,
        atanh_sensitivity,
        (0, 0.11112),
        {"double": 9},
    ),
    Fit(
        "log_gamma_near_two",
        "log(Gamma(2 + x)) / x for |x| <= 1/2",
        log_gamma_ratio,
        lambda r: 1 / log_gamma_ratio(r),
        (-0.5, 0.5),
        {"float": 8, "double": 18},
    ),
    Fit(
        "normal_excess_fit",
        "(y + 3) E[Z - y | Z > y] for a standard normal Z, at x = (y - 3) / (y + 3) for y >= 0",
        normal_excess_ratio,
        lambda t: 1 / normal_excess_ratio(t),
        (-1, 1),
        {"float": 12, "double": 26},
        single_steps=3,
    ),
]


def alternating_extremes(errors: list[mpf]) -> list[int]:
    """Return the index of the largest error in each run of one sign."""
    extremes = [0]
    for i, error in enumerate(errors):
        if error * errors[extremes[-1]] < 0:
            extremes.append(i)
        elif abs(error) > abs(errors[extremes[-1]]):
            extremes[-1] = i
    return extremes


def remez(fit: Fit, degree: int) -> tuple[list[mpf], mpf]:
    """Return the coefficients, highest power first, and the largest relative error."""
    low, high = fit.interval
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    exact = [fit.function(x) for x in grid]
    weights = [fit.sensitivity(x) for x in grid]
    nodes = [(2 * k + 1) * GRID_POINTS // (2 * degree + 5) for k in range(degree + 2)]
    for _ in range(EXCHANGES):
        system = [
            [grid[i] ** power for power in range(degree, -1, -1)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(nodes)
        ]
        *coefficients, _ = mp.lu_solve(system, [exact[i] for i in nodes])
        errors = list((np.polyval(coefficients, np.array(grid)) - exact) * weights)
        nodes = alternating_extremes(errors)
    return coefficients, max(map(abs, errors))


def evaluation(fit: Fit, c_type: str, indent: str) -> list[str]:
    """Horner's rule in x^2, on pairs of terms, which takes half as many dependent steps."""
    coefficients, error = remez(fit, fit.degrees[c_type])
    dtype = np.float32 if c_type == "float" else np.float64
    terms = [f"<{c_type}>{dtype(c)!s}" for c in coefficients]
    paired = len(terms) - fit.single_steps
    odd = paired % 2
    higher, lower = terms[odd:paired:2], terms[odd + 1 : paired : 2]
    pairs = [f"{a} * x + {b}" for a, b in zip(higher, lower, strict=True)]
    first, *rest = [f"like(x, {dtype(c)!s})" for c in coefficients[:odd]] + pairs
    lines = [f"# Adds up to {float(error / float(np.finfo(dtype).eps)):.2f} eps.", f"p = {first}"]
    lines += [f"p = p * square + ({pair})" for pair in rest]
    lines += [f"p = p * x + {term}" for term in terms[paired:]]
    return [indent + line for line in lines]


def as_cython(fit: Fit) -> str:
    if len(fit.degrees) == 1:
        [c_type] = fit.degrees
        kind, body = f"{c_type}s", evaluation(fit, c_type, " " * 4)
    else:
        kind = "simd"
        body = ["    if simd is floats:", *evaluation(fit, "float", " " * 8)]
        body += ["    else:", *evaluation(fit, "double", " " * 8)]
    head = [
        f"cdef inline {kind} {fit.name}({kind} x) noexcept nogil:",
        f'    """{fit.summary}."""',
        f"    cdef {kind} p" + ", square = x * x" * any("square" in line for line in body),
    ]
    return "\n".join([*head, *body, "    return p"])


def as_cuda(fit: Fit, c_type: str) -> str:
    """Plain Horner's rule, since a GPU has other threads to run between dependent steps."""
    coefficients, _ = remez(fit, fit.degrees[c_type])
    first, *rest = (f"{np.float32(c)!s}f" if c_type == "float" else float(c) for c in coefficients)
    head = [f"// {fit.summary}.", f"INLINE {c_type} {fit.name}({c_type} x) {{"]
    steps = [f"    {c_type} p = {first};", *(f"    p = fma(p, x, {c});" for c in rest)]
    return "\n".join([*head, *steps, "    return p;", "}"])


if __name__ == "__main__":
    mp.dps = 60
    if "--cuda" in sys.argv:
        functions = [
            as_cuda(fit, c_type) for fit in FITS for c_type in ON_THE_GPU.get(fit.name, ())
        ]
        print("// Written by tools/fit_polynomials.py.", *functions, sep="\n\n")
    else:
        print("# Written by tools/fit_polynomials.py.", *map(as_cython, FITS), sep="\n\n\n")
