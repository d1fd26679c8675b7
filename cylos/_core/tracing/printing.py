"""A program as statements of Cython, over vectors, or of CUDA, over single numbers."""

from collections.abc import Mapping
from typing import NamedTuple

from cylos._core.tracing.program import CONDITIONS, Program, Step


class Language(NamedTuple):
    """Format strings."""

    variable: str
    constant: str
    infinity: str
    nan: str
    argument: str
    option: str
    where: str
    renamed: Mapping[str, str] = {}  # functions, and operators that are printed as functions


CYTHON = Language(
    variable="cdef simd {} = {}",
    constant="like(arguments[0], {})",
    infinity="INFINITY",
    nan="NAN",
    argument="arguments[{}]",
    option="options[{}]",
    where="where({}, {}, {})",
    renamed={name: f"simd_{name}" for name in ("at_least", "magnitude", "times")}
    | {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
    | {"==": "equal", "!=": "not_equal"},
)
CUDA = Language(
    variable="real {} = {};",
    constant="real({})",
    infinity="infinity()",
    nan="not_a_number()",
    argument="arguments.at[{}]",
    option="options.at[{}]",
    where="{} ? {} : {}",
)


def statements(program: Program, language: Language) -> tuple[list[str], list[str]]:
    """Return the statements, and the variables that then hold the outputs."""
    lines: list[str] = []
    values: list[str] = []
    for number, step in enumerate(program.steps):
        expression = _expression(step, [values[n] for n in step.operands], language)
        if step.operation in CONDITIONS:  # Cython has no type for a mask
            values.append(f"({expression})")
        else:
            values.append(f"v{number}")
            lines.append(language.variable.format(values[-1], expression))
    return lines, [values[number] for number in program.outputs]


def _expression(step: Step, operands: list[str], language: Language) -> str:
    match step.operation:
        case "constant":
            literal = step.literal.replace("inf", language.infinity).replace("nan", language.nan)
            return language.constant.format(literal)
        case "argument":
            return language.argument.format(step.literal)
        case "option":
            return language.option.format(step.literal)
        case "where":
            return language.where.format(*operands)
        case "negative":
            return f"-{operands[0]}"
        case function if function.isidentifier() or function in language.renamed:
            return f"{language.renamed.get(function, function)}({', '.join(operands)})"
    return f" {step.operation} ".join(operands)
