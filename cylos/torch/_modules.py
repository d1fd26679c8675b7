# mypy: allow-subclassing-any
"""The losses as modules. Those with a namesake in `torch.nn` extend it, and take its options.

A module follows from its function. Only the one that has parameters of its own is written out.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, ClassVar, Unpack

from torch import Tensor, fx, nn

from cylos._stored import StoredModule
from cylos.torch import _backports, _functional
from cylos.torch._arguments import Common
from cylos.torch._catalogue import CATALOGUE
from cylos.torch._source import compile_function

MODULES: dict[str, type["_Loss"]] = {}  # by their functions' names

_REDUCE_AXES = Parameter("reduce_axes", Parameter.KEYWORD_ONLY, default=None)


def _call(name: str, tensors: tuple[Any, ...], options: dict[str, Any], common: Common) -> Tensor:
    if "reduce_axes" in common:  # the call's overrides the constructor's
        options = {key: value for key, value in options.items() if key != "reduce_axes"}
    loss: Tensor = getattr(_functional, name)(*tensors, **options, **common)
    return loss


fx.wrap("_call")  # a symbolic trace of the module itself cannot unpack its keywords


class _Loss(StoredModule, nn.Module):
    """Calls a function with the options that the constructor keeps, and no other attributes.

    The constructor is that of the namesake, if any, plus the keywords that the function adds.
    """

    _function: ClassVar[Callable[..., Tensor]]
    _options: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if function is None:
            return
        entry, namesakes = CATALOGUE[function.__name__], cls.__bases__[1:]
        MODULES[entry.name], cls._function, cls.__doc__ = (
            cls,
            staticmethod(function),
            function.__doc__,
        )
        theirs = {n: p for c in namesakes for n, p in inspect.signature(c).parameters.items()}
        ours = [*inspect.signature(function).parameters.values(), _REDUCE_AXES]
        ours = [
            p for p in ours if p.name not in (*entry.differentiable, *_functional.DEPRECATED_FLAGS)
        ]
        added = [p for p in ours if p.kind is p.KEYWORD_ONLY and p.name not in theirs]
        cls._added = {p.name: p.default for p in added}
        cls._options = (*(p.name for p in ours if p.name in theirs), *cls._added)
        cls.__init__ = _constructor([*theirs.values(), *added])  # type: ignore[method-assign]
        if "forward" not in vars(cls):
            call = f"self._evaluate(({', '.join(entry.positional)},), common)"
            name, parameters = f"{cls.__name__}.forward", ["self", *entry.positional]
            cls.forward = compile_function(globals(), name, parameters, call)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = type(self)
        super().__init__(*args, **{k: v for k, v in kwargs.items() if k not in kind._added})
        for name, default in kind._added.items():
            if name in CATALOGUE[kind._function.__name__].tensors:
                self.register_buffer(name, kwargs.get(name, default))
            else:
                setattr(self, name, kwargs.get(name, default))

    def _evaluate(self, tensors: tuple[Tensor, ...], common: Common, **options: Any) -> Tensor:
        options |= {name: getattr(self, name) for name in type(self)._options}
        return _call(type(self)._function.__name__, tensors, options, common)


def _constructor(parameters: list[Parameter]) -> Any:
    """A signature on the class itself would also hide those of users' subclasses."""

    def __init__(self: _Loss, *args: Any, **kwargs: Any) -> None:
        _Loss.__init__(self, *args, **kwargs)

    instance = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = inspect.Signature([instance, *parameters])
    return __init__


class LinearCrossEntropyLoss(
    _Loss, _backports.LinearCrossEntropyLoss, function=_functional.linear_cross_entropy
):
    def forward(self, input: Tensor, target: Tensor, **common: Unpack[Common]) -> Tensor:
        layer, logits = self.linear, (self.num_classes, *self.out_features)
        weight = layer.weight.reshape(*logits, layer.in_features)
        bias = None if layer.bias is None else layer.bias.reshape(logits)
        return self._evaluate((input, weight, target), common, linear_bias=bias)


def _module_for(name: str) -> type:
    """PyTorch's modules are named after its functions, but for their capitals and "BCE"."""
    words = name.replace("binary_cross_entropy", "bce").removesuffix("_loss").split("_")
    title = "".join(word.upper() if word == "nll" else word.capitalize() for word in words) + "Loss"
    namesakes = [kind for kind in nn.modules.__all__ if kind.lower() == title.lower()]
    bases = _Loss, *(getattr(nn, kind) for kind in namesakes)
    return type([*namesakes, title][0], bases, {}, function=getattr(_functional, name))


for _name, _entry in CATALOGUE.items():
    if _entry.declaration.is_loss and _name not in MODULES:
        _module = _module_for(_name)
        globals()[_module.__name__] = _module
