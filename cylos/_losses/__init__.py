"""The losses: a file for each family, with formula, declaration and docstring together."""
