"""The search's compiled loops. This source is compiled once for each SIMD level."""

import numpy as np

cimport numpy as cnp

include "../../cylos/cpu/kernels/math/types.pxi"
include "../../cylos/cpu/kernels/math/bits.pxi"
include "../../cylos/cpu/kernels/math/scalars.pxi"
include "../../cylos/cpu/kernels/math/simd.pxi"
include "../../cylos/cpu/kernels/math/polynomials.pxi"
include "../../cylos/cpu/kernels/math/functions.pxi"

include "helper_loops.pxi"
include "deviations.pxi"

cnp.import_array()
