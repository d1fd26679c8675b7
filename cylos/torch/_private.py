# mypy: allow-untyped-calls, allow-subclassing-any, no-warn-return-any
"""Every private name of PyTorch's that cylos uses, and what calls do if a release lacks one."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad


def _find(path: str) -> Any:
    try:
        return resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        return None


# These stand in for plain tensors in a trace. One that is not known here counts as a subclass with
# rules of its own, so PyTorch's function takes the call if it can.
_FAKE = _find("_subclasses.fake_tensor:FakeTensor")
_FUNCTIONAL = _find("_subclasses.functional_tensor:FunctionalTensor")
TRACED_TYPES = tuple(filter(None, (_FAKE, _FUNCTIONAL)))


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether the compiler traces it, backward pass and all. If that is not known, it is not."""
    return type(tensor) is _FUNCTIONAL and not torch.compiler.is_exporting()


# These let an eager call go round the dispatcher. If one is missing, no call does.
_frame_callback = _find("_C:_dynamo.eval_frame.get_eval_frame_callback")
_dispatch_modes = _find("_C:_len_torch_dispatch_stack")
_saving_hooks = _find("_C:_autograd._top_saved_tensors_default_hooks")
_to_dlpack = _find("_C:_to_dlpack_versioned")
_HAS_SHORT_WAY = all((_frame_callback, _dispatch_modes, _saving_hooks, _to_dlpack))
are_transforms_active = _find("_C:_are_functorch_transforms_active") or (lambda: True)


def is_in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_watched() -> bool:
    """Whether anything may trace, transform or watch PyTorch's operators."""
    return bool(
        torch.compiler.is_compiling()
        or not _HAS_SHORT_WAY
        or _frame_callback()
        or _dispatch_modes()
        or _saving_hooks(True)  # by which a checkpoint frees what is saved
        or are_transforms_active()
        or is_in_forward_mode()
        or torch.overrides.has_torch_function((None,))  # which only a mode makes true
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


class Exported:
    """DLPack without the Python in `Tensor.__dlpack__`. `Tensor.numpy` would forbid resizing."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return _to_dlpack(self._tensor)


# The public way builds a Stream, which takes longer than a launch.
raw_stream = _find("_C:_cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)

# With these, an operator has an autograd kernel as PyTorch's own have, which serves torch.func and
# forward mode. If one is missing, it gets torch.library's, which is for reverse mode alone.
_after_autograd = _find("_C:_after_autograd_keyset")
_below_autograd = _find("_C:_AutoDispatchBelowAutograd")
_single_level = _find("autograd.function:_SingleLevelFunction")
_allow_single_level = _find("_functorch.utils:enable_single_level_autograd_function")
_compiled_key = _find("autograd:Function._compiled_autograd_key")
set_forward_mode = _find("autograd.forward_ad:_set_fwd_grad_enabled")
HAS_AUTOGRAD_KERNELS = all(
    (
        _after_autograd,
        _below_autograd,
        _single_level,
        _allow_single_level,
        _compiled_key,
        set_forward_mode,
    )
)


def redispatch_below_autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    with _below_autograd():
        return op.redispatch(keys & _after_autograd, *arguments)


class Node(_single_level or Function):  # type: ignore[misc]
    """A node of the graph, for results that an operator has already computed.

    Each level of torch.func calls the autograd kernel, and a `Function` would visit them all again.
    """

    _compiled_autograd_key = staticmethod(_compiled_key)

    @classmethod
    def record(cls, *arguments: Any) -> Any:
        with _allow_single_level():
            return cls.apply(*arguments)


# Only second derivatives by a target, in torch.func's forward mode, need these.
_transform = _find("_functorch.pyfunctorch:retrieve_current_functorch_interpreter")
_unwrap, _wrap = _find("_C:_functorch._unwrap_for_grad"), _find("_C:_functorch._wrap_for_grad")
_excluding = _find("_C:_SetExcludeDispatchKeyGuard")


def below_this_transform(
    function: Callable[..., Mapping[str, Tensor]], *arguments: Mapping[str, Any]
) -> dict[str, Tensor]:
    """A forward-mode rule runs while its transform dispatches, where no other can start."""
    if not (_transform and _unwrap and _wrap and _excluding):
        raise NotImplementedError(
            f"on PyTorch {torch.__version__}, cylos.torch has second derivatives by a target only "
            "in reverse mode: use torch.func.jacrev twice"
        )
    transform = _transform()
    level = transform.level()
    unwrapped = [
        {name: _unwrap(a, level) if isinstance(a, Tensor) else a for name, a in each.items()}
        for each in arguments
    ]
    with transform.lower(), _excluding(torch.DispatchKey.FuncTorchDynamicLayerFrontMode, False):
        results = function(*unwrapped)
    return {name: _wrap(result, level) for name, result in results.items()}
