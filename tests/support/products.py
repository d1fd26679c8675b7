"""Counting a linear head's matrix products, by the multiplications that its library is given."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from cylos._ops.head.products import Products


@contextmanager
def counted_products(rows, features, classes):
    """Yield an object whose `count` is in products of that size."""
    tally, multiply = SimpleNamespace(count=0, multiplications=0), Products._multiply

    def counting(products, a, b, out, accumulates):
        tally.multiplications += a.shape[0] * a.shape[1] * b.shape[1]
        tally.count = tally.multiplications / (rows * features * classes)
        multiply(products, a, b, out, accumulates)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Products, "_multiply", counting)
        yield tally
