"""The CPU backend. It has no public names."""
