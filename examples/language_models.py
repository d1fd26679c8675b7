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
from torch.nn.functional import normalize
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


def fine_tune(model: Any, batch: Batch, folder: str) -> None:
    cylos.torch.fuse_head(model, z_loss=1e-4)
    trainer_for(model, batch, folder, max_steps=3).train()


def use_cylos(model: Any, **options: Any) -> None:
    if hasattr(model, "get_base_model"):  # PEFT only wraps the model that computes the loss
        model = model.get_base_model()
    if "self.loss_function" not in inspect.getsource(model.forward):
        raise ValueError(f"{type(model).__name__} never calls its loss_function")
    model.loss_function = partial(cylos.torch.causal_lm_loss, **options)


def logits_of(model: Any, batch: Batch) -> Tensor:
    """Those of each position that has a next token."""
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]


def distillation_loss(student: Any, teacher: Any, batch: Batch, temperature: float = 2) -> Tensor:
    with torch.no_grad():
        target = logits_of(teacher, batch)
    divergence = cylos.torch.distillation_loss(
        logits_of(student, batch),
        target,
        axis=-1,
        temperature=temperature,
        beta=0.5,
        sample_weight=batch["labels"][:, 1:] != -100,
    )
    return temperature**2 * divergence


def top_k_loss(student: Any, batch: Batch, ids: Tensor, teacher_log_probs: Tensor) -> Tensor:
    log_probs = logits_of(student, batch).log_softmax(-1).gather(-1, ids)
    divergence = (teacher_log_probs.exp() * (teacher_log_probs - log_probs)).sum(-1)
    return divergence[batch["labels"][:, 1:] != -100].mean()


def policy_statistics(model: Any, batch: Batch, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sampled token's log-probability within its kept set, and the whole entropy."""
    found = cylos.torch.token_statistics(logits_of(model, batch), kept, axis=-1)
    is_padding = (kept == -100) & (kept[..., :1] != -100)
    of_set = found.log_prob.masked_fill(is_padding, -torch.inf).logsumexp(-1)
    return found.log_prob[..., 0] - of_set, found.entropy


def grpo_loss(
    log_prob: Tensor, entropy: Tensor, old_log_prob: Tensor, rewards: Tensor, counts: Tensor
) -> Tensor:
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratio = (log_prob - old_log_prob).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain + 0.01 * entropy)[counts].mean()


def contrastive_loss(queries: Tensor, keys: Tensor, log_scale: Tensor) -> Tensor:
    queries, keys = normalize(queries, dim=-1), normalize(keys, dim=-1)
    matches = torch.arange(len(queries), device=queries.device)
    return cylos.torch.linear_cross_entropy(queries * log_scale.exp(), keys, matches)


def kept_sets(logits: Tensor, labels: Tensor, top_p: float = 0.9, most: int = 32) -> Tensor:
    """Stand in for a sampler: list each label, and then the others that top-p would have kept."""
    probabilities, ids = logits.softmax(-1).topk(most)
    is_kept = (probabilities.cumsum(-1) - probabilities < top_p) & (ids != labels[..., None])
    kept = torch.cat([labels[..., None], ids.where(is_kept, -100)], -1)
    return kept.where(labels[..., None] != -100, -100)


def main() -> None:
    model, teacher = map(AutoModelForCausalLM.from_pretrained, (STUDENT, TEACHER))
    for each in model, teacher:
        cylos.torch.fuse_head(each)
    batch = batch_of(TEXTS)
    labels = batch["labels"][:, 1:]
    with torch.no_grad():
        teacher_log_probs, ids = logits_of(teacher, batch).log_softmax(-1).topk(16)
        kept = kept_sets(logits_of(model, batch), labels)
    log_prob, entropy = policy_statistics(model, batch, kept)
    losses = {
        "Next token": model(**batch).loss,
        "Distillation": distillation_loss(model, teacher, batch),
        "From the top 16": top_k_loss(model, batch, ids, teacher_log_probs),
        "GRPO": grpo_loss(log_prob, entropy, log_prob.detach(), torch.arange(4.0), labels != -100),
    }
    with TemporaryDirectory() as folder:
        fine_tune(model, batch, folder)
    cylos.torch.fuse_head(model)  # without the z-loss
    losses["Next token, after training"] = model.eval()(**batch).loss
    for name, loss in losses.items():
        print(f"{name:28}{loss.item():8.4f}")


if __name__ == "__main__":
    main()
