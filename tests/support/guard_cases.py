"""The shapes and layouts at which a vector loop might reach past an array's end."""

from tests.support import arrays
from tests.support.guard_pages import check_beside_guard_pages
from tests.support.operators import any_call, pick

_ROWS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 63, 64, 65, 128)

REGIMES = {
    "narrow rows": [(rows, classes) for classes in range(1, 18) for rows in _ROWS],
    "transposed rows": [(_ROWS[classes % 13], classes) for classes in range(18, 80)],
    "wide rows": [(1 + classes % 3, classes) for classes in (*range(80, 145), 1023, 1024, 2049)],
    "strided classes": [(2, 1 + inner % 5, inner) for inner in range(1, 130)],
    "split rows": [(1, 2**16 + 1), (2, 2**16 + 63), (9, 2049), (64, 2048), (1, 2050, 9)],
    "many tasks": [(11000, 3), (4099, 8), (260, 129)],
}
# A layout, and whether each row has guard pages of its own.
PLACEMENTS = [*((layout, False) for layout in arrays.STRIDED_LAYOUTS), (arrays.contiguous, True)]


def check_case(name, rng, shape, dtype, placement):
    layout, by_row = placement
    out_layout = pick(rng, [layout, pick(rng, arrays.STRIDED_LAYOUTS)])
    call = any_call(name, rng, shape, dtype)
    # A process may have only so many mappings, and each row would take two.
    rows = max([shape[0], *(len(array) for array in call.arrays.values() if array.ndim > 1)])
    check_beside_guard_pages(call, layout, out_layout, by_row and rows <= 260)
