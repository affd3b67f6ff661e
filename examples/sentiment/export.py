"""Exports a sentiment classifier from Hugging Face, with batches of real tokens. Needs transformers.

The sentences are model-written. The first half is for tuning, and the second for check.py.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    sentences = Path("sentences.txt").read_text("utf-8").splitlines()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    module = AutoModelForSequenceClassification.from_pretrained(NAME).eval()

    def encode(texts: list[str]) -> dict[str, torch.Tensor]:
        return dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt"))

    example = encode(sentences[:2])
    axes = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("sequence", min=2, max=512)}
    program = torch.export.export(module, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    torch.export.save(program, "model.pt2")
    tokenizer.backend_tokenizer.save("tokenizer.json")

    for number in range(4):
        np.savez(f"batch-{number}.npz", **encode(sentences[8 * number : 8 * number + 8]))
    with torch.no_grad():
        np.save("expected.npy", module(**encode(sentences[32:])).logits)


if __name__ == "__main__":
    main()
