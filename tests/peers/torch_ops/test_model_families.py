"""On each family of models, the guide's recipes give what plain PyTorch does."""

import copy

import peft
import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

import cylos.torch
from benchmarks import torch_ports
from examples import language_models as example
from tests.peers.torch_ops.fusion.support import counted_logits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

IDS = torch.arange(24).reshape(4, 6) * 5 % 13
MASK = (torch.arange(6) < torch.tensor([[6], [3], [5], [6]])).long()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.where(MASK == 1, -100)}
COUNTS = MASK[:, 1:] == 1

SETTINGS = {
    "gemma2": {"final_logit_softcapping": 1.0},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8},
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]),
    "lora_head": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"]),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}
FAMILIES = ["gpt2", "llama", "phi", "gemma2", "cohere", "granite", "mixtral", *ADAPTERS]


def miniature(name):
    """Every parameter is random, since a bias or an adapter that starts at 0 would not show."""
    config = AutoConfig.for_model(
        "llama" if name in ADAPTERS else name,
        **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 2),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        **SETTINGS.get(name, {}),
        head_dim=8,
        vocab_size=13,
    )
    model = AutoModelForCausalLM.from_config(config)
    if name in ADAPTERS:
        model = peft.get_peft_model(model, ADAPTERS[name]())
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def with_grads(loss, model):
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("name", FAMILIES)
def test_use_cylos_keeps_the_models_loss(name, passes):
    model = miniature(name)
    wanted = with_grads(model(**BATCH).loss, model)
    example.use_cylos(model)
    torch.testing.assert_close(with_grads(model(**BATCH).loss, model), wanted)
    assert passes


def test_use_cylos_refuses_a_model_that_it_would_not_change():
    with pytest.raises(ValueError, match="BartForCausalLM never calls its loss_function"):
        example.use_cylos(miniature("bart"))


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_it_trains_as_trainers_compute_loss_func(name, tmp_path, passes):
    def step(model, loss):
        settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
        trainer = example.trainer_for(model, BATCH, tmp_path, **settings)
        trainer.compute_loss_func = loss
        return trainer.train().training_loss, model.state_dict()

    model = miniature(name)
    wanted = step(copy.deepcopy(model), None)
    torch.testing.assert_close(step(model, cylos.torch.causal_lm_loss), wanted, rtol=0, atol=1e-5)
    assert passes


def test_as_compute_loss_func_it_does_not_drop_the_routers_loss():
    with pytest.raises(ValueError, match=r"aux_loss.*loss_function"):
        cylos.torch.causal_lm_loss(miniature("mixtral")(IDS), IDS)


def check_recipe(model, recipe, plain):
    """`recipe` must give what `plain` does before the head is fused, and make no logits."""
    wanted = with_grads(plain(example.logits_of(model, BATCH)), model)
    cylos.torch.fuse_head(model)
    with counted_logits(13) as logits:
        found = with_grads(recipe(), model)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    assert logits.count == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_distillation(name):
    student, teacher = miniature(name), miniature("gemma2")
    target = example.logits_of(teacher, BATCH).detach()
    cylos.torch.fuse_head(teacher)
    check_recipe(
        student,
        lambda: example.distillation_loss(student, teacher, BATCH),
        lambda logits: 4 * torch_ports.distillation_loss(logits[COUNTS], target[COUNTS], 2, 0.5),
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_distillation_from_a_top_k(name):
    def plain(logits):
        target = torch.zeros_like(logits).scatter(-1, ids, teachers.exp())
        return functional.kl_div(
            logits.log_softmax(-1)[COUNTS], target[COUNTS], reduction="batchmean"
        )

    model, (teachers, ids) = miniature(name), torch.randn(4, 5, 13).log_softmax(-1).topk(3)
    check_recipe(model, lambda: example.top_k_loss(model, BATCH, ids, teachers), plain)


@pytest.mark.parametrize("name", FAMILIES)
def test_grpo_with_a_top_p_set(name):
    def plain(logits):
        is_kept = (kept[..., None] == torch.arange(13)).any(-2) | ~COUNTS[..., None]
        sampler = torch.distributions.Categorical(logits=logits.masked_fill(~is_kept, -torch.inf))
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        return example.grpo_loss(sampler.log_prob(IDS[:, 1:]), entropy, *rest)

    model, rest = miniature(name), (-2 * torch.rand(4, 5), torch.rand(4), COUNTS)
    kept = example.kept_sets(3 * torch.randn(4, 5, 13), BATCH["labels"][:, 1:], most=6)
    assert (kept[COUNTS] == -100).any()
    check_recipe(
        model,
        lambda: example.grpo_loss(*example.policy_statistics(model, BATCH, kept), *rest),
        plain,
    )


def test_grpo_has_no_advantage_where_all_rewards_are_equal():
    log_prob, entropy = torch.rand(2, 4, 5)
    loss = example.grpo_loss(log_prob, entropy, log_prob, torch.ones(4), COUNTS)
    torch.testing.assert_close(loss, -0.01 * entropy[COUNTS].mean())


def test_in_batch_negatives_with_a_learned_temperature():
    tensors = [
        t.requires_grad_() for t in (torch.randn(5, 3), torch.randn(8, 3), torch.tensor(2.0))
    ]
    queries, keys, log_scale = tensors
    logits = torch.cosine_similarity(queries[:, None], keys, dim=-1) * log_scale.exp()
    losses = example.contrastive_loss(*tensors), functional.cross_entropy(logits, torch.arange(5))
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, tensors)) for loss in losses))
