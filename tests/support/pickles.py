"""What the first release pickled."""

import pickle
from pathlib import Path


def released(kind):
    """Return a dict of things of this kind."""
    return pickle.loads((Path(__file__).parents[1] / f"data/pickles/{kind}.pickle").read_bytes())
