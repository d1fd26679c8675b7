"""A fused model trains as it did: under Trainer, PEFT, Accelerate, DDP and FSDP2."""

import copy
from functools import partial

import accelerate
import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from cylos.torch import fuse_head
from examples.language_models import trainer_for
from tests.peers.torch_ops.fusion.support import counted_logits, flat_entropy
from tests.support.architectures import CLASSES, miniature
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)

IDS = torch.arange(36).reshape(4, 9) * 7 % CLASSES
BATCH = {"input_ids": IDS, "labels": IDS.where(IDS % 5 != 0, -100)}
SGD = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """It keeps its precision for the process, and Trainer in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def adapted(model, **settings):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def twins(model, **options):
    fuse_head(fused := copy.deepcopy(model), **options)
    return fused, model


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (None, {}),
        (None, {"label_smoothing_factor": 0.1}),
        (None, {"torch_compile_backend": "aot_eager"}),
        (["q_proj", "lm_head"], {"gradient_checkpointing": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*embedding", "ignore:.*gradient_checkpointing")
def test_trainer(lora, settings, tmp_path, compiled):
    def train(model):
        loss = trainer_for(model, BATCH, tmp_path, **SGD, **settings).train().training_loss
        return loss, model.state_dict()

    model = miniature("causal/llama")
    fused, plain = twins(adapted(model, target_modules=lora) if lora else model)
    assert_close(train(fused), train(plain))  # An unfused loss would warn, which is an error.


def test_trainer_under_autocast(tmp_path):
    fused, plain = twins(miniature("causal/llama"))
    trainers = [trainer_for(model, BATCH, tmp_path, **SGD, bf16=True) for model in (fused, plain)]
    with counted_logits(CLASSES) as logits:
        loss = trainers[0].train().training_loss
    assert logits.count == 0
    assert loss == pytest.approx(trainers[1].train().training_loss, rel=2**-8)


@pytest.mark.parametrize("with_metrics", [False, True])
def test_trainers_evaluation(with_metrics, tmp_path):
    def evaluate(model):
        trainer = trainer_for(model, BATCH, tmp_path)
        if with_metrics:
            trainer.compute_metrics = lambda found: {"mean": float(found.predictions.mean())}
        with counted_logits(CLASSES) as logits:
            metrics = trainer.evaluate(trainer.train_dataset)
        return metrics["eval_loss"], metrics.get("eval_mean"), logits.count

    found, wanted = map(evaluate, twins(miniature("causal/llama")))
    assert_close(found, (*wanted[:2], int(with_metrics)))


def test_trainers_label_smoothing_does_not_lose_the_z_loss(tmp_path):
    fused, _ = twins(miniature("causal/llama"), z_loss=0.1)
    with pytest.raises(RuntimeError, match=r"label_smoothing_factor.*z_loss"):
        trainer_for(fused, BATCH, tmp_path, **SGD, label_smoothing_factor=0.1).train()


def with_grads(model, run=None, batch=BATCH):
    torch.manual_seed(0)
    (loss := (model if run is None else run)(**batch).loss).backward()
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return loss, [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def assert_fused(fused, plain):
    with counted_logits(CLASSES) as logits:
        found = with_grads(fused)
    assert logits.count == 0
    assert_close(found, with_grads(plain))


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"], "lora_dropout": 0.3, "lora_alpha": 20},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["LoRA", "saved"],
)
def test_an_adapted_head(settings, compiled):
    fused, plain = twins(adapted(miniature("causal/phi"), **settings).train())
    assert_fused(fused, plain)
    assert_close(with_grads(fused.eval(), compiled(fused)), with_grads(plain.eval()))
    with fused.disable_adapter(), plain.disable_adapter(), torch.no_grad():
        assert_close(fused(**BATCH).loss, plain(**BATCH).loss)
    assert_close(*(model.merge_and_unload()(**BATCH).loss for model in (fused, plain)))


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_an_adapter_that_is_no_sum_is_right_and_says_so():
    fused, plain = twins(
        adapted(miniature("causal/phi"), target_modules=["lm_head"], use_dora=True)
    )
    with pytest.warns(match="could not fuse"):
        assert_close(with_grads(fused), with_grads(plain))


def test_adapters_may_come_after():
    fused, plain = twins(miniature("causal/llama"))
    wrapped = []
    for model in fused, plain:
        torch.manual_seed(0)
        wrapped.append(adapted(model, target_modules=["q_proj"]))
    assert_fused(*wrapped)


def test_accelerates_wrappers():
    fused, plain = twins(miniature("causal/llama"), z_loss=0.1)
    offloaded = accelerate.cpu_offload(copy.deepcopy(plain), torch.device("cpu"))
    handle = fuse_head(offloaded, z_loss=0.1)
    with torch.no_grad():
        assert_close(offloaded(**BATCH).loss, fused(**BATCH).loss)
        handle.remove()
        assert_close(offloaded(**BATCH).loss, plain(**BATCH).loss)
    prepared = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(plain)
    wanted = prepared(**BATCH)
    fuse_head(prepared)
    with counted_logits(CLASSES) as logits:
        (found := prepared(**BATCH)).loss.backward()
    assert logits.count == 0
    assert_close(found.logits, wanted.logits, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_generation_and_saving(options, tmp_path):
    def generate(model):
        torch.manual_seed(0)
        settings = {"do_sample": True, "top_p": 0.9, "num_beams": 2, "max_new_tokens": 5}
        return model.generate(IDS, attention_mask=torch.ones_like(IDS), **settings)

    fused, plain = twins(miniature("causal/gemma2"), **options)
    assert torch.equal(generate(fused), generate(plain))
    fused.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict())


class Gpt(nn.Module):
    """As people write one by hand, with a head that is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, CLASSES, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        logits = self.head(self.block(self.embedding(ids), mask))
        return logits, nn.functional.cross_entropy(logits.view(-1, CLASSES), targets.reshape(-1))


def test_a_hand_written_gpt_that_logs_after_each_step():
    def train(model):
        optimizer, log = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            logits, loss = model(IDS[:, :-1], IDS[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log += loss, logits.argmax(-1), logits.std()
        return log

    fused = copy.deepcopy(plain := Gpt())
    fuse_head(fused.head)
    assert_close(train(fused), train(plain))


def of_rank(rank, ranks):
    return {name: tensor.chunk(ranks)[rank] for name, tensor in BATCH.items()}


def check_ddp(rank, ranks):
    for settings in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        model = miniature("causal/gemma2")
        fused, plain = (
            nn.parallel.DistributedDataParallel(each, **settings)
            for each in (copy.deepcopy(model), model)
        )
        fuse_head(fused)
        for run in fused, fused, torch.compile(fused, backend="aot_eager"):
            assert_close(
                *(with_grads(m, r, of_rank(rank, ranks)) for m, r in [(fused, run), (plain, None)])
            )


def check_fsdp2(rank, ranks):
    def sharded(model, own_unit, fuses, **settings):
        if fuses == "before":
            fuse_head(model)
        for unit in *model.model.layers, *[model.lm_head] * own_unit, model:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, **settings)
        if fuses == "after":
            fuse_head(model)
        return model

    def outside(model):
        """The loss is taken when all of the weights have been freed."""
        return lambda input_ids, labels: type(
            "Output", (), {"loss": flat_entropy(model(input_ids).logits, labels)}
        )

    mesh, batch = init_device_mesh("cpu", (ranks,)), of_rank(rank, ranks)
    for own_unit, fuses, frozen in [
        (False, "before", False),
        (True, "before", False),
        (True, "after", False),
        (True, "after", True),
    ]:
        model = miniature("causal/phi")
        model.lm_head.requires_grad_(not frozen)
        fused, plain = (sharded(copy.deepcopy(model), own_unit, when) for when in (fuses, None))
        with counted_logits(CLASSES) as logits:
            found = [with_grads(fused, run, batch) for run in (fused, outside(fused))]
        assert logits.count == 0
        assert_close(found, [with_grads(plain, run, batch) for run in (plain, outside(plain))])
        assert_close(fused(**batch).logits, plain(**batch).logits)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fused, plain = (
        sharded(copy.deepcopy(model), True, f, mp_policy=policy) for f in ("after", None)
    )
    found, wanted = (with_grads(each, None, batch) for each in (fused, plain))
    assert_close(found, wanted, rtol=2**-6, atol=2**-6)


def check_fsdp2_of_a_model_that_reads_its_logits(rank, ranks):
    class Reading(Gpt):
        def forward(self, *batch):
            logits, loss = super().forward(*batch)
            return logits, loss + logits.std()

    fused = copy.deepcopy(plain := Reading())
    fuse_head(fused.head)
    for model in fused, plain:
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
        model(IDS[rank, None, :-1], IDS[rank, None, 1:])[1].backward()
    assert_close(*(model.head.weight.grad.full_tensor() for model in (fused, plain)))


def check_tensor_parallelism(rank, ranks):
    fused, plain = twins(miniature("causal/phi"))
    style = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(fused.lm_head, init_device_mesh("cpu", (ranks,)), style)
    with pytest.warns(match="DTensor"):
        assert_close(with_grads(fused), with_grads(plain))


@pytest.mark.filterwarnings("ignore")
def test_on_two_ranks(tmp_path):
    on_ranks(2, tmp_path, globals())
