"""The roundings of bits.pxi from float32 to the half types, which must equal PyTorch's."""

import numpy as np
import torch

from stress.accuracy.building import probe
from stress.accuracy.inputs import float32_patterns
from stress.accuracy.measure import CALL, Effort

ROUNDINGS = {"to_float16": torch.float16, "to_bfloat16": torch.bfloat16}


def count_misrounded(name: str, level: str, effort: Effort) -> int:
    stride = 1 if level in effort.exhaustive_levels else effort.stride
    half, narrow, count = ROUNDINGS[name], probe(level).narrow, 0
    for x in float32_patterns(stride, CALL):
        found = torch.from_numpy(narrow(x, half is torch.bfloat16)).view(half)
        wanted = torch.from_numpy(x).to(half)
        differs = found.view(torch.int16).numpy() != wanted.view(torch.int16).numpy()
        if differs.any():  # NaNs need not have the same bits
            count += np.count_nonzero(differs & ~(found.isnan() & wanted.isnan()).numpy())
    return count
