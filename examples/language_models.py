"""Ways to train DistilGPT2 with cylos, which docs/language_models.md explains.

Needs PyTorch, Transformers and Accelerate. The first run downloads two models, about 900 MB in all.
A batch has `input_ids`, `attention_mask`, and `labels` that are -100 wherever nothing is learned.
"""

import inspect
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import cylos.torch

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
TEXTS = [
    "The ferry leaves the island at seven each morning, unless the wind is from the north.",
    "On those days the children stay at home.",
    "The post waits on the quay until the wind drops.",
    "Nobody minds.",
]
Batch = dict[str, Tensor]


def batch_of(texts: list[str]) -> Batch:
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def trainer_for(model: Any, batch: Batch, folder: str, **settings: Any) -> Trainer:
    """Each step adds up the gradients of the batch's two halves."""
    samples = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=len(samples) // 2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    return Trainer(model, arguments, train_dataset=samples)


def use_cylos(model: Any, **options: Any) -> None:
    if hasattr(model, "get_base_model"):  # PEFT only wraps the model that computes the loss
        model = model.get_base_model()
    if "self.loss_function" not in inspect.getsource(model.forward):
        raise ValueError(f"{type(model).__name__} never calls its loss_function")
    model.loss_function = partial(cylos.torch.causal_lm_loss, **options)


def head_of(model: Any) -> tuple[Tensor, Tensor | None]:
    """The head's weight and bias, if the model's logits and loss depend on nothing else."""
    head, kind = model.get_output_embeddings(), model.config.model_type
    if kind not in ("gpt2", "llama", "mistral", "phi", "qwen2", "qwen3"):
        raise ValueError(f"{kind} may change its logits or add to its loss: use its own logits")
    if type(head) is not torch.nn.Linear:
        raise ValueError("the head is adapted or quantised: use the model's own logits")
    return head.weight, head.bias


def hidden_states(model: Any, batch: Batch) -> Tensor:
    """The head's input, at each position that has a next token."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return model(**inputs, output_hidden_states=True, logits_to_keep=1).hidden_states[-1][:, :-1]


def fused_head_loss(model: Any, batch: Batch) -> Tensor:
    weight, bias = head_of(model)
    hidden, labels = hidden_states(model, batch), batch["labels"][:, 1:]
    return cylos.torch.linear_cross_entropy(hidden, weight, labels, linear_bias=bias)


def distillation_loss(student: Any, teacher: Any, batch: Batch, temperature: float = 2) -> Tensor:
    (weight, bias), (teacher_weight, teacher_bias) = head_of(student), head_of(teacher)
    with torch.no_grad():
        teacher_hidden = hidden_states(teacher, batch)
    divergence = cylos.torch.linear_distillation_loss(
        hidden_states(student, batch),
        weight,
        teacher_hidden,
        teacher_weight.detach(),
        linear_bias=bias,
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        temperature=temperature,
        beta=0.5,
        sample_weight=batch["labels"][:, 1:] != -100,
    )
    return temperature**2 * divergence


def top_k_loss(hidden: Tensor, weight: Tensor, ids: Tensor, teacher_log_probs: Tensor) -> Tensor:
    log_probs = cylos.torch.linear_token_statistics(hidden, weight, ids).log_prob
    return (teacher_log_probs.exp() * (teacher_log_probs - log_probs)).sum(-1).mean()


def log_prob_in_kept_set(hidden: Tensor, weight: Tensor, kept: Tensor) -> Tensor:
    log_probs = cylos.torch.linear_token_statistics(hidden, weight, kept).log_prob
    return log_probs[..., 0] - log_probs.masked_fill(kept == -100, -torch.inf).logsumexp(-1)


def token_statistics(model: Any, batch: Batch) -> Any:
    weight, bias = head_of(model)
    hidden, labels = hidden_states(model, batch), batch["labels"][:, 1:]
    return cylos.torch.linear_token_statistics(hidden, weight, labels, linear_bias=bias)


def grpo_loss(tokens: Any, old_log_prob: Tensor, rewards: Tensor, counts: Tensor) -> Tensor:
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratio = (tokens.log_prob - old_log_prob).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain + 0.01 * tokens.entropy)[counts].mean()


def main() -> None:
    model, teacher = map(AutoModelForCausalLM.from_pretrained, (STUDENT, TEACHER))
    batch = batch_of(TEXTS)
    tokens = token_statistics(model, batch)
    rewards, counts = torch.arange(4.0), batch["labels"][:, 1:] != -100
    losses = {
        "Fused head": fused_head_loss(model, batch),
        "Distillation": distillation_loss(model, teacher, batch),
        "GRPO": grpo_loss(tokens, tokens.log_prob.detach(), rewards, counts),
    }
    use_cylos(model)
    with TemporaryDirectory() as folder:
        trainer_for(model, batch, folder, max_steps=3).train()
    losses["Fused head, after training"] = fused_head_loss(model.eval(), batch)
    for name, loss in losses.items():
        print(f"{name:28}{loss.item():8.4f}")


if __name__ == "__main__":
    main()
