"""The cross-entropies and the token statistics of a vocabulary that is sharded over ranks.

A softmax can be taken in two levels: p(class) = p(its shard) * p(class | its shard). Each rank gets
the second factor from the usual kernels. The first is the softmax of the shards' logsumexps, which
one exchange gives to every rank. Autograd differentiates both levels, and exchanges nothing for it
but the gradient of a head's input.

`calls` sorts out a call's DTensors, `shards` has a rank's own part, and `softmax` the two levels.
"""
