"""A traced program as instructions for kernels/elementwise/interpreter.pxi.

The machine has an accumulator of several vectors. An instruction combines that with up to three
*places* in memory, so a chain of operations stores nothing. Only a value that is needed again gets
a *slot*. To spare dispatches, an instruction may also load the accumulator first, and store it
afterwards. Values that are the same for all elements are found first, once for each block.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from cylos._core.declarations.formula import GRAD_ROLES, MAX_ARGUMENTS, Formula
from cylos._core.plan import Plan
from cylos._core.tracing.program import CONDITIONS, Program, Step, program_for, replayed

# These take their operands from memory, and are called as the primitives are.
FUNCTIONS = (
    *("exp_any", "exp_nonpositive", "exp_remainder_to_one", "log_any", "log1p_any", "log1p_to_one"),
    *("tanh_any", "sech_squared", "log_gamma_near_two", "normal_excess_fit", "nearest_whole"),
    "power_any",
)
OPERATIONS = (
    *("stop", "copy", "constant", "option", "negative", "magnitude", "square_root"),
    *("add", "subtract", "subtract_from", "multiply", "divide", "divide_into"),
    *("multiply_add", "multiply_subtract", "multiply_subtract_from"),
    *("add_product", "subtract_product", "subtract_from_product"),
    *("if_less", "if_less_equal", "if_greater", "if_greater_equal", "if_equal"),
    *("keep_if_less", "keep_if_less_equal", "keep_if_equal"),
    *("keep_unless_less", "keep_unless_less_equal", "keep_unless_equal"),
    *FUNCTIONS,
    "uniform_power",
)
INSTRUCTION = np.dtype(
    [
        *(("operation", np.intc), ("places", np.intc, 3)),
        *(("loaded", np.intc), ("stored", np.intc), ("constant", np.double)),
    ]
)
_NOWHERE = -1

# The places are the arguments, the terms in Formula.trace's order, and then the slots.
_TERMS = ("value", "hessian", *GRAD_ROLES)
_FIRST_SLOT = MAX_ARGUMENTS + len(_TERMS)

# Each operator's instruction with its first operand in the accumulator, and with its second.
_BINARY = {
    "+": ("add", "add"),
    "-": ("subtract", "subtract_from"),
    "*": ("multiply", "multiply"),
    "/": ("divide", "divide_into"),
}
# Likewise for the two sides of a comparison. The others are these, turned round.
_COMPARISONS = {"<": ("less", "greater"), "<=": ("less_equal", "greater_equal")}
_COMPARISONS["=="] = "equal", "equal"
# Those of a sum or a difference whose first or second operand is a product: with a factor in the
# accumulator, and with the other operand there. They spare a dispatch, but round twice.
_FUSED = {
    ("+", 0): ("multiply_add", "add_product"),
    ("+", 1): ("multiply_add", "add_product"),
    ("-", 0): ("multiply_subtract", "subtract_from_product"),
    ("-", 1): ("multiply_subtract_from", "subtract_product"),
}


class Bytecode(NamedTuple):
    instructions: np.ndarray[Any, Any]  # the uniform ones, "stop", the others, and "stop"
    places: int


class _Form(NamedTuple):
    """One way to compute a step. The numbers are steps'."""

    operation: str
    accumulated: int | None
    read: tuple[int, ...] = ()


class _Line(NamedTuple):
    """An instruction, whose operands have no places yet."""

    operation: str
    computed: int | None
    read: tuple[int, ...] = ()
    loaded: int | None = None  # into the accumulator, beforehand
    term: int | None = None  # in whose place its result is stored


def bytecode_for(plan: Plan) -> Bytecode | None:
    """Return None for a kernel that is compiled."""
    if not isinstance(plan.kernel, Formula) or plan.kernel.is_compiled:
        return None
    roles = {plan.summed_grad} if plan.summed_grad else {*plan.results}
    roles |= {GRAD_ROLES[0]} if "hessian" in roles else set()  # whose NaN the Hessian takes
    return _assemble(plan.kernel, tuple(i for i, role in enumerate(_TERMS) if role in roles))


@lru_cache(maxsize=256)
def _assemble(formula: Formula[...], terms: tuple[int, ...]) -> Bytecode:
    whole = formula.trace()
    values = replayed(whole)
    return _Assembler(program_for(values[whole.outputs[i]] for i in terms), terms).bytecode()


def _forms_of_choice(condition: Step, if_true: int, if_false: int) -> list[_Form]:
    operator, (a, b), _ = condition
    if operator == "!=":
        operator, if_true, if_false = "==", if_false, if_true
    elif operator not in _COMPARISONS:
        operator, a, b = operator.replace(">", "<"), b, a
    direct, mirrored = _COMPARISONS[operator]
    return [
        _Form(f"keep_if_{direct}", if_true, (a, b, if_false)),
        _Form(f"keep_unless_{direct}", if_false, (a, b, if_true)),
        _Form(f"if_{direct}", a, (b, if_true, if_false)),
        _Form(f"if_{mirrored}", b, (a, if_true, if_false)),
    ]


class _Assembler:
    def __init__(self, program: Program, terms: tuple[int, ...]) -> None:
        self._steps, self._terms = program.steps, [*zip(terms, program.outputs, strict=True)]
        self._uses = Counter([*program.outputs, *(n for s in self._steps for n in s.operands)])
        self._uniform: set[int] = set()
        for number, step in enumerate(self._steps):
            if step.operation != "argument" and self._uniform.issuperset(step.operands):
                self._uniform.add(number)

    def bytecode(self) -> Bytecode:
        computed = self._computed_steps()
        stop = _Line("stop", None)
        lines = [*self._lines(n for n in computed if n in self._uniform), stop]
        lines += self._lines(n for n in computed if n not in self._uniform)
        for term, number in self._terms:
            if all(line.term != term for line in lines):
                lines.append(_Line("copy", None, loaded=number, term=term))
        return self._with_places([*lines, stop])

    def _computed_steps(self) -> dict[int, None]:
        """Leave out the arguments, and whatever is a part of another step's instruction."""
        inner = {step.operands[i] for step in self._steps if (i := self._fused(step)) is not None}
        return {
            number: None
            for number, step in enumerate(self._steps)
            if step.operation not in ("argument", *CONDITIONS) and number not in inner
        }

    def _fused(self, step: Step) -> int | None:
        """Return which of a sum's or a difference's operands is a product that only it needs."""
        for i in (1, 0) if step.operation in ("+", "-") else ():
            number = step.operands[i]
            is_own = self._uses[number] == 1 and number not in self._uniform
            if is_own and self._steps[number].operation == "*":
                return i
        return None

    def _lines(self, numbers: Iterable[int]) -> Iterator[_Line]:
        held = None
        for number in numbers:
            forms = self._forms(self._steps[number])
            form = next((form for form in forms if form.accumulated == held), forms[0])
            loaded = None if form.accumulated == held else form.accumulated
            terms = (term for term, output in self._terms if output == number)
            term = None if number in self._uniform else next(terms, None)
            yield _Line(form.operation, number, form.read, loaded, term)
            held = number

    def _forms(self, step: Step) -> list[_Form]:
        operation, operands, _ = step
        if operation == "power_any" and operands[1] in self._uniform:
            return [_Form("uniform_power", None, operands)]
        if operation in FUNCTIONS or not operands:
            return [_Form(operation, None, operands)]
        if (i := self._fused(step)) is not None:
            (a, b), other = self._steps[operands[i]].operands, operands[1 - i]
            of_factor, of_other = _FUSED[operation, i]
            factors = _Form(of_factor, a, (b, other)), _Form(of_factor, b, (a, other))
            return [*factors, _Form(of_other, other, (a, b))]
        if operation == "where":
            return _forms_of_choice(self._steps[operands[0]], *operands[1:])
        if operation not in _BINARY:
            return [_Form(operation, operands[0])]
        (a, b), (direct, mirrored) = operands, _BINARY[operation]
        return [_Form(direct, a, (b,)), _Form(mirrored, b, (a,))]

    def _with_places(self, lines: list[_Line]) -> Bytecode:
        needs = [{n for n in (*line.read, line.loaded) if n is not None} for line in lines]
        last_needed = {number: i for i, numbers in enumerate(needs) for number in numbers}
        places = {n: int(s.literal) for n, s in enumerate(self._steps) if s.operation == "argument"}
        free: list[int] = []
        new_slots, instructions = count(_FIRST_SLOT), []
        for i, (operation, number, read, loaded, term) in enumerate(lines):
            operands, stored = [places[n] for n in read], _NOWHERE
            done = {n for n in needs[i] if last_needed[n] == i} - self._uniform
            free += sorted(places[n] for n in done if places[n] >= _FIRST_SLOT)
            is_called = operation in (*FUNCTIONS, "uniform_power")
            if term is not None:
                stored = MAX_ARGUMENTS + term
            elif is_called or number in last_needed:
                stored = free.pop() if free else next(new_slots)
                free += [] if number in last_needed else [stored]
            constant = 0.0
            if number is not None:
                places[number], constant = stored, float(self._steps[number].literal or 0)
            if is_called:  # A function stores its own result.
                operands, stored = [operands[0], operands[-1], stored], _NOWHERE
            code = OPERATIONS.index(operation)
            source = _NOWHERE if loaded is None else places[loaded]
            instructions.append((code, (*operands, 0, 0, 0)[:3], source, stored, constant))
        return Bytecode(np.array(instructions, INSTRUCTION), next(new_slots))
