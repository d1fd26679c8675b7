"""`fuse_head`: a model's head returns logits that are not computed yet.

What it returns is a *stand-in*, which knows its logits in two ways. Their `Form` is a formula of
the head's input and weight, from which a loss can be had without them. Their `Values` replay the
model's own operations, for any other use.

`layers` makes the first stand-in, `following` derives others from it, and `losses` has the uses
that need only the form. `dispatch` sends each of PyTorch's functions to one of those, or else to
the values.
"""
