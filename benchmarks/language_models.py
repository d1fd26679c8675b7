"""Time whole steps of examples/language_models.py, beside the same steps without cylos.

Each has a process of its own, so that its peak memory can be read, and the default environment.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PrinterCallback

import cylos.torch
from examples import language_models as example
from examples.language_models import Batch

from . import tables, torch_ports
from .timing import in_turns

SEQUENCES, LENGTH, ROUNDS = 4, 256, 7


def _fine_tuning(model: Any, batch: Batch, with_cylos: bool) -> float:
    with TemporaryDirectory() as folder:
        settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0}
        trainer = example.trainer_for(model, batch, folder, **settings)
        trainer.remove_callback(PrinterCallback)
        return trainer.train().training_loss


def _own_loss(model: Any, batch: Batch, with_cylos: bool, head_learns: bool) -> float:
    model.lm_head.requires_grad_(head_learns)
    return _descend(model, model(**batch).loss)


def _distillation(model: Any, batch: Batch, with_cylos: bool, teacher: Callable[[], Any]) -> float:
    if with_cylos:
        cylos.torch.fuse_head(teacher())
        return _descend(model, example.distillation_loss(model, teacher(), batch))
    counts = batch["labels"][:, 1:] != -100
    with torch.no_grad():
        target = example.logits_of(teacher(), batch)[counts]
    logits = example.logits_of(model, batch)[counts]
    return _descend(model, 4 * torch_ports.distillation_loss(logits, target, 2, 0.5))


def _grpo(model: Any, batch: Batch, with_cylos: bool) -> float:
    """Each kept set is the label and the seven ids after it."""
    labels = batch["labels"][:, 1:, None]
    kept = ((labels + torch.arange(8)) % model.config.vocab_size).where(labels != -100, -100)
    if with_cylos:
        log_prob, entropy = example.policy_statistics(model, batch, kept)
    else:
        log_p = example.logits_of(model, batch).log_softmax(-1)
        log_prob = log_p.gather(-1, kept.relu()).log_softmax(-1)[..., 0]
        entropy = -(log_p.exp() * log_p).sum(-1)
    old = log_prob.detach() + torch.linspace(-0.3, 0.3, labels.shape[1])  # some are clipped
    rewards, counts = torch.arange(float(len(labels))), labels[..., 0] != -100
    return _descend(model, example.grpo_loss(log_prob, entropy, old, rewards, counts))


def _descend(model: Any, loss: Tensor) -> float:
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad()
    return loss.item()


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name)


_load_once = cache(load)

# Each takes one step of SGD, and returns the loss.
STEPS = {
    "`Trainer`, with two accumulation steps": _fine_tuning,
    "The model's own loss": partial(_own_loss, head_learns=True),
    "The same with a frozen head": partial(_own_loss, head_learns=False),
    "Distilling GPT-2": partial(_distillation, teacher=partial(_load_once, example.TEACHER)),
    "GRPO": _grpo,
}


def step(name: str, model: Any, batch: Batch, with_cylos: bool) -> float:
    if with_cylos:
        cylos.torch.fuse_head(model)
    return STEPS[name](model, batch, with_cylos)


def _seconds(name: str, with_cylos: bool) -> float:
    model = _load_once(example.STUDENT)
    ids = torch.randint(model.config.vocab_size, (SEQUENCES, LENGTH))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    start = time.perf_counter()
    step(name, model, batch, with_cylos)
    return time.perf_counter() - start


def _peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _turn(worker: ProcessPoolExecutor, *step: Any) -> float:
    return worker.submit(_seconds, *step).result()


def rows() -> Iterator[tables.Row]:
    yield ["Step", "Seconds with cylos", "Without", "Peak GB with cylos", "Without"]
    spawn = multiprocessing.get_context("spawn")
    for name in STEPS:
        with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
            turns = {"ours": partial(_turn, ours, name, True)}
            turns["theirs"] = partial(_turn, theirs, name, False)
            in_turns(turns, 1)  # which loads the models
            cells = [*in_turns(turns, ROUNDS).values()]
            cells += [worker.submit(_peak_gigabytes).result() for worker in (ours, theirs)]
        yield [name, *(f"{cell:.1f}" for cell in cells)]


if __name__ == "__main__":
    tables.show("language models", rows(), tables.parser_for(__doc__).parse_args().record)
