"""The GPU backend. It has no public names: pass CuPy arrays to the functions in `cylos`."""
