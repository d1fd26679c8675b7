"""The Dice loss: its definition, its parts, its kernels, and how a GPU launches those."""
