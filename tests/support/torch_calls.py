"""A call of each function of cylos.torch, for the tests of what holds for all of them on a GPU."""

from functools import partial

import torch

import cylos.torch
from tests.peers.torch_ops.support import differentiable_sample, ours, sample
from tests.reference import LOSSES

ROWS, FEATURES, CLASSES = 40, 16, 21


def layer(dtype, features=FEATURES):
    shapes = (ROWS, features), (CLASSES, features)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]


def labels(*shape):
    """About a quarter are ignored."""
    return torch.randint(CLASSES, shape).masked_fill(torch.rand(shape) < 0.25, -100)


def of_statistics(function):
    def loss(*tensors, **keywords):
        found = function(*tensors, **keywords)
        return found.log_prob + found.entropy

    return loss


def over_two_batches(input, weight, target, **keywords):
    loss = partial(cylos.torch.linear_cross_entropy, **keywords)
    return torch.vmap(loss, (0, None, 0))(input.view(2, -1, FEATURES), weight, target.view(2, -1))


def masked_distillation(x, w, y, v, mask, **keywords):
    return cylos.torch.linear_distillation_loss(x, w, y, v, sample_weight=mask, **keywords)


_FUSED = {check: torch.nn.Linear(FEATURES, CLASSES, False, "meta") for check in (True, False)}
for _check, _layer in _FUSED.items():
    cylos.torch.fuse_head(_layer, z_loss=0.1, check=_check)


def by_a_fused_head(input, weight, target, check=True):
    logits = torch.func.functional_call(_FUSED[check], {"weight": weight}, input)
    return torch.nn.functional.cross_entropy(3 * torch.tanh(logits / 3), target)


def _linear(dtype):
    return *layer(dtype), labels(ROWS)


def _logits(*shape):
    return torch.randn(*shape, CLASSES).requires_grad_(), labels(*shape)


def _sequences():
    log_probs = torch.randn(9, 3, 5).log_softmax(2).requires_grad_()
    return log_probs, torch.randint(1, 5, (3, 2)), torch.full((3,), 9), torch.full((3,), 2)


# Each has a function, and what makes new tensors for it.
HEADS = {
    **{
        f"linear, {dtype}": (cylos.torch.linear_cross_entropy, partial(_linear, dtype))
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    },
    "linear, unreduced": (
        partial(cylos.torch.linear_cross_entropy, reduction="none"),
        partial(_linear, torch.float32),
    ),
    "linear, a denominator": (
        partial(cylos.torch.linear_cross_entropy, denominator=9),
        partial(_linear, torch.float32),
    ),
    "linear, probabilities": (
        cylos.torch.linear_cross_entropy,
        lambda: (*layer(torch.float32), torch.rand(ROWS, CLASSES)),
    ),
    "linear, vmap": (over_two_batches, partial(_linear, torch.float32)),
    "linear_distillation_loss": (
        masked_distillation,
        lambda: (*layer(torch.float32), *layer(torch.float32, 8), torch.rand(ROWS).round()),
    ),
    "linear_token_statistics": (
        of_statistics(cylos.torch.linear_token_statistics),
        partial(_linear, torch.float32),
    ),
    "linear_token_statistics, several ids": (
        lambda *tensors, **keywords: cylos.torch.linear_token_statistics(*tensors, **keywords)[0],
        lambda: (*layer(torch.float16), labels(ROWS, 3)),
    ),
}
CALLS = {
    **{name: (ours(name), partial(differentiable_sample, name)) for name in LOSSES},
    "labels": (cylos.torch.cross_entropy, partial(_logits, ROWS)),
    "unreduced": (partial(cylos.torch.cross_entropy, reduction="none"), partial(_logits, ROWS)),
    "causal_lm_loss": (cylos.torch.causal_lm_loss, partial(_logits, 2, 9)),
    "fuse_head": (by_a_fused_head, partial(_linear, torch.float32)),
    "ctc_loss": (cylos.torch.ctc_loss, _sequences),
    "dice_loss": (cylos.torch.dice_loss, partial(sample, "cross_entropy", (300, 4))),
    "token_statistics": (of_statistics(cylos.torch.token_statistics), partial(_logits, ROWS)),
    **HEADS,
}


def _head(input, weight, target, bias=None, sample_weight=None, **keywords):
    return cylos.torch.linear_cross_entropy(
        input, weight, target, linear_bias=bias, sample_weight=sample_weight, **keywords
    )


def _with_weight(form):
    return lambda x, w, t: _head(x, form(w), t)


def _with_labels(dtype):
    return lambda x, w, t: _head(x, w, t.relu().to(dtype), ignore_index=0)


# Each takes a layer and its labels, and gives them to a linear loss in some unusual way.
ODD_HEADS = {
    "one sample": lambda x, w, t: _head(x[0], w, t[0].relu()),
    "no rows": lambda x, w, t: _head(x[:0], w, t[:0], reduction="sum"),
    "no labelled rows": lambda x, w, t: _head(x, w, torch.full_like(t, -100), reduction="sum"),
    "no features": lambda x, w, t: _head(x[:, :0], w[:, :0], t),
    "one class beyond a multiple of 64": lambda x, w, t: _head(x, w.repeat(4, 1)[:65], t),
    "a scale, a cap and a limit": lambda x, w, t: _head(
        x, w, t, logit_scale=0.5, softcap=2.0, max_memory=1000
    ),
    "a bias": lambda x, w, t: _head(x, w, t, w[:, 0]),
    "a wider weight": _with_weight(torch.Tensor.double),
    "a transposed weight": _with_weight(lambda w: w.T.contiguous().T),
    "a strided weight": _with_weight(lambda w: w.repeat_interleave(2, 1)[:, ::2]),
    "a weight at an odd address": _with_weight(
        lambda w: w.flatten().repeat(2)[1:][: w.numel()].view_as(w)
    ),
    "unchecked": lambda x, w, t: _head(x, w, t, check=False),
    "a weight for each sequence": lambda x, w, t: _head(
        x.view(4, 10, -1), w, t.view(4, 10), None, torch.arange(4, device=x.device), reduce_axes=0
    ),
    "one weight for all": lambda x, w, t: _head(x, w, t, None, torch.full((), 2), reduction="sum"),
    **{
        f"{d} labels": _with_labels(d)
        for d in (torch.uint8, torch.uint16, torch.uint64, torch.float32)
    },
}


def _from_a_fixed_teacher(input, weight, target):
    teacher = input.detach().flip(0), weight.detach()
    return cylos.torch.linear_distillation_loss(input, weight, *teacher)


# Each has a function of a layer and its labels, and how many products a step with it takes.
PRODUCTS = {
    "linear_cross_entropy": (cylos.torch.linear_cross_entropy, 3),
    "linear_distillation_loss": (_from_a_fixed_teacher, 3 + 1),
    "linear_token_statistics": (of_statistics(cylos.torch.linear_token_statistics), 4),
}


def with_products(name, dtype, is_frozen):
    """Return the function, its tensors, and its number of products. No label is ignored."""
    (function, count), (input, weight) = PRODUCTS[name], layer(dtype)
    tensors = input, weight.requires_grad_(not is_frozen), torch.randint(CLASSES, (ROWS,))
    return function, tensors, count - is_frozen


def on_gpu(tensors):
    return tuple(tensor.detach().cuda().requires_grad_(tensor.requires_grad) for tensor in tensors)


def results(function, *tensors, **keywords):
    """Return the loss and each gradient. Nothing here copies from the host, as captures require."""
    value = function(*tensors, **keywords)
    leaves = [tensor for tensor in tensors if torch.is_tensor(tensor) and tensor.requires_grad]
    return value.detach(), *torch.autograd.grad(3 * value.sum(), leaves)


def exact_results(function, *tensors):
    """Return those of the host in float64."""
    wide = [t.detach().cpu().double() if t.is_floating_point() else t.cpu() for t in tensors]
    for widened, tensor in zip(wide, tensors, strict=True):
        widened.requires_grad_(tensor.requires_grad)
    return results(function, *wide)


def assert_near(found, exact):
    """A half's gradient is rounded before its products and after them, and other sums reorder."""
    for ours_, wanted in zip(found, exact, strict=True):
        units = 2 if ours_.itemsize == 2 else 32
        tolerance = units * torch.finfo(ours_.dtype).eps * wanted.abs().max()
        torch.testing.assert_close(ours_.cpu().double(), wanted, rtol=0, atol=tolerance)
