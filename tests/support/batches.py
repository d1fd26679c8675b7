"""A Hypothesis strategy for calls under vmap, and the loop that they should equal."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st


class Batch(NamedTuple):
    arguments: dict
    levels: list  # each vmap's in_axes, outermost first
    shape: tuple

    def mapped(self, loss, vmap):
        for axes in reversed(self.levels):
            loss = vmap(loss, axes)
        return loss

    def examples(self):
        """Yield each example's index and arguments."""
        for index in np.ndindex(self.shape):
            one = dict(self.arguments)
            for axes, position in zip(self.levels, index, strict=True):
                one |= {name: one[name].take(position, axis) for name, axis in axes.items()}
            yield index, one


@st.composite
def batches(draw, example, least_size=0):
    """Batch any of the arrays on any axes. Examples differ by a rotation of their elements."""
    names = [name for name, value in example.items() if isinstance(value, np.ndarray)]
    shape = tuple(draw(st.lists(st.integers(least_size, 3), min_size=1, max_size=2)))
    whole, levels = dict(example), []
    for size in reversed(shape):
        batched = draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
        axes = {n: draw(st.integers(-whole[n].ndim - 1, whole[n].ndim)) for n in batched}
        for name, axis in axes.items():
            stack = [np.roll(whole[name], k) for k in range(size or 1)]
            whole[name] = np.stack(stack, axis).take(range(size), axis)
        levels.insert(0, axes)
    return Batch(whole, levels, shape)
