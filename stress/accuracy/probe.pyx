"""The search's compiled loops. This source is compiled once for each SIMD level."""

cimport numpy as cnp

include "../../cylos/kernels/job.pxi"
include "../../cylos/kernels/bits.pxi"
include "../../cylos/kernels/polynomials.pxi"
include "../../cylos/kernels/math.pxi"

include "helper_loops.pxi"
include "deviations.pxi"

cnp.import_array()
