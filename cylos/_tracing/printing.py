"""A program as statements of Cython or CUDA, in which the type `real` is float or double."""

from typing import NamedTuple

from cylos._tracing.program import CONDITIONS, Program, Step


class Language(NamedTuple):
    """Format strings."""

    real_variable: str
    condition_variable: str
    constant: str
    infinity: str
    argument: str
    option: str
    where: str


CYTHON = Language(
    real_variable="cdef real {} = {}",
    condition_variable="cdef bint {} = {}",
    constant="<real>({})",  # a bare literal is a double, and would widen float arithmetic
    infinity="INFINITY",
    argument="arguments[{}]",
    option="options[{}]",
    where="{1} if {0} else {2}",
)
CUDA = Language(
    real_variable="real {} = {};",
    condition_variable="bool {} = {};",
    constant="real({})",
    infinity="infinity()",
    argument="arguments.at[{}]",
    option="real(job.options[{}])",
    where="{0} ? {1} : {2}",
)


def statements(program: Program, language: Language) -> tuple[list[str], list[str]]:
    """Return a statement for each step, and the variables that then hold the outputs."""
    lines = []
    for number, step in enumerate(program.steps):
        is_condition = step.operation in CONDITIONS
        variable = language.condition_variable if is_condition else language.real_variable
        lines.append(variable.format(f"v{number}", _expression(step, language)))
    return lines, [f"v{number}" for number in program.outputs]


def _expression(step: Step, language: Language) -> str:
    operands = [f"v{number}" for number in step.operands]
    match step.operation:
        case "constant":
            return language.constant.format(step.literal.replace("inf", language.infinity))
        case "argument":
            return language.argument.format(step.literal)
        case "option":
            return language.option.format(step.literal)
        case "where":
            return language.where.format(*operands)
        case "negative":
            return f"-{operands[0]}"
        case function if function.isidentifier():
            return f"{function}({', '.join(operands)})"
    return f" {step.operation} ".join(operands)
