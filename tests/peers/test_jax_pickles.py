"""Pickles of cylos.jax that an earlier release wrote."""

import jax

from tests.support.pickles import released


def test_functions_can_be_differentiated():
    stored, arguments = released(2, "jax_functions"), jax.numpy.array([[0.0, 3.0], [1.0, 1.0]])
    assert jax.grad(stored["huber_loss"])(*arguments).tolist() == [-0.5, 0.5]
    assert jax.grad(stored["custom"])(*arguments).tolist() == [-3, 2]
