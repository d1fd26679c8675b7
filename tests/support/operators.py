"""Valid calls of every operator, with methods, options and optional arrays chosen at random."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import cylos
from cylos._core.operator import OPERATORS as DECLARED
from tests.reference import LOSSES
from tests.reference.samplers import label_lists, probabilities, scores, weights
from tests.support.arrays import FLOATS, INTEGERS

METHODS = ["__call__", "grad", "value_and_grad", "grad_and_hessian_diag", "denominator"]
METHODS += ["hessian_vector_product"]
_TOKEN_STATISTICS = cylos.token_statistics, cylos.linear_token_statistics
_LEADING = {"data", "output", "log_probs", *(entry.first for entry in LOSSES.values())}


class Call(NamedTuple):
    function: Callable
    arguments: dict

    def __call__(self, **changes):
        return self.function(**self.arguments | changes)

    @property
    def parameters(self):
        return parameters_of(self.function)

    @property
    def operator(self):
        return getattr(self.function, "__self__", self.function)

    @property
    def method(self):
        return "__call__" if self.operator is self.function else self.function.__name__

    @property
    def arrays(self):
        return {name: v for name, v in self.arguments.items() if isinstance(v, np.ndarray)}

    def with_arrays(self, change):
        changed = {name: change(array) for name, array in self.arrays.items()}
        return Call(self.function, self.arguments | changed)

    def written_to_out(self, results):
        """Return those of the call's results that `out` can receive."""
        if "out" not in self.parameters:
            return []
        is_loss = "reduction" in self.parameters
        if (
            is_loss
            and self.function.__name__ == "__call__"
            and self.arguments["reduction"] != "none"
        ):
            return []
        return flat(results)[self.function.__name__ == "value_and_grad" :]

    def as_out(self, results, arrays):
        """Put arrays, for those that `written_to_out` lists, into the structure that `out` has."""
        remaining = iter(arrays)
        received = results[1] if self.method == "value_and_grad" else results
        if not isinstance(received, tuple):
            return next(remaining)
        return tuple(None if result is None else next(remaining, None) for result in received)


def parameters_of(function):
    return _parameters(getattr(function, "__func__", function))


@cache
def _parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def flat(results):
    """Return the arrays among a call's results, as a list."""
    if isinstance(results, tuple):
        return [array for result in results for array in flat(result)]
    return [] if results is None else [np.asarray(results)]


def method_call(loss, method, arguments):
    """Return a call of the method, with those of the arguments that it takes."""
    function = getattr(loss, method)
    return Call(function, {k: v for k, v in arguments.items() if k in parameters_of(function)})


def random_call(name, rng, shape, dtype=FLOATS[0]):
    """The shape has at least two axes, of which the second is the classes where it can be."""
    function, arguments = OPERATORS[name](rng, shape)

    def stored(key, array):
        if array.dtype.kind == "f":
            is_same = key in _LEADING or name.startswith("addc") or rng.random() < 0.7
            return array.astype(dtype if is_same else pick(rng, FLOATS))
        fits = [d for d in INTEGERS if np.array_equal(array.astype(d), array)]
        return array if rng.random() < 0.5 else array.astype(pick(rng, [*fits, FLOATS[1]]))

    arrays = Call(function, arguments).arrays
    return Call(function, arguments | {key: stored(key, array) for key, array in arrays.items()})


def any_call(name, rng, shape, dtype=FLOATS[0]):
    """As `random_call`, with the keywords that choose gradients and axes as well."""
    call, more = random_call(name, rng, shape, dtype), {}
    if "wrt" in call.parameters and rng.random() < 0.5:
        loss = call.function.__self__
        names = [n for n in loss._declaration.differentiable if n in call.arrays]
        if "axis" in call.arguments and (name == "vmap" or call.arrays["target"].ndim < len(shape)):
            names = names[:1]  # the target may hold class ids
        more["wrt"] = pick(rng, [*names, *[tuple(names[::-1])] * (len(names) - 1)])
    takes_axes = name != "vmap" and "cross_entropy_weight" not in call.arguments
    if call.arguments.get("reduction") in ("mean", "sum") and takes_axes and rng.random() < 0.4:
        more["reduce_axes"] = pick(rng, [0, -1])
    return Call(call.function, call.arguments | more)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _some(rng, optional):
    """Often none, since the plainest calls have paths of their own."""
    share = pick(rng, [0, 0.3, 0.7])
    return {name: value for name, value in optional.items() if rng.random() < share}


def _any_method(rng, loss, arguments):
    # The fused method does the most, so it is chosen most often.
    methods = [method for method in METHODS if hasattr(loss, method)] + ["value_and_grad"] * 2
    vector = np.cos(np.asarray(arguments[loss._declaration.first]))
    return method_call(loss, pick(rng, methods), arguments | {"vector": np.asarray(vector)})


def _common(rng, loss_shape):
    reduction = pick(rng, ["mean", "sum", "none"])
    optional = {
        "sample_weight": np.asarray(weights(rng, loss_shape[:1]) * (rng.random() > 0.05)),
        "grad_output": np.asarray(scores(rng, loss_shape if reduction == "none" else ())),
        **({"denominator": np.array(3.0)} if reduction == "mean" else {}),
    }
    return {"reduction": reduction} | _some(rng, optional)


def _loss_arguments(entry, rng, shape):
    shape = shape[: entry.max_ndim]
    axis = min(1, len(shape) - 1) if entry.has_axis else len(shape) - 1
    given = entry.named(entry.sample(rng, shape, axis))
    if entry.over_classes and entry.targets and rng.random() < 0.4:
        given["target"] = probabilities(rng, shape)
    for name in entry.broadcasts:
        columns = entry.broadcasting(name, shape[-1:], shape)
        lengths = [shape, columns, (*shape[:-1], 1), *[shape[:-1]] * (name in entry.by_row)]
        given[name] = np.asarray(entry.samplers[name][0](rng, pick(rng, lengths)))
    optional = {name: pick(rng, values) for name, values in entry.options.items()}
    for name in entry.arrays:
        stretched = pick(rng, [shape, shape[-1:], (*shape[:-1], 1)])
        optional[name] = weights(rng, (shape[axis],) if entry.over_classes else stretched)
    return (
        given
        | ({"axis": axis} if entry.has_axis else {})
        | _some(rng, optional)
        | _common(rng, shape if entry.is_elementwise else shape[:axis] + shape[axis + 1 :])
    )


def _loss(entry, rng, shape):
    return _any_method(rng, entry.loss, _loss_arguments(entry, rng, shape))


def _vmap(rng, shape):
    entry = pick(rng, list(LOSSES.values()))
    arguments = _loss_arguments(entry, rng, shape[1:])
    batched = pick(rng, [*zip(entry.positional), entry.positional])
    arguments |= {name: np.repeat(arguments[name][None], shape[0], 0) for name in batched}
    return _any_method(rng, cylos.vmap(entry.loss, dict.fromkeys(batched, 0)), arguments)


def _layer(rng, shape, input="input", of="linear"):
    samples, classes, features = (shape[0], *shape[2:]), shape[1], pick(rng, [1, 3, 8])
    return {
        input: scores(rng, (*samples, features)) / 4,
        f"{of}_weight": scores(rng, (classes, features)) / 4,
        **_some(rng, {f"{of}_bias": scores(rng, (classes,))}),
    }


def _options(rng, name):
    return {option: pick(rng, values) for option, values in LOSSES[name].options.items()}


_OF_A_HEAD = {"logit_scale": 0.5, "max_memory": 10**6}


def _linear(rng, shape):
    samples, classes = (shape[0], *shape[2:]), shape[1]
    ids, soft = rng.integers(0, classes, samples), probabilities(rng, (*samples, classes))
    optional = _options(rng, "cross_entropy") | {"weight": weights(rng, (classes,))}
    arguments = _layer(rng, shape) | {"target": pick(rng, [ids, ids, soft])}
    arguments |= _some(rng, optional | _OF_A_HEAD) | _common(rng, samples)
    return _any_method(rng, cylos.linear_cross_entropy, arguments)


def _linear_distillation(rng, shape):
    arguments = _layer(rng, shape) | _layer(rng, shape, "teacher_input", "teacher")
    arguments |= _some(rng, _options(rng, "distillation_loss"))
    arguments |= _some(rng, _OF_A_HEAD | {"teacher_logit_scale": 2.0})
    arguments |= _common(rng, (shape[0], *shape[2:]))
    return _any_method(rng, cylos.linear_distillation_loss, arguments)


def _tokens(function, rng, shape):
    samples, is_linear = (shape[0], *shape[2:]), function is cylos.linear_token_statistics
    arguments = _layer(rng, shape) if is_linear else {"input": scores(rng, shape), "axis": 1}
    ids = arguments["target"] = rng.integers(0, shape[1], pick(rng, [samples, (*samples, 3)]))
    arguments |= _some(rng, {"temperature": 0.7, "ignore_index": 0, "softcap": 4.0})
    arguments |= _some(rng, _OF_A_HEAD) if is_linear else {}
    if rng.random() < 0.5:
        return Call(function, arguments)
    names = rng.permutation(["grad_log_prob", "grad_entropy", "grad_logsumexp"]).tolist()
    shapes = {name: ids.shape if name == "grad_log_prob" else samples for name in names}
    incoming = {name: scores(rng, pick(rng, [each, each[-1:]])) for name, each in shapes.items()}
    return Call(function.grad, arguments | _some(rng, incoming) | {names[0]: incoming[names[0]]})


def _dice(rng, shape):
    shape, samples = (shape[0], max(shape[1], 2), *shape[2:]), (shape[0], *shape[2:])
    ids, soft = rng.integers(0, shape[1], samples), probabilities(rng, shape)
    arguments = {"input": scores(rng, shape), "target": pick(rng, [ids, soft]), "axis": 1}
    arguments |= _some(rng, {"smooth": 0.1, "ignore_index": 0, "alpha": 0.2, "beta": 1.0})
    arguments |= _some(rng, {"per_sample": True, "include_background": False})
    arguments |= _some(rng, {"weight": weights(rng, shape[1:2])})
    if arguments["target"] is soft:
        arguments |= _some(rng, {"activation": "sigmoid"})
    scored = shape[1] - ("include_background" in arguments)
    arguments |= _common(rng, (*shape[: "per_sample" in arguments], scored))
    if arguments.get("reduction", "mean") == "mean":
        arguments |= _some(rng, {"cross_entropy_weight": 0.5})
    if "sample_weight" in arguments:
        arguments["sample_weight"] = weights(rng, shape[:1])
    return _any_method(rng, cylos.dice_loss, arguments)


def _ctc(rng, shape):
    count, classes, frames = shape[0], shape[1] + 1, pick(rng, [1, 3, 12])
    labels, lengths = rng.integers(1, classes, (count, 4)), rng.integers(0, 5, count)
    joined = labels[np.arange(4) < lengths[:, None]]
    arguments = {
        "log_probs": -abs(scores(rng, (frames, count, classes))),
        "targets": pick(rng, [labels, joined if joined.size else labels]),
        "input_lengths": rng.integers(frames // 2, frames + 1, count),
        "target_lengths": lengths,
        "zero_infinity": True,
    }
    arguments |= _some(rng, {"from_logits": True}) | _common(rng, (count,))
    return _any_method(rng, cylos.ctc_loss, arguments)


def _over_axis(function, rng, shape):
    return Call(function, {"input": scores(rng, shape), "axis": 1})


def _mode(rng, shape):
    """Return one of softmax_output's modes, and the shape of its labels."""
    return pick(
        rng,
        [
            ({}, shape[:1]),
            ({"preserve_shape": True}, shape[:-1]),
            ({"multi_output": True}, shape[:1] + shape[2:]),
        ],
    )


def _softmax_output(rng, shape):
    return Call(cylos.softmax_output, {"data": scores(rng, shape), **_mode(rng, shape)[0]})


def _softmax_output_backward(rng, shape):
    mode, positions = _mode(rng, shape)
    ids = rng.integers(0, max(1, min(shape[1], shape[-1])), positions)
    optional = {
        "grad_output": scores(rng, shape),
        "grad_scale": 0.5,
        "ignore_label": 0,
        "use_ignore": True,
        "normalization": pick(rng, ["batch", "valid"]),
        "smooth_alpha": 0.1,
    }
    label = pick(rng, [ids, ids, probabilities(rng, shape)])
    arguments = {"output": probabilities(rng, shape), "label": label}
    return Call(cylos.softmax_output_backward, arguments | mode | _some(rng, optional))


def _update(function, rng, shape):
    stretched = pick(rng, [shape, shape, shape[-1:], (*shape[:-1], 1)])
    arrays = {"input": scores(rng, shape), "tensor1": scores(rng, shape)}
    return Call(function, arrays | {"tensor2": 1 + weights(rng, stretched), "value": 2})


@cache
def _own_loss():
    return cylos.custom_loss(
        lambda input, target, scale, *, k=1.0: abs(input - target) ** k / scale
    )


def _custom(rng, shape):
    arrays = {"input": scores(rng, shape), "target": scores(rng, shape)}
    arrays["scale"] = weights(rng, pick(rng, [shape, shape[-1:]]))
    return _any_method(rng, _own_loss(), arrays | _some(rng, {"k": 1.5}) | _common(rng, shape))


def _is_target(rng, shape):
    return Call(cylos.multilabel_margin_loss.is_target, {"target": label_lists(rng, shape[:2])})


OPERATORS = {
    **{name: partial(_loss, entry) for name, entry in LOSSES.items()},
    "custom_loss": _custom,
    "ctc_loss": _ctc,
    "dice_loss": _dice,
    "vmap": _vmap,
    "linear_cross_entropy": _linear,
    "linear_distillation_loss": _linear_distillation,
    **{f.__name__: partial(_tokens, f) for f in _TOKEN_STATISTICS},
    **{n: partial(_over_axis, getattr(cylos, n)) for n in ("softmax", "log_softmax", "logsumexp")},
    "softmax_output": _softmax_output,
    "softmax_output_backward": _softmax_output_backward,
    **{name: partial(_update, getattr(cylos, name)) for name in ("addcmul", "addcdiv")},
    "is_target": _is_target,
}
# Declared operators that have no case in tests/reference, since their shapes are their own.
WITHOUT_A_CASE = [name for name in DECLARED if name not in LOSSES]
