"""The worst errors of the math helpers and the elementwise losses, beside PyTorch's."""
