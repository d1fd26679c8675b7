"""The CPU kernels. This source is compiled once for each SIMD level."""

from importlib import import_module

from numpy import float64

cimport cython
cimport numpy as cnp

include "constants.pxi"  # generated

include "cpu/kernels/math/types.pxi"
include "cpu/kernels/math/bits.pxi"
include "cpu/kernels/math/scalars.pxi"
include "cpu/kernels/math/simd.pxi"
include "cpu/kernels/math/polynomials.pxi"
include "cpu/kernels/math/functions.pxi"
include "cpu/kernels/math/sums.pxi"
include "inlined.pxi"  # generated

include "cpu/kernels/core/prefetch.pxi"
include "cpu/kernels/core/bytecode.pxi"
include "cpu/kernels/core/job.pxi"
include "cpu/kernels/core/convert.pxi"
include "cpu/kernels/core/operands.pxi"
include "cpu/kernels/core/transpose.pxi"
include "cpu/kernels/core/tasks.pxi"
include "cpu/kernels/core/workers.pxi"
include "cpu/kernels/core/scales.pxi"
include "cpu/kernels/core/bounds.pxi"

include "cpu/kernels/elementwise/block.pxi"
include "cpu/kernels/elementwise/buffers.pxi"
include "cpu/kernels/elementwise/weights.pxi"
include "cpu/kernels/elementwise/blocks.pxi"
include "cpu/kernels/elementwise/transposed.pxi"
include "cpu/kernels/elementwise/columns.pxi"
include "cpu/kernels/elementwise/driver.pxi"

include "cpu/kernels/rows/state.pxi"
include "cpu/kernels/rows/rows.pxi"
include "cpu/kernels/rows/tiles.pxi"
include "cpu/kernels/rows/tile_labels.pxi"
include "cpu/kernels/rows/tile_memory.pxi"
include "cpu/kernels/rows/id_lists.pxi"
include "cpu/kernels/rows/probabilities.pxi"
include "cpu/kernels/rows/maxima.pxi"
include "cpu/kernels/rows/tile_stores.pxi"
include "cpu/kernels/rows/exchange.pxi"

include "cpu/kernels/softmax/statistics.pxi"
include "cpu/kernels/softmax/exponentials.pxi"
include "cpu/kernels/softmax/operator.pxi"
include "cpu/kernels/softmax/logits.pxi"
include "cpu/kernels/softmax/segments.pxi"
include "cpu/kernels/softmax/jacobian.pxi"
include "cpu/kernels/softmax/driver.pxi"
include "cpu/kernels/softmax/label_strips.pxi"
include "cpu/kernels/softmax/label_shift.pxi"
include "cpu/kernels/softmax/label_shortcut.pxi"

include "cpu/kernels/labelled/driver.pxi"

include "cpu/kernels/bands/driver.pxi"
include "cpu/kernels/bands/lanes.pxi"

include "cpu/kernels/products/matrices.pxi"

# Generated: it includes the files of cpu/kernels/ops/ that the kernels declare, and lists ENTRIES.
include "operators.pxi"

include "cpu/kernels/calls/jobs.pxi"
include "cpu/kernels/calls/launchers.pxi"
include "cpu/kernels/calls/keys.pxi"
include "cpu/kernels/calls/arguments.pxi"
include "cpu/kernels/calls/replays.pxi"

cnp.import_array()

FORMULAS = import_module(__name__.replace("_kernels", "_formulas")).FORMULAS
