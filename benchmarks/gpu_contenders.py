"""Each library's way to run a case of gpu_check.py. A call returns the value and its gradients."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import cylos
import cylos.torch

from .gpu_cases import BF16, CASES, Case, Data, linear_entropy, objective
from .gpu_names import (
    COMPILED,
    COPY,
    CUPY,
    CUT,
    EAGER,
    FUSED,
    LIGER,
    NO_HEAD,
    OF_LOGITS,
    PRODUCTS,
    STEP,
    TORCH,
    UNCHECKED,
)

Call = Callable[[], Sequence[Any]]

NAMES = [COPY, STEP, *CASES]


class Race(NamedTuple):
    contenders: dict[str, Call]
    reference: Call | None = None  # what they should give, computed in a wider type
    least_bytes: int = 0  # that have to move, if memory is the bound


def race_for(name: str, data: Data) -> Race:
    torch.manual_seed(0)
    if name == COPY:
        source = data.normal(2**28)
        copy = partial(torch.empty_like(source).copy_, source)
        return Race({EAGER: lambda: [copy()]}, least_bytes=2 * source.nbytes)
    return _step(data) if name == STEP else _race(CASES[name], data)


def is_heavy(name: str) -> bool:
    """Whether it takes so much memory that only a few such fit on the device."""
    return name == STEP or (name in CASES and CASES[name].is_head)


def _race(case: Case, data: Data) -> Race:
    tensors = case.tensors(data)
    peer = partial(case.peer, **case.options)
    functions = {}
    if case.learned:
        functions = {TORCH: _of_tensors(case), UNCHECKED: _of_tensors(case, check=False)}
    functions |= {EAGER: peer, **_rivals(case, tensors[0].shape[-1], data)}
    calls = {who: partial(_by_autograd, f, tensors, case.learned) for who, f in functions.items()}
    if LIGER in calls and not case.is_head:  # It writes over its logits.
        own = tensors[0].clone(), *tensors[1:]
        calls[LIGER] = partial(_by_autograd, functions[LIGER], own, case.learned)
    if not case.function.endswith("token_statistics"):  # whose objective is PyTorch's
        calls = {CUPY: on_arrays(case, tensors), **calls}
    if case.compiles:
        calls[COMPILED] = partial(_compiled(case.name, data), *tensors)
    if case.function == "linear_cross_entropy":
        calls[PRODUCTS] = partial(_products, *tensors[:2], len(case.learned) > 1)

    def reference() -> Sequence[Tensor]:
        wider = torch.float32 if tensors[0].dtype == BF16 else torch.float64
        widened = [t.to(wider) if t.is_floating_point() else t for t in tensors]
        if case.reference_on_host:
            widened = [tensor.cpu() for tensor in widened]
        return [result.to(data.device) for result in _by_autograd(peer, widened, case.learned)]

    others = sum(t.nbytes * (1 + (i in case.learned)) for i, t in enumerate(tensors) if i)
    return Race(calls, reference, case.passes and int(case.passes * tensors[0].nbytes + others))


def _of_tensors(case: Case, **common: Any) -> Callable[..., Tensor]:
    function = partial(getattr(cylos.torch, case.function), **case.options, **common)
    if case.function.endswith("token_statistics"):
        return lambda *tensors: objective(function(*tensors))
    return function


def on_arrays(case: Case, tensors: Sequence[Tensor]) -> Call:
    """Return cylos's own call on CuPy arrays, which does not wait to check values."""
    import cupy

    operator = getattr(cylos, case.function)
    names = [*operator.__signature__.parameters] if case.learned else []
    arrays = [cupy.from_dlpack(tensor) if tensor.is_cuda else tensor for tensor in tensors]
    if not case.learned:
        checks = {"check": False} if case.function == "softmax_output_backward" else {}
        return lambda: [operator(*arrays, **case.options, **checks)]
    keywords = dict(zip(names, arrays, strict=False)) | {**case.options, "check": False}
    keywords["wrt"] = tuple(names[i] for i in case.learned)

    def call() -> Sequence[Any]:
        value, grads = operator.value_and_grad(**keywords)
        return value, *grads

    return call


def _by_autograd(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], learned: Sequence[int]
) -> Sequence[Tensor]:
    tensors = [t.detach().requires_grad_() if i in learned else t for i, t in enumerate(tensors)]
    value = function(*tensors)
    grads = torch.autograd.grad(value, [tensors[i] for i in learned]) if learned else ()
    return value.detach(), *grads


def _compile(function: Callable[..., Any], data: Data) -> Callable[..., Any]:
    # The cases share their functions, and each should be compiled for its own shapes.
    torch._dynamo.config.recompile_limit = len(NAMES)
    return torch.compile(function, dynamic=False, backend="eager" if data.is_dry else "inductor")


@cache
def _compiled(name: str, data: Data) -> Callable[..., Sequence[Tensor]]:
    """One graph for both passes lets the compiler fuse them."""
    case = CASES[name]

    def value(*tensors: Tensor) -> Tensor:
        return case.peer(*tensors, **case.options)

    def both(*tensors: Tensor) -> Sequence[Tensor]:
        if not case.learned:
            return [value(*tensors)]
        grads, found = torch.func.grad_and_value(value, case.learned)(*tensors)
        return found, *grads

    return _compile(both, data)


def _rivals(case: Case, width: int, data: Data) -> dict[str, Callable[..., Tensor]]:
    """Return the fused losses of other libraries that are installed, which need a real GPU."""
    rivals: dict[str, Callable[..., Tensor]] = {}
    has_liger, has_cut = (
        find_spec(name) and not data.is_dry for name in ("liger_kernel", "cut_cross_entropy")
    )
    options = {name.replace("z_loss", "lse_square_scale"): v for name, v in case.options.items()}
    is_plain = "axis" not in options and "probabilities" not in case.label
    if has_liger and case.function == "cross_entropy" and is_plain and width >= 1000:
        from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

        rivals[LIGER] = LigerCrossEntropyLoss(**options)
    if has_liger and case.function == "linear_cross_entropy":
        from liger_kernel.transformers.fused_linear_cross_entropy import (
            LigerFusedLinearCrossEntropyLoss,
        )

        fused = LigerFusedLinearCrossEntropyLoss(**options)
        rivals[LIGER] = lambda input, weight, labels: fused(weight, input, labels)
    if has_cut and case.function == "linear_cross_entropy":
        from cut_cross_entropy import linear_cross_entropy

        rivals[CUT] = partial(linear_cross_entropy, **options)
    return rivals


def _products(input: Tensor, weight: Tensor, learns_weight: bool) -> Sequence[Tensor]:
    """Take a head's products alone, without the few classes that would misalign them."""
    weight = weight[: max(len(weight) // 8 * 8, 1)]
    logits = input @ weight.T
    logits @ weight
    if learns_weight:
        logits.T @ input
    return ()


@cache
def _compiled_head(data: Data) -> Callable[..., Tensor]:
    return _compile(linear_entropy, data)


def _step(data: Data) -> Race:
    """The forward and backward passes of a model with random weights, in bfloat16."""
    from transformers import AutoModelForCausalLM, Qwen2Config

    config = Qwen2Config(
        vocab_size=data.length(151936),
        hidden_size=14 * data.length(64),
        intermediate_size=data.length(4864),
        num_hidden_layers=data.length(24),
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(data.device):
        model = AutoModelForCausalLM.from_config(config, dtype=BF16)
    tokens = data.ids(151936, 8, 2048)
    own_loss = model.loss_function
    labels = functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()

    def of_logits(loss: Callable[..., Tensor]) -> Tensor:
        model.loss_function = loss
        return model(tokens, labels=tokens).loss

    def of_features(loss: Callable[..., Tensor]) -> Tensor:
        features = model.base_model(tokens).last_hidden_state.flatten(0, 1)
        return loss(features, model.lm_head.weight, labels)

    def fused(loss: Callable[..., Tensor]) -> Tensor:
        handle = cylos.torch.fuse_head(model)
        try:
            return of_logits(loss)
        finally:
            handle.remove()

    def step(forward: Callable[..., Tensor], loss: Callable[..., Tensor]) -> Sequence[Tensor]:
        value = forward(loss)
        torch.autograd.grad(value, [*model.parameters()])
        return [value.detach()]

    heads = {TORCH: cylos.torch.linear_cross_entropy, COMPILED: _compiled_head(data)}
    heads |= _rivals(next(iter(CASES.values())), config.hidden_size, data)
    heads[NO_HEAD] = lambda features, *_: features.float().mean()
    calls = {who: partial(step, of_features, loss) for who, loss in heads.items()}
    calls[FUSED] = partial(step, fused, own_loss)
    calls[OF_LOGITS] = partial(step, of_logits, cylos.torch.causal_lm_loss)
    calls[EAGER] = partial(step, of_logits, own_loss)
    return Race(calls, calls[EAGER])
