# mypy: allow-untyped-calls, allow-subclassing-any, no-warn-return-any
"""Every private name of PyTorch's that cylos uses, and what calls do if a release lacks one."""

from collections.abc import Callable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

F = TypeVar("F", bound=Callable[..., Any])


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


# A fused head's stand-ins need these. If one is missing, the head returns plain logits.
_wrapper = _find("_C:TensorBase._make_wrapper_subclass")
without_subclasses = _find("_C:DisableTorchFunctionSubclass")
no_torch_function = _find("_C:_disabled_torch_function_impl")
_forbid_address = _find("_C:_set_throw_on_mutable_data_ptr")
_compilation = _find("_guards:CompileContext.try_get")
HAS_STAND_INS = all(
    (_wrapper, without_subclasses, no_torch_function, _forbid_address, _compilation)
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """If PyTorch 2.10's compiler traced the function itself, any trace would be an export."""
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Whether something is active that takes only the tensors which it has made or knows of."""
    return bool(
        is_exporting() or are_transforms_active() or is_in_forward_mode() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def wrapper_of(kind: type, shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> Any:
    """Return a tensor that has no memory. C++ code that asks for its address gets an error."""
    wrapper = _wrapper(kind, shape, strides, dtype=dtype, device=device)
    _forbid_address(wrapper)
    return wrapper


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_compiler_at_work() -> bool:
    """Whether this thread is in the compiler's own code. `is_compiling` does not always tell."""
    return _compilation() is not None


def is_being_read(tensor: Tensor) -> bool:
    """Whether the compiler is reading Python, as it does before it traces the graph from that."""
    return type(tensor) is _FAKE and is_compiler_at_work()


@cache
def announce_cross_entropy_modules(kind: type, loss: Callable[..., Tensor]) -> None:
    """Have the compiler trace `loss` for a `CrossEntropyLoss()` of such a tensor.

    Where compiled code constructs that module, as BERT and T5 do, the compiler has a short cut that
    passes over `__torch_function__`. Without this, a stand-in ends the graph there.
    """
    variables, name = _find("_dynamo.variables"), "_call_cross_entropy_loss"
    classes = _find("_dynamo.variables:UserDefinedClassVariable")
    if (short_cut := getattr(classes, name, None)) is None:
        return

    def construct(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        usual = short_cut(self, tracer, args, kwargs)

        def call(input: Any, target: Any) -> Any:
            if not issubclass(input.python_type(), kind):
                return usual.call_function(tracer, [input, target], {})
            traced = variables.VariableTracker.build(tracer, loss)
            return traced.call_function(tracer, [input, target, *args], kwargs)

        return variables.LambdaVariable(call)

    setattr(classes, name, construct)


def eager_on_2_10(function: F) -> F:
    """PyTorch 2.10's compiler fails on the objects that this function makes, so its graph ends."""
    return function if torch.__version__ >= "2.11" else torch.compiler.disable(function)


def compiled_only_inline(function: F) -> F:
    """Keep the compiler from starting a new graph in it, where it has ended one at the caller."""
    if skip := _find("_dynamo.eval_frame:skip_code"):
        skip(function.__code__)
    return function


def break_graph(reason: str) -> None:
    """Only the compiler runs this, and so has been imported."""
    torch._dynamo.graph_break(msg=reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_tracing_a_custom_function() -> bool:
    """Whether the compiler is inside a custom `autograd.Function`. If that is not known, it is."""
    try:
        tracers = (
            _find("_dynamo.symbolic_convert:InstructionTranslator").current_tx().output.tracers
        )
        # Where eager code has called one, forward mode is off. Otherwise only inference does that.
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            return True
        return any("autograd" in str(tracer.source_target).lower() for tracer in tracers)
    except AttributeError:
        return True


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
