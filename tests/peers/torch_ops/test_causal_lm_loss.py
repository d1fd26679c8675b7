"""causal_lm_loss, beside Transformers' own."""

import inspect
import pickle
from functools import partial

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.loss.loss_utils import ForCausalLMLoss

import cylos.torch
from cylos.torch import causal_lm_loss
from cylos.torch._arguments import Common
from tests.peers.torch_ops.support import assert_same, value_and_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

LABELS = torch.tensor([[-100, -100, 3, 1], [2, 0, 6, -100]])
WEIGHTS = torch.tensor([[9.0, 1, 2, 3], [8, 4, 0, 5]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 11},
        {"num_items_in_batch": torch.tensor(11)},
        {"shift_labels": LABELS.flip(0)},
        {"shift_labels": LABELS.flatten(), "labels": None},
        {"labels": LABELS.relu(), "ignore_index": 0, "use_cache": False},
    ],
    ids=lambda options: " ".join(options),
)
def test_it_is_transformers_own(dtype, options):
    logits, options = torch.randn(2, 4, 7).to(dtype).requires_grad_(), {"labels": LABELS} | options
    losses = causal_lm_loss, ForCausalLMLoss
    torch.testing.assert_close(
        *(value_and_grad(f, logits, vocab_size=7, **options) for f in losses)
    )


def test_no_keyword_of_cross_entropy_is_taken_for_a_models_own():
    keywords = {*inspect.signature(cylos.torch.cross_entropy).parameters, *Common.__annotations__}
    missing = keywords - inspect.signature(causal_lm_loss).parameters.keys()
    assert missing == {"input", "target", "common"}


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum"},
        {"weight": torch.arange(7.0)},
        {"sample_weight": WEIGHTS},
        {"sample_weight": WEIGHTS > 2},
        {"sample_weight": WEIGHTS[:1]},
        {"sample_weight": torch.tensor([1, 3])},
        {"sample_weight": WEIGHTS - 3, "denominator": 5},
        {"reduce_axes": 1},
        {"dtype": torch.float32},
        {"axis": 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_keyword_means_what_it_does_to_cross_entropy(options):
    def sliced(logits, **options):
        if "sample_weight" in options and options["sample_weight"].ndim == 2:
            options["sample_weight"] = options["sample_weight"][:, 1:]
        return cylos.torch.cross_entropy(logits[:, :-1], LABELS[:, 1:], **{"axis": -1} | options)

    logits = torch.randn(2, 4, 7, dtype=torch.float64, requires_grad=True)
    wanted = value_and_grad(sliced, logits, **options)
    assert_same(value_and_grad(causal_lm_loss, logits, LABELS, **options), wanted)


def test_unreduced_it_has_a_loss_for_each_row_of_logits():
    logits = torch.randn(2, 4, 7, dtype=torch.float64)
    wanted = cylos.torch.cross_entropy(logits[:, :-1], LABELS[:, 1:], axis=-1, reduction="none")
    wanted = torch.nn.functional.pad(wanted, (0, 1))
    assert_same(causal_lm_loss(logits, LABELS, reduction="none"), wanted)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_same(causal_lm_loss(logits, LABELS, reduce=False), wanted)


def test_the_weights_of_shifted_labels_are_not_shifted_again():
    logits = torch.randn(2, 4, 7, dtype=torch.float64)
    loss = causal_lm_loss(
        logits, None, shift_labels=LABELS.flatten(), sample_weight=WEIGHTS.flatten()
    )
    assert_same(loss, cylos.torch.cross_entropy(logits, LABELS, axis=-1, sample_weight=WEIGHTS))


@pytest.mark.parametrize("ignore_index", [-100, 255, None])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "int16", "float32"])
def test_labels_of_any_dtype(dtype, ignore_index):
    logits = torch.randn(2, 4, 256, requires_grad=True)
    labels = torch.tensor([[1, 156, 0, 255], [7, 255, 3, 156]])  # -100 wraps to 156 in uint8
    narrow = labels.to(getattr(torch, dtype))
    torch.testing.assert_close(
        value_and_grad(causal_lm_loss, logits, narrow, ignore_index=ignore_index),
        value_and_grad(ForCausalLMLoss, logits, labels, 256, ignore_index=ignore_index or -100),
    )


def test_it_compiles(compiled):
    call = torch.randn(2, 4, 7, dtype=torch.float64, requires_grad=True), LABELS
    options = {"sample_weight": WEIGHTS, "num_items_in_batch": torch.tensor(11)}
    wanted = value_and_grad(causal_lm_loss, *call, **options)
    assert_same(value_and_grad(compiled(causal_lm_loss), *call, **options), wanted)


def test_the_logits_go_straight_to_the_kernel_and_their_gradient_straight_back():
    logits = torch.randn(2, 4, 7, dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        torch.autograd.grad(causal_lm_loss(logits, LABELS), logits)
    touching = {event.name for event in profile.events() if [2, 4, 7] in event.input_shapes}
    assert not touching & {"aten::copy_", "aten::slice", "aten::_to_copy", "aten::mul_"}


def test_a_model_takes_it_and_pickles():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=1)).eval()
    batch = {"input_ids": LABELS.relu(), "labels": LABELS}
    wanted = model(**batch)
    model.loss_function = causal_lm_loss
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(**batch).loss, wanted.loss)
    options = {"z_loss": 0.1, "label_smoothing": 0.2, "softcap": 0.5}
    model.loss_function = partial(causal_lm_loss, **options)
    options |= {"axis": -1, "sample_weight": WEIGHTS[:, 1:]}
    wanted = cylos.torch.cross_entropy(wanted.logits[:, :-1], LABELS[:, 1:], **options)
    torch.testing.assert_close(model(**batch, sample_weight=WEIGHTS).loss, wanted)


def test_bad_calls():
    logits = torch.randn(2, 4, 7)
    with pytest.raises(ValueError, match="7 classes, expected vocab_size, 8"):
        causal_lm_loss(logits, LABELS, 8)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), expected \(2, 4\)"):
        causal_lm_loss(logits, LABELS[:, 1:])
    with pytest.raises(TypeError, match="labels is None"):
        causal_lm_loss(logits, None)
    with pytest.raises(ValueError, match=r"sample_weight has shape \(2, 3\), .* \(2, 4\)"):
        causal_lm_loss(logits, LABELS, sample_weight=WEIGHTS[:, 1:])
    with pytest.raises(ValueError, match="axis is 1, expected the last"):
        causal_lm_loss(logits, LABELS, axis=1)
    with pytest.raises(TypeError, match=r"num_items_in_batch.* conflicts with reduction='sum'"):
        causal_lm_loss(logits, LABELS, num_items_in_batch=3, reduction="sum")
    with pytest.raises(TypeError, match=r"num_items_in_batch.* conflicts with denominator"):
        causal_lm_loss(logits, LABELS, num_items_in_batch=3, denominator=3)
    with pytest.raises(TypeError, match=r"logits is a tuple.*return_dict=True"):
        causal_lm_loss((logits,), LABELS)
