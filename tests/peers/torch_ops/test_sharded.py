"""A vocabulary that is sharded over ranks gives what one process does."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import cylos.torch
from cylos.torch import causal_lm_loss, cross_entropy, linear_cross_entropy, token_statistics
from examples import sharded_head as example
from tests.support.products import counted_products
from tests.support.ranks import on_ranks

assert_close = partial(torch.testing.assert_close, equal_nan=True)
normal = partial(torch.randn, dtype=torch.float64)

LABELS = torch.tensor([[-100, -100, 3, 1], [2, 0, 3, -100]])
# For three ranks, these give even shards, uneven ones, and a rank with no class.
CLASSES = 6, 7, 4


def results(function, tensors, options):
    """Return the whole results, and the gradients of an uneven sum of them."""
    tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    found = function(**tensors, **options)
    found = [*found] if isinstance(found, tuple) else [found]
    found = [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
    total = sum(
        (each * torch.linspace(1, i + 2, each.numel()).view(each.shape)).sum()
        for i, each in enumerate(found[:3])
    )
    grads = torch.autograd.grad(total, [*tensors.values()])
    for tensor, grad in zip(tensors.values(), grads, strict=True):
        assert getattr(grad, "placements", None) == getattr(tensor, "placements", None)
    return found, [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def spread(mesh, tensors, axis=-1):
    is_head = "linear_weight" in tensors
    placements = {"input": Replicate() if is_head else Shard(axis % tensors["input"].ndim)}
    others = [Replicate()] * (mesh.ndim - 1)
    return {
        name: distribute_tensor(
            t, mesh, [*others, placements.get(name, Shard(0))], src_data_rank=None
        )
        for name, t in tensors.items()
    }


def compare(mesh, function, tensors, tolerances=None, **options):
    wanted = results(function, tensors, options)
    found = results(function, spread(mesh, tensors, options.get("axis", -1)), options)
    assert_close(found, wanted, **tolerances or {}, msg=lambda text: f"{options}: {text}")


def head(classes, dtype=torch.float64):
    tensors = {"input": normal(2, 4, 5), "linear_weight": normal(classes, 5)}
    return {n: t.to(dtype) for n, t in (tensors | {"linear_bias": normal(classes)}).items()}


def check_losses(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for classes in CLASSES:
        weight, soft = torch.rand(classes).double(), normal(2, 4, classes).softmax(-1)
        weight[3], by_row = 0, torch.tensor([[1.0, 1, 0, 2], [3, 1, 1, 1]])
        for options in [
            {},
            {"label_smoothing": 0.1, "z_loss": 0.01},
            {"label_smoothing": 1.0, "softcap": 2.0, "reduction": "none"},
            {"weight": weight, "label_smoothing": 0.2, "sample_weight": by_row},
            {"weight": weight, "reduce_axes": 1, "z_loss": 0.1},
            {"denominator": 11, "sample_weight": torch.tensor([1.0, -2.0])},
            {"target": LABELS.relu().to(torch.uint8), "ignore_index": 0, "reduction": "sum"},
            {"target": torch.full_like(LABELS, -100), "label_smoothing": 0.1},
            {"target": soft, "weight": weight, "label_smoothing": 0.1, "z_loss": 0.1},
            {"target": soft, "softcap": 2.0, "sample_weight": by_row},
        ]:
            options = {"target": LABELS} | options
            compare(mesh, cross_entropy, {"input": 3 * normal(2, 4, classes)}, axis=-1, **options)
            compare(mesh, linear_cross_entropy, head(classes), logit_scale=0.7, **options)
        compare(mesh, cross_entropy, {"input": normal(2, classes, 4)}, target=LABELS, axis=1)
        compare(mesh, cross_entropy, {"input": normal(classes)}, target=LABELS[1, 0])
        unbiased = {name: t for name, t in head(classes).items() if name != "linear_bias"}
        compare(mesh, linear_cross_entropy, unbiased, target=LABELS, max_memory=100)


def check_statistics(rank, ranks):
    mesh = init_device_mesh("cpu", (1, ranks))
    for classes in CLASSES:
        lists = torch.stack(
            [LABELS, LABELS.flip(1), LABELS, LABELS.where(LABELS < 0, classes - 1)], -1
        )
        for options in [
            {"target": LABELS},
            {"target": lists, "temperature": 0.7, "softcap": 3.0},
            {"target": LABELS.relu(), "ignore_index": None, "temperature": 2.0},
        ]:
            compare(mesh, token_statistics, {"input": normal(2, 4, classes)}, axis=-1, **options)
            compare(mesh, cylos.torch.linear_token_statistics, head(classes), **options)
        compare(mesh, token_statistics, {"input": torch.zeros(4, classes)}, target=LABELS[1])


def check_extremes(rank, ranks):
    mesh, labels = init_device_mesh("cpu", (ranks,)), torch.tensor([0, 1, 2])
    masked = normal(3, 9)
    masked[:, 5:] = -torch.inf  # all of the last rank's
    compare(mesh, token_statistics, {"input": masked}, target=labels)
    compare(mesh, cross_entropy, {"input": masked}, target=labels, z_loss=0.1)
    compare(mesh, cross_entropy, {"input": masked[:0]}, target=labels[:0], reduction="sum")
    smoothed = {"target": labels, "label_smoothing": 0.1}
    [loss], [grad] = results(cross_entropy, spread(mesh, {"input": masked}), smoothed)
    assert loss == torch.inf
    assert_close(grad[:, :5], results(cross_entropy, {"input": masked}, smoothed)[1][0][:, :5])
    assert grad.isfinite().all()
    saturated = {"input": torch.tensor([[0.0, 900, 0, 0, 0, 1000]])}
    compare(mesh, token_statistics, saturated, target=labels[:1], softcap=2.0)
    with_nan = head(9)
    with_nan["input"][0, 0] = torch.nan  # an ignored row
    compare(mesh, linear_cross_entropy, with_nan, target=LABELS, label_smoothing=0.1)
    # Labels that lead by far, among logits with a large offset, keep their relative accuracy.
    leading = torch.randn(3, 9) + 10_000 + 30 * torch.eye(3, 9)
    compare(mesh, cross_entropy, {"input": leading}, {"rtol": 1e-5, "atol": 0}, target=labels)
    # Each rank rounds its part of a half input's gradient before they are summed.
    halves, roundings = head(9, torch.bfloat16), {"rtol": 2**-7, "atol": 2**-8}
    compare(mesh, linear_cross_entropy, halves, roundings, target=LABELS)
    with torch.autocast("cpu"):
        compare(mesh, linear_cross_entropy, head(9, torch.float32), roundings, target=LABELS)


def check_loss_parallel(rank, ranks):
    mesh, labels = init_device_mesh("cpu", (ranks,)), LABELS.flatten()
    logits = spread(mesh, {"input": normal(8, 7)})
    for reduction in "mean", "sum", "none":
        options = {"target": labels, "reduction": reduction}
        with loss_parallel():
            wanted = results(functional.cross_entropy, logits, options)
            assert_close(results(cross_entropy, logits, options), wanted)
    for dtype in torch.float32, torch.bfloat16:
        tensors = {"input": torch.randn(2, 4, 7).to(dtype)}
        options = {"num_items_in_batch": torch.tensor([11]), "z_loss": 0.1, "label_smoothing": 0.1}
        function = lambda input, **given: causal_lm_loss(input, LABELS, **given)  # noqa: E731
        compare(mesh, function, tensors, **options)


def check_what_is_held_and_sent(rank, ranks):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # It then comes back with the local tensors.
            result = operator(*args, **kwargs or {})
            if type(result) is torch.Tensor:
                assert 101 not in result.shape, operator
            return result

    mesh = init_device_mesh("cpu", (ranks,))
    tensors = {name: t.requires_grad_() for name, t in spread(mesh, head(101)).items()}
    options = {"target": LABELS, "label_smoothing": 0.1, "z_loss": 0.1}
    own = len(tensors["linear_bias"].to_local())
    with counted_products(5, 5, own) as products:
        with CommDebugMode() as forward:
            loss = linear_cross_entropy(**tensors, **options)
        with CommDebugMode() as backward:
            loss.backward()
    assert (forward.get_total_counts(), backward.get_total_counts()) == (1, 1)
    assert products.count == pytest.approx(4 + 1 / 5)  # The bias's is that of one more feature.
    with Shapes():
        linear_cross_entropy(**tensors, **options).backward()


def check_bad_values(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    tensors, logits = spread(mesh, head(7)), spread(mesh, {"input": normal(2, 4, 7)})
    for call in [
        partial(linear_cross_entropy, **tensors),
        partial(cylos.torch.linear_token_statistics, **tensors),
        partial(cross_entropy, **logits, axis=-1),
    ]:
        for bad in LABELS + 4 * (LABELS > 0), LABELS.clamp(min=-1), LABELS / 2:
            with pytest.raises(ValueError, match=r"expected a class id in \[0, 7\)"):
                call(target=bad)
        with pytest.raises(ValueError, match="class id" if rank == 1 else "rank 1 .* bad label"):
            call(target=LABELS * (7 if rank == 1 else 1))
        with pytest.raises(ValueError, match=r"target has shape \(4,\), expected \(2, 4\)"):
            call(target=LABELS[0])
    soft = torch.zeros(2, 4, 7).index_fill(2, torch.tensor(0), 5)  # which only rank 0 reads
    with pytest.raises(ValueError, match="target" if rank == 0 else "rank 0"):
        cross_entropy(**logits, target=soft, axis=-1)
    with pytest.raises(ValueError, match=r"weight has shape \(8,\), expected \(7,\)"):
        linear_cross_entropy(**tensors, target=LABELS, weight=torch.ones(8))
    with pytest.raises(ValueError, match="denominator" if rank == 1 else "rank 1"):
        linear_cross_entropy(
            **tensors, target=LABELS, sample_weight=torch.ones(2) - 2 * (rank == 1)
        )
    with pytest.raises(ValueError, match="denominator"):
        linear_cross_entropy(**tensors, target=LABELS, weight=torch.linspace(1, -9, 7))
    options = {"target": LABELS + 4 * (LABELS > 2), "check": False, "reduction": "none"}
    compare(mesh, cross_entropy, {"input": normal(2, 4, 7)}, axis=-1, **options)


def check_other_placements(rank, ranks):
    mesh, tensors = init_device_mesh("cpu", (ranks,)), head(7)
    options = {"target": LABELS, "z_loss": 0.1}
    wanted = results(linear_cross_entropy, tensors, options)
    replicas = {name: distribute_tensor(tensor, mesh) for name, tensor in tensors.items()}
    by_token = {"input": distribute_tensor(tensors["input"], mesh, [Shard(1)])}
    plain_bias = {"linear_bias": tensors["linear_bias"]}
    for given in replicas, spread(mesh, tensors) | by_token, spread(mesh, tensors) | plain_bias:
        assert_close(results(linear_cross_entropy, given, options), wanted)
    with pytest.raises(NotImplementedError, match=r"plain input.*fuse_head"):
        linear_cross_entropy(tensors["input"], spread(mesh, tensors)["linear_weight"], LABELS)
    with pytest.raises(NotImplementedError, match="input is a DTensor"):
        token_statistics(by_token["input"], LABELS, axis=-1)


def check_compiled(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for check in True, False:  # A check reads the labels, which ends the graph.
        torch.compiler.reset()
        is_whole = not check and torch.__version__ >= "2.11"
        function = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=is_whole)
        compare(mesh, function, head(7), target=LABELS, label_smoothing=0.1, check=check)


def check_the_guides_recipe(rank, ranks):
    mesh, plain, hidden = (
        init_device_mesh("cpu", (ranks,)),
        torch.nn.Linear(5, 7),
        torch.randn(2, 4, 5),
    )
    layer = parallelize_module(copy.deepcopy(plain), mesh, ColwiseParallel())
    found = example.sharded_loss(layer, hidden.requires_grad_(), LABELS)
    wanted = cross_entropy(plain(hidden), LABELS, axis=-1, z_loss=1e-4)
    grads = torch.autograd.grad(found, [hidden, layer.weight])
    assert_close(
        (found, grads[0], grads[1].full_tensor()),
        (wanted, *torch.autograd.grad(wanted, [hidden, plain.weight])),
    )


def check_the_advice_for_fsdp2s_weight(rank, ranks):
    hidden, labels = torch.randn(ranks, 5, 4), torch.randint(7, (ranks, 5))
    for shape in (ranks,), (ranks, 1), (1, ranks):  # with two axes, the first replicates
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        head = torch.nn.Linear(4, 7, bias=False)
        weight = fully_shard(copy.deepcopy(head), mesh=mesh).weight
        whole = weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
        linear_cross_entropy(hidden[rank], whole, labels[rank], z_loss=0.1).backward()
        linear_cross_entropy(hidden, head.weight, labels, z_loss=0.1).backward()
        assert weight.grad.placements == weight.placements
        assert_close(weight.grad.full_tensor(), head.weight.grad)


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_ranks(ranks, tmp_path):
    on_ranks(ranks, tmp_path, globals())
