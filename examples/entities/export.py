"""Exports a tagger of named entities from Hugging Face, with batches of two texts. Needs transformers.

python export.py TEXT_TO_TUNE_ON TEXT_TO_JUDGE_ON
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

NAME = "dslim/bert-base-NER"
BATCHES, ROWS = 30, 8


def sentences_of(file: str) -> list[str]:
    """Takes sentences of an ordinary length, from all through the text."""
    text = " ".join(Path(file).read_text("utf-8").split())
    found = [
        each for each in dict.fromkeys(re.split(r"(?<=[a-z)]\.) (?=[A-Z])", text)) if 40 < len(each) < 300
    ]
    return found[:: max(len(found) // (BATCHES * ROWS), 1)][: BATCHES * ROWS]


def main(tune_on: str, judge_on: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    module = AutoModelForTokenClassification.from_pretrained(NAME).eval()

    def encode(texts: list[str]) -> dict[str, torch.Tensor]:
        return dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt"))

    for folder, file in (("tune", tune_on), ("judge", judge_on)):
        sentences = sentences_of(file)
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "sentences.txt").write_text("\n".join(sentences), "utf-8")
        for start in range(0, len(sentences), ROWS):
            np.savez(f"{folder}/{start // ROWS:02}.npz", **encode(sentences[start : start + ROWS]))

    example = encode(sentences[:2])
    axes = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("sequence", min=2, max=512)}
    program = torch.export.export(module, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    torch.export.save(program, "model.pt2")


if __name__ == "__main__":
    main(*sys.argv[1:])
