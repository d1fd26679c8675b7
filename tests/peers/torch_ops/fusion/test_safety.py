"""A fused head never gives a stale value, drops a gradient or shows memory that is blank."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cylos.torch
from tests.peers.torch_ops.fusion.support import (
    CLASSES,
    IDS,
    LABELS,
    Doubled,
    SumOfSquares,
    counted_logits,
    flat_entropy,
    pair,
    with_grads,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head could not", "ignore:.*torch.jit")
assert_close = torch.testing.assert_close

CHANGES = {
    "a step": lambda head, input: torch.optim.AdamW(head.parameters(), 1.0, fused=True).step(),
    "unannounced": lambda head, input: [t.data.zero_() for t in (*head.parameters(), input)],
    "freed": lambda head, input: head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_logits_that_are_read_later_are_those_of_the_forward_pass(change, compiler, compiled):
    def forward(input):
        logits = fused(input) + fused.bias
        return flat_entropy(logits), logits

    fused, plain, input = pair()
    wanted = plain(input) + plain.bias
    loss, logits = (compiled(forward, backend=compiler) if compiler else forward)(input)
    loss.backward()
    change(fused, input)
    assert_close((logits.argmax(-1), logits), (wanted.argmax(-1), wanted))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assigned(logits):
    other = torch.zeros(logits.shape, dtype=logits.dtype)
    other[...] = logits
    return other


def scripted_sum(logits: torch.Tensor) -> torch.Tensor:
    return logits + 0


READERS = {
    "numpy": lambda x: np.asarray(x),
    "DLPack": np.from_dlpack,
    "tolist": lambda x: x.tolist(),
    "torch.tensor": torch.tensor,
    "asarray": lambda x: torch.asarray(x, copy=True),
    "data": lambda x: x.data,
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage(), 0, x.shape, x.stride()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "assigned": assigned,
    "script": lambda x: torch.jit.script(scripted_sum)(x),
    "NumPy's cylos": lambda x: cylos.addcmul(x, 0.0, 0.0),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_other_code_sees_the_values(read):
    fused, plain, input = pair()
    with torch.no_grad():
        logits, wanted = fused(input), plain(input)
    np.testing.assert_array_equal(read(logits), wanted)
    assert repr(logits) == repr(wanted)


def test_an_address_is_that_of_the_values_or_is_refused():
    fused, _, input = pair()
    logits = fused(input).detach()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(logits)
    assert logits.data_ptr() == logits.numpy().ctypes.data


def test_asking_about_the_tensor_computes_nothing():
    fused, plain, input = pair()
    names = "shape dtype device ndim requires_grad is_leaf layout is_cuda nbytes"
    methods = "size stride dim numel is_contiguous is_floating_point element_size __len__"
    wanted = plain(input)[:, 1:]
    with counted_logits() as made:
        logits = fused(input)[:, 1:]
        for name in names.split():
            assert getattr(logits, name) == getattr(wanted, name)
        for name in methods.split():
            assert getattr(logits, name)() == getattr(wanted, name)()
    assert made.count == 0
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        logits.view(-1, CLASSES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_holds_where_the_head_ran_and_nowhere_else(dtype):
    fused, plain, input = pair(torch.float32)
    with torch.autocast("cpu", dtype):
        inside = [(head(input) / 3).log_softmax(-1) for head in (fused, plain)]
        assert flat_entropy(fused(input)).dtype == flat_entropy(plain(input)).dtype
    assert_close(*inside, rtol=0, atol=0)
    outside, other = fused(input), fused(input)
    with torch.autocast("cpu", dtype):
        found = outside.sin(), flat_entropy(other)
    assert_close(found, (plain(input).sin(), flat_entropy(plain(input))))


@pytest.mark.parametrize("scale", [7.3, -7.3, torch.tensor(7.3), np.float16(7.3)], ids=repr)
def test_half_logits_are_not_rounded_on_the_way_to_the_loss(scale):
    fused, plain, input = pair(torch.bfloat16, bias=False)
    found = flat_entropy((fused(input) / scale).float(), reduction="none")
    assert_close(found, flat_entropy(plain.float()(input.float()) / scale, reduction="none"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_follow_the_mode_in_which_the_head_ran(mode):
    fused, plain, input = pair()
    with mode():
        without, loss = fused(input), flat_entropy(fused(input))
    assert (without.sin().requires_grad, loss.requires_grad) == (False, False)
    assert_close((without, loss), (plain(input), flat_entropy(plain(input))))
    logits = fused(input)
    with mode():
        torch.as_tensor(logits, dtype=torch.float32)
    assert_close(with_grads(logits, fused, input), with_grads(plain(input), plain, input))


def by_a_detached_leaf(logits):
    leaf = logits.detach().requires_grad_()
    flat_entropy(leaf).backward()
    logits.backward(leaf.grad)


def by_a_hook(logits):
    logits.register_hook(lambda grad: grad * 5)
    (flat_entropy(logits) + SumOfSquares.apply(logits)).backward()


def by_retaining(logits):
    logits = logits.tanh()
    logits.retain_grad()
    flat_entropy(logits).backward()
    return logits.grad


def by_a_second_derivative(logits):
    [grad] = torch.autograd.grad(logits.sin().sum(), logits, create_graph=True)
    grad.square().sum().backward()


def by_a_reentrant_checkpoint(logits):
    checkpoint(flat_entropy, logits, use_reentrant=True).backward()


@pytest.mark.parametrize(
    "train",
    [
        by_a_detached_leaf,
        by_a_hook,
        by_retaining,
        by_a_second_derivative,
        by_a_reentrant_checkpoint,
    ],
)
def test_other_ways_to_a_gradient(train):
    *heads, input = pair()
    assert_close(*((train(head(input)), head.weight.grad, head.bias.grad) for head in heads))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_head_and_its_loss_in_a_checkpoint(use_reentrant):
    *heads, input = pair()
    for head in heads:
        loss = checkpoint(lambda x, f=head: flat_entropy(f(x)), input, use_reentrant=use_reentrant)
        loss.backward()
    assert_close(*(head.weight.grad for head in heads))


def test_derivatives_by_detached_logits():
    def derivatives(head):
        logits = head(input).detach()
        by_scale = torch.func.grad(lambda scale: flat_entropy(logits * scale))(input[0, 0, 0])
        return by_scale, torch.autograd.functional.jacobian(flat_entropy, head(input))

    *heads, input = pair()
    assert_close(*map(derivatives, heads))


def test_methods_that_change_the_tensor_itself():
    def changed(head):
        squeezed, detached, clamped = head(input[:1]), head(input) * 2, head(input)
        squeezed.squeeze_(0), detached.detach_()
        assert clamped.clamp_(0, 1) is clamped
        return squeezed.shape, squeezed.sin(), flat_entropy(detached).requires_grad, clamped

    *heads, input = pair()
    assert_close(*map(changed, heads))


@pytest.mark.parametrize("learns", [False, True])
def test_small_logits_that_are_kept_do_not_each_keep_a_weight(learns):
    fused, plain, input = pair()
    kept, weights = [], []
    for _ in range(10):
        with torch.set_grad_enabled(learns):
            kept.append(fused(input[0]).detach()[-1].clone())
        weights.append(weakref.ref(kept[-1].logits.form.weight.untyped_storage()))
    assert [weight() is not None for weight in weights] == [False] * 6 + [True] * 4
    fused.weight.data.zero_()
    assert_close(torch.stack(kept), plain(input[0])[-1].expand(10, -1))


def test_logits_from_a_cuda_graph_are_not_read_outside_of_it(monkeypatch):
    fused, _, input = pair()
    (logits := fused(input)).logits.outcome.is_captured = True
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.raises(RuntimeError, match="replay would not update them"):
        logits.argmax(-1)


def test_a_gradient_that_a_fused_loss_has_passed_by_is_refused():
    fused, _, input = pair()
    loss = flat_entropy(logits := fused(input))
    for ask in logits.retain_grad, lambda: torch.autograd.grad(loss, logits):
        with pytest.raises(RuntimeError, match="no gradient of their own"):
            ask()


def test_a_custom_function_after_a_write_through_a_view_is_refused():
    fused, _, input = pair()
    (logits := fused(input))[..., 0].zero_()
    with pytest.raises(RuntimeError, match=r"through a view.*logits.clone\(\)"):
        Doubled.apply(logits).sum().backward()


def test_transforms_and_export_get_plain_logits():
    def loss(weight, head):
        return flat_entropy(torch.func.functional_call(head, {"weight": weight}, input))

    fused, plain, input = pair()
    assert_close(*(torch.func.hessian(loss)(plain.weight, head) for head in (fused, plain)))
    assert_close(torch.jit.trace(fused, input)(input), plain(input))
    assert_close(torch.fx.symbolic_trace(fused)(input), plain(input))
    for strict in True, False:
        program = torch.export.export(fused, (input,), strict=strict)
        assert_close(program.module()(input), plain(input))


def test_bad_calls_raise():
    fused, _, input = pair()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused(input[..., :3])
    with pytest.raises(RuntimeError, match="same dtype"):
        fused(input.float())
    with pytest.raises(ValueError, match="batch_size"):
        flat_entropy(fused(input), LABELS[1:])
    with pytest.raises(ValueError, match=r"class id in \[0, 11\)"):
        flat_entropy(fused(input), IDS + 3)
    with pytest.raises(ValueError, match=r"class id in \[0, 11\)"):
        fused(input).log_softmax(-1).gather(-1, LABELS[..., None])


@pytest.mark.parametrize("shape", [(0, 5), (5,), (2, 0, 5)])
def test_odd_shapes(shape):
    fused, plain, _ = pair()
    input, labels = torch.randn(shape).double(), torch.ones(shape[:-1], dtype=torch.int64)
    losses = [flat_entropy(head(input), labels, reduction="sum") for head in (fused, plain)]
    assert_close(with_grads(losses[0], fused), with_grads(losses[1], plain))


@pytest.mark.parametrize("use", [flat_entropy, lambda x: Doubled.apply(x).sum(), torch.sum])
def test_the_copy_of_the_weight_and_the_head_are_freed_without_the_collector(use):
    fused, _, input = pair()
    gc.disable()
    try:
        logits = fused(input)
        references = weakref.ref(logits.logits.form.weight.untyped_storage()), weakref.ref(fused)
        (loss := use(logits)).backward()
        del logits, fused
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert loss.grad_fn


def test_a_step_of_decoding_gets_real_logits():
    fused, plain, input = pair()
    with torch.no_grad():
        logits = fused(input[:, -1:])
    assert type(logits) is torch.Tensor
    assert torch.equal(logits, plain(input[:, -1:]))


def test_lengths_may_change_without_compiling_again(compiled):
    def step(head, input, labels):
        logits = head(input)[:, :-1] * 0.5
        return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()), logits

    fused, plain, _ = pair()
    dynamic = compiled(step, dynamic=True)
    for length in 4, 6, 9:
        call = torch.randn(3, length, 5).double(), torch.randint(CLASSES, (3, length))
        with torch.compiler.set_stance("default" if length == 4 else "fail_on_recompile"):
            assert_close(dynamic(fused, *call), step(plain, *call))
