"""On each family of models, the guide's recipes give the model's own loss, or refuse it."""

import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import cylos.torch
from benchmarks import torch_ports
from examples import language_models as example

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

IDS = torch.arange(24).reshape(4, 6) * 5 % 13
MASK = (torch.arange(6) < torch.tensor([[6], [3], [5], [6]])).long()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.where(MASK == 1, -100)}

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
FUSED = ["gpt2", "llama", "mistral", "phi", "qwen2", "qwen3", "lora", "prefix"]
REFUSED = ["gemma2", "cohere", "granite", "mixtral", "lora_head"]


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


@pytest.mark.parametrize("name", FUSED + REFUSED)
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


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_head_has_the_models_loss(name):
    model = miniature(name)
    wanted = with_grads(model(**BATCH).loss, model)
    torch.testing.assert_close(with_grads(example.fused_head_loss(model, BATCH), model), wanted)


@pytest.mark.parametrize("name", ["gemma2", "cohere", "granite"])
def test_the_guides_keywords_give_the_loss_of_a_model_that_caps_or_scales(name):
    config = (model := miniature(name)).config
    keywords = {
        "gemma2": lambda: {"softcap": config.final_logit_softcapping},
        "cohere": lambda: {"logit_scale": config.logit_scale},
        "granite": lambda: {"logit_scale": 1 / config.logits_scaling},
    }[name]()
    hidden, labels = example.hidden_states(model, BATCH), BATCH["labels"][:, 1:]
    loss = cylos.torch.linear_cross_entropy(hidden, model.lm_head.weight, labels, **keywords)
    torch.testing.assert_close(with_grads(loss, model), with_grads(model(**BATCH).loss, model))


def test_the_other_recipes_keep_a_heads_bias():
    student, teacher, counts = miniature("phi"), miniature("phi"), MASK[:, 1:] == 1
    logits, target = (model(**BATCH).logits[:, :-1][counts] for model in (student, teacher))
    wanted = -torch.nn.functional.cross_entropy(logits, IDS[:, 1:][counts], reduction="none")
    torch.testing.assert_close(example.token_statistics(student, BATCH).log_prob[counts], wanted)
    torch.testing.assert_close(
        with_grads(example.distillation_loss(student, teacher, BATCH), student),
        with_grads(4 * torch_ports.distillation_loss(logits, target.detach(), 2, 0.5), student),
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_head_that_is_more_than_a_product_is_refused(name):
    model, plain = miniature(name), miniature("llama")
    for recipe, *models in [
        (example.fused_head_loss, model),
        (example.token_statistics, model),
        (example.distillation_loss, model, plain),
        (example.distillation_loss, plain, model),
    ]:
        with pytest.raises(ValueError, match="own logits"):
            recipe(*models, BATCH)


def test_the_recipes_for_a_top_k_and_for_a_kept_set():
    layer, teacher = (torch.randn(3, 4), torch.randn(9, 4)), torch.randn(3, 9).log_softmax(-1)
    logits, (teachers, ids) = torch.nn.functional.linear(*layer), teacher.topk(9)
    wanted = torch_ports.distillation_loss(logits, teacher, 1, 0)
    torch.testing.assert_close(example.top_k_loss(*layer, ids, teachers), wanted)
    kept = torch.tensor([[7, 3, -100]] * 3)
    wanted = logits[:, [7, 3]].log_softmax(-1)[:, 0]
    torch.testing.assert_close(example.log_prob_in_kept_set(*layer, kept), wanted)


def test_grpo_has_no_advantage_where_all_rewards_are_equal():
    tokens, counts = example.token_statistics(miniature("llama"), BATCH), MASK[:, 1:] == 1
    loss = example.grpo_loss(tokens, tokens.log_prob.detach(), torch.ones(4), counts)
    torch.testing.assert_close(loss, -0.01 * tokens.entropy[counts].mean())
