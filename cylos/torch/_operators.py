# mypy: allow-untyped-calls
"""Each method of each operator, registered with `torch.library` so that a trace sees it as opaque.

A registered op takes `batch_dims` and then the method's arguments. Every tensor starts with that
many batch axes, which is how `vmap` stays one call. A gradient method has a result for each
differentiable array, which is empty unless `output_mask` selects it.
"""

from collections.abc import Mapping, Sequence
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor

from cylos._core.arrays.tensors import plain_tensor
from cylos._core.calls.evaluation import evaluate_for
from cylos._core.declarations.arguments import CoreAxis
from cylos._core.declarations.kernel import grad_of
from cylos._core.declarations.shapes import own_length, result_lengths
from cylos._core.operator import over_leading_axes
from cylos.torch._callers import operands_of, with_caller
from cylos.torch._catalogue import Arguments, Entry, tensors_among
from cylos.torch._memory import allocate, moved, torch_dtype
from cylos.torch._options import FLOAT_TYPES, Boxed, unboxed
from cylos.torch._stored import later_options, overload_for, stored_overloads
from cylos.torch._support import is_wrapper

Results = tuple[Tensor, ...]

LIBRARY = torch.library.Library("cylos", "FRAGMENT")
META = torch.device("meta")


class TorchOp:
    """One method of one operator. Its arguments go by name here."""

    def __init__(self, entry: Entry, method: str) -> None:
        self.entry, self._method = entry, method
        declaration, keywords = entry.declaration, entry.operator._interface.keywords[method]
        self._has_values = method in ("__call__", "value_and_grad")
        self._has_grads = "wrt" in keywords

        self.types = {"batch_dims": "int"} | entry.types
        if not self._has_values:  # Of several results, some may have no incoming gradient.
            type_ = "Tensor" if len(declaration.incoming) == 1 else "Tensor?"
            self.types |= dict.fromkeys(declaration.incoming.values(), type_)
        self.types |= {"output_mask": "bool[]"} if self._has_grads else {}
        self.types |= {"vector": "Tensor"} if "vector" in keywords else {}
        self.defaults = later_options(entry)
        for option in self.defaults:
            self.types[option] = self.types.pop(option)
        self._floats = [name for name, type_ in self.types.items() if type_ in FLOAT_TYPES]
        boxes = {f"{option}_as_tensor": "Tensor?" for option in self._floats}
        results = self._has_values * len(declaration.results) + ("vector" in keywords)
        results += self._has_grads * len(entry.differentiable)

        name, schema = (
            overload_for(entry.name, method),
            (self.types | boxes, results, self.defaults),
        )
        self.op = _define(name, *schema)
        self._uncaptured = _define(f"uncaptured_{name}", *schema, torch.Tag.cudagraph_unsafe)
        self.overloads = self.op, self._uncaptured
        kernel = torch.compiler.disable(self._kernel)
        for op in self.overloads:
            for backend in "CPU", "CUDA":
                LIBRARY.impl(op, kernel, backend)
            torch.library.register_fake(op, self._fake, lib=LIBRARY)
            torch.library.register_vmap(op, self._batching_rule, lib=LIBRARY)

    def __call__(self, arguments: Arguments) -> Results:
        given = self.in_order(arguments)
        return packed(self.op_for(given)(*given))

    def op_for(self, given: Sequence[Any]) -> Any:
        """The compiler's CUDA graphs would replay a scalar from the host with its first value.

        So a call that has one beside CUDA tensors gets a twin of the op, which they leave out.
        """
        first = given[1]  # It follows `batch_dims`.
        if first.is_cuda and any(isinstance(a, Tensor) and a.device != first.device for a in given):
            return self._uncaptured
        return self.op

    def in_order(self, arguments: Arguments) -> list[Any]:
        boxes = {n: arguments[n].tensor for n in self._floats if type(arguments[n]) is Boxed}
        given = [0.0 if name in boxes else arguments.get(name) for name in self.types]
        return given + [boxes.get(name) for name in self._floats] if boxes else given

    def named(self, given: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out last arguments that have their defaults."""
        boxes = {name: Boxed(tensor) for name, tensor in self.boxes_among(given)}
        defaults = dict.fromkeys(self.types) | self.defaults
        return defaults | dict(zip(self.types, given, strict=False)) | boxes

    def boxes_among(self, given: Sequence[Any]) -> list[tuple[str, Any]]:
        last = zip(self._floats, given[len(self.types) :], strict=False)
        return [(name, value) for name, value in last if value is not None]

    def _kernel(self, *given: Any) -> Tensor | Results:
        return unpacked(self._run(unboxed(self.named(given))))

    def _fake(self, *given: Any) -> Tensor | Results:
        arguments = self.named(given)
        return unpacked((*self._blanks(arguments, arguments[self.entry.first].device).values(),))

    def _batching_rule(self, info: Any, in_dims: Sequence[Any], *given: Any) -> tuple[Any, int]:
        for name, _ in self.boxes_among(in_dims):
            raise TypeError(
                f"{name} is batched by vmap, expected one number for all of the examples: "
                "scale the input with it, or make it an array argument of a custom loss"
            )
        arguments, dims = self.named(given), dict(zip(self.types, in_dims, strict=False))
        arguments |= _batch_first(info.batch_size, dims, tensors_among(arguments))
        return unpacked(self(arguments | {"batch_dims": arguments["batch_dims"] + 1})), 0

    def _wanted(self, arguments: Arguments) -> tuple[str, ...]:
        masked = compress(self.entry.differentiable, arguments.get("output_mask", ()))
        return tuple(name for name in masked if arguments[name] is not None)

    def _blanks(self, arguments: Arguments, device: torch.device) -> dict[str, Tensor]:
        """Lay out the results. Real calls start here too, so traced strides are the real ones."""
        first, wanted = arguments[self.entry.first], self._wanted(arguments)
        blanks = blank_values(self.entry, arguments, device) if self._has_values else {}

        def dtype_of(tensor: Tensor) -> torch.dtype:
            """A gradient that comes with the value is yet to be scaled, and so is not rounded."""
            return _computing_dtype(tensor) if self._has_values else tensor.dtype

        for name in self.entry.differentiable if self._has_grads else ():
            blanks[grad_of(name)] = (
                torch.empty_like(arguments[name], dtype=dtype_of(arguments[name]), device=device)
                if name in wanted
                else first.new_empty((*first.shape[: arguments["batch_dims"]], 0), device=device)
            )
        return blanks or {"hessian": torch.empty_like(first, device=device)}

    def _run(self, arguments: Arguments) -> Results:
        first, wanted = arguments[self.entry.first], self._wanted(arguments)
        blanks = self._blanks(arguments, META)
        results = {name: allocate(blank, first.device) for name, blank in blanks.items()}
        tensors = {name: _readable(name, t) for name, t in tensors_among(arguments).items()}
        keywords = {n: a for n, a in arguments.items() if n not in ("batch_dims", "output_mask")}
        keywords |= operands_of(tensors, first.is_cuda) | (
            {"wrt": wanted} if self._has_grads else {}
        )
        operator = over_leading_axes(self.entry.operator, (*tensors,), arguments["batch_dims"])
        call, _ = operator._parse(self._method, (), keywords)
        outs = {name: results[name] for name in call.query.results}
        evaluate_for(*with_caller(call._replace(outs=outs), first))
        return (*results.values(),)


def blank_values(entry: Entry, arguments: Arguments, device: torch.device) -> dict[str, Tensor]:
    """Lay out the operator's declared results."""
    first: Tensor = arguments[entry.first]
    declaration, batch_dims = entry.declaration, arguments["batch_dims"]
    batch, shape = first.shape[:batch_dims], first.shape[batch_dims:]
    reduction = arguments.get("reduction", "none")
    found = result_lengths(declaration, shape, arguments)
    computing = _computing_dtype(first)
    if reduction == "none" and declaration.core_axis is CoreAxis.NONE:  # in `first`'s memory order
        return {name: torch.empty_like(first, dtype=computing, device=device) for name in found}
    blanks, shapes = {}, {name: tensor.shape for name, tensor in tensors_among(arguments).items()}
    for name, along_axes in found.items():
        own = declaration.results[name].dtype
        dtype = torch_dtype(own) if own else computing if reduction == "none" else torch.float64
        lengths = (*batch, *along_axes.values(), *own_length(declaration, name, shapes))
        blanks[name] = first.new_empty(lengths, dtype=dtype, device=device)
    return blanks


def _computing_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def define_for(entry: Entry) -> None:
    for method in "__call__", "grad", "value_and_grad", "hessian_vector_product":
        if hasattr(entry.operator, method):
            entry.ops[method] = TorchOp(entry, method)
    for name, types, results, kernel in stored_overloads(entry):
        LIBRARY.impl(_define(name, types, results, {}), kernel, "CompositeImplicitAutograd")


def _define(
    name: str, types: Mapping[str, str], results: int, defaults: Arguments, *tags: torch.Tag
) -> Any:
    """Its last optional parameters have defaults, so it can gain more and keep old exports."""
    declared = [f"{type_} {parameter}" for parameter, type_ in types.items()]
    optional = takewhile(lambda n: n in defaults or types[n].endswith("?"), reversed([*types]))
    for i, parameter in enumerate(optional, 1):
        declared[-i] += f"={defaults.get(parameter)!r}"
    parameters = ", ".join(declared).encode("ascii", "backslashreplace").decode().replace("\\", "_")
    schema = f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})"
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.cylos, packet), overload or "default")


def unpacked(results: Results) -> Tensor | Results:
    return results[0] if len(results) == 1 else results


def packed(results: Tensor | Sequence[Tensor]) -> Results:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _readable(name: str, tensor: Tensor) -> Any:
    # Such a tensor's address is its offset from null. Detaching it would hide its class.
    if is_wrapper(tensor) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise TypeError(f"{name} has no data of its own, expected a plain tensor")
    return plain_tensor(name, tensor.detach(), torch)


def _batch_first(size: int, dims: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Arguments:
    """Return the tensors with a batch axis leading each. Shared ones are not copied."""
    device = next(iter(tensors.values())).device

    def batched(tensor: Tensor, dim: int | None) -> Tensor:
        if dim is not None:
            return tensor.movedim(dim, 0)
        if tensor.ndim == 0:  # it may be on the host, which only a scalar can
            tensor = moved(tensor, device)
        return tensor.expand(size, *tensor.shape)

    return {name: batched(tensor, dims[name]) for name, tensor in tensors.items()}
