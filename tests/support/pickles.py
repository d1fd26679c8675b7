"""What earlier releases stored. The pickles of custom losses name the functions here."""

import pickle
from pathlib import Path

import numpy as np

import cylos


def stored_file(format, name):
    return Path(__file__).parents[1] / f"data/format_{format}/{name}"


def released(format, kind):
    return pickle.loads(stored_file(format, f"{kind}.pickle").read_bytes())


@cylos.custom_loss
def asymmetric(input, target, *, under=3.0):
    """Costs more below the target."""
    d = input - target
    return np.where(d < 0, under * d**2, d**2)


def distance(input, target):
    return abs(input - target)
