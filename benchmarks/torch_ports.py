"""What a PyTorch user would write for the operators and options that it lacks."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(x: Tensor, ids: Tensor, z_loss: float = 0, softcap: float = 0) -> Tensor:
    x = softcap * torch.tanh(x / softcap) if softcap else x
    entropy = functional.cross_entropy(x, ids)
    return entropy + z_loss * x.logsumexp(1).square().mean() if z_loss else entropy


def binary_cross_entropy_with_logits(x: Tensor, t: Tensor, label_smoothing: float = 0) -> Tensor:
    t = t * (1 - label_smoothing) + label_smoothing / 2 if label_smoothing else t
    return functional.binary_cross_entropy_with_logits(x, t)


def sigmoid_cross_entropy_with_logits(x: Tensor, t: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(x, t, reduction="none").mean(-1)


def sigmoid_focal_loss(x: Tensor, t: Tensor) -> Tensor:
    miss = torch.lerp(x.sigmoid(), 1 - x.sigmoid(), t)
    entropy = functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    return ((0.75 - 0.5 * t) * miss.square() * entropy).mean()


def softmax_focal_loss(x: Tensor, ids: Tensor, gamma: float = 2) -> Tensor:
    entropy = functional.cross_entropy(x, ids, reduction="none")
    return ((-(-entropy).expm1()) ** gamma * entropy).mean()


def dice_loss(x: Tensor, t: Tensor, smooth: float = 1) -> Tensor:
    p, axes = x.softmax(1), [0, *range(2, x.ndim)]
    q = t if t.ndim == x.ndim else torch.zeros_like(p).scatter(1, t[:, None], 1)
    return (1 - (2 * (p * q).sum(axes) + smooth) / ((p + q).sum(axes) + smooth)).mean()


def dice_with_entropy(x: Tensor, t: Tensor) -> Tensor:
    """MONAI's DiceCELoss, of a label map with a class axis, or of one channel's mask."""
    axes, classes = [*range(2, x.ndim)], x.shape[1]
    if classes == 1:
        p, q, entropy = x.sigmoid(), t, functional.binary_cross_entropy_with_logits(x, t)
    else:
        q = t == torch.arange(classes, device=t.device).view(-1, *[1] * len(axes))
        p, entropy = x.softmax(1), -(x.log_softmax(1) * q).sum() / t.numel()
    return (1 - (2 * (p * q).sum(axes) + 1e-5) / ((p + q).sum(axes) + 1e-5)).mean() + entropy


def negative_binomial_nll_loss(x: Tensor, t: Tensor, r: Tensor) -> Tensor:
    counts = torch.distributions.NegativeBinomial(r, logits=x - r.log(), validate_args=False)
    return -counts.log_prob(t).mean()


def log_cosh_loss(x: Tensor, t: Tensor) -> Tensor:
    d = x - t
    return (d + functional.softplus(-2 * d)).mean() - 0.6931471805599453


def pinball_loss(x: Tensor, t: Tensor, quantile: float = 0.5) -> Tensor:
    d = x - t
    return torch.maximum((1 - quantile) * d, -quantile * d).mean()


def tweedie_loss(x: Tensor, t: Tensor, power: float = 1.5) -> Tensor:
    a, b = 2 - power, 1 - power
    return (t**a / (a * b) - t * (b * x).exp() / b + (a * x).exp() / a).mean()


def kl_div(x: Tensor, t: Tensor) -> Tensor:
    return functional.kl_div(x, t, reduction="sum") / x.numel()  # "mean" warns


def distillation_loss(x: Tensor, t: Tensor, temperature: float = 1, beta: float = 0) -> Tensor:
    x, t = (x, t) if temperature == 1 else (x / temperature, t / temperature)
    student, teacher = x.log_softmax(-1), t.log_softmax(-1)
    kl = partial(functional.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return kl(teacher, student) if beta else kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(mixture, teacher) + (1 - beta) * kl(mixture, student)


def token_statistics(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    total = x.logsumexp(-1)
    at_label = x.gather(-1, ids[:, None])[:, 0]
    return at_label - total, total - (x.softmax(-1) * x).sum(-1), total, x.argmax(-1)


def softmax_output_backward(p: Tensor, labels: Tensor) -> Tensor:
    return p.scatter_add(1, labels[:, None], p.new_full((len(p), 1), -1))


PORTS = {
    function.__name__: function
    for function in [
        cross_entropy,
        binary_cross_entropy_with_logits,
        sigmoid_cross_entropy_with_logits,
        sigmoid_focal_loss,
        softmax_focal_loss,
        dice_loss,
        negative_binomial_nll_loss,
        log_cosh_loss,
        pinball_loss,
        tweedie_loss,
        kl_div,
        distillation_loss,
        token_statistics,
        softmax_output_backward,
    ]
} | {
    name: partial(getattr(torch, name), dim=-1) for name in ("softmax", "log_softmax", "logsumexp")
}
