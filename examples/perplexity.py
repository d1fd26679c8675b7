"""Find DistilGPT2's perplexity on a short text with cylos, beside Transformers' own figure.

Needs PyTorch and Transformers. The first run downloads the model, which is about 350 MB.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cylos.torch

MODEL = "distilbert/distilgpt2"
TEXT = (
    "The ferry leaves the island at seven each morning, unless the wind is from the north. "
    "On those days the children stay at home, and the post waits on the quay until it drops."
)


@torch.no_grad()
def main() -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    output = model(tokens, labels=tokens, output_hidden_states=True)

    # Each position predicts the next token.
    logits, hidden, labels = output.logits[0, :-1], output.hidden_states[-1][0, :-1], tokens[0, 1:]
    head = model.lm_head.weight
    losses = {
        "Transformers": output.loss,
        "PyTorch, in float64": torch.nn.functional.cross_entropy(logits.double(), labels),
        "cylos, from logits": cylos.torch.cross_entropy(logits, labels),
        "cylos, without logits": cylos.torch.linear_cross_entropy(hidden, head, labels),
    }
    print(f"Perplexity over {len(labels)} tokens")
    for name, loss in losses.items():
        print(f"{name:22}{loss.exp():10.5f}")


if __name__ == "__main__":
    main()
