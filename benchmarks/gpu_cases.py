"""What gpu_check.py times: the shapes that people train with, and what PyTorch would do instead."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import torch_ports as ports

F32, BF16 = torch.float32, torch.bfloat16


class Data(NamedTuple):
    """It makes random tensors. A dry run makes small ones, on the host."""

    is_dry: bool

    @property
    def device(self) -> str:
        return "cpu" if self.is_dry else "cuda"

    def length(self, n: int) -> int:
        return max(math.isqrt(n), 2) if self.is_dry else n

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty([*map(self.length, shape)], dtype=dtype, device=self.device)

    def normal(self, *shape: int, dtype: torch.dtype = F32, scale: float = 2) -> Tensor:
        return self.empty(shape, dtype).normal_(0, scale)

    def fractions(self, *shape: int, dtype: torch.dtype = F32) -> Tensor:
        return self.empty(shape, dtype).uniform_(0.05, 0.95)

    def ids(self, classes: int, *shape: int) -> Tensor:
        return self.empty(shape, torch.int64).random_(self.length(classes))


class Case(NamedTuple):
    """A call gives the value, and the gradients by the tensors at the positions in `learned`."""

    function: str  # cylos's name for it
    label: str
    peer: Callable[..., Tensor]  # the same in plain PyTorch, given the tensors and the options
    tensors: Callable[[Data], tuple[Tensor, ...]]
    options: Mapping[str, Any] = {}
    learned: tuple[int, ...] = (0,)
    passes: float = 2  # how often its first tensor's bytes must move. 0 if memory is not its bound.
    compiles: bool = True  # whether `torch.compile` makes anything but the eager kernel of it
    reference_on_host: bool = False  # if the peer is wrong on a GPU

    @property
    def name(self) -> str:
        return f"`{self.function}` {self.label}"

    @property
    def is_head(self) -> bool:
        return self.function.startswith("linear")


def _label(shape: tuple[int, ...], dtype: torch.dtype, *more: str, **options: Any) -> str:
    words = ["x".join(map(str, shape)), str(dtype).removeprefix("torch."), *more]
    return " ".join(words + [f"{name}={value}" for name, value in options.items()])


def entropy(x: Tensor, target: Tensor, label_smoothing: float = 0, **options: float) -> Tensor:
    if label_smoothing:
        return functional.cross_entropy(x, target, label_smoothing=label_smoothing)
    return ports.cross_entropy(x, target, **options)


def objective(statistics: tuple[Tensor, ...]) -> Tensor:
    """A policy's loss of its tokens' log-probabilities and entropies."""
    return -(statistics[0].mean() + 0.01 * statistics[1].mean())


def _of_several_ids(x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    log_probs = x.log_softmax(-1)
    return log_probs.gather(-1, ids), -(log_probs.exp() * log_probs).sum(-1)


def _labelled(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    function: str = "cross_entropy",
    peer: Callable[..., Tensor] = entropy,
    **options: float,
) -> Case:
    def tensors(data: Data) -> tuple[Tensor, ...]:
        return data.normal(*shape, dtype=dtype), data.ids(shape[1], shape[0], *shape[2:])

    return Case(function, _label(shape, dtype, **options), peer, tensors, options)


def _rows() -> Iterator[Case]:
    for dtype in BF16, F32:
        for classes in 262144, 128256, 50257, 32000, 4096, 1000, 100, 32, 10, 2:
            size = 2**29 if classes >= 100 else 2**27  # bytes, which are several times the cache's
            yield _labelled((size // dtype.itemsize // classes, classes), dtype)
    for options in {"z_loss": 1e-4}, {"label_smoothing": 0.1}, {"softcap": 30.0}:
        yield _labelled((2048, 128256), BF16, **options)
    for shape, dtype in [((512, 50257), BF16), ((8, 50257), BF16), ((256, 1000), F32)]:
        yield _labelled(shape, dtype)
    yield _labelled((64, 10), F32)
    yield _labelled((256, 2**19), F32)  # Its rows fit on no chip.
    yield Case(
        "cross_entropy",
        _label((2**17, 1000), BF16, "probabilities"),
        entropy,
        lambda data: (x := data.normal(2**17, 1000, dtype=BF16), torch.randn_like(x).softmax(1)),
    )
    statistics = (
        "token_statistics",
        lambda x, ids: objective(ports.token_statistics(x.float(), ids)),
    )
    yield _labelled((1024, 151936), BF16, *statistics)._replace(passes=3)
    yield Case(
        "token_statistics",
        _label((1024, 151936), BF16, "128 ids"),
        lambda x, ids: objective(_of_several_ids(x.float(), ids)),
        lambda data: (data.normal(1024, 151936, dtype=BF16), data.ids(151936, 1024, 128)),
    )._replace(passes=3)
    for classes, beta in (32000, 0.0), (151936, 0.0), (151936, 0.5):
        shape = 2**27 // classes, classes
        yield _alike("distillation_loss", ports.distillation_loss, shape, BF16, beta=beta)


def _images() -> Iterator[Case]:
    few, many = (16, 21, 512, 512), (4, 150, 512, 512)
    cases = [_labelled(few, F32), _labelled(few, BF16), _labelled(many, BF16)]
    cases.append(
        cases[1]._replace(
            label=_label(few, BF16, "channels last"),
            tensors=lambda data: _channels_last(*cases[1].tensors(data)),
        )
    )
    cases.append(_labelled(few, F32, "softmax_focal_loss", ports.softmax_focal_loss))
    cases += [
        _labelled(s, F32, "dice_loss", ports.dice_loss)._replace(passes=3) for s in (few, many)
    ]
    for case in cases:
        yield case._replace(peer=partial(_without_axis, case.peer), options={"axis": 1})
    yield from (_segmentation(s, BF16) for s in (few, (4, 2, 256, 256, 128), (4, 1, 256, 256, 128)))


def _segmentation(shape: tuple[int, ...], dtype: torch.dtype) -> Case:
    """Dice with cross-entropy, as MONAI has it. One channel takes a sigmoid."""
    options = {"axis": 1, "smooth": 1e-5, "per_sample": True, "cross_entropy_weight": 1.0}
    options["activation"] = "sigmoid" if shape[1] == 1 else "softmax"

    def tensors(data: Data) -> tuple[Tensor, ...]:
        logits = data.normal(*shape, dtype=dtype)[:, : shape[1]]
        labels = data.ids(max(shape[1], 2), shape[0], 1, *shape[2:])[:, :1]
        return logits, labels.to(dtype) if shape[1] == 1 else labels

    def peer(x: Tensor, labels: Tensor, **_: Any) -> Tensor:
        return ports.dice_with_entropy(x, labels)

    label = _label(shape, dtype, options["activation"], "with cross-entropy")
    return Case("dice_loss", label, peer, tensors, options, passes=3)


def _channels_last(images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return images.contiguous(memory_format=torch.channels_last), labels


def _without_axis(peer: Callable[..., Tensor], *tensors: Tensor, axis: int) -> Tensor:
    return peer(*tensors)


def _alike(
    function: str,
    peer: Callable[..., Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    kinds: tuple[str, ...] = ("normal", "normal"),
    **options: Any,
) -> Case:
    """Its tensors have one shape, and `kinds` names the method of `Data` that makes each."""

    def tensors(data: Data) -> tuple[Tensor, ...]:
        return tuple(getattr(data, kind)(*shape, dtype=dtype) for kind in kinds)

    return Case(function, _label(shape, dtype, **options), peer, tensors, options)


def _elements() -> Iterator[Case]:
    logits, usual = ("normal", "fractions"), ["mse_loss", "huber_loss", "sigmoid_focal_loss"]
    for name in *usual, "binary_cross_entropy_with_logits", "binary_cross_entropy":
        kinds = ("fractions", "fractions") if name == "binary_cross_entropy" else logits
        for dtype in BF16, F32:
            yield _alike(name, _peer_of(name), (2**27,), dtype, kinds)
    for name in "kl_div", "poisson_nll_loss", "log_cosh_loss":
        yield _alike(name, _peer_of(name), (2**27,), F32, logits)
    for name in "gaussian_nll_loss", "negative_binomial_nll_loss":
        case = _alike(name, _peer_of(name), (2**26,), F32, (*logits, "fractions"))
        yield case._replace(learned=(0, 2))
    yield Case(
        "mse_loss",
        _label((2**27,), F32, "shifted by one"),
        functional.mse_loss,
        lambda data: (data.normal(2**27)[1:], data.normal(2**27)[:-1]),
    )
    yield Case(
        "binary_cross_entropy_with_logits",
        _label((2**20, 80), F32, "weight by class"),
        functional.binary_cross_entropy_with_logits,
        lambda data: (data.normal(2**20, 80), data.fractions(2**20, 80), data.fractions(80)),
    )
    name = "sigmoid_cross_entropy_with_logits"
    for width in 20, 2048:
        yield _alike(name, _mean_of_rows, (2**26 // width, width), F32, logits, reduction="mean")


def _peer_of(name: str) -> Callable[..., Tensor]:
    if name == "gaussian_nll_loss":  # PyTorch's looks at the values, which stops the compiler.
        return lambda x, t, var: (var.log() + (x - t).square() / var).mean() / 2
    return ports.PORTS.get(name) or getattr(functional, name)


def _mean_of_rows(x: Tensor, t: Tensor, reduction: str) -> Tensor:
    return ports.sigmoid_cross_entropy_with_logits(x, t).mean()


def _listed(labels: int, data: Data) -> tuple[Tensor, ...]:
    lists = data.fractions(16384, 1000).argsort(1)
    lists[:, data.length(labels) :] = -1
    return data.normal(16384, 1000), lists


def _sequences(
    frames: int, batch: int, classes: int, labels: int, data: Data
) -> tuple[Tensor, ...]:
    targets = data.ids(classes, batch, labels).clamp_(min=1)
    lengths = [torch.full_like(targets[:, 0], data.length(n)) for n in (frames, labels)]
    return data.normal(frames, batch, classes), targets, *lengths


def _ctc_of_logits(logits: Tensor, *rest: Tensor, from_logits: bool) -> Tensor:
    return functional.ctc_loss(logits.log_softmax(2), *rest)


def _pairs(data: Data) -> tuple[Tensor, ...]:
    first, second = (data.normal(2**16, 768, dtype=BF16) for _ in range(2))
    return first, second, 2 * data.ids(2, 2**16) - 1


def _other_losses() -> Iterator[Case]:
    yield _labelled((2**16, 1000), F32, "nll_loss", functional.nll_loss)._replace(passes=1)
    yield _labelled((2**16, 1000), F32, "multi_margin_loss", functional.multi_margin_loss)
    name, shape = "multilabel_margin_loss", (16384, 1000)
    for labels in 5, 300:
        label, tensors = _label(shape, F32, f"{labels} labels"), partial(_listed, labels)
        case = Case(name, label, _peer_of(name), tensors, passes=0, compiles=False)
        # On a GPU, PyTorch's gradient differs from its own in float64 by up to a tenth.
        yield case._replace(reference_on_host=True)
    name, shape = "cosine_embedding_loss", (2**16, 768)
    yield Case(name, _label(shape, BF16), _peer_of(name), _pairs, learned=(0, 1))
    name = "triplet_margin_loss"
    yield _alike(name, _peer_of(name), shape, BF16, ("normal",) * 3)._replace(learned=(0, 1, 2))
    for *shape, labels in (500, 32, 32, 150), (400, 64, 1024, 80), (400, 32, 5000, 60):
        label, tensors = _label(shape, F32, f"{labels} labels"), partial(_sequences, *shape, labels)
        options = {"from_logits": True}
        yield Case("ctc_loss", label, _ctc_of_logits, tensors, options, passes=0, compiles=False)


def _operators() -> Iterator[Case]:
    """These have no gradients."""
    name = "softmax_output_backward"
    cases = [
        _alike("softmax", _peer_of("softmax"), (4096, 32768), F32, ("normal",)),
        _alike("logsumexp", _peer_of("logsumexp"), (2048, 128256), BF16, ("normal",))._replace(
            passes=1
        ),
        _alike("addcdiv", torch.addcdiv, (2**26,), F32, ("fractions",) * 3, value=0.5),
        _labelled((2**16, 1000), F32, name, _peer_of(name)),
    ]
    return (case._replace(learned=()) for case in cases)


def _layer(data: Data, rows: int, width: int, classes: int) -> tuple[Tensor, ...]:
    weight = data.normal(classes, width, dtype=BF16, scale=data.length(width) ** -0.5)
    return data.normal(rows, width, dtype=BF16), weight


def linear_entropy(x: Tensor, weight: Tensor, labels: Tensor, **options: float) -> Tensor:
    """It widens the logits, as Transformers does."""
    return entropy((x @ weight.T).float(), labels, **options)


def _head(
    shape: tuple[int, int, int],
    function: str = "linear_cross_entropy",
    peer: Callable[..., Tensor] = linear_entropy,
    **options: float,
) -> Case:
    def tensors(data: Data) -> tuple[Tensor, ...]:
        return *_layer(data, *shape), data.ids(shape[2], shape[0])

    return Case(function, _label(shape, BF16, **options), peer, tensors, options, (0, 1), 0)


def _linear_policy(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return objective(ports.token_statistics((x @ weight.T).float(), ids))


def _linear_divergence(x: Tensor, w: Tensor, y: Tensor, v: Tensor, beta: float) -> Tensor:
    return ports.distillation_loss((x @ w.T).float(), (y @ v.T).float(), beta=beta)


def _heads() -> Iterator[Case]:
    """A shape is tokens, features and classes."""
    yield from map(_head, [(8192, 768, 50257), (8192, 896, 151936), (8192, 4096, 128256)])
    frozen = _head((8192, 2048, 128256))
    yield frozen._replace(label=f"{frozen.label} frozen", learned=(0,))
    yield _head((4096, 2304, 256000), softcap=30.0)
    yield _head((8192, 1536, 151936), "linear_token_statistics", _linear_policy)
    student, teacher = (4096, 896, 151936), (4096, 2048, 151936)
    yield _head(student, "linear_distillation_loss", _linear_divergence, beta=0.5)._replace(
        tensors=lambda data: (*_layer(data, *student), *_layer(data, *teacher))
    )


_FAMILIES = _heads, _rows, _images, _elements, _other_losses, _operators
CASES = {case.name: case for family in _FAMILIES for case in family()}
