"""Losses of sequences whose alignment is unknown.

CTC sums the probabilities of all paths through a lattice, which has a blank state before each label
and after the last. Those probabilities soon leave a float's range, and their logarithms would lose
digits with every frame. So each is a *wide* number: a mantissa, and a whole power of 2 that is
-inf for 0. A step then takes no exp or log, and rounds no more than plain arithmetic does.
"""

import math
from functools import partial
from typing import Unpack, cast

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.views import View
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.formula import inlined
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Declaration, Selection, Settings
from cylos._core.declarations.options import flag, whole_number
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss
from cylos._core.plan import Plan
from cylos._core.planning.alignment import Alignment
from cylos._core.tracing.primitives import expm1_near_zero, nearest_whole, two_to, where
from cylos._core.tracing.program import Real, Traced
from cylos.gpu._drivers import block_per_item, row_kernel, with_scratch
from cylos.gpu._grid import Launch, Limits

_Wide = tuple[Traced, Traced]

_LOG_2_HIGH, _LOG_2_LOW = 0.693145751953125, 1.4286068203094173e-06  # the first has few digits
_LABEL_BYTES = 24  # of a Label in ctc.cuh
_MOST_LATTICE_BYTES = 1 << 30  # of all blocks, unless one needs more


@inlined
def wide_exp(x: Traced) -> tuple[Real, ...]:
    power = nearest_whole(x * (1 / math.log(2)))
    rest = (x - power * _LOG_2_HIGH) - power * _LOG_2_LOW
    # Of a huge x, only rounding is left.
    rest = where((abs(rest) > 0.4) | (power == -math.inf), 0, rest)
    return 1 + expm1_near_zero(rest), power


def _sum(a: _Wide, b: _Wide) -> _Wide:
    is_less = a[1] < b[1]
    scale = where(a[1] == b[1], 1, two_to(-abs(a[1] - b[1])))
    lesser, greater = where(is_less, a[0], b[0]), where(is_less, b[0], a[0])
    return lesser * scale + greater, where(is_less, b[1], a[1])


def _product(a: _Wide, b: _Wide) -> _Wide:
    """It keeps a state's mantissa between 1 and 16."""
    mantissa = a[0] * b[0]
    shift = where(mantissa > 16, 4, where(mantissa < 1, -1, 0))
    return mantissa * two_to(-shift), (a[1] + b[1]) + shift


@inlined
def ctc_step(
    blank: Traced,
    blank_power: Traced,
    label: Traced,
    label_power: Traced,
    previous: Traced,
    previous_power: Traced,
    repeats: Traced,
    blank_emission: Traced,
    blank_emission_power: Traced,
    label_emission: Traced,
    label_emission_power: Traced,
) -> tuple[Real, ...]:
    """Move a label and the blank before it on by a frame, in either direction of time.

    Return what arrives at the two, and then that times their probabilities in the frame.
    """
    at_blank = _sum((blank, blank_power), (previous, previous_power))
    # Between two equal labels, the blank cannot be skipped.
    entering = (
        where(repeats == 0, at_blank[0], blank),
        where(repeats == 0, at_blank[1], blank_power),
    )
    at_label = _sum((label, label_power), entering)
    return (
        *at_blank,
        *at_label,
        *_product(at_blank, (blank_emission, blank_emission_power)),
        *_product(at_label, (label_emission, label_emission_power)),
    )


def _frames(aligned: Alignment, log_probs: View) -> View:
    if len(log_probs.shape) not in (2, 3):
        raise ValueError(f"log_probs has shape {log_probs.shape}, expected (T, C) or (T, N, C)")
    return log_probs


def _labels(aligned: Alignment, labels: View) -> View:
    """Each sequence has a padded row of labels, or else all sequences are joined in one row."""
    samples, blank = aligned.shape_along(aligned.sample_axes), cast(int, aligned.settings.for_rules)
    if not 0 <= blank < aligned.classes:
        raise ValueError(f"blank is {blank}, expected {aligned.an_id}")
    if not samples and labels.shape[:-1] == (1,):
        labels = labels._replace(shape=labels.shape[1:], axes=labels.axes[1:])
    if not labels.shape or labels.shape[:-1] not in ((), samples):
        rows = f"a row for each of {samples[0]} sequences, or " if samples else ""
        raise ValueError(f"targets has shape {labels.shape}, expected {rows}one axis")
    if labels.shape[:-1] != samples:
        # A sequence's labels start where those of all earlier sequences end.
        aligned.dims["joined"], aligned.coupled_axes = samples[0], aligned.sample_axes
    aligned.expected[labels.name] = f"{aligned.an_id} other than blank, {blank}"
    labels = aligned.with_own_dim(labels, "labels")
    return labels.along(aligned.sample_axes[: len(labels.shape)], aligned.shape)


def _lengths(dim: str, aligned: Alignment, lengths: View) -> View:
    """Each sequence uses this much of a named dimension."""
    samples, most = aligned.shape_along(aligned.sample_axes), aligned.dims[dim]
    if (samples, lengths.shape) == ((), (1,)):
        lengths = lengths._replace(shape=(), axes=())
    if lengths.shape != samples:
        raise ValueError(f"{lengths.name} has shape {lengths.shape}, expected {samples}")
    aligned.expected[lengths.name] = f"a whole number in [0, {most}]"
    if dim == "labels" and "joined" in aligned.dims:
        aligned.expected[lengths.name] = f"lengths that add up to the targets' {most}"
    return lengths.along(aligned.sample_axes, aligned.shape)


def _on_gpu(plan: Plan, limits: Limits) -> list[Launch]:
    """Only the device knows the lengths, so each block gets room for the longest that could be."""
    kernel = row_kernel(plan, ("softmax/statistics", "ops/ctc"), "ctc(job)")._replace(
        bounds=(max(limits.block, Limits.block), 1), inlined=("wide_exp", "ctc_step")
    )
    places = min(plan.dims["labels"], plan.dims["frames"]) + 1
    kept_frames = 2 + plan.dims["frames"] * plan.has_derivatives
    size = places * (_LABEL_BYTES + kept_frames * (32 if plan.is_double else 16))
    launch = block_per_item(plan, limits, kernel, max(places, plan.classes // 8))
    most_blocks = min(limits.most_list_blocks, max(_MOST_LATTICE_BYTES // size, 1))
    return [with_scratch(launch, size, most_blocks)]


_OWN = Argument(Extent.OWN, differentiable=False)
_CTC = Declaration(
    {
        "log_probs": Argument(role="input", dim="frames", rule=_frames),
        "targets": _OWN._replace(role="target", rule=_labels),
        "input_lengths": _OWN._replace(rule=partial(_lengths, "frames")),
        "target_lengths": _OWN._replace(rule=partial(_lengths, "labels")),
    },
    {"blank": whole_number, "zero_infinity": flag, "from_logits": flag},
    core_axis=CoreAxis.LAST,
    wrt="log_probs",
)
_KERNEL = Kernel(
    "ctc",
    cpu="ctc.run_ctc",
    gpu=_on_gpu,
    reads=["input", "target", "input_lengths", "target_lengths"],
    writes=["input_grad"],
    options=["blank", "zero_infinity", "from_logits", "per_label"],
    dims=["frames", "labels", "joined"],
    aliases={"log_probs_grad": "input_grad"},
)


@define_first_order_loss(_CTC)
def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    from_logits: bool = False,
    **common: Unpack[Common],
) -> Selection:
    """Connectionist temporal classification.

    ``-log`` of the total probability of all paths through the frames that spell a sequence's
    labels, once repeats are merged and blanks dropped. As in PyTorch, a mean first divides each
    loss by its number of labels. The gradient is minus each class's posterior in each frame.

    Parameters
    ----------
    log_probs : array_like
        Of shape (T, N, C) for T frames, N sequences and C classes, or (T, C) for one sequence.
    targets : array_like
        Class ids other than `blank`: padded to (N, S), or all the sequences' end to end.
    input_lengths, target_lengths : array_like
        Each sequence's number of frames, and of labels. What lies beyond them is not read.
    blank : int
        The class that stands for no label.
    zero_infinity : bool
        A sequence that no path spells gets a loss and a gradient of 0, instead of inf and NaN.
    from_logits : bool
        Takes the log_softmax of each frame first.

    References
    ----------
    Graves, Fernández, Gomez and Schmidhuber, "Connectionist Temporal Classification: Labelling
    Unsegmented Sequence Data with Recurrent Neural Networks", 2006.
    https://mlanthology.org/icml/2006/graves2006icml-connectionist

    PyTorch, `torch.nn.CTCLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> frames = np.log([[0.5, 0.5], [0.5, 0.5]])  # three of the four paths spell [1]
    >>> np.exp(-cylos.ctc_loss(frames, [1], 2, 1)).round(4)
    np.float64(0.75)
    """
    options = {"blank": blank, "zero_infinity": zero_infinity, "from_logits": from_logits}
    options["per_label"] = common.get("reduction", "mean") == "mean"
    return Selection(_KERNEL, options, Settings(for_rules=blank))
