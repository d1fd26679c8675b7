"""Derivatives of a traced program, carried forward from an argument step by step.

Going forward, a `where` chooses between two finished derivatives. So nothing on the side that is
not taken can reach the result, as it does in reverse mode when a 0 meets a NaN.
"""

from collections.abc import Callable
from functools import partial, reduce

from cylos._core.tracing.normal import TWO_OVER_ROOT_PI
from cylos._core.tracing.program import CONDITIONS, Program, Real, Step, Traced, replayed
from cylos._ops.custom.algebra import (
    choice,
    guarded_product,
    is_constant,
    negative,
    plus,
    power,
    product,
)
from cylos._ops.custom.functions import gap

_expit, _over = partial(Traced, "expit"), partial(Traced, "/")


def _of_power(result: Traced, x: Real, y: Real) -> tuple[Real, Real]:
    return guarded_product(y, power(x, y - 1)), guarded_product(result, Traced("log", x))


# Each operation's partial derivatives, from its result and its operands.
_PARTIALS: dict[str, Callable[..., tuple[Real, ...]]] = {
    "+": lambda _, a, b: (1, 1),
    "-": lambda _, a, b: (1, -1),
    "gap": lambda _, a, b: (1, -1),
    "*": lambda _, a, b: (b, a),
    "/": lambda result, a, b: (_over(1, b), negative(result * _over(1, b))),
    "negative": lambda _, x: (-1,),
    "magnitude": lambda _, x: (Traced("sign", x),),
    "sign": lambda _, x: (0,),
    "mask": lambda _, x: (0,),
    "power": _of_power,
    "sqrt": lambda result, x: (0.5 / result,),
    "exp": lambda result, x: (result,),
    "expm1": lambda _, x: (Traced("exp", x),),
    "log": lambda _, x: (_over(1, x),),
    "log1p": lambda _, x: (_over(1, 1 + x),),
    "logaddexp": lambda _, a, b: (_expit(gap(a, b)), _expit(negative(gap(a, b)))),
    "expit": lambda result, x: (result * _expit(negative(x)),),
    "tanh": lambda _, x: (Traced("sech_squared", x),),
    "sech_squared": lambda result, x: (-2 * result * Traced("tanh", x),),
    "gammaln": lambda _, x: (Traced("digamma", x),),
    "digamma": lambda _, x: (Traced("trigamma", x),),
    "erf": lambda _, x: (TWO_OVER_ROOT_PI * Traced("gaussian", x),),
    "erfc": lambda _, x: (-TWO_OVER_ROOT_PI * Traced("gaussian", x),),
    "gaussian": lambda result, x: (-2 * guarded_product(result, x),),
    "ndtr": lambda _, x: (Traced("normal_density", x),),
    "normal_density": lambda result, x: (negative(guarded_product(result, x)),),
    "log_ndtr": lambda _, x: (Traced("log_ndtr_slope", x),),
    "log_ndtr_slope": lambda _, x: (Traced("log_ndtr_curvature", x),),
}


def derivative(program: Program, argument: int) -> Real:
    """Return that of the program's first output."""
    values, seed = replayed(program), Step("argument", literal=str(argument))
    tangents: list[Real] = []
    for step, result in zip(program.steps, values, strict=True):
        moves = [tangents[n] for n in step.operands]
        if step.operation in CONDITIONS or all(is_constant(move, 0) for move in moves):
            tangents.append(float(step == seed))
        else:
            tangents.append(_tangent(step, result, [values[n] for n in step.operands], moves))
    return tangents[program.outputs[0]]


def _tangent(step: Step, result: Real, operands: list[Real], moves: list[Real]) -> Real:
    if step.operation == "where":
        return choice(operands[0], *moves[1:])
    if step.operation == "times":
        return plus(guarded_product(moves[0], operands[1]), guarded_product(operands[0], moves[1]))
    multiply = guarded_product if _has_pole(step.operation, operands) else product
    return reduce(plus, map(multiply, moves, _PARTIALS[step.operation](result, *operands)))


def _has_pole(operation: str, operands: list[Real]) -> bool:
    """Even there, an operand that stands still, as a clipped one does, adds nothing."""
    if operation in ("/", "power") and not isinstance(operands[1], Traced):
        return operation == "power" and operands[1] < 1
    return operation in ("/", "power", "sqrt", "log", "log1p", "gammaln", "digamma")
