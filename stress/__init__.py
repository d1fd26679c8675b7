"""Checks that take too long for CI. `make stress` runs them."""
